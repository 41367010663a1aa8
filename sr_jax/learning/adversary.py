"""The attack that adversarial training learns from."""

import dataclasses

from sr_jax.attacks.projected_gradient import training_images
from sr_jax.types import Array, LogProbFn


@dataclasses.dataclass(frozen=True)
class Adversary:
    """PGD on the cross-entropy from a random start (Madry et al., 2018).

    With one step it is the attack of Wong et al. (2020).

    Attributes:
      eps: the radius, in pixel units.
      step_size: by default 2.5 ε / `steps`, or 1.25 ε for a single step.
      unroll: write the steps out, where the network's gradient would be slow inside a compiled
          loop.
    """

    eps: float
    norm: str = "linf"
    steps: int = 10
    step_size: float | None = None
    unroll: bool = False

    def __call__(self, log_probs: LogProbFn, keys: Array, images: Array, labels: Array) -> Array:
        """The attacked images [B, H, W, C], each from its own key.

        No gradient flows through them.
        """
        step_size = self.step_size or 2.5 * self.eps / max(self.steps, 2)
        return training_images(
            log_probs,
            keys,
            images,
            labels,
            eps=self.eps,
            norm=self.norm,
            steps=self.steps,
            step_size=step_size,
            unroll=self.unroll,
        )

    def for_validation(self) -> "Adversary":
        """The same attack with at least ten steps.

        That exposes a network which defeats only one-step attacks.
        """
        return dataclasses.replace(self, steps=max(self.steps, 10), step_size=None)
