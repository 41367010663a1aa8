"""The devices that train one run together, on one host or several."""

import dataclasses
import pickle
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from sr_jax.errors import Diverged, UserError
from sr_jax.runtime import accelerators, hosts
from sr_jax.types import PyTree

AXIS = "devices"
"""The name of `pmap`'s axis."""
Device = Any
Devices = Sequence[Device] | None
"""Where to compute. None means every device."""
T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class DeviceGroup:
    """The devices that work on one run."""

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
    def spans_hosts(self) -> bool:
        """Whether some of the devices are another host's."""
        return len(self.local) < len(self.devices)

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
        stacked = jax.tree.map(lambda x: np.broadcast_to(x, (count, *np.shape(x))), tree)
        return self.scatter(stacked)

    def scatter(self, tree: PyTree) -> PyTree:
        """Puts row i of each array on local device i."""
        mesh = jax.sharding.Mesh(np.array(self.local), (AXIS,))
        return jax.device_put(tree, jax.NamedSharding(mesh, jax.P(AXIS)))

    def local_rows(self, batch: np.ndarray) -> np.ndarray:
        """[B, ...] -> this host's part of a global batch, [local devices, B / devices, ...]."""
        shares = batch.reshape(len(self.devices), -1, *batch.shape[1:])
        return shares[[self.devices.index(device) for device in self.local]]

    def from_leader(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls `function(*arguments)` on the leader alone.

        Every host gets its result, or its error.
        """
        hosts.require_joined()
        if not self.spans_hosts:
            return function(*arguments)
        message = b""
        if self.is_leader:
            try:
                message = pickle.dumps((function(*arguments), None))
            except (UserError, Diverged) as error:
                message = pickle.dumps((None, error))
        # The bytes come from this program's own leader process, never from a file.
        result, failure = pickle.loads(_broadcast(message))
        if failure:
            raise failure
        return result


def _broadcast(message: bytes) -> bytes:
    """The leader's bytes, on every host.

    JAX sends arrays, whose shape all hosts must know first.
    """
    length = int(multihost_utils.broadcast_one_to_all(np.int32(len(message))))
    padded = message.ljust(length + -length % 4, b"\0")
    words = multihost_utils.broadcast_one_to_all(np.frombuffer(padded, np.int32))
    return np.asarray(words).tobytes()


def first_copy(tree: PyTree) -> PyTree:
    """The first device's copy of a replicated tree, as new NumPy arrays."""
    shards = jax.device_get(jax.tree.map(lambda x: x.addressable_shards[0].data, tree))
    return jax.tree.map(lambda shard, x: np.array(shard).reshape(x.shape[1:]), shards, tree)


def on_one_device(function: Any, device: Device, **options: Any) -> Any:
    """`function`, which names the devices' axis, jitted for `device` alone.

    Unlike a `pmap`, this can be lowered from shapes when there are several processes.
    """
    mesh = jax.sharding.Mesh(np.array([device]), (AXIS,))
    whole = jax.P()
    mapped = jax.shard_map(function, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    return jax.jit(mapped, in_shardings=jax.NamedSharding(mesh, whole), **options)
