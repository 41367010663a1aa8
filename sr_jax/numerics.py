"""Arithmetic that stays finite at zero without moving ordinary results.

No guard here adds an epsilon. Each replaces only values under `floor`, which is 1e-30 in float32.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sr_jax.types import Array

EM_TINY = 1e-12
"""What EM routing, by its definition, adds to a mass and to a variance."""


def floor(x: Array) -> float:
    """The least value that is divided by: its reciprocal leaves a factor of 1e8 for gradients."""
    return float(jnp.finfo(x.dtype).tiny) * 1e8


def widen(x: Array) -> Array:
    """`x` in float32, or as it is if that is wider."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


@jax.custom_jvp
def safe_divide(x: Array, y: Array) -> Array:
    """x / y for y >= 0, and 0 where y is 0.

    The derivative never squares y, which could underflow.
    """
    empty = y < floor(y)
    return jnp.where(empty, 0, x / jnp.where(empty, 1, y))


@safe_divide.defjvp
def _safe_divide_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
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
    """|squash(s)| = |s|² / (1 + |s|²), without `axis`.

    Squaring the squashed pose would underflow sooner.
    """
    squared = jnp.sum(jnp.square(s), axis)
    return squared / (1 + squared)


def product(subscripts: str, a: Array, b: Array, dtype: Any = None) -> Array:
    """`einsum` of operands rounded to `dtype`, summed and returned in their own type."""
    wide = jnp.result_type(a, b)
    if dtype is None or jnp.dtype(dtype) == wide:
        return jnp.einsum(subscripts, a, b)
    return jnp.einsum(subscripts, a.astype(dtype), b.astype(dtype), preferred_element_type=wide)


def weighted_square(weight: Array, x: Array, centre: Array) -> Array:
    """weight · (x − centre)², elementwise."""
    return weight * jnp.square(x - centre)


def as_linear_maps(transforms: Array) -> Array:
    """Matrices W [N, M, P, P] as block-diagonal linear maps [N, M, P², P²].

    The product of such a map with a flattened u is the flattened u @ W.
    """
    n, m, p, _ = transforms.shape
    diagonal = jnp.eye(p, dtype=bool).reshape(1, 1, p, 1, p, 1)
    return jnp.where(diagonal, transforms.swapaxes(2, 3).reshape(n, m, 1, p, 1, p), 0).reshape(
        n, m, p * p, p * p
    )


def transpose_poses(pose: Array) -> Array:
    """Transposes each of the flattened P×P matrices in [..., P²]."""
    side = math.isqrt(pose.shape[-1])
    return pose.reshape(*pose.shape[:-1], side, side).swapaxes(-1, -2).reshape(pose.shape)


def with_offsets(weights: Array, pose: Array, offsets: Array | None) -> tuple[Array, Array]:
    """W [N, M, D, C] and u [B, N, C], each with one more entry.

    Their product is then W u + offsets, where the offsets are [N, D].
    """
    if offsets is None:
        return weights, pose
    column = jnp.broadcast_to(offsets[:, None, :, None], (*weights.shape[:3], 1)).astype(
        weights.dtype
    )
    return jnp.concatenate([weights, column], axis=-1), jnp.concatenate(
        [pose, jnp.ones_like(pose[..., :1])], axis=-1
    )


def to_unit(pixels: Any) -> Any:
    """uint8 pixels as float32 in [0, 1]. Anything else stays as it is."""
    return pixels.astype(np.float32) / np.float32(255) if pixels.dtype == np.uint8 else pixels


def em_inverse_temperature(t: Any) -> Any:
    """λ_t = 0.01 (1 − 0.95^t), for iteration t of EM routing, from 1."""
    return 0.01 * (1 - 0.95**t)


def log_weighted_mean(log_c: Array, weights: Array) -> Array:
    """log(Σ_i a[i] c[i,j] / Σ_i a[i]), [M, B], from log c [N, M, B] and a [N, B].

    It is −log M where every a is 0.

    It is summed under a common factor, so it is exact where the mean itself would underflow.
    """
    a = weights[:, None]
    top = jax.lax.stop_gradient(
        jnp.max(jnp.where(a < floor(a), -jnp.inf, log_c + safe_log(a)), axis=0)
    )
    none_active = jnp.isneginf(top)
    top = jnp.where(none_active, 0, top)
    # Only a weight of 0 can reach the cap, which keeps 0 · exp(...) finite.
    mass = jnp.sum(a * jnp.exp(jnp.minimum(log_c - top[None], -math.log(floor(a)))), axis=0)
    return jnp.where(
        none_active, -math.log(log_c.shape[1]), top + safe_log(mass) - safe_log(a.sum(axis=0))
    )
