"""Dynamic routing: each iteration is a score and a gather, forward and backward.

They share one pull-back.
"""

import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from sr_jax.kernels.passes import skeleton
from sr_jax.kernels.passes.skeleton import (
    Backend,
    Child,
    Fold,
    Layer,
    Operands,
    Pull,
    Score,
    Tiles,
    add_up,
)
from sr_jax.numerics import squash
from sr_jax.types import Array

# One pull-back takes this many terms, because it keeps a tile in registers for each.
_MOST_TERMS = 4

_SUM = Fold("sum", (), 1, lambda *_: ((), ()), lambda _, votes, __, sums: (sums[0] + votes,))
_COEFFICIENTS = Score(
    "dr", skeleton.agreement, lambda child, logits: (child.axis.softmax(logits), None)
)


class _Iteration(NamedTuple):
    before: Array  # The previous iteration's Σ_i c v.
    poses: Array  # The sum of the parents' poses so far. The logits are v · poses.
    coefficients: Array


def sums(backend: Backend, layer: Layer, iterations: int) -> Array:
    """The sums before the last squash [B, M, D]."""
    return backend.unpack_state(_sums(backend, iterations, layer))


def _gather(backend: Backend, packed: Layer, *pairs: Array) -> Array:
    """Σ_i w v for pairs w, or without them Σ_i v."""
    fold = skeleton.WEIGHTED_SUM if pairs else _SUM
    _, (shares,) = backend.gather(packed, fold, Operands(pairs))
    return shares.sum(0)


def _forward(
    backend: Backend, iterations: int, layer: Layer
) -> tuple[Array, tuple[Layer, list[_Iteration]]]:
    packed = backend.pack(layer)
    history = []
    total = _gather(backend, packed) / backend.parents  # The first softmax is of zeros.
    poses = jnp.zeros_like(total)
    for _ in range(iterations - 1):
        poses += squash(total, 1)
        coefficients, _ = backend.score(packed, _COEFFICIENTS, Operands(entries=(poses,)))
        history.append(_Iteration(total, poses, coefficients))
        total = _gather(backend, packed, coefficients)
    return total, (packed, history)


def _through_softmax(child: Child, d_coefficients: Array) -> tuple[Array, None]:
    (c,) = child.pairs
    return c * (d_coefficients - child.axis.sum(c * d_coefficients)), None


def _votes_gradient(pairs: Tiles, _: Array, entries: Tiles) -> Array:
    """Σ pairs · entries.

    An entry without pairs is the first iteration's, whose coefficients are constant.
    """
    return add_up([*map(operator.mul, pairs, entries), *entries[len(pairs) :]])


def _backward(
    backend: Backend, _iterations: int, saved: tuple[Layer, list[_Iteration]], d_total: Array
) -> tuple[Layer]:
    packed, history = saved
    d_poses = jnp.zeros_like(d_total)
    pairs = []
    entries = []
    for before, poses, coefficients in reversed(history):
        operands = Operands((coefficients,), entries=(d_total,))
        score = Score("dr_gradient", skeleton.agreement, _through_softmax)
        d_logits, _ = backend.score(packed, score, operands)
        pairs += [coefficients, d_logits]
        entries += [d_total, poses]
        d_poses += _gather(backend, packed, d_logits)
        _, through_squash = jax.vjp(lambda s: squash(s, 1), before)
        (d_total,) = through_squash(d_poses)

    pull = Pull("dr", lambda child: child.pairs, _votes_gradient)
    gradients = []
    for first in range(0, max(len(pairs), 1), _MOST_TERMS):
        these = slice(first, first + _MOST_TERMS)
        # The first iteration's term has no pairs, and only the first pull-back takes it.
        uniform = () if first else (d_total / backend.parents,)
        operands = Operands(tuple(pairs[these]), entries=(*entries[these], *uniform))
        gradients.append(backend.pull_back(packed, pull, operands))
    return (add_up(gradients),)


_sums = skeleton.differentiable(_forward, _backward, static=2)
