"""Profiles a model's train step on the CPU, and prints each kernel's share of the time of all
operations.

    python experiments/benchmark/step_profile.py SR-2 EM-2

The step is that of `cifar10_sr`, on random images. The machine should be otherwise idle.
"""

import collections
import re
import statistics
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

import sr_jax
from cases import PAPER
from sr_jax.data import DataInfo
from sr_jax.runs.resolve import resolve
from sr_jax.runtime import process
from sr_jax.training import step

STEPS = 3


def part_of(operation: str) -> str:
    """The kernel that a line of the compiled program calls. Everything else is XLA's own."""
    found = re.search(r'custom_call_target="sr_jax_(\w+)"', operation)
    return found[1].replace("__", " ").replace("_", " ") if found else "XLA's own operations"


def milliseconds_by_part(model: str) -> collections.Counter[str]:
    changes = {
        "model.head": PAPER[model].head,
        "model.depth": PAPER[model].depth,
        "model.implementation": "fast",
    }
    info = DataInfo(
        (32, 32, 3), tuple("0123456789"), (0.5,) * 3, (0.25,) * 3, examples={"train": 45_000}
    )
    task, random = (
        step.Task.of(resolve(sr_jax.config.load("cifar10_sr", changes)), info),
        np.random.default_rng(0),
    )
    inputs = jax.tree.map(
        lambda x: jax.device_put(random.uniform(0, 2, x.shape).astype(x.dtype)),
        task.input_shapes(64),
    )
    compiled = step.on_one_device(task.step, jax.devices()[0]).lower(*inputs).compile()
    jax.block_until_ready(compiled(*inputs))

    times = collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            for _ in range(STEPS):
                jax.block_until_ready(compiled(*inputs))
        for plane in jax.profiler.ProfileData.from_file(
            str(next(Path(folder).rglob("*.xplane.pb")))
        ).planes:
            for event in (event for line in plane.lines for event in line.events):
                times[event.name].append(event.duration_ns / 1e6)

    parts: collections.Counter[str] = collections.Counter()
    for name, rest in re.findall(r"%(\S+) = (.*)", compiled.as_text()):
        if name in times and not name.startswith(("while", "call")):  # Those hold other operations.
            parts[part_of(rest)] += statistics.median(times[name]) * len(times[name]) / STEPS
    return parts


if __name__ == "__main__":
    process.configure()
    for model in sys.argv[1:]:
        parts = milliseconds_by_part(model)
        shares = (f"{part} {time / parts.total():.0%}" for part, time in parts.most_common())
        print(f"{model}, {parts.total():.1f} ms:", "; ".join(shares))
