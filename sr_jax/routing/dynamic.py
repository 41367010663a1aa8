"""Dynamic routing (Sabour, Frosst and Hinton, 2017)."""

import functools
import math
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from sr_jax import kernels
from sr_jax.initializers import he_uniform, normal
from sr_jax.numerics import product, safe_log, squash, squashed_length, with_offsets
from sr_jax.routing.base import Quick, Routing
from sr_jax.routing.voting import mean_vote
from sr_jax.types import Array, Capsules


class DynamicRouting(Routing):
    """Routing by agreement. With v[i,j] = W[i,j] u[i] and b = 0, each iteration does

        c = softmax_j(b);   u'[j] = squash(Σ_i c[i,j] v[i,j]);   b[i,j] += v[i,j] · u'[j]

    and a'[j] = |u'[j]|. Incoming activations are not used. W is [N, M, D, C].

    Example:
      >>> children = Capsules(pose=jnp.ones((1, 6, 16)), activation=jnp.ones((1, 6)))
      >>> parents, _ = DynamicRouting(parents=4).init_with_output(jax.random.key(0), children)
      >>> parents.pose.shape, parents.activation.shape
      ((1, 4, 16), (1, 4))

    Reference:
      Sabour, Frosst and Hinton, Dynamic Routing Between Capsules, 2017.
    """

    squashes: ClassVar[bool] = True
    wants_batch_norm: ClassVar[bool] = False
    can_share: ClassVar[bool] = True
    viewpoint_loss: ClassVar[str] = "margin"
    quick: ClassVar[Quick] = Quick()

    @nn.compact
    def __call__(self, children: Capsules) -> Capsules:
        offsets = self.coordinate_offsets(children.pose.shape[1])
        weights, pose = with_offsets(self._weights(children), children.pose, offsets)
        if self.plain:
            route = functools.partial(
                _route_plain, weights, iterations=self.iterations, dtype=self.dtype
            )
            total, coefficients = jax.vmap(route)(pose)
            self.record(coefficients)
        else:
            total = kernels.dynamic_routing(
                self.implementation, weights, pose, self.iterations, self.dtype
            )
        return self.squashed_capsules(total)

    @nn.compact
    def vote_logits(self, children: Capsules) -> Array:
        """log |squash(mean_i v[i,j])|."""
        return safe_log(squashed_length(mean_vote(self._weights(children), children)))

    def _weights(self, children: Capsules) -> Array:
        n, c = self.sizes(children)
        shape = (n, self.parents, self.pose_size, c)
        if self.init_scheme == "convnet":
            return self.child_param("W", normal(0.1 if self.is_class_layer else 0.5), shape)
        if self.init_scheme == "quick" and not self.is_class_layer:
            # Squash squares a small length, so from He weights class activations are 1e-12 at depth
            # 3. A standard deviation of M / sqrt(N D) makes a sum as long as a child. Three times
            # that does so even in a window that is all padding but for its centre.
            return self.child_param(
                "W", normal(3 * self.parents / math.sqrt(n * self.pose_size)), shape
            )
        return self.child_param("W", he_uniform, shape)


def _route_plain(weights: Array, pose: Array, iterations: int, dtype: Any) -> tuple[Array, Array]:
    """One example: pose [N, C] -> the sums before the last squash [M, D], and c [N, M]."""
    votes = jax.vmap(lambda w, u: product("mdc,c->md", w, u, dtype))(weights, pose)

    logits = jnp.zeros_like(votes[..., 0])
    for _ in range(iterations):
        coefficients = jax.nn.softmax(logits, axis=1)
        total = jnp.einsum("nm,nmd->md", coefficients, votes)
        logits += jnp.einsum("nmd,md->nm", votes, squash(total))
    return total, coefficients
