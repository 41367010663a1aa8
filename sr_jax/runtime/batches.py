"""Runs a function over many rows: in batches, on all local devices, and ahead of its caller."""

import collections
import contextlib
import contextvars
import queue
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent import futures
from typing import TypeVar

import jax
import numpy as np

from sr_jax.numerics import to_unit
from sr_jax.runtime import accelerators
from sr_jax.runtime.devices import Device, Devices
from sr_jax.types import PyTree

T = TypeVar("T")
R = TypeVar("R")


class DeviceTurns:
    """Lends devices to threads.

    A device that is listed twice can be lent to two threads at once.
    """

    def __init__(self, devices: Sequence[Device]) -> None:
        self._free: queue.SimpleQueue[Device] = queue.SimpleQueue()
        for device in devices:
            self._free.put(device)

    @contextlib.contextmanager
    def next_free(self) -> Iterator[Device]:
        """Waits for a device, which is this thread's default device until the block ends."""
        device = self._free.get()
        try:
            with jax.default_device(device):
                yield device
        finally:
            self._free.put(device)


def spread(work: Callable[[T, Device], R], items: Sequence[T], devices: Devices = None) -> list[R]:
    """`work(item, device)` for each item, in the items' order.

    Each item goes to the next device that is free.
    """
    accelerators.warn_if_unused()
    devices = list(devices or jax.local_devices())[: len(items)]
    turns = DeviceTurns(devices)
    # A new thread would lose the prefix of this one's messages.
    context = contextvars.copy_context()

    def on_a_device(item: T) -> R:
        with turns.next_free() as device:
            return context.copy().run(work, item, device)

    if len(devices) <= 1:
        return [on_a_device(item) for item in items]
    with futures.ThreadPoolExecutor(len(devices)) as pool:
        return list(pool.map(on_a_device, items))


def prefetched(
    work: Callable[[T], R], items: Iterable[T], threads: int
) -> Generator[R, None, None]:
    """`work(item)` for each item, in order.

    Each of the `threads` works at most two items ahead of the caller.
    """
    pool = futures.ThreadPoolExecutor(threads)
    pending: collections.deque[futures.Future[R]] = collections.deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def in_batches(
    function: Callable[..., PyTree],
    shared: PyTree,
    arrays: Sequence[np.ndarray],
    size: int,
    devices: Devices = None,
    on_rows: Callable[[int], object] = lambda rows: None,
    small: int | None = None,
) -> PyTree:
    """Applies `function(shared, *batch)` to all rows of `arrays`, and returns NumPy arrays.

    The last batch is padded with repeats, whose outputs are dropped. So only one shape is compiled,
    and the number of devices changes nothing.

    Args:
      function: gives arrays that have a row for each row of its batch.
      shared: is copied to each device once, as for a model's weights.
      arrays: all have the same number of rows. uint8 ones reach `function` as floats in [0, 1].
      size: of a batch.
      devices: by default, all local ones.
      on_rows: is told how many rows each batch has done.
      small: a second size of batch. The last rows go in one or two of those, if they fit.
    """
    rows = len(arrays[0])
    batches = [(start, size) for start in range(0, rows, size)]
    if small and small < size and 0 < rows % size <= 2 * small:
        last_start, _ = batches.pop()
        batches += [(start, small) for start in range(last_start, rows, small)]
    copies = {}

    def apply(place: tuple[int, int], device: Device) -> PyTree:
        start, count = place
        if device not in copies:
            copies[device] = jax.device_put(shared, device)
        chosen = np.minimum(np.arange(start, start + count), rows - 1)
        batch = jax.device_put([to_unit(x[chosen]) for x in arrays], device)
        outputs = function(copies[device], *batch)
        real_rows = min(count, rows - start)
        outputs = jax.tree.map(lambda y: np.asarray(y)[:real_rows], outputs)
        on_rows(real_rows)
        return outputs

    return jax.tree.map(lambda *parts: np.concatenate(parts), *spread(apply, batches, devices))
