"""FGSM and BIM: one step or several from the clean image, along the sign of the gradient."""

from typing import Any, NamedTuple

from sr_jax.attacks.checks import check_counts, check_step_size
from sr_jax.attacks.core import Outcome, Problem, Search, finished, probe, repeat, require_gradient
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
    adversarial = finished(iterate(problem, steps, step_size))
    has_not_moved = (adversarial == problem.clean).reshape(len(adversarial), -1).all(axis=1)
    require_gradient(problem, adversarial, failed=has_not_moved)
    return adversarial


def iterate(
    problem: Problem, steps: int, step_size: float | None = None, valid_pixels: bool = True
) -> Outcome:
    """BIM's last point, which is not judged.

    Without `valid_pixels`, a pixel stays within ε but may leave [0, 1].
    """
    size = problem.eps / steps if step_size is None else step_size
    step = _step if valid_pixels else _unclipped_step
    return repeat(step, steps, problem.untouched(), problem, size)


@compiled
def _step(_: Array, found: Outcome, problem: Problem, size: Array) -> Outcome:
    seen = probe(problem.model, problem.goal.loss, found.images, problem)
    x = problem.project(found.images + size * seen.direction)
    return Outcome(x, found.succeeded, found.met_nan | seen.met_nan)


@compiled
def _unclipped_step(_: Array, found: Outcome, problem: Problem, size: Array) -> Outcome:
    seen = probe(problem.model, problem.goal.loss, found.images, problem)
    x = found.images + size * seen.direction
    x = x.clip(problem.clean - problem.eps, problem.clean + problem.eps)
    return Outcome(x, found.succeeded, found.met_nan | seen.met_nan)


class _State(NamedTuple):
    found: Outcome


def searches(classes: int) -> list[Search]:
    """FGSM as one search of one step."""
    return [Search(lambda problem: _State(problem.untouched()), _judged_step, 1)]


def _judged_step(_: Array, state: _State, problem: Problem) -> _State:
    found = iterate(problem, 1)
    return _State(problem.visit(found, found.images, predict(problem.model, found.images)))
