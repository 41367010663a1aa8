"""Times sr_jax beside PyTorch on whatever device is here, and prints the tables of docs/speed.md.

    python experiments/benchmark/run.py --out=results.json [--torch-python=PYTHON] [--only=SR-1,SR-2]

Each measurement has a process of its own, and is saved as it ends. What `--out` already holds is not done again.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tables

# What the command line does for itself, done for PyTorch too.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40), "MALLOC_ARENA_MAX": "1"}

Job = tuple[str, str, str, dict[str, Any]]
"""The result's name, the side that measures it, the task, and its arguments."""


def jobs(results: dict[str, Any]) -> Iterator[Job]:
    """The measurements in order: those of one model follow each other, so that the machine's drift cancels."""
    yield "machine", "jax", "machine", {}
    yield "baseline", "torch", "check", {}
    for name, (head, depth) in tables.MODELS.items():
        for form, side in (("fast", "jax"), ("compiled", "torch"), ("eager", "torch"), ("plain", "jax")):
            yield f"{name} {form}", side, "model", {"head": head, "depth": depth, "form": form}
    yield "layer memory", "jax", "layer_memory", {}
    yield "data growth", "jax", "data_growth", {}
    for name, (base, changes) in tables.VARIANTS.items():
        if "Pallas" not in name or results["machine"]["platform"] != "cpu":  # A CPU only interprets it.
            head, depth = tables.MODELS[base]
            yield name, "jax", "model", {"head": head, "depth": depth, "form": "fast", "train_only": True, **changes}


def measure(python: str, side: str, task: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """A failure, such as running out of memory, is a result too."""
    command = [python, str(Path(__file__).with_name(f"{side}_side.py")), task, json.dumps(arguments)]
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, **KEEP_FREED_MEMORY, "TORCHINDUCTOR_CACHE_DIR": cache}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        return {"failed": (done.stderr.strip().splitlines() or [f"exit code {done.returncode}"])[-1]}
    return json.loads(done.stdout.splitlines()[-1])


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
    for name, side, task, arguments in jobs(results):
        is_wanted = task in ("machine", "check") or any(part in name for part in options.only.split(","))
        is_missing = name not in results or "failed" in results[name]
        lacks_baseline = side == "torch" and task != "check" and "failed" in results["baseline"]
        if is_wanted and is_missing and not lacks_baseline:
            results[name] = measure(options.torch_python if side == "torch" else sys.executable, side, task, arguments)
            print(f"{name}: {results[name]}", file=sys.stderr, flush=True)
            options.out.write_text(json.dumps(results, indent=1) + "\n")
        if "failed" in results["machine"]:
            sys.exit("sr_jax does not run in this Python.")
    print(tables.render(results))


if __name__ == "__main__":
    main()
