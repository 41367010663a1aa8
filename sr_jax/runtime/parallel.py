"""Spreads work over devices and hosts."""

import collections
import contextlib
import contextvars
import dataclasses
import os
import pickle
import queue
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
import psutil
from jax.experimental import multihost_utils

from sr_jax.errors import Diverged, UserError
from sr_jax.numerics import to_unit
from sr_jax.runtime import accelerators, hosts
from sr_jax.types import PyTree

AXIS = "devices"
Device = Any
Devices = Sequence[Device] | None
"""Where to compute. None means every device."""
T = TypeVar("T")
R = TypeVar("R")


@dataclasses.dataclass(frozen=True)
class DeviceGroup:
    """The devices that work on one run, on one host or several."""

    devices: tuple[Device, ...]

    @classmethod
    def of(cls, devices: Devices = None) -> "DeviceGroup":
        """A group of `devices`; by default, of every device on every host."""
        accelerators.warn_if_unused()
        return cls(tuple(devices or jax.devices()))

    @property
    def local(self) -> list[Device]:
        """This host's devices."""
        return [device for device in self.devices if device.process_index == jax.process_index()]

    @property
    def is_leader(self) -> bool:
        """Whether this is the one host that reads and writes the run's folder."""
        return self.devices[0].process_index == jax.process_index()

    def require_divides(self, batch_size: int) -> None:
        """Refuses a batch that the devices cannot share equally."""
        count = len(self.devices)
        if batch_size % count:
            below = batch_size // count * count
            sizes = " or ".join(str(size) for size in (below, below + count) if size)
            raise UserError(
                f"train.batch_size={batch_size} cannot be shared between {count} devices. Use "
                f"{sizes}."
            )

    def pmap(self, function: Callable[..., Any], **options: Any) -> Any:
        """`jax.pmap` over the group, with the axis `AXIS`."""
        return jax.pmap(function, axis_name=AXIS, devices=self.devices, **options)

    def replicate(self, tree: PyTree) -> PyTree:
        """A copy of a NumPy tree on each local device, stacked as `pmap` takes it."""
        count = len(self.local)
        return self.scatter(jax.tree.map(lambda x: np.broadcast_to(x, (count, *np.shape(x))), tree))

    def scatter(self, tree: PyTree) -> PyTree:
        """Puts row i of each array on local device i."""
        mesh = jax.sharding.Mesh(np.array(self.local), (AXIS,))
        return jax.device_put(
            tree, jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(AXIS))
        )

    def local_rows(self, batch: np.ndarray) -> np.ndarray:
        """[B, ...] -> this host's part of a global batch, [local devices, B / devices, ...]."""
        rows = batch.reshape(len(self.devices), -1, *batch.shape[1:])
        return rows[[self.devices.index(device) for device in self.local]]

    def from_leader(self, function: Callable[[], T]) -> T:
        """Calls `function` on the leader, and gives every host its result, or raises its error on
        every host.
        """
        hosts.require_joined()
        if len(self.local) == len(self.devices):
            return function()
        message = b""
        if self.is_leader:
            try:
                message = pickle.dumps((function(), None))
            except (UserError, Diverged) as error:
                message = pickle.dumps((None, error))
        length = int(multihost_utils.broadcast_one_to_all(np.int32(len(message))))
        words = np.frombuffer(message.ljust(length + -length % 4, b"\0"), np.int32)
        # The bytes come from this program's own leader process, never from a file.
        result, failure = pickle.loads(
            np.asarray(multihost_utils.broadcast_one_to_all(words)).tobytes()
        )
        if failure:
            raise failure
        return result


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


def first_copy(tree: PyTree) -> PyTree:
    """The first device's copy of a replicated tree, as new NumPy arrays."""
    shards = jax.device_get(jax.tree.map(lambda x: x.addressable_shards[0].data, tree))
    return jax.tree.map(lambda shard, x: np.array(shard).reshape(x.shape[1:]), shards, tree)


def spread(work: Callable[[T, Device], R], items: Sequence[T], devices: Devices = None) -> list[R]:
    """`work(item, device)` for each item, in the items' order.

    Each item goes to the next device that is free.
    """
    accelerators.warn_if_unused()
    devices, context = (
        list(devices or jax.local_devices())[: len(items)],
        contextvars.copy_context(),
    )
    turns = DeviceTurns(devices)

    def on_a_device(item: T) -> R:
        with turns.next_free() as device:
            return context.copy().run(work, item, device)

    if len(devices) <= 1:
        return list(map(on_a_device, items))
    with futures.ThreadPoolExecutor(len(devices)) as pool:
        return list(pool.map(on_a_device, items))


def prefetched(
    work: Callable[[T], R], items: Iterable[T], threads: int
) -> Generator[R, None, None]:
    """`work(item)` for each item, in order.

    Each of the `threads` works at most two items ahead of the caller.
    """
    pool, pending = futures.ThreadPoolExecutor(threads), collections.deque[futures.Future[R]]()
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
    """Applies `function(shared, *batch)` to all rows of `arrays`, in batches of `size`, and returns
    NumPy arrays.

    The last batch is padded with repeats, whose outputs are dropped. So only one shape is compiled,
    and the number of devices changes nothing. uint8 arrays reach `function` as floats in [0, 1].
    `on_rows` is told how many rows each batch has done. With `small`, the last rows go in one or
    two batches of that size, if they fit.
    """
    rows, copies = len(arrays[0]), {}
    batches = [(start, size) for start in range(0, rows, size)]
    if small and small < size and 0 < rows % size <= 2 * small:
        batches[-1:] = [(start, small) for start in range(batches[-1][0], rows, small)]

    def one(place: tuple[int, int], device: Device) -> PyTree:
        start, count = place
        if device not in copies:
            copies[device] = jax.device_put(shared, device)
        chosen = np.minimum(np.arange(start, start + count), rows - 1)
        batch = jax.device_put([to_unit(x[chosen]) for x in arrays], device)
        outputs = jax.tree.map(
            lambda y: np.asarray(y)[: rows - start], function(copies[device], *batch)
        )
        on_rows(min(count, rows - start))
        return outputs

    return jax.tree.map(lambda *parts: np.concatenate(parts), *spread(one, batches, devices))


def host_memory() -> int:
    """The bytes that this process may still take, within its container's limit."""
    free = int(psutil.virtual_memory().available)
    for file in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        if os.access(file, os.R_OK) and (limit := Path(file).read_text().strip()).isdigit():
            # The `shared` pages are of mapped files, and are freed on demand.
            held = psutil.Process().memory_info()
            free = min(free, int(limit) - (held.rss - held.shared))
    return free


def device_memory(device: Device) -> int:
    """The bytes that one device has for a run. Simulated CPU devices share the host's."""
    limit = (device.memory_stats() or {}).get("bytes_limit") if device.platform != "cpu" else None
    return int(limit or host_memory() // jax.local_device_count())
