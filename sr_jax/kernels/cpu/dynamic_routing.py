"""Dynamic routing, with one sweep over the votes for each iteration, forward and backward.

The logits are linear in the parents' poses, so iteration t needs only p_t, the sum of the poses
before it:

    c_t = softmax_j(v · p_t);   s_t = Σ_i c_t v;   p_{t+1} = p_t + squash(s_t)
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from sr_jax.kernels import xla_routing
from sr_jax.kernels.cpu.layout import lanes_to_rows, rows_to_lanes
from sr_jax.kernels.cpu.operation import Arrays, Operation
from sr_jax.kernels.cpu.votes import VoteInputs, as_rows, from_rows
from sr_jax.kernels.cpu.votes_gradient import Term, pull_back
from sr_jax.kernels.cpu.votes_sweep import sweep
from sr_jax.numerics import squash
from sr_jax.types import Array, PyTree

_squash = functools.partial(squash, axis=2)


@dataclasses.dataclass(frozen=True)
class DynamicRouting(Operation):
    """W [N, M, D, C] and pose [B, N, C] -> the sums before the last squash [B, M, D]."""

    iterations: int

    def in_xla(self, weights: Array, pose: Array) -> Array:
        return xla_routing.dynamic_routing("fast", weights, pose, self.iterations, None)

    def forward(self, has_backward: bool, weights: Array, pose: Array) -> PyTree:
        layer = VoteInputs(
            rows_to_lanes(pose[:, :, None]), as_rows(weights, False), weights.shape[1]
        )
        sums = sweep(layer, ["first"]).first / layer.parents  # The first softmax is of zeros.
        poses = jnp.zeros_like(sums)
        history = []
        for _ in range(self.iterations - 1):
            poses += _squash(sums)
            gives = ["pairs", "first"] if has_backward else ["first"]
            found = sweep(layer, gives, normalises=True, linear=poses)
            history.append((sums, poses, found.pairs))
            sums = found.first
        return lanes_to_rows(sums, len(pose)), (layer.pose, history)

    def backward(
        self, wanted: Sequence[bool], inputs: Arrays, saved: PyTree, cotangent: Array
    ) -> Arrays:
        """The votes' gradient is Σ_t (c_t ⊗ ds_t + dlogits_t ⊗ p_t).

        Its factors are found first.
        """
        weights, pose = inputs
        lanes, history = saved
        layer = VoteInputs(lanes, as_rows(weights, False), weights.shape[1])
        d_sums = rows_to_lanes(cotangent)
        d_poses = jnp.zeros_like(d_sums)
        terms = []
        for sums_before, poses, coefficients in reversed(history):
            found = sweep(layer, ["pairs", "first"], linear=d_sums, coefficients=coefficients)
            terms += [Term(coefficients, d_sums), Term(found.pairs, poses)]
            d_poses += found.first
            _, through_squash = jax.vjp(_squash, sums_before)
            (d_sums,) = through_squash(d_poses)
        terms.append(Term(None, d_sums / layer.parents))  # The first coefficients are constant.
        d_pose, d_weights = pull_back(layer, terms, wanted[0])
        d_pose = lanes_to_rows(d_pose, len(pose)).reshape(pose.shape)
        return from_rows(d_weights, layer.parents, False), d_pose
