"""Projected gradient descent, for attacks and for adversarial training."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sr_jax import losses
from sr_jax.attacks import norms
from sr_jax.attacks.checks import check_counts, check_step_size
from sr_jax.attacks.core import Goal, Outcome, Problem, Search, probe, solve
from sr_jax.attacks.tracing import compiled, predict
from sr_jax.types import Array, LogProbFn


def pgd(
    model: LogProbFn,
    images: Any,
    labels: Any,
    eps: Any,
    *,
    steps: int = 40,
    step_size: float | None = None,
    restarts: int = 1,
    targeted: bool = False,
    key: Array | None = None,
    norm: str = "linf",
) -> Array:
    """x ← P(x + η · direction(∇ₓ cross-entropy)), from a uniform random start in the ball.

    Args:
      model, images, labels, eps, targeted, key, norm: as for every attack; see `sr_jax.attacks`.
      steps: the number of steps from each start.
      step_size: η, in pixel units. By default 2.5 ε / `steps`.
      restarts: the number of starts.

    Returns:
      The first point that succeeds, or else the last: float [B, H, W, C].

    Example:
      >>> import jax.numpy as jnp
      >>> brightest = lambda x: x.reshape(len(x), -1)
      >>> found = pgd(brightest, jnp.array([[[[0.75], [0.25]]]]), jnp.array([0]), 0.5, norm="l2")
      >>> brightest(found).argmax(axis=1).tolist()
      [1]

    Reference:
      Madry et al., Towards deep learning models resistant to adversarial attacks, 2018.
    """
    check_counts(steps=steps, restarts=restarts)
    check_step_size(step_size)
    problem = Problem.of(model, images, labels, eps, targeted, key, norm)
    return solve(problem, searches(problem.classes, restarts, steps, step_size))


def training_images(
    log_probs: LogProbFn,
    keys: Array,
    images: Array,
    labels: Array,
    *,
    eps: float,
    norm: str,
    steps: int,
    step_size: float,
    unroll: bool = False,
) -> Array:
    """PGD's last point, for use inside a compiled training step. No gradient flows through it.

    It checks nothing, computes in the precision of its caller, and does not stop at the first
    success.
    """
    goal = Goal(False, norms.named(norm), written_cross_entropy)
    problem = Problem(log_probs, images, labels, jnp.asarray(eps, images.dtype), keys, goal)
    start = _State(problem.random_start(), problem.untouched())
    last = jax.lax.fori_loop(
        0, steps, lambda _, state: _ascend(state, problem, step_size), start, unroll=unroll
    )
    return jax.lax.stop_gradient(last.x)


def written_cross_entropy(log_probs: Array, problem: Problem) -> Array:
    """−log p[y] as training and the authors' code write it, and so with their rounding."""
    return problem.goal.sign * losses.cross_entropy(log_probs, problem.labels)


def searches(
    classes: int, restarts: int = 1, steps: int = 40, step_size: float | None = None
) -> list[Search]:
    """One search for each restart.

    Each has one more pass than `steps`, so that the last point is judged too.
    """
    step = functools.partial(_step, steps=steps, size=step_size)
    return [
        Search(functools.partial(_start, restart), step, steps + 1) for restart in range(restarts)
    ]


class _State(NamedTuple):
    x: Array
    found: Outcome


@compiled
def _start(restart: int, problem: Problem) -> _State:
    return _State(problem.reseeded(restart).random_start(), problem.untouched())


@compiled
def _step(_: Array, state: _State, problem: Problem, steps: int, size: float | None) -> _State:
    return _ascend(state, problem, 2.5 * problem.eps / steps if size is None else size)


def _ascend(state: _State, problem: Problem, size: Array | float) -> _State:
    """Judges the present point on the model, and steps to the next one."""
    source = problem.model if problem.surrogate is None else problem.surrogate
    seen = probe(source, problem.goal.loss, state.x, problem)
    scores = seen.scores if problem.surrogate is None else predict(problem.model, state.x)
    following = problem.project(state.x + size * seen.direction)
    return _State(following, problem.visit(state.found, state.x, scores, seen.met_nan))
