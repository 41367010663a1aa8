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
    *(
        f"kernels {head} {arithmetic}"
        for arithmetic in ("bfloat16", "highest")
        for head in ROUTINGS
    ),
)
"""The arguments of gpu_parts.py, the most valuable first."""
TIMED = ("SR-2", "SR-1", "DR-1", "EM-1", "DR-2", "EM-2", "AvgPool")
MOST_AT_ONCE = 6


class Checks:
    """Runs parts of gpu_parts.py.

    Each has at most half of all the time, so one that hangs leaves some to the rest.
    """

    def __init__(self, size: str, deadline: float) -> None:
        self._size, self._deadline, self._limit = size, deadline, (deadline - time.monotonic()) / 2
        self._running: set[int] = set()

    def run(self, name: str) -> dict[str, Any]:
        """What the part reports and its `seconds`, or why it `failed`."""
        started = time.monotonic()
        if started >= self._deadline:
            return {"failed": "the time was up"}
        with tempfile.TemporaryDirectory() as folder:
            # Trials that share the card with other parts must not be remembered, so each part has
            # an empty cache.
            environment = {
                **os.environ,
                **run.JAX_ENVIRONMENT,
                "XDG_CACHE_HOME": folder,
                "TMPDIR": folder,
            }
            command = [sys.executable, str(run.HERE / "gpu_parts.py"), self._size, *name.split()]
            pipes = {
                "stdout": subprocess.PIPE,
                "stderr": subprocess.PIPE,
                "text": True,
                "errors": "replace",
            }
            with subprocess.Popen(
                command, env=environment, start_new_session=True, **pipes
            ) as process:
                self._running.add(process.pid)
                try:
                    printed, log = process.communicate(
                        timeout=min(self._limit, self._deadline - started)
                    )
                except subprocess.TimeoutExpired:
                    os.killpg(process.pid, signal.SIGKILL)
                    return {"failed": "the time was up", "log": process.communicate()[1][-4000:]}
                finally:
                    self._running.discard(process.pid)
        if process.returncode:
            last_line = log.strip().rpartition("\n")[2]
            return {"failed": f"exit code {process.returncode}: {last_line}", "log": log[-4000:]}
        return {
            **json.loads(printed.splitlines()[-1]),
            "seconds": round(time.monotonic() - started, 1),
        }

    def stop(self) -> None:
        """Ends the parts that run, and lets no other start."""
        self._deadline = 0
        for pid in list(self._running):
            os.killpg(pid, signal.SIGKILL)


def check(results: dict[str, Any], names: list[str], deadline: float, out: Path) -> None:
    """Most of a check's time goes to compiling, so several run at once.

    Only one process can hold a TPU.
    """
    platform = results["machine"]["platform"]
    checks = Checks("small" if platform == "cpu" else "full", deadline)
    at_once = 1 if platform == "tpu" else min(os.cpu_count() or 1, MOST_AT_ONCE)
    with ThreadPoolExecutor(at_once) as pool:
        try:
            futures = {pool.submit(checks.run, name): name for name in names}
            for future in as_completed(futures):
                result = results["checks"][futures[future]] = future.result()
                print(f"{futures[future]}: {_verdict(result)}", flush=True)
                run.store(results, out)
        finally:
            checks.stop()


def _verdict(result: dict[str, Any]) -> str:
    if "failed" in result:
        return f"FAILED, {result['failed']}"
    return (
        f"skipped, because {result['skipped']}"
        if "skipped" in result
        else f"passed in {result['seconds']:.0f} s"
    )


def main() -> None:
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
    options = parser.parse_args()
    if options.pack or options.pack_all:
        print(f"{packed.FOLDER} now holds: {', '.join(packed.pack(options.pack_all))}.")
        return
    run.exit_on_sigterm()
    deadline = time.monotonic() + 60 * options.minutes
    results = {"checks": {}, **run.results_so_far(options.out, options.torch_python)}
    names, models = ([name for name in group if options.only in name] for group in (CHECKS, TIMED))

    def has_passed(name: str) -> bool:
        return name in results["checks"] and "failed" not in results["checks"][name]

    check(results, [name for name in names if not has_passed(name)], deadline, options.out)
    steps = 1 if results["machine"]["platform"] == "cpu" else None
    for model in models:
        if not tables.is_complete(results, model, "training") and time.monotonic() < deadline:
            found = run.measure(
                model, "training", results["machine"], options.torch_python, steps, deadline
            )
            results["models"][model] = {"training": found}
            print(f"{model}: {results['models'][model]}", flush=True)
            run.store(results, options.out)

    missing = [name for name in names if not has_passed(name)]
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
