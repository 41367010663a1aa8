"""The Square attack (Andriushchenko et al., 2020): random search that needs no gradient."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sr_jax.attacks.checks import check_counts
from sr_jax.attacks.core import Outcome, Problem, Search, margin, select, solve
from sr_jax.attacks.norms import per_image
from sr_jax.attacks.tracing import compiled, predict
from sr_jax.errors import UserError
from sr_jax.types import Array, LogProbFn

# The shares of the queries after which the square's area is halved.
_HALVINGS = np.array([0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8])
_AUTOATTACK_HALVINGS = np.rint(_HALVINGS * 10_000) + 1


def square(
    model: LogProbFn,
    images: Any,
    labels: Any,
    eps: Any,
    *,
    queries: int = 5000,
    targeted: bool = False,
    key: Array | None = None,
    norm: str = "linf",
    rescale_schedule: bool = True,
) -> Array:
    """Changes a random square at each query, and keeps the change if z[y] − max other z falls.

    In L∞ the square is set to ±ε. In L2 it gets a bump and a dip, paid for by clearing a second
    square. A square covers 0.8 of the image at first, and its area is halved nine times.

    Args:
      model, images, labels, eps, targeted, key, norm: as for every attack; see `sr_jax.attacks`.
      queries: how many changes are tried.
      rescale_schedule: whether the halvings are spread over `queries`. AutoAttack spreads them over
        10,000.

    Returns:
      The first point that succeeds, or else the last one tried: float [B, H, W, C].

    Example:
      >>> brightest = lambda x: jnp.round(x, 1).reshape(len(x), -1)  # Its gradient is 0.
      >>> image = jnp.array([[[[0.75], [0.25]]]])
      >>> found = square(brightest, image, jnp.array([0]), 0.4, queries=50)
      >>> brightest(found).argmax(axis=1).tolist()
      [1]

    Reference:
      Andriushchenko et al., Square Attack: a query-efficient black-box adversarial attack via
      random search, 2020.
    """
    check_counts(queries=queries)
    problem = Problem.of(model, images, labels, eps, targeted, key, norm)
    return solve(
        problem, searches(problem.classes, queries, rescale_schedule), follows_gradient=False
    )


def searches(classes: int, queries: int = 5000, rescale_schedule: bool = True) -> list[Search]:
    """The attack's one search."""
    halvings = jnp.asarray(halving_schedule(queries, rescale_schedule))
    return [Search(_start, functools.partial(_query, halvings=halvings), queries)]


def halving_schedule(queries: int, rescale_schedule: bool) -> np.ndarray:
    """For each query, how often the square's area has been halved."""
    marks = _HALVINGS * queries if rescale_schedule else _AUTOATTACK_HALVINGS
    return np.searchsorted(marks, np.arange(queries), side="right").astype(np.int32)


def square_sides(height: int, width: int) -> np.ndarray:
    """The square's side after each number of halvings."""
    areas = 0.8 / 2.0 ** np.arange(len(_HALVINGS) + 1) * height * width
    return np.clip(np.rint(np.sqrt(areas)), 1, min(height, width)).astype(np.int32)


class _State(NamedTuple):
    x: Array
    margin: Array
    found: Outcome


@compiled
def _start(problem: Problem) -> _State:
    if problem.clean.ndim != 4:
        raise UserError(
            f"The Square attack takes images [B, H, W, C], not {list(problem.clean.shape)}."
        )
    x = _MOVES[problem.goal.norm.name].start(problem)
    scores = predict(problem.model, x)
    return _State(x, margin(scores, problem), problem.visit(problem.untouched(), x, scores))


@compiled
def _query(index: Array, state: _State, problem: Problem, halvings: Array) -> _State:
    moves = _MOVES[problem.goal.norm.name]
    candidate = moves.propose(problem.reseeded(index), state.x, halvings[index])
    scores = predict(problem.model, candidate)
    value = margin(scores, problem)
    kept = (value < state.margin) | problem.reached(scores)
    x = select(kept, candidate, state.x)
    return _State(x, jnp.where(kept, value, state.margin), problem.visit(state.found, x, scores))


def _window(draws: Array, side: Array, height: int, width: int) -> tuple[Array, Array, Array]:
    """A square that is placed by uniform `draws` [B, 2].

    Returns its mask [B, H, W, 1], and each row's and each column's place in it.
    """
    top = (draws[:, 0] * (height - side + 1)).astype(jnp.int32)
    left = (draws[:, 1] * (width - side + 1)).astype(jnp.int32)
    rows = (jnp.arange(height)[None] - top[:, None])[:, :, None, None]
    columns = (jnp.arange(width)[None] - left[:, None])[:, None, :, None]
    inside = (rows >= 0) & (rows < side) & (columns >= 0) & (columns < side)
    return inside, rows, columns


def _stripes(problem: Problem) -> Array:
    """The start in L∞: vertical stripes of ±ε."""
    draw = functools.partial(
        jax.random.rademacher, shape=problem.clean.shape[2:], dtype=problem.clean.dtype
    )
    return problem.project(problem.clean + problem.eps * jax.vmap(draw)(problem.keys)[:, None])


def _fill_square(problem: Problem, x: Array, halvings: Array) -> Array:
    """The move in L∞: a square gets ±ε, with a random sign in each channel."""
    _, height, width, channels = x.shape
    draws = jax.vmap(lambda key: jax.random.uniform(key, (2 + channels,)))(problem.keys)
    side = jnp.asarray(square_sides(height, width))[halvings]
    inside, _, _ = _window(draws, side, height, width)
    change = jnp.where(draws[:, None, None, 2:] < 0.5, -problem.eps, problem.eps)
    candidate = jnp.where(inside, problem.project(problem.clean + change), x)
    opposite = jnp.where(inside, problem.project(problem.clean - change), x)
    # A query that changes nothing would be wasted.
    return select((candidate == x).all(axis=(1, 2, 3)), opposite, candidate)


def _dipole(side: int) -> np.ndarray:
    """The L2 attack's pattern, [side, side] and of length 1: a peak above a dip."""

    def peak(height: int) -> np.ndarray:
        rows_from_middle = abs(np.arange(height) - height // 2)
        columns_from_middle = abs(np.arange(side) - side // 2)
        ring = np.maximum(rows_from_middle[:, None], columns_from_middle[None])
        values = np.cumsum(1 / np.arange(side // 2 + 1, 0, -1) ** 2)[::-1][ring]
        return np.asarray(values / (np.linalg.norm(values) or 1))

    pattern = np.concatenate([peak(side // 2), -peak(side - side // 2)])
    return np.asarray(pattern / np.linalg.norm(pattern))


def _on_the_sphere(problem: Problem, change: Array) -> Array:
    return jnp.clip(problem.clean + problem.eps * problem.goal.norm.direction(change), 0, 1)


def _tiles(problem: Problem) -> Array:
    """The start in L2: about 5 × 5 dipoles, turned at random, with a sign for each channel."""
    _, height, width, channels = problem.clean.shape
    side = max(min(height, width) // 5, 1)
    rows = height // side
    columns = width // side
    pattern = _dipole(side).astype(problem.clean.dtype)
    # The first coin turns a dipole, and the others are its signs.
    shape = rows, 1, columns, 1, 1 + channels
    heads = jax.vmap(lambda key: jax.random.bernoulli(key, shape=shape))(problem.keys)
    upright = pattern[None, None, :, None, :, None]
    turned = pattern.T[None, None, :, None, :, None]
    tiles = jnp.where(heads[..., :1], upright, turned) * jnp.where(heads[..., 1:], 1, -1)
    borders = [(size % side // 2, (size % side + 1) // 2) for size in (height, width)]
    grid = tiles.reshape(-1, rows * side, columns * side, channels)
    change = jnp.pad(grid, [(0, 0), *borders, (0, 0)])
    return _on_the_sphere(problem, change)


def _move_mass(problem: Problem, x: Array, halvings: Array) -> Array:
    """The move in L2: clears one square, and spends what that frees on a dipole in another."""
    _, height, width, channels = x.shape
    odd_sides = np.maximum(square_sides(height, width), 3) | 1
    sides = np.minimum(odd_sides, min(height, width))
    # Every size of dipole is padded to the largest, so that one program serves all queries.
    padded = [np.pad(_dipole(side), (0, sides[0] - side)) for side in sides]
    patterns = jnp.asarray(np.stack(padded), x.dtype)
    # Two draws place each square, one turns the dipole, and the rest are its signs.
    draws = jax.vmap(lambda key: jax.random.uniform(key, (5 + channels,)))(problem.keys)
    side = jnp.asarray(sides)[halvings]
    gains, rows, columns = _window(draws[:, :2], side, height, width)
    loses, _, _ = _window(draws[:, 2:4], side, height, width)
    rows = rows.clip(0, sides[0] - 1)
    columns = columns.clip(0, sides[0] - 1)
    dipole = select(
        draws[:, 4] < 0.5, patterns[halvings, rows, columns], patterns[halvings, columns, rows]
    )

    def mass(change: Array) -> Array:
        return jnp.square(change).sum(axis=(1, 2), keepdims=True)

    def unit(change: Array) -> Array:
        return change / jnp.maximum(jnp.sqrt(mass(change)), 1e-12)

    change = x - problem.clean
    signed = jnp.where(draws[:, None, None, 5:] < 0.5, -dipole, dipole)
    added = gains * signed + unit(gains * change)
    unspent = jnp.maximum(problem.eps**2 - per_image(mass(change).sum(axis=3), x), 0) / channels
    patch = unit(added) * jnp.sqrt(unspent + mass((gains | loses) * change))
    return _on_the_sphere(problem, jnp.where(gains, patch, jnp.where(loses, 0, change)))


class _Moves(NamedTuple):
    start: Callable[[Problem], Array]
    propose: Callable[[Problem, Array, Array], Array]


_MOVES = {"linf": _Moves(_stripes, _fill_square), "l2": _Moves(_tiles, _move_mass)}
