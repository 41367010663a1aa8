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
    answer = _output(sys.executable, "-c", _ASK_JAX)
    if not answer:
        sys.exit(f"JAX does not start. To see why, run: {sys.executable} -c '{_ASK_JAX}'")
    jax, platform, hardware = answer.split(maxsplit=2)
    if platform == "cpu":
        hardware = _describe_cpu()
    return {
        "platform": platform,
        "hardware": hardware,
        "jax": jax,
        "torch": _torch_version(torch_python, platform),
        "commit": _commit(),
    }


def _torch_version(torch_python: str, platform: str) -> str | None:
    """None if `torch_python` has no PyTorch that can run on `platform`."""
    version, _, has_cuda = _output(torch_python, "-c", _ASK_TORCH).partition(" ")
    can_run = platform == "cpu" or (platform == "gpu" and has_cuda == "True")
    return version if version and can_run else None


def _commit() -> str | None:
    if not shutil.which("git"):
        return None
    return _output("git", "-C", str(HERE), "rev-parse", "--short", "HEAD") or None


def _output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def _describe_cpu() -> str:
    if sys.platform != "linux":
        return f"{os.cpu_count()} CPU cores"
    fields = {}
    for line in Path("/proc/cpuinfo").read_text().split("\n"):
        key, _, value = line.replace("\t", "").partition(": ")
        fields[key] = value
    name = fields.get("model name", "CPU")
    vectors = "with AVX-512" if "avx512f" in fields.get("flags", "") else "without AVX-512"
    return f"{len(os.sched_getaffinity(0))} cores, {name} {vectors}"


def measure(
    name: str,
    task: str,
    machine: dict[str, Any],
    torch_python: str,
    steps: int | None = None,
    deadline: float | None = None,
) -> dict[str, Any]:
    """The result of `turns.measure` for each of the machine's sides, and an epoch's `steps`."""
    is_cpu = machine["platform"] == "cpu"
    if not steps:
        steps = CASES[name].steps if is_cpu else CIFAR_STEPS
    jobs = {}
    for side in tables.sides(machine):
        if side == "torch":
            device = "cpu" if is_cpu else "cuda"
            command = [torch_python, str(HERE / "torch_side.py"), name, task, device]
            jobs[side] = turns.Job(command, TORCH_ENVIRONMENT)
        else:
            command = [sys.executable, str(HERE / "jax_side.py"), name, task, side, str(steps)]
            jobs[side] = turns.Job(command, JAX_ENVIRONMENT)
    return {"steps": steps, **turns.measure(jobs, ROUNDS, deadline)}


def results_so_far(file: Path, torch_python: str) -> dict[str, Any]:
    """What `file` holds, or else only a description of the machine."""
    machine = describe_machine(torch_python)
    if not file.exists():
        return {"machine": machine, "models": {}}
    results = json.loads(file.read_text())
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
    wanted = []
    for name in options.only:
        wanted += [(name, task) for task in CASES[name].tasks if task in options.tasks]
    for name, task in wanted:
        if not tables.is_complete(results, name, task):
            timings = measure(name, task, results["machine"], options.torch_python, options.steps)
            print(f"{name}, {task}: {timings}", file=sys.stderr, flush=True)
            results["models"].setdefault(name, {})[task] = timings
            store(results, options.out)
    print(tables.full_table(results))
    is_complete = all(tables.is_complete(results, name, task) for name, task in wanted)
    sys.exit(0 if is_complete else 1)


if __name__ == "__main__":
    main()
