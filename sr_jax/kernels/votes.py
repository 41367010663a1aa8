"""Votes with the examples last, [N, M, D, b], and sums over one of their axes."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from sr_jax.kernels import platforms
from sr_jax.kernels.blocks import keep
from sr_jax.kernels.cpu_tiles import fold, multiply
from sr_jax.kernels.platforms import materialise, transposed
from sr_jax.numerics import product, transpose_poses
from sr_jax.types import Array

Term = Callable[..., Array]


def vector_votes(weights: Array, pose: Array, offsets: Array | None, dtype: Any) -> Array:
    """W [N, M, D, C], u [b, N, C] and offsets [N, D] -> W u + offsets."""
    n, m, d, c = weights.shape
    votes = product("nkc,ncb->nkb", weights.reshape(n, m * d, c), transposed(pose, (1, 2, 0)), dtype)
    return _stored(votes, (n, m, d, -1), offsets)


def matrix_votes(weights: Array, pose: Array, offsets: Array | None, dtype: Any) -> Array:
    """W [N, M, P, P], u [b, N, P²] and offsets [N, P²] -> (u @ W + offsets)ᵀ.

    The votes are transposed, because Wᵀ uᵀ is one matrix product for all parents and examples of a child.
    """
    n, m, p, _ = weights.shape
    columns = transposed(pose.reshape(-1, n, p, p), (1, 3, 2, 0)).reshape(n, p, -1)
    votes = product("nqk,nkr->nqr", transposed(weights, (0, 1, 3, 2)).reshape(n, m * p, p), columns, dtype)
    return _stored(votes, (n, m, p * p, -1), None if offsets is None else transpose_poses(offsets))


def _stored(votes: Array, shape: tuple[int, ...], offsets: Array | None) -> Array:
    """This stores the votes' gradient too. Otherwise XLA would compute it anew for each of its two products."""
    votes = materialise(materialise(votes).reshape(shape))
    return votes if offsets is None else materialise(votes + offsets[:, None, :, None])


def plain_sum(axis: int, *operands: Array, term: Term = multiply) -> Array:
    """Σ_axis term(*operands), with `axis` kept. `term` is an elementwise function of the operands alone."""
    return term(*operands).sum(axis, keepdims=True)


def fast_sum(axis: int, *operands: Array, term: Term = multiply) -> Array:
    """`plain_sum`, which on a CPU never stores the terms or their gradients. There it has only a reverse mode."""
    if not platforms.tuning().guide_fusion:
        return plain_sum(axis, *operands, term=term)
    return keep(_folded(axis, term, *operands))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _folded(axis: int, term: Term, *operands: Array) -> Array:
    return fold(axis, *operands, term=term)


def _forward(axis: int, term: Term, *operands: Array) -> tuple[Array, tuple[Array, ...]]:
    return fold(axis, *operands, term=term), operands


def _backward(_: int, term: Term, operands: tuple[Array, ...], d_sum: Array) -> tuple[Array, ...]:
    """An operand's gradient is itself a sum, over the axes along which that operand is broadcast."""
    shape = jnp.broadcast_shapes(*(x.shape for x in operands))

    def gradient(index: int, operand: Array) -> Array:
        def slope(*values: Array) -> Array:
            d_term, *inputs = jnp.broadcast_arrays(*values)
            return jax.vjp(term, *inputs)[1](d_term)[index]

        axes = [axis for axis, size in enumerate(shape) if operand.shape[axis] != size]
        if not axes:
            return slope(d_sum, *operands)
        return fold(axes[0], d_sum, *operands, term=slope).sum(axes[1:], keepdims=True)

    return tuple(gradient(index, operand) for index, operand in enumerate(operands))


_folded.defvjp(_forward, _backward)
