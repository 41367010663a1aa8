"""What every data source produces."""

import dataclasses
import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sr_jax.data.disk_images import select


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
      digest: of all the source's images and labels, before a seed or a limit picks any. None in
        older runs.
      split_rule: the version of the rule that made the splits; see `splits.RULE`.
      seen: for each held-out split, the number of images that were left out because the weights had
        trained on them. None where that cannot be known.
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
    split_rule: int = dataclasses.field(default=1, compare=False)
    seen: dict[str, int | None] = dataclasses.field(default_factory=dict, compare=False)

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "DataInfo":
        """Undoes `dataclasses.asdict` and JSON."""
        fields: dict[str, Any] = {
            k: tuple(v) if isinstance(v, list) else v for k, v in values.items()
        }
        return cls(**fields)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """(H, W, C) of a training image before augmentation."""
        return (*(self.stored_size or self.shape[:2]), self.shape[2])


class Table(NamedTuple):
    """What every reader gives: one row for each image.

    Within a split, the rows are in the order of the files.

    Attributes:
      images: uint8 [N, H, W, C].
      labels: int32 [N].
      splits: [N], the split that the source gives each image: `train`, `validation` or `test`.
        Unsplit data is `train`.
      groups: integers [N]. Images with the same number must stay in one split. None if there are no
        groups.
      keys: uint64 [N], the `image_key` of each image before it was resized. None if no image was
        resized.
      views: for smallNORB, [N, 2]: each image's elevation and azimuth, in the units of the original
        files.
      official: whether the files are the published ones. None if that is unknown, or if there are
        no such files.
      files: [N], each image's path below `data.path`. None if the images are not files.
    """

    images: np.ndarray
    labels: np.ndarray
    splits: np.ndarray
    groups: np.ndarray | None = None
    keys: np.ndarray | None = None
    views: np.ndarray | None = None
    official: bool | None = None
    files: np.ndarray | None = None

    def names(self, is_pooled: bool = False) -> np.ndarray:
        """[N]: each image's file, or else its index in its split.

        If the splits are pooled, its index in the table.
        """
        if self.files is not None:
            return self.files
        indices = np.arange(len(self.labels))
        for split in () if is_pooled else np.unique(self.splits):
            indices[self.splits == split] = np.arange(np.sum(self.splits == split))
        return indices


def is_grey(pixels: np.ndarray) -> bool:
    """Whether all channels of an image, [H, W, C], are the same.

    One row settles it for most colour images.
    """
    parts = (pixels[len(pixels) // 2], pixels)
    return pixels.shape[2] == 1 or all((part[..., 1:] == part[..., :-1]).all() for part in parts)


def image_key(pixels: np.ndarray) -> int:
    """A 64-bit hash of an image, uint8 [H, W, C], that its copies share.

    Grey is the same in one channel or three.
    """
    if pixels[0, 0, 0] == pixels[0, 0, -1] and is_grey(pixels):
        pixels = pixels[..., :1]
    digest = hashlib.sha256(np.array(pixels.shape, "<i4").data)
    digest.update(np.ascontiguousarray(pixels).data)
    return int.from_bytes(digest.digest()[:8], "little")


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
