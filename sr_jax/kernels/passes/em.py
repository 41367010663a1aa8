"""EM routing: the M step is a gather and the E step a score.

In the backward pass it is the other way round.

A variance can be as small as 1e-12, so E[v²] − mu² would be all rounding error. Instead, the M step
keeps a running mean and the squared distances from it (Welford 1962), shares are merged about their
common mean (Chan, Golub and LeVeque 1983), and the backward pass works with v − mu. Σ w (v − mu) is
only the rounding error of mu, but it is kept: 1 / var magnifies that error in the gradient, and
this sum cancels it.
"""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sr_jax.kernels.passes import skeleton
from sr_jax.kernels.passes.skeleton import (
    Backend,
    Child,
    Fold,
    Layer,
    Operands,
    Pull,
    Score,
    Tiles,
    add_up,
)
from sr_jax.numerics import EM_TINY, em_inverse_temperature, floor
from sr_jax.types import Array

# One pull-back takes this many iterations, because it keeps tiles in registers for each.
_MOST_ITERATIONS = 3

Betas = tuple[Array, Array]


class Moments(NamedTuple):
    """Σ_i w, Σ_i w (v − mu) and Σ_i w (v − mu)², with mu as a constant."""

    mass: Array
    first: Array
    second: Array


class Gaussians(NamedTuple):
    mu: Array
    logit: Array  # Of a'.
    sharpness: Array  # 1 / (2 var)
    prior: Array  # log a' − ½ Σ_h log var


class _Iteration(NamedTuple):
    assignments: Tiles  # r, or nothing in the first iteration, where it is 1.
    moments: Moments
    mu: Array
    sharpness: Array


def route(backend: Backend, layer: Layer, betas: Betas, iterations: int) -> tuple[Array, Array]:
    """mu [B, M, D] and the logit of a' [B, M]."""
    beta_u, beta_a = (
        backend.pack_state(jnp.tile(x.reshape(1, -1, 1), (backend.rows, 1, 1))) for x in betas
    )
    mu, logit = map(backend.unpack_state, _route(backend, iterations, layer, (beta_u, beta_a)))
    return mu, logit[..., 0]


def _add_child(child: Child, values: Tiles) -> tuple[Tiles, Tiles]:
    w = functools.reduce(operator.mul, child.pairs, child.activation)
    (before,) = values
    share = w / jnp.maximum(before + w, floor(w))
    return (before + w,), (w, before, share, share * before)


def _add_vote(factors: Tiles, votes: Array, _: Tiles, sums: Tiles) -> Tiles:
    """Welford's update of the mean, and of the two moments about it."""
    w, before, share, weight = factors
    mean, first, second = sums
    step = votes - mean
    moved = mean + share * step
    return (
        moved,
        first + before * (mean - moved) + w * (votes - moved),
        second + weight * step * step,
    )


def _maximise(backend: Backend, packed: Layer, assignments: Tiles) -> tuple[Moments, Array]:
    """The M step: the moments about mu, and mu, from each share's moments about its own mean."""
    (masses,), (means, first, second) = backend.gather(packed, _MOMENTS, Operands(assignments))
    mass = masses.sum(0)
    mu = jnp.sum(masses * means, 0) / (mass + EM_TINY)
    offsets = means - mu[None]
    first = jnp.sum(first + masses * offsets, 0)
    second = jnp.sum(second + masses * offsets**2, 0)
    return Moments(mass, first, second), mu


_MOMENTS = Fold("moments", (0,), 3, _add_child, _add_vote)


def gaussians(t: int, mu: Array, betas: Betas, moments: Moments) -> Gaussians:
    """Each parent's Gaussian and activation in iteration t, which counts from 1."""
    beta_u, beta_a = betas
    mass, first, second = moments
    inverse_mass = 1 / (mass + EM_TINY)
    # Its value is 0, and its derivative is mu's.
    shift = (first - jax.lax.stop_gradient(first)) * inverse_mass
    var = (second - 2 * shift * first) * inverse_mass + EM_TINY
    log_deviation = 0.5 * jnp.log(var).sum(1, keepdims=True)
    logit = em_inverse_temperature(t) * (beta_a - mass * (mu.shape[1] * beta_u + log_deviation))
    return Gaussians(mu + shift, logit, 0.5 / var, jax.nn.log_sigmoid(logit) - log_deviation)


def _distance(votes: Array, entries: Tiles) -> Array:
    mu, sharpness = entries
    return sharpness * jnp.square(votes - mu)


_EXPECT = Score(
    "em", _distance, lambda child, distance: (child.axis.softmax(child.parents[0] - distance), None)
)


def _forward(
    backend: Backend, iterations: int, layer: Layer, betas: Betas
) -> tuple[tuple[Array, Array], Any]:
    packed = backend.pack(layer)
    history = []
    assignments: Tiles = ()
    for t in range(1, iterations + 1):
        moments, mu = _maximise(backend, packed, assignments)
        _, logit, sharpness, prior = gaussians(t, mu, betas, moments)
        history.append(_Iteration(assignments, moments, mu, sharpness))
        if t < iterations:
            r, _ = backend.score(packed, _EXPECT, Operands((), (prior,), (mu, sharpness)))
            assignments = (r,)
    return (mu, logit), (packed, betas, history)


def _weight_gradient(votes: Array, entries: Tiles) -> Array:
    mu, d_first, d_second = entries
    offset = votes - mu
    return offset * (d_first + d_second * offset)


def _through_assignments(child: Child, total: Array) -> tuple[Any, Array]:
    d_weight = total + child.parents[0]
    if not child.pairs:  # The first iteration has no E step before it.
        return None, d_weight
    return skeleton.through_softmax(child.pairs[0], child, d_weight)


def _add_offsets(factors: Tiles, votes: Array, entries: Tiles, sums: Tiles) -> Tiles:
    offset = votes - entries[0]
    weighted = factors[0] * offset
    return sums[0] + weighted, sums[1] + weighted * offset


_OFFSETS = Fold(
    "offsets",
    (0,),
    2,
    lambda child, total: ((total[0] + child.pairs[0],), child.pairs),
    _add_offsets,
)


class _Term(NamedTuple):
    """An iteration's part of the votes' gradient.

    It is w d_first + 2 (w d_second − d_logits sharpness) (v − mu).
    """

    # r if it is not 1, and the gradient of the logits of the E step that follows, if any.
    pairs: tuple[Tiles, Tiles]
    entries: Tiles  # mu, d_first, d_second and, before an E step, sharpness.


def _pull_back(backend: Backend, packed: Layer, terms: list[_Term]) -> Layer:
    pairs, pair_tree = jax.tree.flatten([term.pairs for term in terms])
    entries, entry_tree = jax.tree.flatten([term.entries for term in terms])

    def factors(child: Child) -> list[tuple[Array, Tiles]]:
        return [
            (functools.reduce(operator.mul, r, child.activation), d)
            for r, d in jax.tree.unflatten(pair_tree, child.pairs)
        ]

    def gradient(factors: list[tuple[Array, Tiles]], votes: Array, entries: Tiles) -> Array:
        linear = []
        halves = []
        states = jax.tree.unflatten(entry_tree, entries)
        for (w, d_logits), (mu, d_first, d_second, *sharpness) in zip(factors, states, strict=True):
            slope = w * d_second
            if d_logits:
                slope -= d_logits[0] * sharpness[0]
            linear.append(w * d_first)
            halves.append(slope * (votes - mu))
        return add_up([2 * add_up(halves), *linear])

    pull = Pull("em", factors, gradient, reads_votes=True)
    return backend.pull_back(packed, pull, Operands(tuple(pairs), entries=tuple(entries)))


def _backward(
    backend: Backend, iterations: int, saved: Any, cotangents: tuple[Array, Array]
) -> tuple[Layer, Betas]:
    packed, betas, history = saved
    d_mu, d_logit = cotangents
    d_gaussians = Gaussians(d_mu, d_logit, jnp.zeros_like(d_mu), jnp.zeros_like(d_logit))
    d_logits: Tiles = ()
    terms = []
    d_betas = []
    d_activations = []
    for t in range(iterations, 0, -1):
        assignments, moments, mu, sharpness = history[t - 1]
        if d_logits:  # Back through the E step that followed this iteration.
            operands = Operands(d_logits, entries=(mu,))
            (d_prior,), (first, second) = backend.gather(packed, _OFFSETS, operands)
            d_mu = 2 * sharpness * first.sum(0)
            d_gaussians = Gaussians(d_mu, jnp.zeros_like(d_logit), -second.sum(0), d_prior.sum(0))
        _, through_gaussians = jax.vjp(functools.partial(gaussians, t, mu), betas, moments)
        d_beta, d_moments = through_gaussians(d_gaussians)
        entries = (mu, d_moments.first, d_moments.second)
        terms.append(_Term((assignments, d_logits), (*entries, sharpness) if d_logits else entries))
        name = "em_gradient" if t > 1 else "em_activation"
        score = Score(
            name, _weight_gradient, _through_assignments, gives_pairs=t > 1, gives_activation=True
        )
        operands = Operands(assignments, (d_moments.mass,), entries)
        earlier, d_activation = backend.score(packed, score, operands)
        d_logits = (earlier,)
        d_betas.append(d_beta)
        d_activations.append(d_activation)

    groups = [
        terms[first : first + _MOST_ITERATIONS] for first in range(0, iterations, _MOST_ITERATIONS)
    ]
    d_layer = add_up([_pull_back(backend, packed, group) for group in groups])
    return d_layer._replace(activation=add_up(d_activations)), add_up(d_betas)


_route = skeleton.differentiable(_forward, _backward, static=2)
