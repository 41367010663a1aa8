"""What a run records of the software and the devices that trained it."""

import importlib.metadata
import platform

import jax

from sr_jax import __version__
from sr_jax.runtime.devices import DeviceGroup
from sr_jax.types import Json

_PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


def environment_of(group: DeviceGroup) -> Json:
    """Versions and devices, for environment.json."""
    versions = {"sr_jax": __version__, "python": platform.python_version()}
    versions |= {name: importlib.metadata.version(name) for name in _PACKAGES}
    return {
        "versions": versions,
        "platform": group.devices[0].platform,
        "device_kind": group.devices[0].device_kind,
        "device_count": len(group.devices),
        "process_count": jax.process_count() if group.spans_hosts else 1,
    }
