"""The transfer and vote attacks: PGD with the gradients of another function, the surrogate."""

from typing import Any

from sr_jax.attacks import checks, projected_gradient
from sr_jax.attacks.core import Problem, solve
from sr_jax.attacks.tracing import with_present_weights
from sr_jax.errors import UserError
from sr_jax.types import Array, LogProbFn


def transfer(
    model: LogProbFn,
    images: Any,
    labels: Any,
    eps: Any,
    *,
    source: LogProbFn,
    steps: int = 40,
    targeted: bool = False,
    key: Array | None = None,
    norm: str = "linf",
) -> Array:
    """PGD with the gradients of another model.

    Success is judged on `model`, which needs no gradient.

    Args:
      model, images, labels, eps, targeted, key, norm: as for every attack; see `sr_jax.attacks`.
      source: a model of the same images and classes.
      steps: the number of PGD's steps.

    Returns:
      The first point that succeeds on `model`, or else the last: float [B, H, W, C].

    Example:
      >>> import jax.numpy as jnp
      >>> brightest = lambda x: x.reshape(len(x), -1)
      >>> rounded = lambda x: brightest(jnp.round(x))
      >>> image = jnp.array([[[[0.75], [0.25]]]])
      >>> found = transfer(rounded, image, jnp.array([0]), 0.3, source=brightest)
      >>> rounded(found).argmax(axis=1).tolist()
      [1]

    Reference:
      Papernot et al., Practical black-box attacks against machine learning, 2017.
    """
    checks.check_counts(steps=steps)
    problem = Problem.of(model, images, labels, eps, targeted, key, norm)
    problem = problem._replace(surrogate=checked_surrogate(source, problem.classes, problem.clean))
    return solve(problem, projected_gradient.searches(problem.classes, steps=steps))


def vote(
    model: Any,
    images: Any,
    labels: Any,
    eps: Any,
    *,
    steps: int = 40,
    targeted: bool = False,
    key: Array | None = None,
    norm: str = "linf",
) -> Array:
    """PGD on the class layer's votes, which skips its routing.

    Success is judged on the whole model.

    Args:
      model: from `sr_jax.load`, with a capsule head. For a surrogate of your own, use `transfer`.
      images, labels, eps, targeted, key, norm: as for every attack; see `sr_jax.attacks`.
      steps: the number of PGD's steps.

    Returns:
      The first point that succeeds, or else the last: float [B, H, W, C].

    Example:
      >>> import sr_jax
      >>> model = sr_jax.load("cifar10_sr1")  # doctest: +SKIP
      >>> adversarial = vote(model, images, labels, 8 / 255)  # doctest: +SKIP

    Reference:
      Gu, Wu and Tresp, Effective and efficient vote attack on capsule networks, 2021.
    """
    source = votes_of(model)
    if source is None:
        raise UserError(
            "The vote attack needs a model from sr_jax.load whose routing has vote_logits."
        )
    return transfer(
        model,
        images,
        labels,
        eps,
        source=source,
        steps=steps,
        targeted=targeted,
        key=key,
        norm=norm,
    )


def votes_of(model: Any) -> LogProbFn | None:
    """The function whose gradients the vote attack follows, or None if the model has no votes."""
    return model.vote_surrogate() if hasattr(model, "vote_surrogate") else None


def checked_surrogate(
    source: LogProbFn, classes: int, batch: Array, *other_batches: Any
) -> LogProbFn:
    """`source` with its present weights, once it has passed the checks that the model passes."""
    present = with_present_weights(source, batch, *other_batches)
    found = checks.count_classes(present, batch)
    if found != classes:
        raise UserError(
            f"The transfer attack's source has {found} classes, and the model {classes}."
        )
    checks.check_behaviour(source, present, batch)
    return present
