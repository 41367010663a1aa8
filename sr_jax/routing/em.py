"""EM routing (Hinton, Sabour and Frosst, 2018)."""

import functools
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from sr_jax import kernels
from sr_jax.initializers import he_uniform, normal
from sr_jax.numerics import EM_TINY, em_inverse_temperature, product, safe_log, squashed_length
from sr_jax.routing.base import Quick, Routing
from sr_jax.routing.voting import mean_vote
from sr_jax.types import Array, Capsules

_FEW_CHILDREN = 16
"""With fewer than this for each class, a class's variance may come to rest on a single child."""


class _Weights(NamedTuple):
    transforms: Array  # [N, M, P, P]
    beta_u: Array  # [M]
    beta_a: Array  # [M]
    coordinates: Array | None  # [N, P²]


class EMRouting(Routing):
    """Fits a Gaussian to each parent's votes v[i,j] = u[i] @ W[i,j], where a pose is a P×P matrix.

    From r = 1, iteration t does

        w = r a;   mass[j] = Σ_i w;   mu[j], var[j] = the votes' moments, weighted by w / mass
        a'[j]  = sigmoid(λ_t (beta_a[j] − mass[j] Σ_h (beta_u[j] + ½ log var[j,h])))
        λ_t    = 0.01 (1 − 0.95^t)
        r[i,j] = softmax_j(log a'[j] + log N(v[i,j]; mu[j], var[j]))

    and u' = mu. W is [N, M, P, P]; beta_u and beta_a are [M].

    Example:
      >>> children = Capsules(pose=jnp.ones((1, 6, 16)), activation=jnp.ones((1, 6)))
      >>> parents, _ = EMRouting(parents=4).init_with_output(jax.random.key(0), children)
      >>> parents.pose.shape, parents.activation.shape
      ((1, 4, 16), (1, 4))

    Reference:
      Hinton, Sabour and Frosst, Matrix Capsules with EM Routing, 2018.
    """

    can_share: ClassVar[bool] = True
    viewpoint_loss: ClassVar[str] = "spread"
    quick: ClassVar[Quick] = Quick("adamw", 0.003, class_rate=10.0)

    def __call__(self, children: Capsules) -> Capsules:
        pose, logit = self._route(children)
        return Capsules(pose, jax.nn.sigmoid(logit))

    def log_activation(self, children: Capsules, train: bool = False) -> Array:
        return jax.nn.log_sigmoid(self._route(children)[1])

    @nn.compact
    def vote_logits(self, children: Capsules) -> Array:
        """log |squash(mean_i v[i,j])|."""
        return safe_log(squashed_length(mean_vote(self._weights(children).transforms, children)))

    @nn.compact
    def _route(self, children: Capsules) -> tuple[Array, Array]:
        weights = self._weights(children)
        if self.plain:
            route = functools.partial(
                _route_plain, weights, iterations=self.iterations, dtype=self.dtype
            )
            pose, logit, coefficients = jax.vmap(route)(children)
            self.record(coefficients)
        else:
            pose, logit = kernels.em_routing(
                self.implementation, *weights, children, self.iterations, self.dtype
            )
        if self.is_class_layer:  # With no active child, beta_a alone must not pick a class.
            logit = jnp.where(jnp.all(children.activation == 0, axis=1, keepdims=True), 0, logit)
        return pose, logit

    def _weights(self, children: Capsules) -> _Weights:
        n, c = self.sizes(children)
        side = self.matrix_side(children)
        may_collapse = not self.is_class_layer or n < _FEW_CHILDREN * self.parents
        initialiser = _alike if self.init_scheme == "quick" and may_collapse else he_uniform
        beta_u = beta_a = 0.0
        if self.init_scheme == "quick" and self.is_class_layer:
            # From betas of 0, λ keeps every logit near 0, the more so the fewer the children, and
            # the loss is flat. These start a class's logit at 12 mass / N − 4.
            last_lambda = em_inverse_temperature(self.iterations)
            beta_u = -12 / (n * c) / last_lambda
            beta_a = -4 / last_lambda
        return _Weights(
            self.child_param("W", initialiser, (n, self.parents, side, side)),
            self.param("beta_u", nn.initializers.constant(beta_u), (self.parents,), jnp.float32),
            self.param("beta_a", nn.initializers.constant(beta_a), (self.parents,), jnp.float32),
            self.coordinate_offsets(n),
        )


def _alike(key: Array, shape: tuple[int, ...]) -> Array:
    """A random rotation for each child, nearly the same for all of its parents.

    The assignments then start soft.

    An assignment is hard once a variance is small, and then passes back only noise. From He weights
    that happens by the second iteration, as a parent fits one child. With one transform for all
    children it happens in the next layer, whose children are then copies that vote alike. The
    factor of 30 slows the parents' drifting apart.
    """
    for_children, for_noise = jax.random.split(key)
    rotations = jax.random.orthogonal(for_children, shape[-1], (shape[0], 1), jnp.float32)
    return 30 * rotations + normal(0.02)(for_noise, shape)


def _route_plain(
    weights: _Weights, children: Capsules, iterations: int, dtype: Any
) -> tuple[Array, Array, Array]:
    """One example -> mu [M, P²], the logit of a' [M], and the last r, normalised, [N, M]."""
    n, m, p, _ = weights.transforms.shape
    vote = functools.partial(product, "pk,mkq->mpq", dtype=dtype)
    votes = jax.vmap(vote)(children.pose.reshape(n, p, p), weights.transforms).reshape(n, m, p * p)
    if weights.coordinates is not None:
        votes += weights.coordinates[:, None]

    def maximise(r: Array, t: Any) -> tuple[Array, Array, Array]:
        def parent(r: Array, v: Array, beta_u: Array, beta_a: Array) -> tuple[Array, Array, Array]:
            w = r * children.activation
            mass = w.sum()
            k = w / (mass + EM_TINY)
            mu = k @ v
            var = k @ jnp.square(v - mu[None]) + EM_TINY
            cost = mass * jnp.sum(beta_u + 0.5 * jnp.log(var))
            return mu, var, em_inverse_temperature(t) * (beta_a - cost)

        return jax.vmap(parent, in_axes=(1, 1, 0, 0))(r, votes, weights.beta_u, weights.beta_a)

    def expect(mu: Array, var: Array, logit: Array) -> Array:
        def child(v: Array) -> Array:
            log_density = -jnp.sum(0.5 * jnp.log(var) + jnp.square(v - mu) / (2 * var), axis=-1)
            return jax.nn.softmax(jax.nn.log_sigmoid(logit) + log_density)

        return jax.vmap(child)(votes)

    r = jnp.ones_like(votes[..., 0])
    for t in range(1, iterations):
        r = expect(*maximise(r, t))
    mu, _, logit = maximise(r, iterations)
    return mu, logit, r / r.sum(axis=1, keepdims=True)
