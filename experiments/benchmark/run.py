"""Times sr_jax beside PyTorch on whatever device is here, and prints the tables of docs/speed.md.

    python experiments/benchmark/run.py --out=results.json [--torch-python=PYTHON] [--only=SR-1,SR-2]

Each measurement has a process of its own, and is saved as it ends. What `--out` already holds is not done again.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Generator, Iterator
from pathlib import Path
from subprocess import PIPE
from typing import Any, NamedTuple

import tables

ROUNDS, PAIRED_ROUNDS = 2, 7
ENVIRONMENT = {
    # What the command line does for itself, done for PyTorch too.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
    "MALLOC_ARENA_MAX": "1",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # The two sides share a GPU.
}


class Job(NamedTuple):
    """One process: the result's name, the side that measures it, the task, and its arguments."""

    name: str
    side: str
    task: str
    arguments: dict[str, Any]


def groups(results: dict[str, Any]) -> Iterator[list[Job]]:
    """The measurements in order. Those of a group take turns, so that the machine's drift cancels in their ratio."""
    yield [Job("machine", "jax", "machine", {})]
    yield [Job("baseline", "torch", "check", {})]
    sides = {"fast": "jax", "plain": "jax"}
    if "failed" not in results["baseline"]:
        sides |= {"compiled": "torch", "eager": "torch"}
    for forms in (("fast", "compiled"), ("eager",), ("plain",)):  # The last two may need most of the memory.
        for name, (head, depth) in tables.MODELS.items():
            arguments = {"head": head, "depth": depth}
            yield [Job(f"{name} {f}", sides[f], "model", {**arguments, "form": f}) for f in forms if f in sides]
    yield [Job("layer memory", "jax", "layer_memory", {})]
    yield [Job("data growth", "jax", "data_growth", {})]
    for name, (base, changes) in tables.VARIANTS.items():
        if "Pallas" not in name or results["machine"]["platform"] != "cpu":  # A CPU only interprets it.
            head, depth = tables.MODELS[base]
            arguments = {"head": head, "depth": depth, "form": "fast", "train_only": True, **changes}
            yield [Job(name, "jax", "model", arguments)]


def figures(job: Job, python: str) -> Generator[dict[str, Any]]:
    """The job's figures, a set at a time. A failure, such as running out of memory, is a result too."""
    command = [python, str(Path(__file__).with_name(f"{job.side}_side.py")), job.task, json.dumps(job.arguments)]
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile("w+") as log:
        environment = {**os.environ, **ENVIRONMENT, "TORCHINDUCTOR_CACHE_DIR": cache}
        process = subprocess.Popen(command, env=environment, stdin=PIPE, stdout=PIPE, stderr=log, bufsize=0)
        with process, contextlib.suppress(BrokenPipeError):
            while process.stdin.write(b"\n") and (line := process.stdout.readline()):
                yield json.loads(line)
        log.seek(0)
        yield {"failed": (log.read().strip().splitlines() or [f"exit code {process.returncode}"])[-1]}


def measure(group: list[Job], torch_python: str) -> dict[str, dict[str, Any]]:
    """Each job's result. A figure that was taken in several rounds is their median."""
    running = {job.name: figures(job, torch_python if job.side == "torch" else sys.executable) for job in group}
    seen: dict[str, dict[str, list[Any]]] = {name: {} for name in running}
    for _ in range(1 + (PAIRED_ROUNDS if len(group) > 1 else ROUNDS)):
        for name, job in running.items():
            for figure, value in next(job, {}).items():
                seen[name].setdefault(figure, []).append(value)
    for job in running.values():
        job.close()
    return {name: {k: v[0] if len(v) == 1 else statistics.median(v) for k, v in seen[name].items()} for name in seen}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark.json"))
    parser.add_argument("--torch-python", default=sys.executable, help="a Python that has PyTorch and NumPy")
    parser.add_argument(
        "--only", default="", help="only measurements whose names contain one of these, split by commas"
    )
    options = parser.parse_args()
    results = json.loads(options.out.read_text()) if options.out.exists() else {}
    options.out.parent.mkdir(parents=True, exist_ok=True)
    for group in groups(results):
        is_wanted = any(
            job.task in ("machine", "check") or part in job.name for job in group for part in options.only.split(",")
        )
        if is_wanted and any(job.name not in results or "failed" in results[job.name] for job in group):
            for name, result in measure(group, options.torch_python).items():
                results[name] = result
                print(f"{name}: {result}", file=sys.stderr, flush=True)
            options.out.write_text(json.dumps(results, indent=1) + "\n")
        if "failed" in results["machine"]:
            sys.exit("sr_jax does not run in this Python.")
    print(tables.render(results))


if __name__ == "__main__":
    main()
