"""EM routing. An iteration is one sweep over the votes, forward and backward.

A variance can be as small as 1e-12, so it is summed about a running mean. `passes/em.py` has the
reason for keeping Σ w (v − mu), and the equations of one parent, which are used here too.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sr_jax.kernels import xla_routing
from sr_jax.kernels.cpu.layout import lanes_to_rows, rows_to_lanes
from sr_jax.kernels.cpu.operation import Arrays, Operation
from sr_jax.kernels.cpu.votes import VoteInputs, as_rows, from_rows
from sr_jax.kernels.cpu.votes_gradient import Term, pull_back
from sr_jax.kernels.cpu.votes_sweep import Sums, sweep
from sr_jax.kernels.passes.em import Gaussians, Moments, gaussians
from sr_jax.kernels.passes.skeleton import add_up
from sr_jax.numerics import EM_TINY, transpose_poses
from sr_jax.types import Array, Capsules, PyTree

_MOMENTS = ["mass", "mean", "first", "second"]


class _Iteration(NamedTuple):
    assignments: Any  # r, or None in the first iteration, where it is 1.
    moments: Moments
    mu: Array
    sharpness: Array


def _merged(found: Sums) -> tuple[Moments, Array]:
    """The moments about mu, and mu, from each part's moments about its own mean."""
    parts = list(zip(found.mass[:, :, :, None], found.mean, found.first, found.second, strict=True))
    total = add_up([mass for mass, _, _, _ in parts])
    mu = add_up([mass * mean + first for mass, mean, first, _ in parts]) / (total + EM_TINY)
    shares = []
    for mass, mean, first, second in parts:
        shift = mean - mu
        shares.append(
            Moments(mass, first + mass * shift, second + shift * (2 * first + mass * shift))
        )
    return add_up(shares), mu


def _gaussians(t: int, mu: Array, betas: tuple[Array, Array], moments: Moments) -> Gaussians:
    """`gaussians` for each block of examples. What a parent has only one of is [R, M, 1]."""
    by_parent = betas[0][:, None, None], betas[1][:, None, None]
    return jax.vmap(lambda mu, moments: gaussians(t, mu, by_parent, moments))(mu, moments)


@dataclasses.dataclass(frozen=True)
class EMRouting(Operation):
    """W [N, M, P, P], two betas [M], offsets [N, P²] or None, a batch -> mu and the logit of a'."""

    iterations: int

    def in_xla(
        self, weights: Array, beta_u: Array, beta_a: Array, offsets: Any, *children: Array
    ) -> PyTree:
        return xla_routing.em_routing(
            "fast", weights, beta_u, beta_a, offsets, Capsules(*children), self.iterations, None
        )

    def forward(self, has_backward: bool, *inputs: Any) -> PyTree:
        weights, beta_u, beta_a, offsets, pose, activation = inputs
        matrices = pose.reshape(*pose.shape[:2], *weights.shape[2:])
        lanes = rows_to_lanes(matrices), rows_to_lanes(activation)
        layer = _layer(weights, offsets, *lanes)
        history: list[_Iteration] = []
        found = sweep(layer, _MOMENTS)
        for t in range(1, self.iterations + 1):
            moments, mu = _merged(found)
            _, logit, sharpness, prior = _gaussians(t, mu, (beta_u, beta_a), moments)
            history.append(_Iteration(found.pairs, moments, mu, sharpness))
            if t < self.iterations:
                score = {"bias": prior[:, :, 0], "quadratic": -sharpness, "centre": mu}
                gives = [*_MOMENTS, "pairs"] if has_backward else _MOMENTS
                found = sweep(layer, gives, normalises=True, **score)
        outputs = (
            transpose_poses(lanes_to_rows(mu, len(pose))),
            lanes_to_rows(logit[:, :, 0], len(pose)),
        )
        return outputs, (lanes, history)

    def backward(
        self, wanted: Sequence[bool], inputs: Arrays, saved: PyTree, cotangents: PyTree
    ) -> Arrays:
        weights, beta_u, beta_a, offsets, pose, _ = inputs
        lanes, history = saved
        layer = _layer(weights, offsets, *lanes)
        d_mu = rows_to_lanes(transpose_poses(cotangents[0]))
        d_logit = rows_to_lanes(cotangents[1][:, :, None])
        d_gaussians = Gaussians(d_mu, d_logit, jnp.zeros_like(d_mu), jnp.zeros_like(d_logit))
        terms = []
        d_betas = []
        d_activations = []
        for t in range(self.iterations, 0, -1):
            assignments, moments, mu, _ = history[t - 1]
            of_this_iteration = functools.partial(_gaussians, t, mu)
            _, through_gaussians = jax.vjp(of_this_iteration, (beta_u, beta_a), moments)
            d_beta, d_moments = through_gaussians(d_gaussians)
            d_betas.append(d_beta)
            terms.append(
                Term(assignments, d_moments.first, 2 * d_moments.second, mu, is_scaled=True)
            )

            # This score is the gradient of w. After the first iteration, it goes on through the E
            # step before.
            score = {
                "bias": d_moments.mass[:, :, 0],
                "linear": d_moments.first,
                "quadratic": d_moments.second,
            }
            if t == 1:
                found = sweep(layer, ["d_activation"], centre=mu, **score)
            else:
                _, _, mu_before, sharpness = history[t - 2]
                gives = ["pairs", "d_activation", "mass", "first", "second"]
                found = sweep(
                    layer, gives, centre=mu, coefficients=assignments, origin=mu_before, **score
                )
                terms.append(Term(found.pairs, jnp.zeros_like(mu), -2 * sharpness, mu_before))
                d_mu = 2 * sharpness * found.first
                d_prior = found.mass[:, :, None]
                d_gaussians = Gaussians(d_mu, jnp.zeros_like(d_logit), -found.second, d_prior)
            d_activations.append(found.d_activation)

        d_pose, d_weights = pull_back(layer, terms, wanted[0])
        d_beta_u, d_beta_a = map(sum, zip(*d_betas, strict=True))
        d_pose = lanes_to_rows(d_pose, len(pose)).reshape(pose.shape)
        d_activation = lanes_to_rows(jnp.asarray(sum(d_activations)), len(pose))
        d_weights = from_rows(d_weights, layer.parents, True)
        return d_weights, d_beta_u, d_beta_a, None, d_pose, d_activation


def _layer(weights: Array, offsets: Any, pose: Array, activation: Array) -> VoteInputs:
    offsets = None if offsets is None else transpose_poses(offsets)
    return VoteInputs(pose, as_rows(weights, True), weights.shape[1], offsets, activation)
