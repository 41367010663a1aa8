"""The sums that `route_votes` gives to a routing's equations, each with its own gradient.

Both are partial sums of w[i,j] s[j,h] f[i,j,h], where f is the vote v, or with a centre, (v −
centre)². So the gradient of each sum's factor is the other sum. Outside this file the examples are
the last axis, as in `route_votes`.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from sr_jax.kernels import xla_routing
from sr_jax.kernels.cpu.layout import as_vectors, from_vectors, lanes_to_rows, rows_to_lanes
from sr_jax.kernels.cpu.operation import Arrays, Operation
from sr_jax.kernels.cpu.votes import VoteInputs, as_rows, from_rows
from sr_jax.kernels.cpu.votes_gradient import Term, pull_back
from sr_jax.kernels.cpu.votes_sweep import sweep
from sr_jax.numerics import transpose_poses, weighted_square
from sr_jax.types import Array, PyTree


@dataclasses.dataclass(frozen=True)
class SumOfVotes(Operation):
    """Σ factor · f.

    The inputs are the weights, pose [b, N, C], offsets [N, D] or None, the factor, and a centre
    [1, M, D, b] or None.

    Attributes:
      over_children: the factor is [N, M, 1, b] and the sum [1, M, D, b]. Over the entries, it is
        the other way round.
      as_matrices: the weights are [N, M, P, P], and not [N, M, D, C].
    """

    over_children: bool
    as_matrices: bool

    def in_xla(
        self, weights: Array, pose: Array, offsets: Any, factor: Array, centre: Any
    ) -> Array:
        votes = xla_routing.votes(weights, pose, offsets, self.as_matrices, None)
        terms = factor * votes if centre is None else weighted_square(factor, votes, centre)
        return terms.sum(0 if self.over_children else 2, keepdims=True)

    def forward(
        self,
        has_backward: bool,
        weights: Array,
        pose: Array,
        offsets: Any,
        factor: Array,
        centre: Any,
    ) -> PyTree:
        layer = self._layer(weights, pose, offsets)
        centre = _state(centre)
        if not self.over_children:
            return _from_pairs(_over_entries(layer, _state(factor), centre), len(pose)), None
        total, first = _over_children(layer, _pairs(factor), centre)
        return _from_state(total, len(pose)), first

    def backward(
        self, wanted: Sequence[bool], inputs: Arrays, first: Any, cotangent: Array
    ) -> Arrays:
        weights, pose, offsets, factor, centre = inputs
        layer = self._layer(weights, pose, offsets)
        centre = _state(centre)
        d_factor = None
        if self.over_children:
            pairs = _pairs(factor)
            state = _state(cotangent)
            if wanted[3]:
                d_factor = _from_pairs(_over_entries(layer, state, centre), len(pose))
        else:
            pairs = _pairs(cotangent)
            state = _state(factor)
            d_state, first = _over_children(layer, pairs, centre)
            d_factor = _from_state(d_state, len(pose))
        if centre is None:
            term = Term(pairs, state)
        else:
            term = Term(pairs, jnp.zeros_like(state), 2 * state, centre)
        d_pose, d_weights = pull_back(layer, [term], wanted[0])
        d_weights = from_rows(d_weights, layer.parents, self.as_matrices)
        d_centre = None if centre is None else _from_state(-2 * state * first, len(pose))
        d_pose = lanes_to_rows(d_pose, len(pose)).reshape(pose.shape)
        return d_weights, d_pose, None, d_factor, d_centre

    def _layer(self, weights: Array, pose: Array, offsets: Any) -> VoteInputs:
        rows = as_rows(weights, self.as_matrices)
        if self.as_matrices and offsets is not None:
            offsets = transpose_poses(offsets)
        lanes = rows_to_lanes(pose.reshape(*pose.shape[:2], -1, rows.shape[2]))
        return VoteInputs(lanes, rows, weights.shape[1], offsets)


def _over_children(layer: VoteInputs, pairs: Array, centre: Any) -> tuple[Array, Any]:
    """Σ_i w f, and with a centre, Σ_i w (v − centre)."""
    if centre is None:
        return sweep(layer, ["first"], given=pairs).first, None
    found = sweep(layer, ["first", "second"], given=pairs, origin=centre)
    return found.second, found.first


def _over_entries(layer: VoteInputs, state: Array, centre: Any) -> Array:
    score = {"linear": state} if centre is None else {"quadratic": state, "centre": centre}
    return sweep(layer, ["pairs"], **score).pairs


def _pairs(x: Array) -> Array:
    return jnp.moveaxis(as_vectors(x[:, :, 0]), 2, 0)


def _state(x: Any) -> Any:
    return None if x is None else jnp.moveaxis(as_vectors(x[0]), 2, 0)


def _from_pairs(x: Array, examples: int) -> Array:
    return from_vectors(jnp.moveaxis(x, 0, 2), examples)[:, :, None]


def _from_state(x: Array, examples: int) -> Array:
    return from_vectors(jnp.moveaxis(x, 0, 2), examples)[None]
