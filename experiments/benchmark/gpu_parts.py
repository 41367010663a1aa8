"""One part of gpu_check.py.

    python experiments/benchmark/gpu_parts.py full kernels em float32

It prints its result as JSON, or exits with the reason for its failure.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import packed  # noqa: F401  It completes the path.

# isort: split
import jax
import numpy as np

import sr_jax
from sr_jax import kernels
from sr_jax.models import Classifier
from sr_jax.planning import candidate_trials
from sr_jax.runs import Run
from sr_jax.runtime import process

SIZES = {
    "full": {"batch": 64, "capsules": 32, "channels": 16},
    "small": {"batch": 8, "capsules": 4, "channels": 4},
}
ARITHMETIC = {"float32": {}, "bfloat16": {"dtype": "bfloat16"}, "highest": {"precision": "highest"}}
STEPS = 16
EPOCHS = 3
CLASSES = 10
Size = dict[str, int]


def check_kernels(size: Size, head: str, arithmetic: str) -> dict[str, Any]:
    """Compares the kernels of a model of depth 2, and in float32 of depth 1, to the plain form."""
    shape = (size["batch"], 32, 32, 3)
    depths = (2, 1) if arithmetic == "float32" else (2,)
    layers = []
    for depth in depths:
        network = Classifier(
            CLASSES, head=head, depth=depth, capsules=size["capsules"], **ARITHMETIC[arithmetic]
        )
        layers += candidate_trials.layers_with_kernels(network, shape)
    if not layers:
        return {"skipped": kernels.why_no_kernels()}
    times = []
    for layer in layers:
        outcome = candidate_trials.try_form([layer], "pallas", network.precision)
        if outcome.failure:
            sys.exit(f"With children of shape {layer.shape}, {outcome.failure}.")
        times.append(
            {
                "children": layer.shape,
                "pallas_ms": 1e3 * outcome.seconds,
                "fast_ms": 1e3 * outcome.usual_seconds,
            }
        )
    return {"layers": times}


def check_training(size: Size, head: str) -> dict[str, Any]:
    """A head must lower its loss on easy images.

    A routing does so at depth 2, through its kernels.
    """
    changes: dict[str, Any] = {"model.head": head}
    if head in ("self", "dynamic", "em"):
        changes |= {"model.depth": 2, "model.implementation": "pallas"}
    with tempfile.TemporaryDirectory() as folder:
        config = _config(size, Path(folder), changes)
        workdir = Path(folder, "run")
        sr_jax.train(config, workdir, jax.devices()[:1])
        losses = [record["train_loss"] for record in Run(workdir).metrics()]
    if not losses[-1] < losses[0]:
        sys.exit(f"The loss did not fall: {losses}.")
    return {"losses": losses}


def check_resuming(size_name: str) -> dict[str, Any]:
    """A run that is killed and resumed must give the bits of one that is not.

    This process leaves the device alone.
    """
    with tempfile.TemporaryDirectory() as folder:

        def train(name: str, fatal_epoch: int) -> subprocess.CompletedProcess[str]:
            command = [sys.executable, __file__, size_name, "run", folder, name, str(fatal_epoch)]
            return subprocess.run(command, stdout=subprocess.PIPE, text=True)

        whole = train("whole", fatal_epoch=0)
        killed = train("resumed", fatal_epoch=EPOCHS)
        resumed = train("resumed", fatal_epoch=0)
    codes = [whole.returncode, killed.returncode, resumed.returncode]
    if codes != [0, -signal.SIGKILL, 0]:
        sys.exit(f"The whole, the killed and the resumed run ended with the exit codes {codes}.")
    expected = json.loads(whole.stdout.splitlines()[-1])
    actual = json.loads(resumed.stdout.splitlines()[-1])
    if actual["losses"] != expected["losses"] or actual["epochs_trained"] >= EPOCHS:
        sys.exit(f"The resumed run gave {actual}, and the whole one {expected}.")
    return actual


def train_until_killed(size: Size, folder: Path, name: str, fatal_epoch: int) -> dict[str, Any]:
    """One process of `check_resuming`. With a `fatal_epoch` of 0, it trains to the end."""
    trained = []

    def on_epoch(record: dict[str, Any]) -> None:
        trained.append(record["epoch"])
        if record["epoch"] == fatal_epoch:
            os.kill(os.getpid(), signal.SIGKILL)

    process.make_deterministic()
    config = _config(size, folder, {"train.deterministic": True})
    result = sr_jax.train(config, folder / name, jax.devices()[:1], on_epoch=on_epoch)
    losses = [record["train_loss"] for record in Run(folder / name).metrics()]
    return {"losses": [*losses, result["loss"]], "epochs_trained": len(trained)}


def _write_easy_images(file: Path, training_images: int) -> None:
    """Each image is its class's colour plus noise."""
    random = np.random.default_rng(0)
    colours = random.integers(0, 192, (CLASSES, 1, 1, 3))
    arrays = {}
    for split, count in (("train", training_images), ("val", 50), ("test", 50)):
        labels = np.arange(count) % CLASSES
        noise = random.integers(0, 64, (count, 32, 32, 3))
        arrays[f"y_{split}"] = labels
        arrays[f"x_{split}"] = (colours[labels] + noise).astype(np.uint8)
    np.savez(file, **arrays)


def _config(size: Size, folder: Path, changes: dict[str, Any]) -> sr_jax.config.Config:
    """A short run on easy images, which it writes into `folder`."""
    file = folder / "images.npz"
    _write_easy_images(file, STEPS * size["batch"])
    fields = {
        "data.path": file,
        "data.pad": 2,
        "data.flip": True,
        "model.backbone": "convnet",
        "model.channels": size["channels"],
        "model.capsules": size["capsules"],
        "train.batch_size": size["batch"],
        "train.epochs": EPOCHS,
    }
    return sr_jax.config.load("custom_sr", {**fields, **changes})


def main(size_name: str, part: str, *arguments: str) -> dict[str, Any]:
    size = SIZES[size_name]
    if part == "resume":
        return check_resuming(size_name)
    if part == "run":
        folder, name, fatal_epoch = arguments
        return train_until_killed(size, Path(folder), name, int(fatal_epoch))
    check = {"kernels": check_kernels, "train": check_training}[part]
    return check(size, *arguments)


if __name__ == "__main__":
    process.configure()
    print(json.dumps(main(*sys.argv[1:])))
