"""FGSM and BIM as the paper runs them: as the authors' code does, `released`, or without its
faults, `corrected`.

Their ε is in standardised units: a pixel may move by ε times the standard deviation of its channel.
"""

import dataclasses
import math
from collections.abc import Sequence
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
from sr_jax.types import Array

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
        for kind, name, names in (
            ("attack", self.attack, _STEPS),
            ("protocol", self.protocol, _PROTOCOLS),
        ):
            if name not in names:
                raise UserError(
                    f"The paper's evaluation has no {kind} {name!r}. Choose from: "
                    f"{', '.join(names)}."
                )

    def result_name(self, eps: float) -> str:
        """The name of its files in a run's folder."""
        aim = phrases.targeting(self.targeted)
        return f"attack_{self.attack}_{self.protocol}_{aim}_eps{eps:.8g}_{self.selection.name}"

    def radii_run(self, radii: Sequence[float]) -> list[float]:
        """Every ε that gets a result.

        The released protocol adds 0, to show what its clamp does alone.
        """
        return list(dict.fromkeys([*radii, 0.0] if self.protocol == "released" else radii))

    def images_attacked(self) -> Selection:
        """The `selection`, as far as the protocol goes."""
        if self.protocol != "released" or self.selection.sample:
            return self.selection
        limit = min(self.selection.limit or RELEASED_IMAGES, RELEASED_IMAGES)
        return dataclasses.replace(self.selection, limit=limit)


class Perturbed(NamedTuple):
    """An attacked batch: the outcome, the label that each image is then given, and whether its
    gradient was 0.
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
    problem = Problem(
        model=jax.tree_util.Partial(_normalised_once, model)
        if is_released and not model.has_capsules
        else model,
        clean=images,
        labels=jnp.asarray(goals, jnp.int32),
        eps=jnp.broadcast_to(eps * std, images.shape),
        keys=jax.random.key(0),  # FGSM and BIM use no random numbers.
        goal=Goal(spec.targeted, NORMS["linf"], written_cross_entropy if is_released else log_odds),
    )
    found = problem.untouched()
    if eps:
        found = gradient_sign.iterate(problem, _STEPS[spec.attack], valid_pixels=not is_released)
    is_stuck = (found.images == images).all(axis=(1, 2, 3)) & (eps > 0)

    # The authors' code clamps the standardised image to [−1, 1].
    x = found.images.clip(mean - std, mean + std) if is_released else found.images
    log_probs = predict(model, x)
    return Perturbed(problem.visit(found, x, log_probs), log_probs.argmax(axis=1), is_stuck)


def _normalised_once(model: Model, images: Array) -> Array:
    """A CNN head's own output, as the authors' code differentiates it.

    Where a probability rounds to 1 in float32, that class's term of the gradient is lost.
    `model(images)` has the same values, and a second log-softmax that restores the term.
    """
    return jnp.asarray(model.network.apply(model.variables, images, method="log_scores"))


def checked_radii(eps: Sequence[float]) -> list[float]:
    """Refuses an ε such as 8 / 255, which is meant in pixel levels but would be read in
    standardised units.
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
