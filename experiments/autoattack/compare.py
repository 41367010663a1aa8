"""Runs our AutoAttack and the reference package's on the same model and images, and counts what
each leaves correct.

It needs PyTorch and `pip install pyautoattack`. Each finished part is kept in --out, so the same
command goes on after a kill. It exits 1 if ours leaves over two more images correct than the
reference in either norm.
"""

import argparse
import importlib.metadata
import json
import platform
import sys
import time
from pathlib import Path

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
ORDERS = {"linf": np.inf, "l2": 2}


def ours(
    model: Model, images: np.ndarray, labels: np.ndarray, norm: str, eps: float, seed: int
) -> np.ndarray:
    ledger = {"images": images.copy()}
    Auditor(model, images, labels, Settings(("autoattack",), seed=seed, norm=norm)).run(
        {eps: ledger}
    )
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
    distances = np.linalg.norm(
        (adversarial - images).reshape(len(images), -1), ORDERS[norm], axis=1
    )
    if distances.max() > eps * 1.0001 + 1e-6 or adversarial.min() < 0 or adversarial.max() > 1:
        sys.exit(f"An image of {side} is outside its ball or outside [0, 1].")
    with jax.default_matmul_precision("highest"):
        before, after = (
            np.asarray(model(x)).argmax(axis=1) == labels for x in (images, adversarial)
        )
    return {"seconds": seconds, "correct": before.tolist(), "robust": (before & after).tolist()}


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
    opened = loading.open_run(flags.run, {"data.path": flags.data_path} if flags.data_path else {})
    pixels, labels = opened.split("test").take(slice(flags.limit))
    images, labels = to_unit(pixels), np.array(labels)
    setting = {
        **opened.provenance("test"),
        "hardware": f"{jax.devices()[0].device_kind}, {platform.machine()}",
        "versions": {name: importlib.metadata.version(name) for name in ("jax", "pyautoattack")},
    }
    stored = (
        json.loads(flags.out.read_text())
        if flags.out.exists()
        else {"setting": setting, "parts": {}}
    )
    if stored["setting"] != setting:
        sys.exit(f"{flags.out} is of another model, data set or machine. Give another --out.")

    def outcome(side: str, norm: str, eps: float) -> tuple[np.ndarray, np.ndarray, float]:
        parts = []
        for start in range(0, len(labels), flags.part):
            stop = min(start + flags.part, len(labels))
            if (key := f"{side} {norm} {eps:.8g} {start}:{stop}") not in stored["parts"]:
                print(f"Running {key}", file=sys.stderr)
                rows = slice(start, stop)
                stored["parts"][key] = judged(
                    side, opened.model, images[rows], labels[rows], norm, eps, start
                )
                storage.write(storage.locate(flags.out), json.dumps(stored).encode())
            parts.append(stored["parts"][key])
        correct, robust = (
            np.concatenate([part[name] for part in parts]) for name in ("correct", "robust")
        )
        return correct, robust, sum(part["seconds"] for part in parts)

    lines, is_as_strong = [], True
    for norm in flags.norms:
        eps = getattr(flags, norm)
        (correct, by_us, our_time), (_, by_them, their_time) = (
            outcome(side, norm, eps) for side in SIDES
        )
        is_as_strong &= by_us.sum() <= by_them.sum() + ALLOWED
        counts = [
            len(labels),
            *(x.sum() for x in (correct, by_us, by_them, by_us & ~by_them, by_them & ~by_us)),
        ]
        lines.append(
            f"| {norm} | {eps:.4g} | {' | '.join(map(str, counts))} | {our_time:.0f} | "
            f"{their_time:.0f} |"
        )
    columns = (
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
    print(f"| {' | '.join(columns)} |", "|---" * len(columns) + "|", *lines, sep="\n")
    return 0 if is_as_strong else 1


if __name__ == "__main__":
    sys.exit(main())
