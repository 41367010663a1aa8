"""Summarises the data before training, and warns of likely mistakes in it."""

import collections
import textwrap

import numpy as np
from tabulate import tabulate

from sr_jax.data.types import Dataset, Examples
from sr_jax.runtime import console

_MOST_CLASSES_SHOWN = 20
_DARKEST_WHITE = 32


def summary(dataset: Dataset) -> str:
    """A table of the images in each class and split.

    Of many classes, it shows the rarest and the commonest.

    Example:
      >>> from sr_jax import config, data
      >>> print(data.summary(data.load(config.load("digits_sr"))).splitlines()[0])
      10 classes of 8×8×1 images
    """
    info = dataset.info
    splits = sorted(dataset.splits, key=lambda name: (name != "train", name != "validation", name))
    counts = np.stack(
        [np.bincount(dataset.splits[name].labels, minlength=len(info.classes)) for name in splits],
        1,
    )
    rows = [
        [name, *(f"{n:,}" for n in row)] for name, row in zip(info.classes, counts, strict=True)
    ]
    if len(rows) > _MOST_CLASSES_SHOWN:
        order, half = np.argsort(-counts[:, 0], kind="stable"), _MOST_CLASSES_SHOWN // 4
        between = [
            f"({len(rows) - 2 * half:,} more)",
            *(f"{n:,}" for n in counts[order[half:-half]].sum(0)),
        ]
        rows = [*(rows[i] for i in order[:half]), between, *(rows[i] for i in order[-half:])]
    rows.append(["all", *(f"{n:,}" for n in counts.sum(0))])
    alignment = ["left", *["right"] * len(splits)]
    table = tabulate(
        rows, ["class", *splits], tablefmt="plain", colalign=alignment, disable_numparse=True
    )
    return (
        f"{len(info.classes):,} classes of "
        f"{'×'.join(map(str, info.shape))} images\n{textwrap.indent(table, '  ')}"
    )


def warn_of_training_images(
    train: Examples, keys: np.ndarray, brightest: int, classes: tuple[str, ...]
) -> None:
    """Warns of signs that the training images, whose `keys` are [N], are not what the user meant to
    give.
    """
    if len(np.unique(keys)) == 1 < len(keys):
        console.warn(
            f"all {len(keys):,} training images are the same, so nothing can be learnt from them."
        )
        return
    labels_of = collections.Counter(
        key for key, _ in set(zip(keys.tolist(), train.labels.tolist(), strict=True))
    )
    if count := sum(labels_of[key] > 1 for key in keys.tolist()):
        console.warn(f"{count:,} training images are the same as an image of another class.")
    if brightest < _DARKEST_WHITE:
        console.warn(
            f"the brightest training pixel is {brightest} of 255. If white is lower, set "
            "data.pixel_max."
        )
    if missing := missing_classes(train, classes):
        console.warn(f"no training image is left of the class(es) {missing}.")


def missing_classes(examples: Examples, classes: tuple[str, ...]) -> str:
    """The names of the first ten classes that have no example, for a message.

    It is empty if there are none.
    """
    missing = [
        classes[label]
        for label in np.flatnonzero(np.bincount(examples.labels, minlength=len(classes)) == 0)
    ]
    return ", ".join(missing[:10]) + (
        f" and {len(missing) - 10:,} more" if len(missing) > 10 else ""
    )
