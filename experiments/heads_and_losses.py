"""Trains every built-in head with every built-in loss, on 2 classes and on 100.

Nothing about the optimiser is set, so this shows whether the defaults learn. It prints each
validation accuracy, where chance is 50% and 1%.

    python experiments/heads_and_losses.py [HEAD...]
"""

import itertools
import sys
import tempfile
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

import sr_jax
from sr_jax import routing
from sr_jax.losses import classification

HEADS = [*routing.BUILT_IN, "avgpool", "maxpool", "conv"]
SMALL_MODEL = {"model.backbone": "convnet", "model.channels": 16, "model.capsules": 8}
IMAGES = 3000
EPOCHS = 8


def digit_pairs(classes: int) -> dict[str, np.ndarray]:
    """Two digits side by side. The class is the number that they spell, modulo `classes`."""
    digits = load_digits()
    left, right = np.random.default_rng(0).integers(0, len(digits.target), (2, IMAGES))
    images = np.concatenate([digits.images[left], digits.images[right]], axis=2)
    numbers = 10 * digits.target[left] + digits.target[right]
    return {"images": (images * 255 / 16).astype(np.uint8), "labels": numbers % classes}


def validation_accuracy(head: str, loss: str, classes: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "pairs.npz")
        pairs = digit_pairs(classes)
        np.savez(file, images=pairs["images"], labels=pairs["labels"])
        fields = {"data.path": file, "model.head": head, "train.loss": loss, "train.epochs": EPOCHS}
        config = sr_jax.config.load("custom_sr", SMALL_MODEL | fields)
        return sr_jax.train(config, Path(folder, "run"))["validation_accuracy"]


if __name__ == "__main__":
    cells = itertools.product(sys.argv[1:] or HEADS, classification.BUILT_IN, (2, 100))
    for head, loss, classes in cells:
        accuracy = validation_accuracy(head, loss, classes)
        print(f"{head:20} {loss:15} {classes:3} classes  {accuracy:.1%}", flush=True)
