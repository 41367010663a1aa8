"""Decides whether a computation gets the CPU's kernels."""

from typing import Any

import jax
import jax.numpy as jnp

from sr_jax.kernels import cpu_interface, platforms

CpuKernels = Any
"""The package `sr_jax.kernels.cpu`, or None."""


def cpu_kernels(*arrays: Any, dtype: Any = None) -> CpuKernels:
    """The package `cpu`, if its kernels can take these arrays, and otherwise None.

    Arrays that are None do not count. `dtype` is what products may round their operands to.
    """
    types = [jax.typeof(x) for x in arrays if x is not None]
    is_wide = dtype is None or jnp.dtype(dtype) == jnp.float32
    if platforms.platform() != "cpu" or not is_wide or not all(map(_suits_a_kernel, types)):
        return None
    if not cpu_interface.is_known():
        return None
    # Numba loads slowly, and an accelerator has no use for it.
    from sr_jax.kernels import cpu  # noqa: PLC0415

    return cpu


def _suits_a_kernel(array: Any) -> bool:
    """A kernel takes float32 of a known size.

    It cannot tell JAX how its results are spread over devices.
    """
    has_size = not any(map(jax.export.is_symbolic_dim, array.shape)) and array.size > 0
    is_spread = any(array.sharding.spec) or array.manual_axis_type.varying
    return array.dtype == jnp.float32 and has_size and not is_spread
