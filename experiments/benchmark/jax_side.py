"""Trains, scores or attacks a model on random images for ever, and now and then prints the steps
that it did.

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
        return sr_jax.config.load(
            "mnist_capsnet", {**changes, "train.reconstruction": 0, "train.optimizer": "sgd"}
        )
    backbone = "sr_jax.models.imagenet:ResNet" if case.backbone == "resnet18" else case.backbone
    network = {"model.head": case.head, "model.depth": case.depth, "model.backbone": backbone}
    return sr_jax.config.load("cifar10_sr", {**changes, **network})


def write_random_images(file: Path, case: Case, steps: int) -> None:
    """As on CIFAR-10, a tenth of the images are for validation."""
    random, arrays = np.random.default_rng(0), {}
    for split, count in (
        ("train", steps * case.batch),
        ("val", max(steps * case.batch // 9, CLASSES)),
        ("test", CLASSES),
    ):
        arrays[f"x_{split}"] = random.integers(0, 256, (count, *case.image_shape), np.uint8)
        arrays[f"y_{split}"] = np.arange(count) % CLASSES
    np.savez(file, **arrays)


def train(case: Case, steps: int) -> None:
    """Whole epochs of `sr_jax.train`, with crops and flips."""

    def report(record: object) -> None:
        print(f"epoch of {steps} steps", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        write_random_images(images := Path(folder, "images.npz"), case, steps)
        config = config_of(
            case, {"data.name": "custom", "data.path": images, "data.pad": 4, "data.flip": True}
        )
        sr_jax.train(config, Path(folder, "run"), jax.devices()[:1], on_epoch=report)


def untrained_model(case: Case) -> sr_jax.Model:
    config = resolve(config_of(case, {}))
    info = DataInfo(case.image_shape, tuple(map(str, range(CLASSES))), mean=(0.5,), std=(0.25,))
    variables = jax.jit(initialise, static_argnums=(0, 2))(
        network_of(config, info), jax.random.key(0), info.shape
    )
    return sr_jax.Model(variables, network_of(config, info), info.shape, info.classes, case.batch)


def repeat(call: Callable[[], object], steps_in_a_call: int) -> None:
    while True:
        call()
        # Only now, since the benchmark pauses us after each line.
        steps, started = steps_in_a_call, time.monotonic()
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
    images, labels = pixels / np.float32(255), np.arange(case.batch) % CLASSES
    if task == "attack":
        repeat(
            lambda: np.asarray(
                sr_jax.attacks.bim(model, images, labels, ATTACK_EPS, steps=ATTACK_STEPS)
            ),
            ATTACK_STEPS,
        )
    elif side == "sr_jax":  # What `eval` and `predict` call.
        batches = 8 if case.batch > 1 else 1
        all_pixels = np.concatenate([pixels] * batches)
        repeat(lambda: accuracy.log_probs(model, all_pixels), batches)
    else:
        repeat(lambda: np.asarray(model(images)), 1)


if __name__ == "__main__":
    main(*sys.argv[1:])
