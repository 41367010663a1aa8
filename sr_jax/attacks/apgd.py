"""Auto-PGD (Croce and Hein, 2020): PGD with momentum, and a step that halves when progress stalls."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sr_jax.attacks.core import Outcome, Problem, cross_entropy, merge, predict, probe, repeat, select
from sr_jax.types import Array

MOST_TARGETS = 9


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
    was_halved: Array  # At the last check.
    found: Outcome


def check_intervals(steps: int) -> np.ndarray:
    """For each step from 0, the steps since the last check if one is due after it, and otherwise 0.

    Of 100 steps, checks follow 22, 41, 57, 70, 80, 87, 93 and 99.
    """
    marks = [0, *sorted({-(-percent * steps // 100) for percent in (22, 41, 57, 70, 80, 87, 93, 99)})]
    intervals = np.zeros(steps + 1, np.int32)
    for earlier, mark in itertools.pairwise(marks):
        intervals[mark] = mark - earlier
    return intervals


def apgd_ce(problem: Problem, steps: int = 100) -> Outcome:
    """Auto-PGD on the cross-entropy."""
    return _run(problem, steps, None, problem.untouched())


def apgd_t(problem: Problem, steps: int = 100, most_targets: int = MOST_TARGETS) -> Outcome:
    """Auto-PGD on the targeted DLR loss, once for each of the likeliest wrong classes.

    When the problem is targeted it runs once, towards the label and away from the clean prediction.
    """
    found = problem.untouched()
    for rank in range(1 if problem.goal.targeted else min(most_targets, problem.classes - 1)):
        found = merge(found, towards_rank(problem, rank, steps, found))
    return found


def towards_rank(problem: Problem, rank: int, steps: int = 100, found: Outcome | None = None) -> Outcome:
    """One of `apgd_t`'s runs: its rival is the class at `rank`, from 0, among those other than the label."""
    log_probs = predict(problem.model, problem.clean)
    is_label = problem.labels[:, None] == jnp.arange(log_probs.shape[1])[None]
    rivals = jnp.lexsort((-log_probs, is_label), axis=1)[:, rank]
    return _run(problem.reseeded(rank + 1), steps, rivals, found or problem.untouched())


def _dlr(log_probs: Array, problem: Problem, rivals: Array) -> Array:
    """−(z[y] − z[t]) / (z(1) − (z(3) + z(4)) / 2); with under 4 classes, z[t] − z[y]."""
    label, rival = (jnp.take_along_axis(log_probs, index[:, None], axis=1)[:, 0] for index in (problem.labels, rivals))
    gap = label - rival if problem.goal.targeted else rival - label
    if log_probs.shape[1] < 4:
        return gap
    top = jax.lax.top_k(log_probs, 4)[0]
    return gap / jnp.maximum(top[:, 0] - (top[:, 2] + top[:, 3]) / 2, 1e-12)


def _run(problem: Problem, steps: int, rivals: Array | None, found: Outcome) -> Outcome:
    shared = (problem, rivals, jnp.asarray(check_intervals(steps)))
    return repeat(_step, steps + 1, _start(problem, found), *shared, done=lambda state: state.found.succeeded).found


@jax.jit
def _start(problem: Problem, found: Outcome) -> _State:
    x, zero = problem.random_start(), jnp.zeros(len(problem.labels), problem.clean.dtype)
    lowest = zero - jnp.inf
    return _State(x, x, lowest, x, lowest, jnp.zeros_like(x), zero + 2, zero, lowest, zero > 0, found)


@jax.jit
def _step(index: Array, state: _State, problem: Problem, rivals: Array | None, intervals: Array) -> _State:
    """Judges the point that `index` steps have reached, makes any check that is due, and takes the next step."""
    objective = cross_entropy if rivals is None else lambda z, problem: _dlr(z, problem, rivals)
    seen = probe(problem.model, objective, state.x, problem)
    value, first = seen.value.astype(state.value.dtype), index == 0
    improved = (value > state.best_value) | first
    best, best_direction = select(improved, state.x, state.best), select(improved, seen.direction, state.best_direction)
    best_value = jnp.where(improved, value, state.best_value)
    raised = state.raised + ((value > state.value) & ~first)

    due = intervals[index] > 0
    stalled = ~state.was_halved & (best_value <= state.checked_value)
    halve = due & ((raised < 0.75 * intervals[index]) | stalled)
    scale = jnp.where(halve, state.scale / 2, state.scale)
    x, direction = select(halve, best, state.x), select(halve, best_direction, seen.direction)

    q = problem.project(x + scale.reshape(-1, *[1] * (x.ndim - 1)) * problem.eps * direction)
    following = jnp.where(first, q, problem.project(x + 0.75 * (q - x) + 0.25 * (x - state.previous)))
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
        found=problem.visit(state.found, state.x, seen.log_probs, seen.met_nan),
    )
