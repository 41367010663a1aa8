"""Each image's least perturbation: FAB towards likely classes, then descent in a shrinking ball."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from sr_jax.attacks import fast_adaptive_boundary
from sr_jax.attacks.checks import check_counts
from sr_jax.attacks.core import Outcome, Problem, finished, has_nan, margin, probe, repeat, select
from sr_jax.attacks.norms import per_image
from sr_jax.attacks.tracing import compiled, is_traced, predict
from sr_jax.types import Array, LogProbFn

_BISECTIONS = 12


def minimum(
    model: LogProbFn,
    images: Any,
    labels: Any,
    *,
    norm: str = "linf",
    steps: int = 100,
    most_targets: int = 9,
    targeted: bool = False,
) -> tuple[Array, Array]:
    """Searches for argmin ‖x − x₀‖ over the x in [0, 1] that the model misclassifies.

    FAB runs towards each of the likeliest wrong classes. From the nearest point that it finds,
    steps down the margin follow, in a ball that shrinks while the model is fooled and grows while
    it is not. Bisection ends the search. Every point returned does fool the model, so a distance is
    never below the true one. Nothing is random.

    Args:
      model, images, labels, targeted, norm: as for every attack; see `sr_jax.attacks`.
      steps: the number of FAB's steps towards each class. The shrinking ball takes twice as many.
      most_targets: how many classes FAB tries.

    Returns:
      The adversarial images, float [B, H, W, C], and their distances in pixel units, [B]. An image
      that is misclassified already has distance 0. One for which nothing was found comes back as it
      is, with distance `inf`.

    Example:
      >>> brightest = lambda x: x.reshape(len(x), -1)
      >>> found, distances = minimum(brightest, jnp.array([[[[0.75], [0.25]]]]), jnp.array([0]))
      >>> round(float(distances[0]), 2)
      0.25

    References:
      Croce and Hein, Minimally distorted adversarial examples with a fast adaptive boundary attack,
      2020.
      Pintor et al., Fast minimum-norm adversarial attacks through adaptive norm constraints, 2021.
    """
    check_counts(steps=steps, most_targets=most_targets)
    problem = Problem.of(model, images, labels, 0, targeted, norm=norm)
    outcome, distances = run(problem, steps, most_targets)
    found = finished(outcome)
    return found, jnp.where(has_nan(found), jnp.nan, distances)


class _Nearest(NamedTuple):
    """The nearest point so far that fools the model.

    Its margin is below −`clearance`, so that no rounding can undo its success.
    """

    images: Array
    distance: Array
    clearance: Array
    met_nan: Array


def run(problem: Problem, steps: int = 100, most_targets: int = 9) -> tuple[Outcome, Array]:
    """The outcome and the distances. The problem's ε plays no part."""
    nearest = _start(problem, predict(problem.model, problem.clean))
    if is_traced(nearest) or nearest.distance.any():
        targets = 1 if problem.goal.targeted else min(most_targets, problem.classes - 1)
        for rank in range(targets):
            rivals = problem.rivals(rank)
            _, nearest = repeat(_fab_step, steps, (problem.clean, nearest), problem, rivals)
        # Where FAB found nothing, the ball starts small and grows.
        reach = problem.goal.norm.diameter(problem.clean.shape[1:])
        radius = jnp.where(jnp.isinf(nearest.distance), reach / 64, nearest.distance)
        start = nearest.images, radius, nearest
        _, _, nearest = repeat(_shrink, 2 * steps, start, problem, 2 * steps)
        _, nearest = repeat(_bisect, _BISECTIONS, (problem.clean, nearest), problem)
    outcome = Outcome(nearest.images, jnp.isfinite(nearest.distance), nearest.met_nan)
    return outcome, nearest.distance


@compiled
def _start(problem: Problem, scores: Array) -> _Nearest:
    distance = jnp.where(problem.reached(scores), 0, jnp.inf).astype(problem.clean.dtype)
    rounding = 1e-5 * jnp.minimum(jnp.abs(scores).max(axis=1), 1)
    clearance = rounding + jnp.minimum(3e-4 * jnp.abs(margin(scores, problem)), 0.1)
    return _Nearest(problem.clean, distance, clearance, has_nan(scores))


def _fools(scores: Array, nearest: _Nearest, problem: Problem) -> Array:
    return margin(scores, problem) < -nearest.clearance


def _visit(
    nearest: _Nearest, x: Array, scores: Array, met_nan: Array, problem: Problem
) -> _Nearest:
    distance = problem.goal.norm.length(x - problem.clean)
    is_nearer = _fools(scores, nearest, problem) & (distance < nearest.distance)
    return nearest._replace(
        images=select(is_nearer, x, nearest.images),
        distance=jnp.where(is_nearer, distance, nearest.distance),
        met_nan=nearest.met_nan | met_nan,
    )


@compiled
def _fab_step(
    _: Array, state: tuple[Array, _Nearest], problem: Problem, rivals: Array
) -> tuple[Array, _Nearest]:
    x, nearest = state
    moved = fast_adaptive_boundary.move(x, problem, rivals)
    return moved.following, _visit(nearest, moved.point, moved.scores, moved.met_nan, problem)


@compiled
def _shrink(
    index: Array, state: tuple[Array, Array, _Nearest], problem: Problem, steps: Array
) -> tuple[Array, Array, _Nearest]:
    """One step down the margin.

    The step and the change of the radius both fall to nearly 0 along a cosine.
    """
    x, radius, nearest = state
    norm = problem.goal.norm
    decay = ((1 + jnp.cos(jnp.pi * index / steps)) / 2).astype(x.dtype)
    seen = probe(problem.model, lambda scores, problem: -margin(scores, problem), x, problem)
    nearest = _visit(nearest, x, seen.scores, seen.met_nan, problem)
    change = 0.001 + 0.02 * decay
    growth = jnp.where(jnp.isinf(nearest.distance), 1.1, 1 + change)
    grown = jnp.minimum(radius * growth, norm.diameter(x.shape[1:]))
    is_fooled = _fools(seen.scores, nearest, problem)
    radius = jnp.minimum(jnp.where(is_fooled, radius, grown), nearest.distance)
    radius = jnp.where(is_fooled, radius * (1 - change), radius)
    step = per_image(radius * (0.005 + 0.5 * decay**2), x) * seen.direction
    return norm.project(x + step, problem.clean, per_image(radius, x)), radius, nearest


@compiled
def _bisect(_: Array, state: tuple[Array, _Nearest], problem: Problem) -> tuple[Array, _Nearest]:
    """Halves the line between a point that is classified correctly and the nearest that is not."""
    correct, nearest = state
    middle = (correct + nearest.images) / 2
    scores = predict(problem.model, middle)
    correct = select(_fools(scores, nearest, problem), correct, middle)
    return correct, _visit(nearest, middle, scores, has_nan(scores), problem)
