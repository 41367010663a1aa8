"""Opens the data that a config names, and makes a run's splits of it."""

import dataclasses
import hashlib
import math
from typing import NamedTuple

import numpy as np

from sr_jax.config import Config
from sr_jax.data import builtin, data_checks, field_checks, seen, splits
from sr_jax.data.builtin import reading, smallnorb
from sr_jax.data.custom import reading as custom
from sr_jax.data.disk_images import blocks, remembered, select
from sr_jax.data.images import centre_crop
from sr_jax.data.seen import Seen
from sr_jax.data.types import DataInfo, Dataset, Examples, Source, Table
from sr_jax.errors import UserError
from sr_jax.runtime import console

LARGEST_SIDE = 1024


class SplitData(NamedTuple):
    """A `Dataset`, with what is needed to tell which of its images a model has trained on.

    Attributes:
      info, splits: as in `Dataset`.
      keys: of each split's images, [N, 2].
      seen: all the images that a run on these splits has seen, once it has trained.
      names: of each split's images, [N]; see `Table.names`.
    """

    info: DataInfo
    splits: dict[str, Examples]
    keys: dict[str, np.ndarray]
    seen: Seen
    names: dict[str, np.ndarray] = {}  # noqa: RUF012  It is never changed.


def load(config: Config, strict: bool = True) -> Dataset:
    """The splits that a run with this config uses.

    Args:
      config: its `data` fields and `seed` are read. With `train.init_from`, no image that those
        weights trained on is held out.
      strict: whether to refuse images that would go unused, and fields that would have no effect.
        Without it they are warned of, which suits a run that exists already: its fingerprints tell
        whether the data is the same.

    Returns:
      `info`, and `splits`: `train`, `test` and usually `validation`, each uint8 images [N, H, W, C]
      and labels [N].

    Example:
      >>> from sr_jax import config, data
      >>> data.load(config.load("digits_sr")).splits["test"].images.shape
      (360, 8, 8, 1)
    """
    earlier = seen.read(seen.folder_of(config.train.init_from)) if config.train.init_from else None
    data = split_source(open_source(config, strict), config, (earlier or Seen()).handed_on())
    return Dataset(data.info, data.splits)


def split_source(
    source: Source, config: Config, earlier: Seen, rule: int = splits.RULE
) -> SplitData:
    """Reads `source` and splits it.

    No held-out split has an image that the weights have `earlier.inherited`.
    """
    table, info, splitter = source.read(), source.info, splits.Splitter.of(config, rule)
    keys = seen.keys_of(table)
    rows, before_validation, left_out = splitter.split(table, keys, earlier.inherited)
    for name, count in left_out.items():
        console.say(
            f"Leaving {count:,} image(s) out of the {name} split, because train.init_from has "
            "seen them."
        )
    examples = {}
    for name, some in rows.items():
        images = select(table.images, some)
        examples[name] = Examples(
            images if name == "train" else centre_crop(images, info.shape), table.labels[some]
        )
    if not (info.mean and splitter.is_built_in):
        levels = remembered(
            table.images,
            "levels",
            lambda: np.concatenate([_levels(x) for x in blocks(table.images)]),
        )
    if not info.mean:
        mean, std = _statistics(levels[before_validation], math.prod(table.images.shape[1:3]))
        info = dataclasses.replace(
            info, shape=(*info.shape[:2], table.images.shape[3]), mean=mean, std=std
        )
    if not splitter.is_built_in:
        brightest = int(levels[rows["train"], 2].max())
        data_checks.warn_of_training_images(
            examples["train"], keys[rows["train"], 0], brightest, info.classes
        )
    if splitter.folds and (missing := data_checks.missing_classes(examples["test"], info.classes)):
        console.warn(
            f"fold {splitter.fold} has no test image of the class(es) {missing}. Fewer data.folds "
            "may help."
        )
    info = dataclasses.replace(
        info,
        official=table.official,
        digest=_digest(table),
        split_rule=rule,
        seen=dict(left_out),
        examples={name: len(some) for name, some in rows.items()},
        fingerprints={name: fingerprint(*examples[name]) for name in rows},
    )
    columns = keys, table.names(is_pooled=bool(splitter.folds))
    keys_by_split, names = (
        {name: column[some] for name, some in rows.items()} for column in columns
    )
    own = np.setdiff1d(keys_by_split["train"], earlier.inherited)
    return SplitData(info, examples, keys_by_split, earlier._replace(own=own), names)


def fingerprint(images: np.ndarray, labels: np.ndarray, rows: np.ndarray | None = None) -> str:
    """A digest of the images and labels at `rows`, by default all, in their order."""
    rows = np.arange(len(labels)) if rows is None else rows

    def compute() -> np.ndarray:
        digest = hashlib.sha256()
        for block in blocks(images, rows):
            digest.update(np.ascontiguousarray(block).data)
        digest.update(labels[rows].astype("<i4").tobytes())
        return np.array(digest.hexdigest()[:16])

    return str(remembered(images, "fingerprint", compute, rows, labels[rows]))


def open_source(config: Config, strict: bool = True, *, rule: int = splits.RULE) -> Source:
    """Lists the data without decoding any image. For the built-in sets, it opens no file.

    `strict` is as in `load`. With the `rule` of a run from an earlier release, files are read as
    that release did.
    """
    data, name = config.data, config.data.name
    field_checks.check_fields(config)
    # Not in `check_fields`, because a sweep fills in each fold.
    if data.folds and data.fold is None:
        raise UserError(
            f"data.folds={data.folds} needs data.fold, from 0 to {data.folds - 1}: the fold to "
            "test this run on. To train on every fold, set only data.folds in a sweep."
        )
    if name in builtin.SETS:
        arranged = (
            smallnorb.arranged(data.stereo, data.image_size)
            if data.stereo or data.image_size
            else None
        )
        info = (arranged or builtin.SETS[name]).info
        source = Source(
            info, lambda: reading.read_table(name, data.path, data.cache, data.mirror, arranged)
        )
    elif name == "custom":
        source = custom.open_source(config, strict, earlier_release=rule == 1)
    else:
        from sr_jax.data.tfds import stock  # noqa: PLC0415  TFDS takes seconds to import.

        source = stock.source(name.removeprefix("tfds:"), data.cache, data.image_size)
    height, width, _ = source.info.shape
    if max(height, width) > LARGEST_SIDE:
        raise UserError(
            f"The images are {height}×{width}, and the limit is {LARGEST_SIDE} a side. Set "
            "data.image_size."
        )
    if strict:
        field_checks.check_fields(config, source.info)
    return source._replace(info=_on_canvas(source.info, config.data.canvas))


def _on_canvas(info: DataInfo, side: int | None) -> DataInfo:
    """The model takes the canvas. Training images keep their size until they are on the device."""
    if side is None:
        return info
    height, width, channels = info.stored_shape
    if side < max(height, width):
        raise UserError(
            f"data.canvas={side} is too small for the images, which are {height}×{width}."
        )
    return dataclasses.replace(info, shape=(side, side, channels), stored_size=(height, width))


def _digest(table: Table) -> str:
    """A digest of the whole table, which depends on no seed."""
    rows = {name: np.flatnonzero(table.splits == name) for name in np.unique(table.splits).tolist()}
    parts = (
        f"{name} {(len(some), *table.images.shape[1:])} "
        f"{fingerprint(table.images, table.labels, some)}"
        for name, some in rows.items()
    )
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:16]


def _levels(images: np.ndarray) -> np.ndarray:
    """int64 [N, 3, C]: for each channel of each image, the sum, the sum of squares and the highest
    of its values.
    """
    # Reducing over the rows first is many times faster. A side of 1,024 cannot overflow 32 bits.
    sums = [
        x.sum(axis=1, dtype=np.uint32).sum(axis=1, dtype=np.int64)
        for x in (images, np.square(images, dtype="u2"))
    ]
    return np.stack([*sums, images.max(axis=1).max(axis=1)], axis=1)


def _statistics(levels: np.ndarray, area: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each channel's exact mean and standard deviation, from the images' `_levels`.

    A constant channel gets 1.
    """
    count, (sums, squares, _) = len(levels) * area, levels.sum(axis=0).tolist()
    mean = np.array([total / (255 * count) for total in sums])
    std = np.array(
        [math.sqrt(count * q - s * s) / (255 * count) for s, q in zip(sums, squares, strict=True)]
    )
    return tuple(mean.round(8).tolist()), tuple(np.where(std > 1e-6, std, 1).round(8).tolist())
