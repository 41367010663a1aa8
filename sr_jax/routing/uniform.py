"""Uniform routing: the control that any routing has to beat, and a pattern for writing your own."""

from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp

from sr_jax.initializers import he_uniform
from sr_jax.numerics import safe_divide, with_offsets
from sr_jax.routing.base import Quick, Routing, call
from sr_jax.types import Array, Capsules


class UniformRouting(Routing):
    """c[i,j] = 1/M, so u'[j] = Σ_i a[i] W[i,j] u[i] / Σ_i a[i], and a'[j] = softmax_j(Σ_h u'[j,h]).

    Equal coefficients cannot tell parents apart, so the activation is read from the pose. W is [N,
    M, D, C].
    """

    can_share: ClassVar[bool] = True
    quick: ClassVar[Quick] = Quick(class_rate=0.0, class_rate_per_child=1 / 32)

    @nn.compact
    def __call__(self, children: Capsules) -> Capsules:
        n, c = self.sizes(children)
        weights = self.child_param("W", he_uniform, (n, self.parents, self.pose_size, c))
        weights, poses = with_offsets(weights, children.pose, self.coordinate_offsets(n))
        self.record(jnp.full((children.pose.shape[0], n, self.parents), 1 / self.parents))
        share = safe_divide(children.activation, children.activation.sum(axis=1, keepdims=True))
        pose = jnp.einsum("bnc,nmdc->bmd", share[..., None] * poses, weights)
        return Capsules(pose, nn.softmax(pose.sum(axis=-1)))

    def log_activation(self, children: Capsules, train: bool = False) -> Array:
        return nn.log_softmax(call(self.__call__, children, train).pose.sum(axis=-1))
