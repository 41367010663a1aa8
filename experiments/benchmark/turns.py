"""Times training processes from outside.

They take turns, so that a drift in the machine's speed affects all alike.

A process prints `epoch of N steps` again and again. It is paused after each such line, and its next
turn is timed from the moment that it may go on until the next line. So everything that it does
counts, and it measures nothing itself.
"""

import contextlib
import os
import re
import select
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple


class Job(NamedTuple):
    """A command, and the variables to add to its environment."""

    command: list[str]
    environment: dict[str, str]


class Process:
    """A job that runs. `failure` says why it has stopped, if it has."""

    def __init__(self, job: Job, folder: Path) -> None:
        self.failure: str | None = None
        self._log = folder / "log"
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                job.command,
                env={**os.environ, "TMPDIR": str(folder), **job.environment},
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                start_new_session=True,
            )

    def take_turn(self, deadline: float | None) -> float | None:
        """Lets it run until its next line, and returns its seconds for a step.

        Returns None if it has failed.
        """
        started = time.monotonic()
        self._signal(signal.SIGCONT)
        while not self.failure:
            seconds_left = None if deadline is None else max(deadline - time.monotonic(), 0)
            readable, _, _ = select.select([self._process.stdout], [], [], seconds_left)
            if not readable:
                self.failure = "the time was up"
                break
            line = self._process.stdout.readline()
            if not line:
                self.failure = self._last_logged_line() or "it ended early"
            elif match := re.fullmatch(rb"epoch of (\d+) steps\n", line):
                self._signal(signal.SIGSTOP)
                return (time.monotonic() - started) / int(match[1])
        return None

    def end(self) -> float:
        """Ends it and all that it started, and returns its peak resident memory in MB."""
        self._signal(signal.SIGKILL)
        _, self._process.returncode, usage = os.wait4(self._process.pid, 0)
        self._process.stdout.close()
        # macOS counts in bytes, and Linux in units of 1024 bytes.
        units_in_mb = 1e6 if sys.platform == "darwin" else 1e6 / 1024
        return usage.ru_maxrss / units_in_mb

    def _last_logged_line(self) -> str:
        return self._log.read_text(errors="replace").strip().rpartition("\n")[2]

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)


@contextlib.contextmanager
def _running(job: Job, result: dict[str, Any]) -> Iterator[Process]:
    with tempfile.TemporaryDirectory() as folder:
        process = Process(job, Path(folder))
        try:
            yield process
        finally:
            result["peak_mb"] = process.end()


def measure(
    jobs: Mapping[str, Job], rounds: int, deadline: float | None = None
) -> dict[str, dict[str, Any]]:
    """For each job: `step_ms`, the median of its `turns_ms`; and `peak_mb`.

    The first turn of each job compiles, and does not count. A job that has no timed turn has
    `failed` instead. `deadline` is a value of `time.monotonic`.
    """
    results: dict[str, dict[str, Any]] = {name: {"turns_ms": []} for name in jobs}
    with contextlib.ExitStack() as stack:
        processes = {}
        for name, job in jobs.items():
            processes[name] = stack.enter_context(_running(job, results[name]))
            processes[name].take_turn(deadline)
        for _ in range(rounds):
            for name, process in processes.items():
                if seconds := process.take_turn(deadline):
                    results[name]["turns_ms"].append(round(1000 * seconds, 3))
    return {name: _summary(result, processes[name].failure) for name, result in results.items()}


def _summary(result: dict[str, Any], failure: str | None) -> dict[str, Any]:
    if not result["turns_ms"]:
        return {"failed": failure}
    return {"step_ms": statistics.median(result["turns_ms"]), **result}
