"""What every data source produces."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sr_jax.data import rules
from sr_jax.data.disk_images import select

SPLITS = ("train", "validation", "test")
LARGEST_SIDE = 1024


class Examples(NamedTuple):
    """Images, uint8 [N, H, W, C], and their labels, int32 [N].

    More than 128 MiB of your own images stay on disk. `images[rows]` then reads those rows, and
    gives an array.
    """

    images: np.ndarray
    labels: np.ndarray

    def take(self, rows: Any) -> "Examples":
        """The examples at `rows`: a slice, indices or a mask."""
        return Examples(select(self.images, rows), self.labels[rows])


@dataclasses.dataclass(frozen=True)
class DataInfo:
    """What a run must remember of its data.

    Attributes:
      shape: (H, W, C) of what the model takes.
      classes: their names, by label.
      mean, std: of each channel, in [0, 1] units. Empty until the images have been read.
      stored_size: (H, W) to which a picture is resized, if it is then cropped to `shape` or put on
          a canvas.
      official: whether the files were the published ones. None where there is no such thing, or no
          telling.
      examples: the number in each split.
      fingerprints: a digest of each split's images and labels.
      pixel_max: the value of white in the user's files, if `data.pixel_max` gave one.
      digest: of all the source's images and labels, before a seed or a limit picks any, if it is
          known.
      split_rule: the version of the rules that made the splits.
      seen: for each held-out split, the number of images that were left out because the weights had
        trained on them. None where that cannot be known.
      resize: how a picture of another aspect ratio is fitted: `stretch`, `crop` or `pad`.
    """

    shape: tuple[int, ...]
    classes: tuple[str, ...]
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    stored_size: tuple[int, ...] | None = None
    official: bool | None = None
    examples: dict[str, int] = dataclasses.field(default_factory=dict)
    fingerprints: dict[str, str] = dataclasses.field(default_factory=dict)
    pixel_max: float | None = dataclasses.field(default=None, compare=False)
    digest: str | None = dataclasses.field(default=None, compare=False)
    split_rule: int = dataclasses.field(default=rules.CURRENT.version, compare=False)
    seen: dict[str, int | None] = dataclasses.field(default_factory=dict, compare=False)
    resize: str = "stretch"

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "DataInfo":
        """Undoes `dataclasses.asdict` and JSON."""
        fields = dict(values)
        for name, value in values.items():
            if isinstance(value, list):
                fields[name] = tuple(value)
        return cls(**fields)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """(H, W, C) of a training image before augmentation."""
        height, width, channels = self.shape
        return (*(self.stored_size or (height, width)), channels)


class Table(NamedTuple):
    """What every reader gives: one row for each image.

    Within a split, the rows are in the order of the files.

    Attributes:
      images: uint8 [N, H, W, C].
      labels: int32 [N].
      splits: [N], the split that the source gives each image: `train`, `validation` or `test`.
          Unsplit data is `train`.
      groups: [N], names or numbers. Images of one group must stay in one split. None if there are
          no groups.
      keys: uint64 [N], each image's `identity.image_key` before it was resized. None if no image
          was resized.
      signatures: int8 [N, S], each image's `near_copies.signatures` before it was resized, or None
          likewise.
      views: for smallNORB, [N, 2]: each image's elevation and azimuth, in the units of the original
          files.
      official: whether the files are the published ones. None if that is unknown, or if there are
          no such files.
      places: [N], each image's path below `data.path`, or its row in the user's one table. None if
          it has neither.
    """

    images: np.ndarray
    labels: np.ndarray
    splits: np.ndarray
    groups: np.ndarray | None = None
    keys: np.ndarray | None = None
    signatures: np.ndarray | None = None
    views: np.ndarray | None = None
    official: bool | None = None
    places: np.ndarray | None = None

    def names(self, is_pooled: bool = False) -> np.ndarray:
        """[N]: each image's place, or else its index in its split.

        If the splits are pooled, the index is that in the whole table.
        """
        if self.places is not None:
            return self.places
        indices = np.arange(len(self.labels))
        if not is_pooled:
            for split in np.unique(self.splits):
                is_in_split = self.splits == split
                indices[is_in_split] = np.arange(is_in_split.sum())
        return indices


class Source(NamedTuple):
    """A data set that has been looked at, cheaply, but not yet read."""

    info: DataInfo
    read: Callable[[], Table]


class Dataset(NamedTuple):
    """Data ready for a run.

    Only `train` has images of `info.stored_shape`; the rest have `info.shape`.
    """

    info: DataInfo
    splits: dict[str, Examples]
