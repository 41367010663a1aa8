"""Inverted dot-product attention routing (Tsai, Srivastava, Goh and Salakhutdinov, 2020)."""

import math
from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp

from sr_jax.initializers import normal, uniform, zeros
from sr_jax.numerics import transpose_poses
from sr_jax.routing.base import Quick, Routing
from sr_jax.routing.voting import CHILD, ENTRY, PARENT, Sum, route_votes
from sr_jax.types import Array, Capsules


class InvertedAttentionRouting(Routing):
    """Parents compete for each child's attention.

    There are no activations. From c = 1/M, each iteration does

        u'[j] = LayerNorm(Σ_i c[i,j] v[i,j]);   c[i,j] = softmax_j(v[i,j] · u'[j] / sqrt(D))

    If the children's and the parents' poses have P² entries, they are matrices: v[i,j] = u[i] @
    W[i,j], and W is [N, M, P, P]. Otherwise v[i,j] = W[i,j] u[i], and W is [N, M, D, C]. A class's
    logit is readout · u' + readout_bias. Each layer finishes its iterations before the next one
    starts.

    Reference:
      Tsai, Srivastava, Goh and Salakhutdinov, Capsules with Inverted Dot-Product Attention Routing,
      2020.
    """

    has_activations: ClassVar[bool] = False
    wants_batch_norm: ClassVar[bool] = False
    can_share: ClassVar[bool] = True
    quick: ClassVar[Quick] = Quick("adamw", 0.003)

    def __call__(self, children: Capsules) -> Capsules:
        pose = self._route(children, self.iterations)
        if self.is_class_layer:
            return Capsules(pose, nn.softmax(self.logits(pose)))
        return Capsules(pose, jnp.ones_like(pose[..., 0]))

    def log_activation(self, children: Capsules, train: bool = False) -> Array:
        if not self.is_class_layer:
            return super().log_activation(children)
        return nn.log_softmax(self.logits(self._route(children, self.iterations)))

    def vote_logits(self, children: Capsules) -> Array:
        """The logits of the first iteration, whose coefficients are all equal."""
        return self.logits(self._route(children, 1))

    @nn.compact
    def logits(self, pose: Array) -> Array:
        """The classes' poses [B, M, D] -> [B, M]."""
        initialiser = uniform(1 / math.sqrt(self.pose_size))
        readout = self.param("readout", initialiser, pose.shape[2:])
        return pose @ readout + self.param("readout_bias", initialiser, (1,))

    @nn.compact
    def _route(self, children: Capsules, iterations: int) -> Array:
        n, c = self.sizes(children)
        d = self.pose_size
        side = math.isqrt(d)
        as_matrices = c == d == side**2
        shape = (n, self.parents, side, side) if as_matrices else (n, self.parents, d, c)
        weights = self.child_param("W", normal(math.sqrt(self.parents / (shape[-1] * n))), shape)
        scale = self.param("ln_scale", nn.initializers.ones, (d,), jnp.float32)
        bias = self.param("ln_bias", zeros, (d,))
        if as_matrices:  # `route_votes` lists their entries column by column.
            scale, bias = transpose_poses(scale), transpose_poses(bias)

        def attend(v: Array, _: Array, total: Sum) -> tuple[Array, Array]:
            coefficients = jnp.full_like(v[:, :, :1], 1 / self.parents)
            for t in range(1, iterations + 1):
                s = total(CHILD, coefficients, v)
                pose = (
                    nn.standardize(s, ENTRY, variance=s.var(ENTRY, keepdims=True)) * scale[:, None]
                    + bias[:, None]
                )
                if t < iterations:  # The authors' divisor changes nothing in float32.
                    coefficients = nn.softmax(total(ENTRY, v, pose) / math.sqrt(d), PARENT) / (
                        1 + 1e-10
                    )
            return coefficients, pose

        return route_votes(self, attend, weights, children)[0]
