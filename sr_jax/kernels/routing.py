"""Runs each routing in the form that its `implementation` selects on the current platform.

              CPU                               TPU               GPU
    fast      Numba's kernels, or else blocks   the whole batch   the whole batch
    pallas    the TPU's kernels, interpreted    Pallas kernels    Mosaic GPU, or the whole batch

This file chooses the CPU's kernels, and `xla_routing.py` has all the rest.
"""

from typing import Any

from sr_jax.kernels import xla_routing
from sr_jax.kernels.cpu_choice import CpuKernels, cpu_kernels
from sr_jax.types import Array, Capsules


def self_routing(
    implementation: str, w1: Array, w2: Array, b2: Array, dtype: Any, children: Capsules
) -> tuple[Array, Array]:
    """Σ_i w W1 u [B, M, D] and Σ_i w [B, M], for W1 [N, M, D, C], W2 [N, M, C] and b2 [N, M]."""
    cpu = _cpu_kernels(implementation, dtype, w1, w2, b2, *children)
    if cpu:
        return cpu.SelfRouting()(w1, w2, b2, *children)
    return xla_routing.self_routing(implementation, w1, w2, b2, dtype, children)


def self_routing_classes(implementation: str, w2: Array, b2: Array, children: Capsules) -> Array:
    """W2 [N, M, C], b2 [N, M] and a batch -> log a' [B, M]."""
    cpu = _cpu_kernels(implementation, None, w2, b2, *children)
    if cpu:
        return cpu.SelfRoutingClasses()(w2, b2, *children)
    return xla_routing.self_routing_classes(implementation, w2, b2, children)


def dynamic_routing(
    implementation: str, weights: Array, pose: Array, iterations: int, dtype: Any
) -> Array:
    """W [N, M, D, C] and pose [B, N, C] -> the sums before the last squash [B, M, D]."""
    cpu = _cpu_kernels(implementation, dtype, weights, pose)
    if cpu:
        return cpu.DynamicRouting(iterations)(weights, pose)
    return xla_routing.dynamic_routing(implementation, weights, pose, iterations, dtype)


def em_routing(
    implementation: str,
    transforms: Array,
    beta_u: Array,
    beta_a: Array,
    offsets: Array | None,
    children: Capsules,
    iterations: int,
    dtype: Any,
) -> tuple[Array, Array]:
    """mu and the logit of a', for W [N, M, P, P] and betas [M]. The votes gain offsets [N, P²]."""
    weights = transforms, beta_u, beta_a, offsets
    cpu = _cpu_kernels(implementation, dtype, *weights, *children)
    if cpu:
        return cpu.EMRouting(iterations)(*weights, *children)
    return xla_routing.em_routing(implementation, *weights, children, iterations, dtype)


def _cpu_kernels(implementation: str, dtype: Any, *arrays: Array | None) -> CpuKernels:
    return None if implementation == "pallas" else cpu_kernels(*arrays, dtype=dtype)
