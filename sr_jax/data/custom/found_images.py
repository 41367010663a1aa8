"""What every reader of the user's images gives."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from sr_jax.data.types import Table

Where = Callable[[int], str]
"""A row's index -> what messages call the row, such as `line 7 of labels.csv`."""


class FoundImages(NamedTuple):
    """Labelled images that have been found but not yet decoded, with one row for each.

    Attributes:
      origins: where each split is, for messages. Unsplit data is all `train`.
      splits: [N], each row's split.
      classes: the names of the classes.
      labels: int32 [N], indices into `classes`.
      groups: text [N], or None without `data.groups`.
      shape: gives the (H, W, C) to train at.
      decode: (some splits, a shape) -> their images, and facts with each image's `key` and
          `signature`. The splits follow each other, each in the rows' order.
      places: as in `Table`.
    """

    origins: dict[str, str]
    splits: np.ndarray
    classes: tuple[str, ...]
    labels: np.ndarray
    groups: np.ndarray | None
    shape: Callable[[], tuple[int, ...]]
    decode: Callable[[Sequence[str], tuple[int, ...]], tuple[np.ndarray, np.ndarray]]
    places: np.ndarray | None = None

    def rows(self, split: str) -> np.ndarray:
        """The indices of a split's rows."""
        return np.flatnonzero(self.splits == split)

    def classes_in(self, split: str) -> list[str]:
        """The names of the classes that a split has images of."""
        return [self.classes[label] for label in np.unique(self.labels[self.rows(split)])]

    def table(self, splits: Sequence[str], shape: tuple[int, ...]) -> Table:
        """Decodes some splits to images of `shape`."""
        pixels, facts = self.decode(splits, shape)
        rows = np.concatenate([self.rows(split) for split in splits])
        return Table(
            pixels,
            self.labels[rows],
            self.splits[rows],
            groups=None if self.groups is None else self.groups[rows],
            keys=facts["key"],
            signatures=facts["signature"],
            places=None if self.places is None else self.places[rows],
        )
