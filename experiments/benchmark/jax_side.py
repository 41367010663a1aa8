"""Trains, scores or attacks a model on random images for ever, and prints its steps as it goes.

    python experiments/benchmark/jax_side.py CASE TASK SIDE [STEPS]

The side `sr_jax` sets up its process as the command line does, and `python` leaves it as a notebook
has it.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import packed  # noqa: F401  It completes the path.

# isort: split
import jax
import numpy as np

import sr_jax
from cases import ATTACK_EPS, ATTACK_STEPS, CASES, CLASSES, SECONDS_BETWEEN_LINES, Case
from sr_jax.building.defaults import resolve
from sr_jax.building.network import network_of
from sr_jax.data import DataInfo
from sr_jax.evaluation import accuracy
from sr_jax.models.classifier import initialise
from sr_jax.runtime import process


def config_of(case: Case, changes: dict[str, Any]) -> Any:
    """`cifar10_sr` with the case's network, or CapsNet without its decoder."""
    changes = {"train.batch_size": case.batch, "train.learning_rate": 0.001, **changes}
    if case.backbone == "capsnet":
        changes |= {"train.reconstruction": 0, "train.optimizer": "sgd"}
        return sr_jax.config.load("mnist_capsnet", changes)
    backbone = "sr_jax.models.imagenet:ResNet" if case.backbone == "resnet18" else case.backbone
    network = {"model.head": case.head, "model.depth": case.depth, "model.backbone": backbone}
    return sr_jax.config.load("cifar10_sr", {**changes, **network})


def write_random_images(file: Path, case: Case, steps: int) -> None:
    """As on CIFAR-10, a tenth of the images are for validation."""
    training_images = steps * case.batch
    counts = {"train": training_images, "val": max(training_images // 9, CLASSES), "test": CLASSES}
    random = np.random.default_rng(0)
    arrays = {}
    for split, count in counts.items():
        arrays[f"x_{split}"] = random.integers(0, 256, (count, *case.image_shape), np.uint8)
        arrays[f"y_{split}"] = np.arange(count) % CLASSES
    np.savez(file, **arrays)


def train(case: Case, steps: int) -> None:
    """Whole epochs of `sr_jax.train`, with crops and flips."""

    def report(record: object) -> None:
        print(f"epoch of {steps} steps", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "images.npz")
        write_random_images(file, case, steps)
        changes = {"data.name": "custom", "data.path": file, "data.pad": 4, "data.flip": True}
        config = config_of(case, changes)
        sr_jax.train(config, Path(folder, "run"), jax.devices()[:1], on_epoch=report)


def untrained_model(case: Case) -> sr_jax.Model:
    config = resolve(config_of(case, {}))
    info = DataInfo(case.image_shape, tuple(map(str, range(CLASSES))), mean=(0.5,), std=(0.25,))
    network = network_of(config, info)
    variables = jax.jit(initialise, static_argnums=(0, 2))(network, jax.random.key(0), info.shape)
    return sr_jax.Model(variables, network, info.shape, info.classes, case.batch)


def repeat(call: Callable[[], object], steps_in_a_call: int) -> None:
    while True:
        call()
        steps = steps_in_a_call
        # The clock starts after the first call, since the benchmark pauses us after each line.
        started = time.monotonic()
        while time.monotonic() - started < SECONDS_BETWEEN_LINES:
            call()
            steps += steps_in_a_call
        print(f"epoch of {steps} steps", flush=True)


def main(name: str, task: str, side: str, steps: str = "0") -> None:
    case = CASES[name]
    if side == "sr_jax":
        process.configure()
    if task == "training":
        train(case, int(steps))
        return
    model = untrained_model(case)
    pixels = np.random.default_rng(0).integers(0, 256, (case.batch, *case.image_shape), np.uint8)
    images = pixels / np.float32(255)
    labels = np.arange(case.batch) % CLASSES

    def attack() -> np.ndarray:
        return np.asarray(sr_jax.attacks.bim(model, images, labels, ATTACK_EPS, steps=ATTACK_STEPS))

    if task == "attack":
        repeat(attack, ATTACK_STEPS)
    elif side == "sr_jax":  # What `eval` and `predict` call.
        batches = 8 if case.batch > 1 else 1
        all_pixels = np.concatenate([pixels] * batches)
        repeat(lambda: accuracy.log_probs(model, all_pixels), batches)
    else:
        repeat(lambda: np.asarray(model(images)), 1)


if __name__ == "__main__":
    main(*sys.argv[1:])
