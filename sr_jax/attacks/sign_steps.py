"""Attacks that take fixed steps along the gradient's sign: FGSM, BIM, PGD, and PGD on another model."""

import functools

import jax

from sr_jax.attacks.core import Outcome, Problem, cross_entropy, merge, predict, probe, repeat
from sr_jax.types import Array, LogProbFn


def iterate(problem: Problem, steps: int, step_size: Array | float | None = None, valid_pixels: bool = True) -> Outcome:
    """BIM: `steps` steps from the clean image, of ε / `steps` unless told. With one step it is FGSM.

    The result is the last point, as in the paper, so `succeeded` is left false for the caller to judge.
    Without `valid_pixels` the steps stay within ε but may leave [0, 1].
    """
    size = problem.eps / steps if step_size is None else step_size
    return repeat(functools.partial(_bim_step, valid_pixels=valid_pixels), steps, problem.untouched(), problem, size)


@functools.partial(jax.jit, static_argnames="valid_pixels")
def _bim_step(_: Array, found: Outcome, problem: Problem, size: Array, valid_pixels: bool) -> Outcome:
    seen = probe(problem.model, cross_entropy, found.images, problem)
    x = found.images + size * seen.direction
    x = problem.project(x) if valid_pixels else x.clip(problem.clean - problem.eps, problem.clean + problem.eps)
    return Outcome(x, found.succeeded, found.met_nan | seen.met_nan)


def fgsm(problem: Problem) -> Outcome:
    """FGSM, judged."""
    found = iterate(problem, 1)
    return problem.visit(found, found.images, predict(problem.model, found.images))


def pgd(
    problem: Problem,
    steps: int = 40,
    step_size: Array | float | None = None,
    restarts: int = 1,
    surrogate: LogProbFn | None = None,
) -> Outcome:
    """PGD from a uniform start, with steps of 2.5 ε / `steps` unless told.

    With a `surrogate`, the gradients are that function's, and success is still judged on the problem's model.
    """
    size = 2.5 * problem.eps / steps if step_size is None else step_size
    found = problem.untouched()
    for restart in range(restarts):
        start = (_random_start(problem, restart), found)
        # One more pass than steps, so that the last point is judged too.
        _, attempt = repeat(
            _pgd_step, steps + 1, start, problem, size, surrogate, done=lambda state: state[1].succeeded
        )
        found = merge(found, attempt)
    return found


@jax.jit
def _random_start(problem: Problem, restart: Array) -> Array:
    return problem.reseeded(restart).random_start()


@jax.jit
def _pgd_step(
    _: Array, state: tuple[Array, Outcome], problem: Problem, size: Array, surrogate: LogProbFn | None
) -> tuple[Array, Outcome]:
    x, found = state
    seen = probe(problem.model if surrogate is None else surrogate, cross_entropy, x, problem)
    log_probs = seen.log_probs if surrogate is None else problem.model(x)
    return problem.project(x + size * seen.direction), problem.visit(found, x, log_probs, seen.met_nan)
