"""Signs that a model's gradients mislead the attacks, so that it seems more robust than it is.

See Carlini et al., On evaluating adversarial robustness, 2019.
"""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
import scipy.stats

from sr_jax.attacks.table import Attack

PROBED = 128
"""The number of images that these checks may attack in addition to the audit's own work."""
MASKED = "Gradients may be masked"


def first_to_probe(rows: np.ndarray) -> np.ndarray:
    """bool [N]: the first `PROBED` of the `rows` that are true."""
    return np.asarray(rows & (np.cumsum(rows) <= PROBED))


def between_attacks(
    attacks: Mapping[str, Attack],
    correct: np.ndarray,
    fooled: Callable[[str, np.ndarray], np.ndarray],
    probed: int,
) -> Iterator[str]:
    """Warnings that an attack beat one that should be stronger.

    `fooled(name, rows)` is the part of `rows` on which an attack succeeds. It attacks those that it
    has not tried.
    """

    def of_kind(*kinds: str) -> list[str]:
        return [name for name, attack in attacks.items() if attack.kind in kinds]

    iterated = of_kind("iterated")
    if not iterated:
        return
    for name in of_kind("one step"):
        rows = correct & (np.arange(len(correct)) < probed)
        by_one_step = int(fooled(name, rows).sum())
        by_many_steps = int(fooled(iterated[0], rows).sum())
        if _exceeds(by_one_step, by_many_steps, int(rows.sum())):
            yield (
                f"one step beats many: {name} succeeded on {by_one_step} images, and "
                f"{iterated[0]} on {by_many_steps}. {MASKED}."
            )
    for name in of_kind("black box"):
        survivors = correct
        for white_box in of_kind("one step", "iterated", "white box"):
            survivors = survivors & ~fooled(white_box, survivors)
        left = int(survivors.sum())
        by_black_box = int(fooled(name, survivors).sum())
        if _exceeds(left, left - by_black_box, len(correct)):
            yield (
                f"{name} succeeded on {by_black_box} of the {left} images that the gradient "
                f"attacks left. {MASKED}."
            )


def between_radii(robust_at_smaller: np.ndarray, robust: np.ndarray) -> Iterator[str]:
    """A warning that the attacks left more images correct than they did at a smaller ε."""
    if _exceeds(int(robust.sum()), int(robust_at_smaller.sum()), len(robust)):
        yield f"the attacks succeed less often than at a smaller ε. {MASKED}."


def _exceeds(more: int, fewer: int, total: int) -> bool:
    """Whether `more` of `total` is above `fewer` of `total` by more than sampling error.

    This is Fisher's exact test, one-sided at 2.5%.
    """
    table = [[more, total - more], [fewer, total - fewer]]
    return bool(scipy.stats.fisher_exact(table, "greater").pvalue < 0.025)
