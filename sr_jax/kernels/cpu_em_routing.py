"""EM routing on a CPU. A block of examples goes through all iterations while its votes are in the cache.

In a block, votes are [N, M, D, b], weights and distances [N, M, 1, b], and the parents' moments [1, M, D, b].
Each sum over the votes is one pass, and the gradients below are written out so that they need few of those.
"""

from typing import Any

import jax
import jax.numpy as jnp

from sr_jax.kernels import cpu_tiles
from sr_jax.kernels.blocks import keep, map_blocks
from sr_jax.kernels.cpu_tiles import fold
from sr_jax.kernels.platforms import materialise, transposed
from sr_jax.kernels.votes import matrix_votes
from sr_jax.numerics import EM_TINY, em_inverse_temperature, weighted_square
from sr_jax.types import Array, Capsules, PyTree

_CHILD, _PARENT, _ENTRY = range(3)
_VECTOR = 16  # The float32 numbers in one of a CPU's widest registers.
_MOST_BLOCK_BYTES = 32 << 20


def route(
    transforms: Array,
    beta_u: Array,
    beta_a: Array,
    offsets: Array | None,
    children: Capsules,
    iterations: int,
    dtype: Any,
) -> tuple[Array, Array]:
    """The arguments of `fast_routing.em_routing` -> mu [B, M, P²] and the logit of a' [B, M]."""
    n, m, p, _ = transforms.shape
    beta_u, beta_a = beta_u.reshape(1, m, 1, 1), beta_a.reshape(1, m, 1, 1)

    def route_block(pose: Array, activation: Array) -> tuple[Array, Array]:
        votes = matrix_votes(transforms, pose, offsets, dtype)
        a = transposed(activation, (1, 0))[:, None, None].astype(votes.dtype)
        w = jnp.broadcast_to(a, (n, m, 1, a.shape[-1]))
        for t in range(1, iterations + 1):
            mass, mu, var = _moments(materialise(w), votes)
            log_deviation = 0.5 * jnp.log(var + EM_TINY).sum(_ENTRY, keepdims=True)
            logit = em_inverse_temperature(t) * (beta_a - mass * (p * p * beta_u + log_deviation))
            if t < iterations:
                prior, sharpness = materialise((jax.nn.log_sigmoid(logit) - log_deviation, 0.5 / (var + EM_TINY)))
                w = a * _assignments(prior, sharpness, votes, mu)
        return mu.reshape(m, p, p, -1).transpose(3, 0, 2, 1).reshape(-1, m, p * p), logit[0, :, 0].T

    # To fill a vector with examples, a block may be larger than the platform's usual one.
    votes_per_example = n * m * p * p
    least = min(_VECTOR, max(_MOST_BLOCK_BYTES // (4 * votes_per_example), 1))
    return map_blocks(route_block, children, votes_per_example, least)


def _weighted_offset(weight: Array, votes: Array, mu: Array) -> Array:
    return weight * (votes - mu)


@jax.custom_vjp
def _moments(w: Array, votes: Array) -> tuple[Array, Array, Array]:
    """The M step: Σ_i w, and the votes' weighted mean and variance."""
    return _moments_forward(w, votes)[0]


def _moments_forward(w: Array, votes: Array) -> tuple[tuple[Array, Array, Array], PyTree]:
    mass = keep(fold(_CHILD, w))
    mu = keep(materialise(fold(_CHILD, w, votes) / (mass + EM_TINY)))
    var = keep(materialise(fold(_CHILD, w, votes, mu, term=weighted_square) / (mass + EM_TINY)))
    return (mass, mu, var), (w, votes, mass + EM_TINY, mu, var)


def _moments_backward(saved: PyTree, cotangents: tuple[Array, Array, Array]) -> tuple[Array, Array]:
    (w, votes, mass, mu, var), (d_mass, d_mu, d_var) = saved, cotangents
    # Σ w (v − mu) is only the rounding error of mu. A variance near 1e-12 magnifies that error, and this cancels it.
    residual = fold(_CHILD, w, votes, mu, term=_weighted_offset)
    quadratic = materialise(d_var / mass)
    linear = materialise((d_mu - 2 * quadratic * residual) / mass)
    constant = materialise(d_mass - jnp.sum(quadratic * var, _ENTRY, keepdims=True))
    d_w = fold(_ENTRY, votes, mu, linear, quadratic, term=lambda v, mu, x, y: (v - mu) * (x + y * (v - mu)))
    return materialise(d_w + constant), w * (linear + 2 * quadratic * (votes - mu))


_moments.defvjp(_moments_forward, _moments_backward)


@jax.custom_vjp
def _assignments(prior: Array, sharpness: Array, votes: Array, mu: Array) -> Array:
    """The E step: softmax_j(prior − Σ_h sharpness (v − mu)²)."""
    return _assignments_forward(prior, sharpness, votes, mu)[0]


def _assignments_forward(prior: Array, sharpness: Array, votes: Array, mu: Array) -> tuple[Array, PyTree]:
    # The logits reach 1e13. They are stored, so that the softmax and its maximum cannot round them differently.
    r = keep(cpu_tiles.softmax(materialise(prior - fold(_ENTRY, sharpness, votes, mu, term=weighted_square))))
    return r, (r, sharpness, votes, mu)


def _assignments_backward(saved: PyTree, d_r: Array) -> tuple[Array, Array, Array, Array]:
    r, sharpness, votes, mu = saved
    d_logits = materialise(r * (d_r - fold(_PARENT, r, d_r)))
    first, second = (fold(_CHILD, d_logits, votes, mu, term=term) for term in (_weighted_offset, weighted_square))
    return fold(_CHILD, d_logits), -second, -2 * d_logits * sharpness * (votes - mu), 2 * sharpness * first


_assignments.defvjp(_assignments_forward, _assignments_backward)
