"""What the module of a built-in data set declares."""

import dataclasses
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sr_jax.data import picture_files
from sr_jax.data.download import Download
from sr_jax.data.types import DataInfo, Table

Record = dict[str, Any]
"""One entry of a data set's files: its `image`, its `label`, and any conditions."""
Columns = dict[str, np.ndarray]
"""Many records, as one array for each key."""

DIGITS = tuple(str(digit) for digit in range(10))


def _plain_table(columns: Columns) -> Table:
    return Table(columns["image"], columns["label"].astype(np.int32), columns["split"])


def _from_stock(record: Record, shape: tuple[int, ...]) -> Record:
    pixels = picture_files.read_published(io.BytesIO(record["image"]), shape)
    return {"image": pixels, "label": record["label"]}


@dataclasses.dataclass(frozen=True)
class BuiltIn:
    """A data set that `data.name` can name. Most sets need only the first four attributes.

    Attributes:
      credit: what it is and who made it.
      info: its shape, classes and counts. If there is no mean, it is computed from the training
        images.
      parse: takes the files, in the order of `downloads` or of one of `forms`. Returns `train` and
        `test`.
      downloads: the official files. Empty for a set that needs no files.
      other_downloads: other official files with the same data, which a mirror may hold.
      forms: each list of file names that makes up the set on a disk, without `.gz`. By default,
        those of `downloads`.
      md5: the checksums of the official files in other forms, by name. They only decide whether a
        run is marked as using the official data. A download is never trusted on an MD5.
      augmentation: its defaults for `data.pad`, `flip`, `brightness` and `contrast`.
      record_shape: the shape of a record's `image`, if that is not `info.shape`.
      conditions: the names of a record's other keys, which hold integers.
      resize: is applied to each record as it is read, so the images are never all held at their
        full size.
      to_table: turns the columns of all records, with the added column `split`, into the table.
      stock_name: its name in TFDS's catalogue. If TFDS has already prepared that, its copy is used.
      from_stock: turns a record of that copy, and the shape of its image, into one of our records.
    """

    credit: str
    info: DataInfo
    parse: Callable[[Sequence[Path]], dict[str, Columns]]
    downloads: tuple[Download, ...] = ()
    other_downloads: tuple[Download, ...] = ()
    forms: tuple[tuple[str, ...], ...] = ()
    md5: Mapping[str, str] = dataclasses.field(default_factory=dict)
    augmentation: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    record_shape: tuple[int, ...] = ()
    conditions: tuple[str, ...] = ()
    resize: Callable[[Record], Record] = lambda record: record
    to_table: Callable[[Columns], Table] = _plain_table
    stock_name: str = ""
    from_stock: Callable[[Record, tuple[int, ...]], Record] = _from_stock

    @property
    def image_shape(self) -> tuple[int, ...]:
        """The shape of a record's `image`."""
        return self.record_shape or self.info.shape


def checked(
    pixels: np.ndarray, labels: np.ndarray, shape: tuple[int, ...], classes: int
) -> Columns:
    """Parsed images and labels as columns.

    Raises `ValueError` if they do not have the set's shape and classes.
    """
    if pixels.dtype != np.uint8 or pixels.shape[1:] != shape:
        raise ValueError(f"its images are {pixels.dtype} {pixels.shape[1:]}, not uint8 {shape}")
    if labels.shape != (len(pixels),) or not len(pixels):
        raise ValueError(f"it has {len(pixels)} images and {labels.size} labels")
    if not np.isin(labels, range(classes)).all():
        raise ValueError(f"it has labels outside 0 to {classes - 1}")
    return {"image": pixels, "label": labels.astype(np.int32)}


def records_of(columns: Columns) -> Iterator[Record]:
    """The records in `columns`, one at a time."""
    for values in zip(*columns.values(), strict=True):
        yield dict(zip(columns, values, strict=True))
