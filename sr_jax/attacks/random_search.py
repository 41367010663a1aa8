"""The Square attack (Andriushchenko et al., 2020): random search that needs no gradient."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sr_jax.attacks.core import Outcome, Problem, repeat, select
from sr_jax.errors import UserError
from sr_jax.types import Array

_HALVINGS = (0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)


class _State(NamedTuple):
    x: Array
    margin: Array
    found: Outcome


def square_sides(queries: int, height: int, width: int) -> np.ndarray:
    """Each query's side. The square covers 0.8 of the image at first, and half as much after each of `_HALVINGS`."""
    halvings = np.searchsorted(np.array(_HALVINGS) * queries, np.arange(queries), side="right")
    return np.clip(np.rint(np.sqrt(0.8 / 2.0**halvings * height * width)), 1, min(height, width)).astype(np.int32)


def square(problem: Problem, queries: int = 5000) -> Outcome:
    """From vertical stripes of ±ε, each query sets a random square to ±ε and keeps it if the margin falls."""
    if problem.clean.ndim != 4:
        raise UserError(f"The Square attack takes images [B, H, W, C], not {list(problem.clean.shape)}.")
    sides = jnp.asarray(square_sides(queries, *problem.clean.shape[1:3]))
    return repeat(_query, queries, _start(problem), problem, sides, done=lambda state: state.found.succeeded).found


def _margin(log_probs: Array, problem: Problem) -> Array:
    """z[y] − the largest other z, which is negative once the label has lost; reversed when y is a target."""
    is_label = problem.labels[:, None] == jnp.arange(log_probs.shape[1])[None]
    margin = jnp.where(is_label, log_probs, 0).sum(axis=1) - jnp.where(is_label, -jnp.inf, log_probs).max(axis=1)
    return -margin if problem.goal.targeted else margin


@jax.jit
def _start(problem: Problem) -> _State:
    stripes = jax.vmap(lambda key: jax.random.rademacher(key, problem.clean.shape[2:], problem.clean.dtype))(
        problem.keys
    )
    x = problem.project(problem.clean + problem.eps * stripes[:, None])
    log_probs = problem.model(x)
    return _State(x, _margin(log_probs, problem), problem.visit(problem.untouched(), x, log_probs))


@jax.jit
def _query(index: Array, state: _State, problem: Problem, sides: Array) -> _State:
    _, height, width, channels = problem.clean.shape
    draws = jax.vmap(lambda key: jax.random.uniform(key, (2 + channels,)))(problem.reseeded(index).keys)

    def band(draw: Array, size: int) -> Array:
        offset = jnp.arange(size)[None] - (draw * (size - sides[index] + 1)).astype(jnp.int32)[:, None]
        return (offset >= 0) & (offset < sides[index])

    inside = band(draws[:, 0], height)[:, :, None, None] & band(draws[:, 1], width)[:, None, :, None]
    change = jnp.where(draws[:, None, None, 2:] < 0.5, -problem.eps, problem.eps)
    candidate, opposite = (jnp.where(inside, problem.project(problem.clean + s * change), state.x) for s in (1, -1))
    # A query that changes nothing would be wasted.
    candidate = select((candidate == state.x).all(axis=(1, 2, 3)), opposite, candidate)
    log_probs = problem.model(candidate)
    margin = _margin(log_probs, problem)
    kept = (margin < state.margin) | problem.reached(log_probs)
    x = select(kept, candidate, state.x)
    return _State(x, jnp.where(kept, margin, state.margin), problem.visit(state.found, x, log_probs))
