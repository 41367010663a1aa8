"""Arithmetic that stays finite at zero without moving ordinary results.

No guard here adds an epsilon. Each replaces only values under `floor`, which is 1e-30 in float32.
"""

import jax
import jax.numpy as jnp

from sr_jax.types import Array


def floor(x: Array) -> float:
    """The least value that is divided by: its reciprocal leaves a factor of 1e8 for gradients."""
    return float(jnp.finfo(x.dtype).tiny) * 1e8


def widen(x: Array) -> Array:
    """`x` in float32, or as it is if that is wider."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


@jax.custom_jvp
def safe_divide(x: Array, y: Array) -> Array:
    """x / y for y >= 0, and 0 where y is 0. The derivative never squares y, which could underflow."""
    empty = y < floor(y)
    return jnp.where(empty, 0, x / jnp.where(empty, 1, y))


@safe_divide.defjvp
def _safe_divide_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (x, y), (dx, dy) = primals, tangents
    quotient = safe_divide(x, y)
    return quotient, (dx - quotient * dy) * safe_divide(jnp.ones_like(y), y)


def safe_log(x: Array) -> Array:
    """log x for x >= 0, never below log `floor`."""
    return jnp.log(jnp.maximum(x, floor(x)))


def length(x: Array, axis: int = -1) -> Array:
    """The Euclidean length along `axis`, which is kept with size 1. Its gradient at 0 is 0."""
    squared = jnp.sum(jnp.square(x), axis, keepdims=True)
    empty = squared < floor(squared)
    return jnp.where(empty, 0, jnp.sqrt(jnp.where(empty, 1, squared)))


def squash(s: Array, axis: int = -1) -> Array:
    """s |s| / (1 + |s|²) along `axis`: the same direction, with a length in [0, 1)."""
    norm = length(s, axis)
    return s * (norm / (1 + jnp.square(norm)))


def squashed_length(s: Array, axis: int = -1) -> Array:
    """|squash(s)| = |s|² / (1 + |s|²), without `axis`. Squaring the squashed pose would underflow sooner."""
    squared = jnp.sum(jnp.square(s), axis)
    return squared / (1 + squared)
