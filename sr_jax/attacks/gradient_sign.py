"""FGSM and BIM: one step or several from the clean image, along the sign of the gradient."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from sr_jax.attacks.checks import check_counts, check_step_size
from sr_jax.attacks.core import (
    Outcome,
    Probe,
    Problem,
    Search,
    finished,
    probe,
    repeat,
    require_gradient,
)
from sr_jax.attacks.tracing import compiled, predict
from sr_jax.types import Array, LogProbFn


def fgsm(
    model: LogProbFn,
    images: Any,
    labels: Any,
    eps: Any,
    *,
    targeted: bool = False,
    norm: str = "linf",
) -> Array:
    """One step: x + ε · direction(∇ₓ cross-entropy).

    The direction is the sign in L∞, and g / ‖g‖ in L2.

    Args:
      model, images, labels, eps, targeted, norm: as for every attack; see `sr_jax.attacks`.

    Returns:
      That point, clipped to [0, 1]: float [B, H, W, C].

    Example:
      >>> import jax.numpy as jnp
      >>> brightest = lambda x: x.reshape(len(x), -1)
      >>> fgsm(brightest, jnp.array([[[[0.75], [0.25]]]]), jnp.array([0]), 0.125).ravel().tolist()
      [0.625, 0.375]

    Reference:
      Goodfellow, Shlens and Szegedy, Explaining and harnessing adversarial examples, 2015.
    """
    return bim(model, images, labels, eps, steps=1, targeted=targeted, norm=norm)


def bim(
    model: LogProbFn,
    images: Any,
    labels: Any,
    eps: Any,
    *,
    steps: int = 10,
    step_size: float | None = None,
    targeted: bool = False,
    norm: str = "linf",
) -> Array:
    """FGSM's step, repeated from the clean image: x ← P(x + η · direction(∇ₓ cross-entropy)).

    Args:
      model, images, labels, eps, targeted, norm: as for every attack; see `sr_jax.attacks`.
      steps: their number.
      step_size: η, in pixel units. By default ε / `steps`.

    Returns:
      The last point, float [B, H, W, C], whether or not an earlier one fooled the model.

    Example:
      >>> import jax.numpy as jnp
      >>> brightest = lambda x: x.reshape(len(x), -1)
      >>> image = jnp.array([[[[0.75], [0.25]]]])
      >>> bim(brightest, image, jnp.array([0]), 0.5, steps=4).ravel().tolist()
      [0.25, 0.75]

    Reference:
      Kurakin, Goodfellow and Bengio, Adversarial examples in the physical world, 2017.
    """
    check_counts(steps=steps)
    check_step_size(step_size)
    problem = Problem.of(model, images, labels, eps, targeted, norm=norm)
    path = _follow(problem, steps, step_size, valid_pixels=True)
    adversarial = finished(path.found)
    require_gradient(path.is_stuck)
    return adversarial


def iterate(
    problem: Problem, steps: int, step_size: float | None = None, valid_pixels: bool = True
) -> Outcome:
    """BIM's last point, which is not judged.

    Without `valid_pixels`, a pixel stays within ε but may leave [0, 1].
    """
    return _follow(problem, steps, step_size, valid_pixels).found


class _Path(NamedTuple):
    """The point that BIM has reached, and for which images every gradient so far was 0."""

    found: Outcome
    is_stuck: Array

    def moved_to(self, x: Array, seen: Probe) -> "_Path":
        found = Outcome(x, self.found.succeeded, self.found.met_nan | seen.met_nan)
        return _Path(found, self.is_stuck & seen.is_flat)


def _follow(problem: Problem, steps: int, step_size: float | None, valid_pixels: bool) -> _Path:
    size = problem.eps / steps if step_size is None else step_size
    step = _step if valid_pixels else _unclipped_step
    start = _Path(problem.untouched(), is_stuck=jnp.ones(len(problem.labels), bool))
    return repeat(step, steps, start, problem, size)


@compiled
def _step(_: Array, path: _Path, problem: Problem, size: Array) -> _Path:
    seen = probe(problem.model, problem.goal.loss, path.found.images, problem)
    x = problem.project(path.found.images + size * seen.direction)
    return path.moved_to(x, seen)


@compiled
def _unclipped_step(_: Array, path: _Path, problem: Problem, size: Array) -> _Path:
    seen = probe(problem.model, problem.goal.loss, path.found.images, problem)
    x = path.found.images + size * seen.direction
    x = x.clip(problem.clean - problem.eps, problem.clean + problem.eps)
    return path.moved_to(x, seen)


class _State(NamedTuple):
    found: Outcome


def searches(classes: int) -> list[Search]:
    """FGSM as one search of one step."""
    return [Search(lambda problem: _State(problem.untouched()), _judged_step, 1)]


def _judged_step(_: Array, state: _State, problem: Problem) -> _State:
    found = iterate(problem, 1)
    return _State(problem.visit(found, found.images, predict(problem.model, found.images)))
