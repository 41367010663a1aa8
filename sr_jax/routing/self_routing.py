"""Self-routing (Hahn, Pyeon and Kim, 2019)."""

import functools
import math
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

from sr_jax.initializers import he_uniform, zeros
from sr_jax.numerics import floor, safe_divide, safe_log
from sr_jax.routing.base import Quick, Routing, product
from sr_jax.routing.weighted_votes import from_lanes, to_lanes, weighted_votes
from sr_jax.types import Array, Capsules


class SelfRouting(Routing):
    """Each child picks its parents alone, in one pass:

        c[i,j] = softmax_j(W2[i,j] · u[i] + b2[i,j]);   w[i,j] = c[i,j] a[i]
        a'[j]  = Σ_i w[i,j] / Σ_i a[i]
        u'[j]  = Σ_i w[i,j] W1[i,j] u[i] / Σ_i w[i,j]

    W1 is [N, M, D, C], W2 [N, M, C] and b2 [N, M]. The class layer has no W1 and gives no pose.
    """

    quick: ClassVar[Quick] = Quick(class_rate=0.0, class_rate_per_child=0.5)

    @nn.compact
    def __call__(self, children: Capsules) -> Capsules:
        if self.is_class_layer:
            activation = jnp.exp(self.log_activation(children))
            return Capsules(jnp.zeros((*activation.shape, 0), activation.dtype), activation)
        n, c = self.sizes(children)
        weights = (self.param("W1", he_uniform, (n, self.parents, self.pose_size, c)), *self._router(children))
        if self.plain:
            total, mass, coefficients = jax.vmap(functools.partial(_route_plain, *weights, self.dtype))(children)
            self.record(coefficients)
        elif self.implementation == "pallas":
            from sr_jax.routing import kernel  # noqa: PLC0415  Pallas is slow to import.

            total, mass = kernel.route(*weights, self.dtype, children)
        else:
            total, mass = _route_fast(*weights, self.dtype, children)
        active = children.activation.sum(axis=1, keepdims=True)
        activation = jnp.where(active < floor(active), 1 / self.parents, safe_divide(mass, active))
        return Capsules(safe_divide(total, mass[..., None]), activation)

    @nn.compact
    def log_activation(self, children: Capsules) -> Array:
        """log a', summed under a common factor so that it is exact where a' itself would underflow."""
        log_c = jax.nn.log_softmax(self._logits(children), axis=1)  # [N, M, B]
        self.record(jnp.exp(log_c).transpose(2, 0, 1))
        a = children.activation.T[:, None]
        top = lax.stop_gradient(jnp.max(jnp.where(a < floor(a), -jnp.inf, log_c + safe_log(a)), axis=0))
        none_active = jnp.isneginf(top)
        top = jnp.where(none_active, 0, top)
        # Only an inactive child can reach the cap, which keeps 0 · exp(...) finite.
        mass = jnp.sum(a * jnp.exp(jnp.minimum(log_c - top[None], -math.log(floor(a)))), axis=0)
        return jnp.where(none_active, -math.log(self.parents), top + safe_log(mass) - safe_log(a.sum(axis=0))).T

    @nn.compact
    def vote_logits(self, children: Capsules) -> Array:
        """Σ_i a[i] (W2[i,j] · u[i] + b2[i,j]) / Σ_i a[i]: the class layer has no votes to average."""
        a = children.activation.T[:, None]
        return safe_divide(jnp.sum(a * self._logits(children), axis=0), a.sum(axis=0)).T

    def _router(self, children: Capsules) -> tuple[Array, Array]:
        n, c = self.sizes(children)
        return self.param("W2", zeros, (n, self.parents, c)), self.param("b2", zeros, (n, self.parents))

    def _logits(self, children: Capsules) -> Array:
        """[N, M, B]."""
        w2, b2 = self._router(children)
        if self.plain:
            return jax.vmap(lambda w, b, u: w @ u.T + b[:, None], in_axes=(0, 0, 1))(w2, b2, children.pose)
        return jnp.einsum("nmc,ncb->nmb", w2, children.pose.transpose(1, 2, 0)) + b2[..., None]


def _route_plain(w1: Array, w2: Array, b2: Array, dtype: Any, children: Capsules) -> tuple[Array, Array, Array]:
    """One example -> Σ_i w W1 u [M, D], Σ_i w [M] and c [N, M]."""

    def child(w1: Array, w2: Array, b2: Array, u: Array, a: Array) -> tuple[Array, Array, Array]:
        c = jax.nn.softmax(w2 @ u + b2)
        return (c * a)[:, None] * product("mdc,c->md", w1, u, dtype), c * a, c

    votes, w, coefficients = jax.vmap(child)(w1, w2, b2, *children)
    return votes.sum(axis=0), w.sum(axis=0), coefficients


def _route_fast(w1: Array, w2: Array, b2: Array, dtype: Any, children: Capsules) -> tuple[Array, Array]:
    """A batch -> Σ_i w W1 u [B, M, D] and Σ_i w [B, M]."""
    n, m, d, c = w1.shape
    matrices = w1.transpose(1, 2, 0, 3).reshape(m, d, n * c)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def route(block: Capsules) -> tuple[Array, Array]:
        coefficients = jax.nn.softmax(jnp.einsum("nmc,ncb->nmb", w2, block.pose) + b2[..., None], axis=1)
        w = (coefficients * block.activation[:, None]).swapaxes(0, 1)
        return weighted_votes(matrices, w, block.pose, dtype), w.sum(axis=1)

    total, mass = lax.map(route, jax.tree.map(lambda x: to_lanes(x, 4 * n * c), children))
    return from_lanes(total, len(children.pose)), from_lanes(mass, len(children.pose))
