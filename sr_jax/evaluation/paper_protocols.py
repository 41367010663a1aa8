"""FGSM and BIM as the paper runs them.

The `released` protocol does what the authors' code does, and the `corrected` one is without its
faults. Their ε is in standardised units: a pixel may move by ε times the standard deviation of its
channel.
"""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from sr_jax.attacks import checks, gradient_sign
from sr_jax.attacks.core import Goal, Outcome, Problem, log_odds
from sr_jax.attacks.norms import NORMS
from sr_jax.attacks.projected_gradient import written_cross_entropy
from sr_jax.attacks.tracing import predict
from sr_jax.errors import UserError
from sr_jax.evaluation.chosen_images import Selection
from sr_jax.loading import Model
from sr_jax.runtime import phrases
from sr_jax.types import Array, LogProbFn

RELEASED_IMAGES = 1344
"""The authors' code attacks only the first 21 batches of 64 test images."""
_STEPS = {"fgsm": 1, "bim": 10}
_PROTOCOLS = ("corrected", "released")


@dataclasses.dataclass(frozen=True)
class PaperAttack:
    """One of the paper's attacks, under one protocol, on a selection of images."""

    attack: str = "fgsm"
    protocol: str = "corrected"
    targeted: bool = False
    selection: Selection = dataclasses.field(default_factory=Selection)

    def __post_init__(self) -> None:
        _check_choice("attack", self.attack, _STEPS)
        _check_choice("protocol", self.protocol, _PROTOCOLS)

    def result_name(self, eps: float) -> str:
        """The name of its files in a run's folder."""
        aim = phrases.targeting(self.targeted)
        return f"attack_{self.attack}_{self.protocol}_{aim}_eps{eps:.8g}_{self.selection.name}"

    def radii_run(self, radii: Sequence[float]) -> list[float]:
        """Every ε that gets a result.

        The released protocol adds 0, to show what its clamp does alone.
        """
        if self.protocol == "released":
            radii = [*radii, 0.0]
        return list(dict.fromkeys(radii))

    def images_attacked(self) -> Selection:
        """The `selection`, as far as the protocol goes."""
        if self.protocol != "released" or self.selection.sample:
            return self.selection
        limit = min(self.selection.limit or RELEASED_IMAGES, RELEASED_IMAGES)
        return dataclasses.replace(self.selection, limit=limit)


def _check_choice(kind: str, name: str, choices: Collection[str]) -> None:
    if name not in choices:
        raise UserError(
            f"The paper's evaluation has no {kind} {name!r}. Choose from: {', '.join(choices)}."
        )


class Perturbed(NamedTuple):
    """An attacked batch.

    Attributes:
      outcome: of the attack.
      predictions: the label that the model then gives each image.
      is_stuck: whether an image could not be moved, because its gradient was 0.
    """

    outcome: Outcome
    predictions: Array
    is_stuck: Array


def perturb(model: Model, images: Array, labels: Array, eps: float, spec: PaperAttack) -> Perturbed:
    """Attacks a batch under the protocol."""
    mean = jnp.asarray(model.network.mean, images.dtype).reshape(1, 1, 1, -1)
    std = jnp.asarray(model.network.std, images.dtype).reshape(1, 1, 1, -1)
    is_released = spec.protocol == "released"
    goals = (labels + 1) % len(model.classes) if spec.targeted else labels
    loss = written_cross_entropy if is_released else log_odds
    differentiated: LogProbFn = model
    if is_released and not model.has_capsules:
        differentiated = jax.tree_util.Partial(_normalised_once, model)
    problem = Problem(
        model=differentiated,
        clean=images,
        labels=jnp.asarray(goals, jnp.int32),
        eps=jnp.broadcast_to(eps * std, images.shape),
        keys=jax.random.key(0),  # FGSM and BIM use no random numbers.
        goal=Goal(spec.targeted, NORMS["linf"], loss),
    )
    outcome = problem.untouched()
    if eps:
        outcome = gradient_sign.iterate(problem, _STEPS[spec.attack], valid_pixels=not is_released)
    adversarial = outcome.images
    is_stuck = (adversarial == images).all(axis=(1, 2, 3)) & (eps > 0)

    if is_released:
        # The authors' code clamps the standardised image to [−1, 1].
        adversarial = adversarial.clip(mean - std, mean + std)
    log_probs = predict(model, adversarial)
    outcome = problem.visit(outcome, adversarial, log_probs)
    return Perturbed(outcome, log_probs.argmax(axis=1), is_stuck)


def _normalised_once(model: Model, images: Array) -> Array:
    """A CNN head's own output, as the authors' code differentiates it.

    Where a probability rounds to 1 in float32, that class's term of the gradient is lost.
    `model(images)` has the same values, and a second log-softmax that restores the term.
    """
    return jnp.asarray(model.network.apply(model.variables, images, method="log_scores"))


def checked_radii(eps: Sequence[float]) -> list[float]:
    """Checks each ε, and refuses one such as 8 / 255.

    That is meant in pixel levels, but would be read in standardised units.
    """
    radii = checks.checked_radii(eps, NORMS["linf"], (1, 1), math.inf)
    for radius in radii:
        levels = round(255 * radius, 2)
        is_round_in_levels = math.isclose(255 * radius, levels, rel_tol=1e-7)
        is_round_as_it_is = math.isclose(radius, round(radius, 5), rel_tol=1e-7)
        if is_round_in_levels and not is_round_as_it_is:
            raise UserError(
                "The paper's attacks count ε in standard deviations of the data, so "
                f"{levels:g}/255 would not be {levels:g} pixel levels. Give an ε such as 0.1. For "
                f"pixel levels, use the audit: sr-jax audit RUN --eps={levels:g}/255."
            )
    return radii
