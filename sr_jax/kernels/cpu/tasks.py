"""Cuts a convolution's output into tasks: a range of its pixels, by a group of its channels.

A group's weights stay in the cache for the whole range. Each range needs its own sum of the
weights' gradient, so there are only as many ranges as it takes to give every part the same number
of tasks.
"""

import math
from typing import NamedTuple

from sr_jax.kernels.cpu.kernel import parts_for, share
from sr_jax.kernels.cpu.vectors import LANES, inlined

GROUP = 64 // LANES  # In vectors.


class Tasks(NamedTuple):
    """How many parts and ranges there are, and how many vectors of channels a group has."""

    parts: int
    ranges: int
    group: int

    @classmethod
    def of(cls, work: int, pieces: int, channels: int) -> "Tasks":
        """Plans `work` operations on vectors, for so many vectors of `channels`.

        The pixels come in `pieces` that a range cannot cut.
        """
        groups = -(-channels // GROUP)
        parts = parts_for(work, pieces * groups)
        ranges = min(parts // math.gcd(parts, groups), pieces)
        return cls(parts, ranges, min(channels, GROUP))


@inlined
def tasks_of(part: int, parts: int, ranges: int, channels: int) -> range:
    """The numbers of one part's tasks."""
    return range(*share(ranges * -(-channels // GROUP), part, parts))


@inlined
def task_at(task: int, ranges: int, pieces: int, channels: int) -> tuple[int, int, int, slice]:
    """A task's range: its number, its start and stop among the `pieces`, and its channels."""
    number, group = divmod(task, -(-channels // GROUP))
    start, stop = share(pieces, number, ranges)
    return number, start, stop, slice(group * GROUP, (group + 1) * GROUP)
