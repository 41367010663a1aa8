"""What the two sides of the benchmark share. It needs neither JAX nor PyTorch."""

import json
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

BIM_IMAGES, BIM_STEPS = 16, 10


Figures = Iterator[dict[str, Any]]
"""What a task yields: one set of figures each time that it has the machine to itself."""


def milliseconds(call: Callable[[], object], seconds: float = 0.0) -> float:
    """The median time of `call`, which must wait for its result. It is repeated until `seconds` have passed."""
    times: list[float] = []
    while not times or sum(times) < seconds:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times)


def compile_seconds(call: Callable[[], object]) -> float:
    """What the first call takes beyond the second."""
    return max(milliseconds(call) - milliseconds(call), 0) / 1000


def rounds(calls: dict[str, Callable[[], object]]) -> Figures:
    """The milliseconds of each call, again and again. They must have been compiled."""
    while True:
        yield {name: milliseconds(call, 0.5) for name, call in calls.items()}


def host_peak_mb() -> float:
    """The most memory that this process has held, its libraries included."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def serve(tasks: dict[str, Callable[..., Figures]]) -> None:
    """Starts the task that the command line names, and answers each line of input with its next figures, as JSON."""
    task, answers = tasks[sys.argv[1]](**json.loads(sys.argv[2])), sys.stdout
    sys.stdout = sys.stderr
    for _ in sys.stdin:
        print(json.dumps(next(task, {})), file=answers, flush=True)
