"""`train.class_weights`: how much each class's images count in the loss."""

from collections.abc import Sequence

import numpy as np

from sr_jax.errors import UserError


def normalised(
    asked: str | Sequence[float] | None, classes: Sequence[str], labels: np.ndarray | None = None
) -> tuple[float, ...] | None:
    """A weight for each class, scaled so that the training images' mean weight is 1.

    The scale is fixed for the whole run. So the learning rate keeps its meaning, and a batch's loss
    does not depend on how its images are shared between devices.

    Args:
      asked: `balanced`, which gives every class the same total weight; one number for each class;
        or None.
      classes: their names, by label.
      labels: of the training images, [N]. Until those are known, the classes count as equally
        common.

    Example:
      >>> normalised("balanced", ["common", "rare"], np.array([0, 0, 0, 0, 1]))
      (0.625, 2.5)
    """
    if asked is None:
        return None
    counts = (
        np.ones(len(classes)) if labels is None else np.bincount(labels, minlength=len(classes))
    )
    weights = 1 / np.maximum(counts, 1) if asked == "balanced" else np.array(asked, float)
    if len(weights) != len(classes):
        raise UserError(
            f"train.class_weights has {len(weights)} number(s), and the data has {len(classes)} "
            "classes. Give one for each, in this order: "
            f"{', '.join(classes[:20])}{', ...' * (len(classes) > 20)}."
        )
    if not (mean := weights @ counts / counts.sum()):
        raise UserError(
            "train.class_weights gives every training image the weight 0, so nothing would be "
            "learned."
        )
    return tuple((weights / mean).tolist())
