"""Trains on more images than the process may hold, and compares the speed with that of images in
memory.

python experiments/benchmark/streaming.py [--gigabytes=12] [--steps=300] [--folder=DIR]

It needs Linux, and that much room in the folder. It deletes its files.
"""

import argparse
import dataclasses
import json
import os
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import psutil
from PIL import Image

from sr_jax import config, data
from sr_jax.runs.resolve import resolve
from sr_jax.runtime import parallel, process
from sr_jax.training.epochs import Trainer
from sr_jax.training.step import Task

SIDE, BATCH, ROUNDS = 512, 4, 6
MODEL = {"model.backbone": "streaming:Patches", "model.head": "avgpool", "train.batch_size": BATCH}


class Patches(nn.Module):
    """A very small backbone. The faster a step is, the more the reading of its images shows."""

    @nn.compact
    def __call__(self, images: jax.Array, train: bool = False) -> jax.Array:
        patches = images.reshape(len(images), SIDE // 16, 16, SIDE // 16, -1).swapaxes(2, 3)
        features = nn.relu(nn.Dense(64)(patches.reshape(*patches.shape[:3], -1)))
        return nn.relu(nn.Conv(64, (3, 3))(features))


def write(root: Path, count: int) -> None:
    """Random 8×8 colour images in two classes. They become large when they are decoded."""
    for index, pixels in enumerate(
        np.random.default_rng(0).integers(0, 256, (count, 8, 8, 3), np.uint8)
    ):
        (root / str(index % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / f"{index % 2}/{index}.bmp")


def timed(work: Callable[..., Any], *arguments: Any) -> tuple[Any, np.ndarray]:
    """The result, and [seconds on the clock, CPU seconds of all threads]."""
    start = np.array([time.perf_counter(), time.process_time()])
    return work(*arguments), np.array([time.perf_counter(), time.process_time()]) - start


def watch_memory() -> list[int]:
    """A list that has the peak of the process's anonymous memory, which is sampled every 50 ms."""
    peak = [0]

    def sample() -> None:
        while True:
            held = psutil.Process().memory_info()
            peak[0] = max(peak[0], held.rss - held.shared)
            time.sleep(0.05)

    threading.Thread(target=sample, daemon=True).start()
    return peak


def evict(folder: Path) -> None:
    """Drops the files from the system's page cache, so that training has to read the disk."""
    for file in folder.rglob("column*"):
        with file.open("rb") as stream:
            os.fsync(stream.fileno())
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(root: Path, gigabytes: float, steps: int) -> dict[str, Any]:
    """The two trainers take turns, so that other work on the machine slows both alike."""
    peak, count = watch_memory(), int(np.ceil(gigabytes * 1e9 / (3 * SIDE**2)))
    where = {"data.path": root / "images", "data.cache": root / "cache", "data.image_size": SIDE}
    settings = resolve(config.load("custom_sr", {**MODEL, **where}))
    group = parallel.DeviceGroup.of()
    info = data.DataInfo(
        (SIDE, SIDE, 3), ("0", "1"), (0.5,) * 3, (0.2,) * 3, examples={"train": count}
    )
    task = dataclasses.replace(Task.of(settings, info), steps_per_epoch=steps // ROUNDS)
    state = jax.device_get(jax.jit(task.first_state)(0))
    size = BATCH * task.steps_per_epoch
    blank = data.Examples(np.zeros((size, *info.shape), np.uint8), np.zeros(size, np.int32))
    print(
        "compiling and warming up",
        timed(Trainer(task, group, state, blank, 0, True).epoch, 1)[1],
        flush=True,
    )

    write(root / "images", count)
    figures: dict[str, Any] = {
        "images": count,
        "decoded_gb": count * 3 * SIDE**2 / 1e9,
        "steps": steps,
    }
    for name, seed in (("first_load", 0), ("second_load", 0), ("load_with_another_seed", 1)):
        figures[name] = (
            timed(data.load, config.with_values(settings, {"seed": seed}))[1].round(2).tolist()
        )
        print(name, figures[name], flush=True)
    evict(root / "cache")  # No dataset is open now. Pages that are still mapped would stay.

    whole = data.load(settings).splits["train"]
    subset = data.Examples(*(column[:size] for column in whole))
    trainers = {
        name: Trainer(task, group, state, x, 0, True)
        for name, x in (("disk", whole), ("memory", subset))
    }
    rounds = {name: [] for name in trainers}
    for epoch in range(2, 2 + ROUNDS):
        for name in sorted(trainers, reverse=epoch % 2 == 0):
            rounds[name].append(timed(trainers[name].epoch, epoch)[1])
    figures |= {
        f"steps_from_{name}": np.sum(times, axis=0).round(2).tolist()
        for name, times in rounds.items()
    }
    figures["disk_over_memory_by_round"] = (
        np.divide(rounds["disk"], rounds["memory"]).T.round(3).tolist()
    )
    return {
        **figures,
        "peak_anonymous_gb": round(peak[0] / 1e9, 2),
        "load_average": os.getloadavg()[0],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=12, help="of decoded images")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--folder", default=".", help="on a disk, for the temporary files")
    flags = parser.parse_args()
    process.configure()
    with tempfile.TemporaryDirectory(dir=flags.folder) as root:
        print(json.dumps(measure(Path(root), flags.gigabytes, flags.steps)))


if __name__ == "__main__":
    main()
