"""Self-attention routing, from Efficient-CapsNet (Mazzia, Salvetti and Chiaberge, 2021)."""

import math
from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp

from sr_jax.initializers import normal, zeros
from sr_jax.numerics import length, safe_divide, safe_log
from sr_jax.routing.base import Quick, Routing
from sr_jax.routing.voting import CHILD, ENTRY, PARENT, Sum, mean_vote, route_votes
from sr_jax.types import Array, Capsules


class SelfAttentionRouting(Routing):
    """A child prefers the parents where its vote v[i,j] = W[i,j] u[i] agrees with the others.

    There is one pass:

        c[i,j] = softmax_j(v[i,j] · Σ_k v[k,j] / sqrt(D)) + b[i,j]
        u'[j]  = squash(Σ_i c[i,j] v[i,j]),   where squash(s) = (1 − exp(−|s|)) s / |s|

    and a'[j] = |u'[j]|. Incoming activations are not used. W is [N, M, D, C], and b is [N, M].

    Reference:
      Mazzia, Salvetti and Chiaberge, Efficient-CapsNet: Capsule Network with Self-Attention
      Routing, 2021.
    """

    squashes: ClassVar[bool] = True
    wants_batch_norm: ClassVar[bool] = False
    coefficients_sum_to_one: ClassVar[bool] = False
    can_share: ClassVar[bool] = True
    viewpoint_loss: ClassVar[str] = "margin"
    quick: ClassVar[Quick] = Quick("adamw", 0.003)

    @staticmethod
    def squashed_capsules(s: Array) -> Capsules:
        """(1 − exp(−|s|)) s / |s|, and its length."""
        norm = length(s)
        activation = -jnp.expm1(-norm)
        return Capsules(s * safe_divide(activation, norm), activation[..., 0])

    @nn.compact
    def __call__(self, children: Capsules) -> Capsules:
        weights = self._weights(children)
        bias = self.child_param("b", zeros, weights.shape[:2])[..., None, None]

        def attend(v: Array, _: Array, total: Sum) -> tuple[Array, Array]:
            agreement = total(ENTRY, v, total(CHILD, v))
            coefficients = nn.softmax(agreement / math.sqrt(self.pose_size), PARENT) + bias
            return coefficients, total(CHILD, coefficients, v)

        return self.squashed_capsules(route_votes(self, attend, weights, children)[0])

    @nn.compact
    def vote_logits(self, children: Capsules) -> Array:
        """log |squash(mean_i v[i,j])|."""
        return safe_log(
            self.squashed_capsules(mean_vote(self._weights(children), children)).activation
        )

    def _weights(self, children: Capsules) -> Array:
        n, c = self.sizes(children)
        deviation = math.sqrt(2 / (n * self.parents * c))
        return self.child_param("W", normal(deviation), (n, self.parents, self.pose_size, c))
