"""Checks sr_jax on this machine's card within ten minutes, and writes one file of results as it
goes.

    python experiments/benchmark/gpu_check.py [--torch-python=PYTHON]

It compares every kernel with the plain form, kills and resumes a run, trains each head, and then
times the models beside PyTorch. Each part has a process of its own, so a part that fails does not
stop the rest. The same command goes on with what is missing or has failed. On a CPU it rehearses
all of this at small sizes.

For a machine with no network, run it here with --pack, and copy the checkout there with its folder
`.packed`.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import packed
import run
import tables

ROUTINGS = ("self", "dynamic", "em")
CHECKS = (
    *(f"kernels {head} float32" for head in ROUTINGS),
    "resume",
    *(f"train {head}" for head in (*ROUTINGS, "avgpool", "maxpool", "conv", "uniform")),
    *(f"kernels {head} bfloat16" for head in ROUTINGS),
    *(f"kernels {head} highest" for head in ROUTINGS),
)
"""The arguments of gpu_parts.py, the most valuable first."""
TIMED = ("SR-2", "SR-1", "DR-1", "EM-1", "DR-2", "EM-2", "AvgPool")
MOST_AT_ONCE = 6


class Checks:
    """Runs parts of gpu_parts.py.

    Each has at most half of all the time, so one that hangs leaves some to the rest.
    """

    def __init__(self, size: str, deadline: float) -> None:
        self._size = size
        self._deadline = deadline
        self._limit = (deadline - time.monotonic()) / 2
        self._running: set[int] = set()

    def run(self, name: str) -> dict[str, Any]:
        """What the part reports and its `seconds`, or why it `failed`."""
        started = time.monotonic()
        if started >= self._deadline:
            return {"failed": "the time was up"}
        with tempfile.TemporaryDirectory() as folder, self._start(name, folder) as process:
            self._running.add(process.pid)
            try:
                seconds_allowed = min(self._limit, self._deadline - started)
                printed, log = process.communicate(timeout=seconds_allowed)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                _, log = process.communicate()
                return {"failed": "the time was up", "log": log[-4000:]}
            finally:
                self._running.discard(process.pid)
        if process.returncode:
            last_line = log.strip().rpartition("\n")[2]
            return {"failed": f"exit code {process.returncode}: {last_line}", "log": log[-4000:]}
        result = json.loads(printed.splitlines()[-1])
        return {**result, "seconds": round(time.monotonic() - started, 1)}

    def _start(self, name: str, folder: str) -> subprocess.Popen[str]:
        environment = {
            **os.environ,
            **run.JAX_ENVIRONMENT,
            # Trials that share the card with other parts must not be remembered, so each part has
            # an empty cache.
            "XDG_CACHE_HOME": folder,
            "TMPDIR": folder,
        }
        return subprocess.Popen(
            [sys.executable, str(run.HERE / "gpu_parts.py"), self._size, *name.split()],
            env=environment,
            start_new_session=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        )

    def stop(self) -> None:
        """Ends the parts that run, and lets no other start."""
        self._deadline = 0
        for pid in list(self._running):
            os.killpg(pid, signal.SIGKILL)


def check(results: dict[str, Any], names: list[str], deadline: float, out: Path) -> None:
    """Runs the checks in `names`, and stores `results` after each."""
    platform = results["machine"]["platform"]
    checks = Checks("small" if platform == "cpu" else "full", deadline)
    # Most of a check's time goes to compiling, so several run at once. But only one process can
    # hold a TPU.
    at_once = 1 if platform == "tpu" else min(os.cpu_count() or 1, MOST_AT_ONCE)
    with ThreadPoolExecutor(at_once) as pool:
        try:
            futures = {pool.submit(checks.run, name): name for name in names}
            for future in as_completed(futures):
                name = futures[future]
                result = future.result()
                results["checks"][name] = result
                print(f"{name}: {_verdict(result)}", flush=True)
                run.store(results, out)
        finally:
            checks.stop()


def _verdict(result: dict[str, Any]) -> str:
    if "failed" in result:
        return f"FAILED, {result['failed']}"
    if "skipped" in result:
        return f"skipped, because {result['skipped']}"
    return f"passed in {result['seconds']:.0f} s"


def _has_passed(results: dict[str, Any], name: str) -> bool:
    return name in results["checks"] and "failed" not in results["checks"][name]


def _time_training(
    results: dict[str, Any], models: list[str], torch_python: str, deadline: float, out: Path
) -> None:
    """Times the models that have no complete result yet, and stores `results` after each."""
    machine = results["machine"]
    steps = 1 if machine["platform"] == "cpu" else None
    for model in models:
        if not tables.is_complete(results, model, "training") and time.monotonic() < deadline:
            timings = run.measure(model, "training", machine, torch_python, steps, deadline)
            results["models"][model] = {"training": timings}
            print(f"{model}: {results['models'][model]}", flush=True)
            run.store(results, out)


def _arguments() -> argparse.Namespace:
    parser = run.new_parser(__doc__, Path("gpu_check.json"))
    parser.add_argument(
        "--minutes", type=float, default=9.5, help="stop after this long (default: 9.5)"
    )
    parser.add_argument(
        "--only",
        default="",
        help="only the parts whose names contain this, such as kernels or SR-2",
    )
    parser.add_argument(
        "--pack", action="store_true", help="only copy the pure-Python dependencies into .packed"
    )
    parser.add_argument(
        "--pack-all", action="store_true", help="as --pack, with the compiled dependencies too"
    )
    return parser.parse_args()


def main() -> None:
    options = _arguments()
    if options.pack or options.pack_all:
        copied = packed.pack(with_compiled=options.pack_all)
        print(f"{packed.FOLDER} now holds: {', '.join(copied)}.")
        return
    run.exit_on_sigterm()
    deadline = time.monotonic() + 60 * options.minutes
    results = {"checks": {}, **run.results_so_far(options.out, options.torch_python)}
    names = [name for name in CHECKS if options.only in name]
    models = [model for model in TIMED if options.only in model]

    waiting = [name for name in names if not _has_passed(results, name)]
    check(results, waiting, deadline, options.out)
    _time_training(results, models, options.torch_python, deadline, options.out)

    missing = [name for name in names if not _has_passed(results, name)]
    missing += [model for model in models if not tables.is_complete(results, model, "training")]
    print(f"\n{tables.full_table(results)}\n" if results["models"] else "")
    print(f"The results are in {options.out}.")
    if missing:
        sys.exit(
            f"These parts failed or were not reached: {', '.join(missing)}. The same command "
            "tries them again."
        )


if __name__ == "__main__":
    main()
