"""Auto-PGD (Croce and Hein, 2020): PGD with momentum, whose step halves when progress stalls."""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sr_jax.attacks.checks import check_counts
from sr_jax.attacks.core import Outcome, Problem, Search, gap, log_odds, probe, select, solve
from sr_jax.attacks.norms import per_image
from sr_jax.attacks.tracing import compiled
from sr_jax.types import Array, LogProbFn

MOST_TARGETS = 9
_CHECKS_AT_PERCENT = (22, 41, 57, 70, 80, 87, 93, 99)


def apgd_ce(
    model: LogProbFn,
    images: Any,
    labels: Any,
    eps: Any,
    *,
    steps: int = 100,
    targeted: bool = False,
    key: Array | None = None,
    norm: str = "linf",
) -> Array:
    """Auto-PGD on the cross-entropy, from a random start.

    With q = P(x + η · direction(gradient)), a step goes to

        P(x + 0.75 (q − x) + 0.25 (x − the point before))

    η starts at 2ε. Where an image's loss has stalled, its η is halved and it goes back to its best
    point.

    Args:
      model, images, labels, eps, targeted, key, norm: as for every attack; see `sr_jax.attacks`.
      steps: their number.

    Returns:
      The first point that succeeds, or else the last: float [B, H, W, C].

    Example:
      >>> brightest = lambda x: x.reshape(len(x), -1)
      >>> found = apgd_ce(brightest, jnp.array([[[[0.75], [0.25]]]]), jnp.array([0]), 0.3)
      >>> brightest(found).argmax(axis=1).tolist()
      [1]

    Reference:
      Croce and Hein, Reliable evaluation of adversarial robustness with an ensemble of diverse
      parameter-free attacks, 2020.
    """
    check_counts(steps=steps)
    problem = Problem.of(model, images, labels, eps, targeted, key, norm)
    return solve(problem, [_search(None, steps)])


def apgd_t(
    model: LogProbFn,
    images: Any,
    labels: Any,
    eps: Any,
    *,
    steps: int = 100,
    most_targets: int = MOST_TARGETS,
    targeted: bool = False,
    key: Array | None = None,
    norm: str = "linf",
) -> Array:
    """Auto-PGD on the targeted DLR loss, towards each of the likeliest wrong classes t in turn.

    The loss is (z[t] − z[y]) / (z(1) − (z(3) + z(4)) / 2), where z(1) is the largest score. With
    under 4 classes it is z[t] − z[y]. Any mistake is a success. With `targeted=True` it runs once,
    towards `labels`.

    Args:
      model, images, labels, eps, targeted, key, norm: as for every attack; see `sr_jax.attacks`.
      steps: the number of steps towards each class.
      most_targets: how many classes are tried.

    Returns:
      The first point that succeeds, or else the last: float [B, H, W, C].

    Example:
      >>> brightest = lambda x: x.reshape(len(x), -1)
      >>> found = apgd_t(brightest, jnp.array([[[[0.75], [0.0], [0.25]]]]), jnp.array([0]), 0.3)
      >>> brightest(found).argmax(axis=1).tolist()
      [2]

    Reference:
      Croce and Hein, 2020, as for `apgd_ce`.
    """
    check_counts(steps=steps, most_targets=most_targets)
    problem = Problem.of(model, images, labels, eps, targeted, key, norm)
    return solve(problem, searches_t(problem.classes, steps, 1 if targeted else most_targets))


def searches_ce(classes: int) -> list[Search]:
    """The one search of APGD-CE."""
    return [_search(None, 100)]


def searches_t(classes: int, steps: int = 100, most_targets: int = MOST_TARGETS) -> list[Search]:
    """One search for each target."""
    return [_search(rank, steps) for rank in range(min(most_targets, classes - 1))]


def check_intervals(steps: int) -> np.ndarray:
    """For each step, the number of steps since the last check of progress, or 0 if none is due."""
    checks = {-(-percent * steps // 100) for percent in _CHECKS_AT_PERCENT}
    marks = [0, *sorted(checks)]
    intervals = np.zeros(steps + 1, np.int32)
    for earlier, mark in itertools.pairwise(marks):
        intervals[mark] = mark - earlier
    return intervals


class _State(NamedTuple):
    x: Array
    previous: Array
    value: Array  # The objective at `previous`.
    best: Array
    best_value: Array
    best_direction: Array
    scale: Array  # The step is scale · ε.
    raised: Array  # Steps since the last check that raised the objective.
    checked_value: Array  # `best_value` at the last check.
    was_halved: Array  # Whether the last check halved the step.
    rivals: Array | None  # None for the cross-entropy.
    found: Outcome


def _search(rank: int | None, steps: int) -> Search:
    """Towards the wrong class of that `rank` on the DLR loss, or with None on the cross-entropy."""

    def start(problem: Problem) -> Any:
        if rank is None:
            return _start(problem, None)
        return _start(problem.reseeded(rank + 1), problem.rivals(rank))

    step = functools.partial(_step, intervals=jnp.asarray(check_intervals(steps)))
    return Search(start, step, steps + 1)  # One more pass judges the last point.


def _dlr(scores: Array, problem: Problem, rivals: Array) -> Array:
    """The difference of logits ratio, which does not change when the scores are scaled."""
    if scores.shape[1] < 4:
        return gap(scores, problem, rivals)
    top = jax.lax.top_k(scores, 4)[0]
    spread = top[:, 0] - (top[:, 2] + top[:, 3]) / 2
    return gap(scores, problem, rivals) / jnp.maximum(spread, 1e-12)


@compiled
def _start(problem: Problem, rivals: Array | None) -> _State:
    x = problem.random_start()
    zero = jnp.zeros(len(problem.labels), problem.clean.dtype)
    lowest = zero - jnp.inf
    return _State(
        x=x,
        previous=x,
        value=lowest,
        best=x,
        best_value=lowest,
        best_direction=jnp.zeros_like(x),
        scale=zero + 2,
        raised=zero,
        checked_value=lowest,
        was_halved=zero > 0,
        rivals=rivals,
        found=problem.untouched(),
    )


@compiled
def _step(index: Array, state: _State, problem: Problem, intervals: Array) -> _State:
    """Judges the point that `index` steps have reached, makes any due check, and steps on."""
    objective = log_odds if state.rivals is None else functools.partial(_dlr, rivals=state.rivals)
    seen = probe(problem.model, objective, state.x, problem)
    value = seen.value.astype(state.value.dtype)
    first = index == 0
    improved = (value > state.best_value) | first
    best = select(improved, state.x, state.best)
    best_direction = select(improved, seen.direction, state.best_direction)
    best_value = jnp.where(improved, value, state.best_value)
    raised = state.raised + ((value > state.value) & ~first)

    # The paper's two conditions: too few steps raised the objective, or its best has not risen.
    due = intervals[index] > 0
    stalled = ~state.was_halved & (best_value <= state.checked_value)
    halve = due & ((raised < 0.75 * intervals[index]) | stalled)
    scale = jnp.where(halve, state.scale / 2, state.scale)
    x = select(halve, best, state.x)
    direction = select(halve, best_direction, seen.direction)

    q = problem.project(x + per_image(scale, x) * problem.eps * direction)
    with_momentum = problem.project(x + 0.75 * (q - x) + 0.25 * (x - state.previous))
    following = jnp.where(first, q, with_momentum)
    return _State(
        x=following,
        previous=x,
        value=jnp.where(halve, best_value, value),
        best=best,
        best_value=best_value,
        best_direction=best_direction,
        scale=scale,
        raised=jnp.where(due, 0, raised),
        checked_value=jnp.where(due | first, best_value, state.checked_value),
        was_halved=jnp.where(due, halve, state.was_halved),
        rivals=state.rivals,
        found=problem.visit(state.found, state.x, seen.scores, seen.met_nan),
    )
