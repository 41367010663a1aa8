"""Times training, inference and attacks beside compiled PyTorch on this machine, and prints the
table of docs/speed.md.

    python experiments/benchmark/run.py --torch-python=PYTHON

Each result is stored as soon as it is measured. If the command is interrupted, it goes on with the
rest.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

import tables
import turns
from cases import CASES, TASKS

HERE = Path(__file__).resolve().parent
ROUNDS = 3
CIFAR_STEPS = 703
"""The steps of an epoch on an accelerator."""
# sr_jax sets up glibc's allocator and keeps what it has compiled, and these give PyTorch the same
# advantages.
TORCH_ENVIRONMENT = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
    "MALLOC_ARENA_MAX": "1",
    "TORCHINDUCTOR_CACHE_DIR": str(HERE.parents[1] / "runs/benchmark_torch"),
}
JAX_ENVIRONMENT = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # The two sides share a GPU.

_ASK_JAX = "import jax; print(jax.__version__, jax.default_backend(), jax.devices()[0].device_kind)"
_ASK_TORCH = "import torch; print(torch.__version__, torch.cuda.is_available())"


def describe_machine(torch_python: str) -> dict[str, Any]:
    """The hardware and the versions.

    `torch` is None unless PyTorch can use the same device as JAX.
    """
    if not (answer := _output(sys.executable, "-c", _ASK_JAX)):
        sys.exit(f"JAX does not start. To see why, run: {sys.executable} -c '{_ASK_JAX}'")
    jax, platform, hardware = answer.split(maxsplit=2)
    if platform == "cpu":
        hardware = _describe_cpu()
    torch, _, has_cuda = _output(torch_python, "-c", _ASK_TORCH).partition(" ")
    has_baseline = torch and (platform == "cpu" or (platform == "gpu" and has_cuda == "True"))
    commit = shutil.which("git") and _output("git", "-C", str(HERE), "rev-parse", "--short", "HEAD")
    versions = {"jax": jax, "torch": torch if has_baseline else None, "commit": commit or None}
    return {"platform": platform, "hardware": hardware, **versions}


def _output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def _describe_cpu() -> str:
    if sys.platform != "linux":
        return f"{os.cpu_count()} CPU cores"
    fields = dict(
        line.replace("\t", "").partition(": ")[::2]
        for line in Path("/proc/cpuinfo").read_text().split("\n")
    )
    name, vectors = (
        fields.get("model name", "CPU"),
        "with" if "avx512f" in fields.get("flags", "") else "without",
    )
    return f"{len(os.sched_getaffinity(0))} cores, {name} {vectors} AVX-512"


def measure(
    name: str,
    task: str,
    machine: dict[str, Any],
    torch_python: str,
    steps: int | None = None,
    deadline: float | None = None,
) -> dict[str, Any]:
    """The results of `turns.measure` for each side that the machine has, and the `steps` of an
    epoch.
    """
    is_cpu = machine["platform"] == "cpu"
    steps = steps or (CASES[name].steps if is_cpu else CIFAR_STEPS)
    jobs = {}
    for side in tables.sides(machine):
        if side == "torch":
            command = [
                torch_python,
                str(HERE / "torch_side.py"),
                name,
                task,
                "cpu" if is_cpu else "cuda",
            ]
            jobs[side] = turns.Job(command, TORCH_ENVIRONMENT)
        else:
            jobs[side] = turns.Job(
                [sys.executable, str(HERE / "jax_side.py"), name, task, side, str(steps)],
                JAX_ENVIRONMENT,
            )
    return {"steps": steps, **turns.measure(jobs, ROUNDS, deadline)}


def results_so_far(file: Path, torch_python: str) -> dict[str, Any]:
    """What `file` holds, or else only a description of the machine."""
    machine = describe_machine(torch_python)
    results = json.loads(file.read_text()) if file.exists() else {"machine": machine, "models": {}}
    if results["machine"] != machine:
        sys.exit(
            f"{file} is from another machine, commit or version. Delete it, or choose another "
            "--out."
        )
    return results


def store(results: dict[str, Any], file: Path) -> None:
    """Replaces `file` in one step, so that an interruption leaves it whole."""
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f"{file.name}.partial")
    partial.write_text(json.dumps(results, indent=1) + "\n")
    partial.replace(file)


def new_parser(description: str | None, out: Path) -> argparse.ArgumentParser:
    """The flags that this command shares with gpu_check.py."""

    def program(name: str) -> str:
        if not shutil.which(name):
            raise argparse.ArgumentTypeError(f"{name} is not a program")
        return name

    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--torch-python", type=program, default=sys.executable, help="a Python that has PyTorch"
    )
    parser.add_argument(
        "--out", type=Path, default=out, help=f"the file of results (default: {out})"
    )
    return parser


def exit_on_sigterm() -> None:
    """Lets SIGTERM end the measuring processes too.

    Some of them are paused, and would otherwise stay for ever.
    """
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))


def main() -> None:
    parser = new_parser(__doc__, Path("runs/benchmark.json"))
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), help="some models")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS, help="some tasks")
    parser.add_argument(
        "--steps", type=int, help="of an epoch (default: 703, or on a CPU a few seconds' worth)"
    )
    options = parser.parse_args()
    exit_on_sigterm()
    results = results_so_far(options.out, options.torch_python)
    wanted = [
        (name, task) for name in options.only for task in CASES[name].tasks if task in options.tasks
    ]
    for name, task in wanted:
        if not tables.is_complete(results, name, task):
            found = measure(name, task, results["machine"], options.torch_python, options.steps)
            print(f"{name}, {task}: {found}", file=sys.stderr, flush=True)
            results["models"].setdefault(name, {})[task] = found
            store(results, options.out)
    print(tables.full_table(results))
    sys.exit(not all(tables.is_complete(results, name, task) for name, task in wanted))


if __name__ == "__main__":
    main()
