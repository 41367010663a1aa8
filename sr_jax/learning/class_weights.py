"""How much each class's images count in the loss."""

from collections.abc import Mapping, Sequence

import numpy as np

from sr_jax.errors import UserError
from sr_jax.runtime.phrases import listed

Asked = str | Mapping[str, float] | Sequence[float]
"""Weights by name, one weight for each class, or `balanced`.

That word gives every class the same total weight.
"""


def normalised(
    asked: Asked | None, classes: Sequence[str], labels: np.ndarray | None = None
) -> tuple[float, ...] | None:
    """A weight for each class, scaled so that the training images' mean weight is 1.

    The scale is fixed for the whole run. So the learning rate keeps its meaning, and a batch's loss
    does not depend on how its images are shared between devices.

    Args:
      asked: a class that it does not name has the weight 1.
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
    weights = 1 / np.maximum(counts, 1) if isinstance(asked, str) else _by_label(asked, classes)
    mean = weights @ counts / counts.sum()
    if not mean:
        raise UserError(
            "train.class_weights gives every training image the weight 0, so nothing would be "
            "learned."
        )
    return tuple((weights / mean).tolist())


def _by_label(asked: Mapping[str, float] | Sequence[float], classes: Sequence[str]) -> np.ndarray:
    if isinstance(asked, Mapping):
        unknown = [name for name in asked if name not in classes]
        if unknown:
            raise UserError(
                f"train.class_weights names {listed(unknown)}, but the classes are: "
                f"{listed(classes, 20)}."
            )
        return np.array([asked.get(name, 1.0) for name in classes])
    if len(asked) != len(classes):
        raise UserError(
            f"train.class_weights has {len(asked)} number(s), and the data has {len(classes)} "
            f"classes. Give weights by name, as in {classes[0]}:5, or one for each class in this "
            f"order: {listed(classes, 20)}."
        )
    return np.array(asked, float)
