"""Runs our AutoAttack and the reference package's on the same model and images, and counts what
each leaves correct.

It needs PyTorch and `pip install pyautoattack`. Each finished part is kept in --out, so the same
command goes on after a kill. It exits 1 if ours leaves over two more images correct than the
reference in either norm.
"""

import argparse
import dataclasses
import importlib.metadata
import json
import platform
import sys
import time
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pyautoattack
import torch

from sr_jax import loading
from sr_jax.attacks.table import Settings
from sr_jax.config.field_types import read_number
from sr_jax.evaluation.audit import Auditor
from sr_jax.interop import as_torch
from sr_jax.loading import Model
from sr_jax.numerics import to_unit
from sr_jax.runtime import process, storage
from sr_jax.types import Json

ALLOWED = 2
"""Ours may leave this many more images correct than the reference."""
ORDERS = {"linf": np.inf, "l2": 2}
COLUMNS = (
    "norm",
    "ε",
    "images",
    "correct",
    "left by ours",
    "left by the reference",
    "by ours only",
    "by the reference only",
    "our seconds",
    "its seconds",
)


def ours(
    model: Model, images: np.ndarray, labels: np.ndarray, norm: str, eps: float, seed: int
) -> np.ndarray:
    ledger = {"images": images.copy()}
    settings = Settings(("autoattack",), seed=seed, norm=norm)
    Auditor(model, images, labels, settings).run({eps: ledger})
    return ledger["images"]


def reference(
    model: Model, images: np.ndarray, labels: np.ndarray, norm: str, eps: float, seed: int
) -> np.ndarray:
    suite = pyautoattack.AutoAttack(
        as_torch(model), norm=norm.capitalize(), eps=eps, seed=seed, version="standard"
    )
    pixels = torch.from_numpy(images).permute(0, 3, 1, 2).contiguous()
    adversarial, _ = suite.run_standard_evaluation(
        pixels, torch.from_numpy(labels).long(), batch_size=len(labels)
    )
    return np.asarray(adversarial.permute(0, 2, 3, 1))


SIDES = {"ours": ours, "reference": reference}


def judged(
    side: str,
    model: Model,
    images: np.ndarray,
    labels: np.ndarray,
    norm: str,
    eps: float,
    seed: int,
) -> Json:
    """Times one side. Neither is taken at its word: its images are measured and classified here."""
    start = time.perf_counter()
    adversarial = SIDES[side](model, images, labels, norm, eps, seed)
    seconds = time.perf_counter() - start
    perturbations = (adversarial - images).reshape(len(images), -1)
    distances = np.linalg.norm(perturbations, ORDERS[norm], axis=1)
    if distances.max() > eps * 1.0001 + 1e-6 or adversarial.min() < 0 or adversarial.max() > 1:
        sys.exit(f"An image of {side} is outside its ball or outside [0, 1].")
    with jax.default_matmul_precision("highest"):
        before = np.asarray(model(images)).argmax(axis=1) == labels
        after = np.asarray(model(adversarial)).argmax(axis=1) == labels
    return {"seconds": seconds, "correct": before.tolist(), "robust": (before & after).tolist()}


class Outcome(NamedTuple):
    """Which images are correct when clean, which stay so under one side's attack, and its time."""

    correct: np.ndarray
    robust: np.ndarray
    seconds: float


@dataclasses.dataclass
class Comparison:
    """Attacks the images in parts of `part_size`. The file `out` holds a copy of `stored`."""

    model: Model
    images: np.ndarray
    labels: np.ndarray
    part_size: int
    out: Path
    stored: Json

    def outcome(self, side: str, norm: str, eps: float) -> Outcome:
        starts = range(0, len(self.labels), self.part_size)
        parts = [self._part(side, norm, eps, start) for start in starts]
        return Outcome(
            correct=np.concatenate([part["correct"] for part in parts]),
            robust=np.concatenate([part["robust"] for part in parts]),
            seconds=sum(part["seconds"] for part in parts),
        )

    def _part(self, side: str, norm: str, eps: float, start: int) -> Json:
        """The result for the images from `start` on. They are attacked unless it is stored."""
        stop = min(start + self.part_size, len(self.labels))
        key = f"{side} {norm} {eps:.8g} {start}:{stop}"
        parts = self.stored["parts"]
        if key not in parts:
            print(f"Running {key}", file=sys.stderr)
            images = self.images[start:stop]
            labels = self.labels[start:stop]
            parts[key] = judged(side, self.model, images, labels, norm, eps, seed=start)
            storage.write(storage.locate(self.out), json.dumps(self.stored).encode())
        return parts[key]


def stored_so_far(out: Path, setting: Json) -> Json:
    """What `out` holds, which must be of the same `setting`, or else no parts."""
    if not out.exists():
        return {"setting": setting, "parts": {}}
    stored = json.loads(out.read_text())
    if stored["setting"] != setting:
        sys.exit(f"{out} is of another model, data set or machine. Give another --out.")
    return stored


def table_row(norm: str, eps: float, by_us: Outcome, by_them: Outcome) -> str:
    """A line of Markdown with the `COLUMNS`."""
    cells = [
        norm,
        f"{eps:.4g}",
        len(by_us.correct),
        by_us.correct.sum(),
        by_us.robust.sum(),
        by_them.robust.sum(),
        (by_us.robust & ~by_them.robust).sum(),
        (by_them.robust & ~by_us.robust).sum(),
        f"{by_us.seconds:.0f}",
        f"{by_them.seconds:.0f}",
    ]
    return f"| {' | '.join(map(str, cells))} |"


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--run", default="cifar10_sr1", help="a run's folder, or a pretrained model"
    )
    parser.add_argument(
        "--data-path", help="where the run's data is, if it is not to be downloaded"
    )
    parser.add_argument("--limit", type=int, default=256, help="the first N test images")
    parser.add_argument("--part", type=int, default=64, help="images between two saves")
    parser.add_argument("--norms", nargs="+", choices=ORDERS, default=list(ORDERS))
    parser.add_argument("--linf", type=read_number, default=0.8 / 255, help="ε in L∞")
    parser.add_argument("--l2", type=read_number, default=0.11, help="ε in L2")
    parser.add_argument("--out", type=Path, default=Path("runs/autoattack.json"))
    return parser.parse_args()


def main() -> int:
    flags = arguments()
    process.configure()
    changes = {"data.path": flags.data_path} if flags.data_path else {}
    opened = loading.open_run(flags.run, changes)
    pixels, labels = opened.split("test").take(slice(flags.limit))
    setting = {
        **opened.provenance("test"),
        "hardware": f"{jax.devices()[0].device_kind}, {platform.machine()}",
        "versions": {name: importlib.metadata.version(name) for name in ("jax", "pyautoattack")},
    }
    stored = stored_so_far(flags.out, setting)
    comparison = Comparison(
        opened.model, to_unit(pixels), np.array(labels), flags.part, flags.out, stored
    )

    lines = [f"| {' | '.join(COLUMNS)} |", "|---" * len(COLUMNS) + "|"]
    is_as_strong = True
    for norm in flags.norms:
        eps = getattr(flags, norm)
        by_us = comparison.outcome("ours", norm, eps)
        by_them = comparison.outcome("reference", norm, eps)
        if by_us.robust.sum() > by_them.robust.sum() + ALLOWED:
            is_as_strong = False
        lines.append(table_row(norm, eps, by_us, by_them))
    print("\n".join(lines))
    return 0 if is_as_strong else 1


if __name__ == "__main__":
    sys.exit(main())
