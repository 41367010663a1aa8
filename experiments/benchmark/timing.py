"""What the two sides of the benchmark share. It needs neither JAX nor PyTorch."""

import json
import resource
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

BIM_IMAGES, BIM_STEPS = 16, 10


def timed(call: Callable[[], object], seconds: float = 3.0) -> tuple[float, float]:
    """(seconds that the first call took beyond a later one, median milliseconds of later calls).

    `call` must wait for its result. It is repeated for `seconds`, and at least three times unless one is longer.
    """

    def once() -> float:
        started = time.perf_counter()
        call()
        return time.perf_counter() - started

    first, times = once(), [once()]
    while sum(times) < seconds or (len(times) < 3 and times[0] < seconds):
        times.append(once())
    return max(first - statistics.median(times), 0), 1000 * statistics.median(times)


def host_peak_mb() -> float:
    """The most memory that this process has held, its libraries included."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def serve(tasks: dict[str, Callable[..., dict[str, Any]]]) -> None:
    """Does the task that the command line names, with its JSON arguments, and prints the result as JSON."""
    print(json.dumps(tasks[sys.argv[1]](**json.loads(sys.argv[2]))))
