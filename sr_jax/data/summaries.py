"""Summarises the data before training, and warns of likely mistakes in it."""

import collections
import textwrap
from collections.abc import Iterable

import numpy as np
from tabulate import tabulate

from sr_jax.data.types import Dataset, Examples
from sr_jax.runtime import console, phrases

_MOST_CLASSES_SHOWN = 20
_SHOWN_AT_EACH_END = 5
_DARKEST_WHITE = 32


def summary(dataset: Dataset) -> str:
    """A table of the number of images in each class and split.

    If the classes are many, it shows the rarest and the commonest.

    Example:
      >>> from sr_jax import config, data
      >>> print(data.summary(data.load(config.load("digits_sr"))).splitlines()[0])
      10 classes of 8×8×1 images
    """
    classes = dataset.info.classes
    splits = sorted(dataset.splits, key=lambda name: (name != "train", name != "validation", name))
    by_split = [np.bincount(dataset.splits[name].labels, minlength=len(classes)) for name in splits]
    counts = np.stack(by_split, axis=1)  # [classes, splits]

    def row(name: str, numbers: Iterable[int]) -> list[str]:
        return [name, *(f"{number:,}" for number in numbers)]

    if len(classes) <= _MOST_CLASSES_SHOWN:
        rows = [row(name, counts[label]) for label, name in enumerate(classes)]
    else:
        by_size = np.argsort(-counts[:, 0], kind="stable")
        commonest, others, rarest = np.split(by_size, [_SHOWN_AT_EACH_END, -_SHOWN_AT_EACH_END])
        rows = [
            *(row(classes[label], counts[label]) for label in commonest),
            row(f"({len(others):,} more)", counts[others].sum(axis=0)),
            *(row(classes[label], counts[label]) for label in rarest),
        ]
    rows.append(row("all", counts.sum(axis=0)))

    alignment = ["left", *["right"] * len(splits)]
    table = tabulate(
        rows, ["class", *splits], tablefmt="plain", colalign=alignment, disable_numparse=True
    )
    shape = "×".join(map(str, dataset.info.shape))
    return f"{len(classes):,} classes of {shape} images\n{textwrap.indent(table, '  ')}"


def warn_of_training_images(
    train: Examples, keys: np.ndarray, brightest: int, classes: tuple[str, ...]
) -> None:
    """Warns of signs that the training images are not what the user meant to give.

    `keys` [N] are those of the images' pixels, and `brightest` is their highest value.
    """
    if len(keys) > 1 and len(np.unique(keys)) == 1:
        console.warn(
            f"all {len(keys):,} training images are the same, so nothing can be learnt from them."
        )
        return
    labelled = set(zip(keys.tolist(), train.labels.tolist(), strict=True))
    labels_per_image = collections.Counter(key for key, _ in labelled)
    contradicted = sum(labels_per_image[key] > 1 for key in keys.tolist())
    if contradicted:
        console.warn(f"{contradicted:,} training images are the same as an image of another class.")
    if brightest < _DARKEST_WHITE:
        console.warn(
            f"the brightest training pixel is {brightest} of 255. If white is lower, set "
            "data.pixel_max."
        )
    counts = np.bincount(train.labels, minlength=len(classes))
    missing = [classes[label] for label in np.flatnonzero(counts == 0)]
    if missing:
        console.warn(f"no training image is left of the class(es) {phrases.listed(missing)}.")
