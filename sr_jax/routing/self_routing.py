"""Self-routing (Hahn, Pyeon and Kim, 2019)."""

import functools
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from sr_jax import kernels
from sr_jax.initializers import he_uniform, zeros
from sr_jax.numerics import floor, log_weighted_mean, product, safe_divide, with_offsets
from sr_jax.routing.base import Quick, Routing, call
from sr_jax.types import Array, Capsules


class SelfRouting(Routing):
    """Each child picks its parents alone, in one pass:

        c[i,j] = softmax_j(W2[i,j] · u[i] + b2[i,j]);   w[i,j] = c[i,j] a[i]
        a'[j]  = Σ_i w[i,j] / Σ_i a[i]
        u'[j]  = Σ_i w[i,j] W1[i,j] u[i] / Σ_i w[i,j]

    W1 is [N, M, D, C], W2 [N, M, C] and b2 [N, M]. The class layer has no W1 and gives no pose.

    Example:
      >>> children = Capsules(pose=jnp.ones((1, 6, 16)), activation=jnp.ones((1, 6)))
      >>> parents, _ = SelfRouting(parents=4).init_with_output(jax.random.key(0), children)
      >>> parents.pose.shape, parents.activation.tolist()
      ((1, 4, 16), [[0.25, 0.25, 0.25, 0.25]])

    Reference:
      Hahn, Pyeon and Kim, Self-Routing Capsule Networks, 2019.
    """

    can_share: ClassVar[bool] = True
    class_layer_has_pose: ClassVar[bool] = False
    quick: ClassVar[Quick] = Quick(class_rate=0.0, class_rate_per_child=0.5, logit_scale=3.0)

    @nn.compact
    def __call__(self, children: Capsules) -> Capsules:
        if self.is_class_layer:
            activation = jnp.exp(self.log_activation(children))
            return Capsules(jnp.zeros((*activation.shape, 0), activation.dtype), activation)
        n, c = self.sizes(children)
        w1 = self.child_param("W1", he_uniform, (n, self.parents, self.pose_size, c))
        w2, b2 = self._router(children)
        if self.shared_over:
            w1, pose = with_offsets(w1, children.pose, self.coordinate_offsets(n))
            children = children._replace(pose=pose)
            # The router does not see the entry that carries the coordinates.
            w2 = jnp.pad(w2, [(0, 0), (0, 0), (0, 1)])
        weights = w1, w2, b2
        if self.plain:
            route = functools.partial(_route_plain, *weights, self.dtype)
            total, mass, coefficients = jax.vmap(route)(children)
            self.record(coefficients)
        else:
            total, mass = kernels.self_routing(self.implementation, *weights, self.dtype, children)
        active = children.activation.sum(axis=1, keepdims=True)
        activation = jnp.where(active < floor(active), 1 / self.parents, safe_divide(mass, active))
        return Capsules(safe_divide(total, mass[..., None]), activation)

    @nn.compact
    def log_activation(self, children: Capsules, train: bool = False) -> Array:
        """log a', exact where a' itself would underflow."""
        if not self.plain:
            return kernels.self_routing_classes(
                self.implementation, *self._router(children), children
            )
        log_c = jax.nn.log_softmax(self._logits(children), axis=1)  # [N, M, B]
        self.record(jnp.exp(log_c).transpose(2, 0, 1))
        return log_weighted_mean(log_c, children.activation.T).T

    @nn.compact
    def class_pose(self, children: Capsules, train: bool = False) -> Array:
        """u'.

        A class layer has no W1, so its votes are the children's own poses: Σ_i w[i,j] u[i] / Σ_i
        w[i,j].
        """
        if not self.is_class_layer:
            return call(self.__call__, children, train).pose
        w = jax.nn.softmax(self._logits(children), axis=1) * children.activation.T[:, None]
        return safe_divide(jnp.einsum("nmb,bnc->bmc", w, children.pose), w.sum(axis=0).T[..., None])

    @nn.compact
    def vote_logits(self, children: Capsules) -> Array:
        """Σ_i a[i] (W2[i,j] · u[i] + b2[i,j]) / Σ_i a[i]: a class layer has no votes to average."""
        a = children.activation.T[:, None]
        return safe_divide(jnp.sum(a * self._logits(children), axis=0), a.sum(axis=0)).T

    def _router(self, children: Capsules) -> tuple[Array, Array]:
        n, c = self.sizes(children)
        w2 = self.child_param("W2", zeros, (n, self.parents, c))
        b2 = self.child_param("b2", zeros, (n, self.parents))
        return w2, b2

    def _logits(self, children: Capsules) -> Array:
        """[N, M, B]."""
        w2, b2 = self._router(children)
        return jnp.einsum("nmc,bnc->nmb", w2, children.pose) + b2[..., None]


def _route_plain(
    w1: Array, w2: Array, b2: Array, dtype: Any, children: Capsules
) -> tuple[Array, Array, Array]:
    """One example -> Σ_i w W1 u [M, D], Σ_i w [M] and c [N, M]."""

    def child(w1: Array, w2: Array, b2: Array, u: Array, a: Array) -> tuple[Array, Array, Array]:
        c = jax.nn.softmax(w2 @ u + b2)
        return (c * a)[:, None] * product("mdc,c->md", w1, u, dtype), c * a, c

    votes, w, coefficients = jax.vmap(child)(w1, w2, b2, *children)
    return votes.sum(axis=0), w.sum(axis=0), coefficients
