"""Variational Bayes routing (Ribeiro, Leontidis and Kollias, 2020)."""

import functools
import math
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import digamma

from sr_jax.initializers import uniform, zeros
from sr_jax.numerics import safe_divide, safe_log, squashed_length, weighted_square
from sr_jax.routing.base import Quick, Routing
from sr_jax.routing.voting import CHILD, ENTRY, PARENT, Sum, mean_vote, route_votes
from sr_jax.types import Array, Capsules

_LEAST_DENSITY = 1e-11
"""A child that fits all parents worse than this is an outlier.

Its coefficients then sum to less than 1.
"""


class VariationalRouting(Routing):
    """Fits a Bayesian mixture of Gaussians to the votes v[i,j] = u[i] @ W[i,j].

    A pose is a P×P matrix.

    With D = P², h = 0 … D − 1 and the digamma function ψ, and from r = 1/M, each iteration does

        w = r a;   n[j] = Σ_i w;   k = 1 + n;   ν = D + 1 + n;   mu[j] = Σ_i w v / n;   m = mu n / k
        S[j,h] = 1 + Σ_i w (v − mu)² + mu² n / k
        L[j]   = Σ_h ψ((ν − h) / 2) + log(2 / S[j,h]);   E[j] = ψ(k[j]) − ψ(Σ_j k[j])
        p[i,j] = exp(E + ½ (L − D log 2π − D / k − ν Σ_h (v − m)² / S));   r = p / max(Σ_j p, 1e-11)

    Then u' = BN(m) and a' = sigmoid(BN(beta_a − beta_u − ½ exp(E) (D log 2πe − L))). Each BN has
    one mean and one variance for a parent, and no weights. W is [N, M, P, P]; beta_u and beta_a are
    [M].

    Reference:
      Ribeiro, Leontidis and Kollias, Capsule Routing via Variational Bayes, 2020.
    """

    wants_batch_norm: ClassVar[bool] = False
    coefficients_sum_to_one: ClassVar[bool] = False
    can_share: ClassVar[bool] = True
    quick: ClassVar[Quick] = Quick("adamw", 0.003)

    def __call__(self, children: Capsules, train: bool = False) -> Capsules:
        pose, logit = self._route(children, train)
        return Capsules(pose, jax.nn.sigmoid(logit))

    def log_activation(self, children: Capsules, train: bool = False) -> Array:
        return jax.nn.log_sigmoid(self._route(children, train)[1])

    @nn.compact
    def vote_logits(self, children: Capsules) -> Array:
        """log |squash(mean_i v[i,j])|."""
        return safe_log(squashed_length(mean_vote(self._transforms(children), children)))

    @nn.compact
    def _route(self, children: Capsules, train: bool) -> tuple[Array, Array]:
        fit = functools.partial(_fit, iterations=self.iterations)
        pose, cost = route_votes(self, fit, self._transforms(children), children)
        beta_a = self.param("beta_a", zeros, (self.parents,))
        beta_u = self.param("beta_u", zeros, (self.parents,))
        logit = beta_a - beta_u - cost[..., 0]
        logit = _ParentNorm(name="activation_norm")(logit[..., None], train)[..., 0]
        # With no active child, the running statistics alone must not pick a class.
        if self.is_class_layer:
            logit = jnp.where(jnp.all(children.activation == 0, axis=1, keepdims=True), 0, logit)
        return _ParentNorm(name="pose_norm")(pose, train), logit

    def _transforms(self, children: Capsules) -> Array:
        n, side = self.sizes(children)[0], self.matrix_side(children)
        bound = math.sqrt(6 / (self.pose_size * (n // self.shared_positions + self.parents)))
        return self.child_param("W", uniform(bound), (n, self.parents, side, side))


def _fit(v: Array, a: Array, total: Sum, iterations: int) -> tuple[Array, Array, Array]:
    """From the votes and activations of `route_votes`, gives r, m and ½ exp(E) (D log 2πe − L)."""
    d = v.shape[ENTRY]
    r = jnp.full_like(v[:, :, :1], 1 / v.shape[PARENT])
    for t in range(1, iterations + 1):
        w = r * a
        n = total(CHILD, w)
        k = 1 + n
        nu = d + 1 + n
        mu = safe_divide(total(CHILD, w, v), n)
        m = mu * n / k
        s = 1 + total(CHILD, w, v, mu, term=weighted_square) + jnp.square(mu) * n / k
        log_precision = _sum_of_digammas(nu, d) + jnp.log(2 / s).sum(ENTRY, keepdims=True)
        log_share = digamma(k) - digamma(k.sum(PARENT, keepdims=True))
        if t < iterations:
            distance = total(ENTRY, nu / s, v, m, term=weighted_square)
            log_p = log_share + (log_precision - d * math.log(2 * math.pi) - d / k - distance) / 2
            log_total = nn.logsumexp(log_p, PARENT, keepdims=True)
            r = jnp.exp(log_p - jnp.maximum(log_total, math.log(_LEAST_DENSITY)))
    return r, m, jnp.exp(log_share) * (d * math.log(2 * math.pi * math.e) - log_precision) / 2


def _sum_of_digammas(nu: Array, d: int) -> Array:
    """Σ_h ψ((ν − h) / 2) for h = 0 … D − 1.

    ψ is slow, so all terms but the last two come from ψ(x + 1) = ψ(x) + 1/x.
    """
    h = jnp.arange(d)[:, None]
    x = (nu - h) / 2
    last_two = (h[-2:] // 2 + 1) * digamma(x[:, :, -2:])
    return last_two.sum(ENTRY, keepdims=True) + (h // 2 / x).sum(ENTRY, keepdims=True)


class _ParentNorm(nn.BatchNorm):
    """Normalises [B, M, D] over B and D.

    Unlike Flax's own, its running variance is the unbiased one.

    It is a `nn.BatchNorm` so that training gives it the `axis_name` over which devices share their
    statistics.
    """

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:  # type: ignore[override]
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, x.shape[1], jnp.float32)
        running_var = self.variable("batch_stats", "var", jnp.ones, x.shape[1], jnp.float32)
        mean, var, devices = running_mean.value, running_var.value, self.axis_name or ()
        if train and not self.is_initializing():
            mean = lax.pmean(x.mean(axis=(0, 2)), devices)
            var = lax.pmean(jnp.square(x - mean[:, None]).mean(axis=(0, 2)), devices)
            count = x.shape[0] * x.shape[2] * lax.axis_size(devices)
            running_mean.value = 0.9 * running_mean.value + 0.1 * mean
            running_var.value = 0.9 * running_var.value + 0.1 * var * count / max(count - 1, 1)
        return (x - mean[:, None]) * lax.rsqrt(var[:, None] + self.epsilon)
