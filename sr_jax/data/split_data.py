"""Reads a source, and makes a run's splits of it, with their statistics and fingerprints."""

import dataclasses
import hashlib
import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from sr_jax.data import identity, sampling, summaries
from sr_jax.data.disk_images import blocks, remembered, select
from sr_jax.data.resizing import centre_crop
from sr_jax.data.rules import CURRENT
from sr_jax.data.splits import Splitter
from sr_jax.data.trained_images import Known, TrainedImages
from sr_jax.data.types import DataInfo, Examples, Source, Table
from sr_jax.runtime import console


class Details(NamedTuple):
    """What is known of each image of a split, besides its pixels and its label. Each array is [N].

    Attributes:
      identities: as `identity.IDENTITY`.
      names: see `Table.names`.
      clusters: images with the same number are not independent, because they are copies, variants,
          or of one group.
    """

    identities: np.ndarray
    names: np.ndarray
    clusters: np.ndarray

    def take(self, rows: np.ndarray) -> "Details":
        """The details of the images at `rows`: indices or a mask."""
        return Details(*(column[rows] for column in self))


class SplitData(NamedTuple):
    """A `Dataset`, with what is needed to tell which of its images a model has trained on.

    Attributes:
      info, splits: as in `Dataset`.
      details: of each split's images.
      trained: all the images that a run on these splits has seen, once it has trained.
    """

    info: DataInfo
    splits: dict[str, Examples]
    details: dict[str, Details]
    trained: TrainedImages


def split_source(source: Source, splitter: Splitter, earlier: TrainedImages) -> SplitData:
    """Reads `source` and splits it.

    No held-out split has an image that is in `earlier.inherited`.
    """
    table = source.read()
    info = source.info
    identities = identity.identities_of(table, info.classes)
    division = splitter.split(table, identities, earlier.inherited)
    for name, count in division.left_out.items():
        console.say(
            f"Leaving {count:,} image(s) out of the {name} split, because train.init_from has "
            "seen them."
        )

    names = table.names(is_pooled=bool(splitter.folds))
    all_details = Details(identities, names, division.clusters)
    examples = {}
    details = {}
    for name, rows in division.rows.items():
        images = select(table.images, rows)
        if name != "train":  # Augmentation crops the training images.
            images = centre_crop(images, info.shape)
        examples[name] = Examples(images, table.labels[rows])
        details[name] = all_details.take(rows)

    if not info.mean:  # Only a built-in set can come with its statistics.
        levels = remembered(table.images, "levels", lambda: _levels(table.images))
        info = _with_statistics(info, levels[division.before_validation], table.images.shape)
        if not splitter.is_published:
            brightest = int(levels[division.rows["train"], _HIGHEST].max())
            keys = details["train"].identities["stored"]
            summaries.warn_of_training_images(examples["train"], keys, brightest, info.classes)

    info = dataclasses.replace(
        info,
        official=table.official,
        digest=_digest(table),
        split_rule=splitter.rules.version,
        seen=dict(division.left_out),
        examples={name: len(rows) for name, rows in division.rows.items()},
        fingerprints={name: fingerprint(*split) for name, split in examples.items()},
    )
    trained = earlier._replace(own=Known.of(details["train"].identities))
    return SplitData(info, examples, details, trained)


def as_test_set(table: Table, name: str, info: DataInfo, trained: TrainedImages) -> SplitData:
    """A whole table as the only split, `name`, for a model whose data had `info`."""
    identities = identity.identities_of(table, info.classes)
    clusters = identity.clusters_of(identities, table, CURRENT)
    details = Details(identities, table.names(), clusters)
    order = sampling.fair_order(table.labels, identities["original"])
    examples = Examples(table.images, table.labels).take(order)
    info = dataclasses.replace(
        info,
        official=None,
        examples={name: len(order)},
        fingerprints={name: fingerprint(*examples)},
        seen={},
    )
    return SplitData(info, {name: examples}, {name: details.take(order)}, trained)


def without_trained(
    data: SplitData, trained: TrainedImages, published: Collection[str] = ()
) -> SplitData:
    """`data`, where no split but `train` has an image that the weights have `trained` on.

    `info.seen` counts the images that are left out. The `published` splits of a built-in set keep
    any copies of their own training images, as published figures do.
    """
    splits = dict(data.splits)
    details = dict(data.details)
    counts = dict(data.info.seen)
    for name in splits.keys() - {"train"}:
        identities, _, clusters = details[name]
        if name in published:
            is_seen = trained.inherited.has_copy_of(identities)
        else:
            has_relative = trained.everything.has_relative_of(identities)
            is_seen = np.isin(clusters, clusters[has_relative])
        if is_seen.any():
            splits[name] = splits[name].take(~is_seen)
            details[name] = details[name].take(~is_seen)
        count = (counts.get(name) or 0) + int(is_seen.sum())
        is_unknown = count == 0 and not trained.is_complete
        counts[name] = None if is_unknown else count
    return SplitData(dataclasses.replace(data.info, seen=counts), splits, details, data.trained)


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


def _digest(table: Table) -> str:
    """A digest of the whole table, which depends on no seed."""
    described = []
    for name in np.unique(table.splits).tolist():
        rows = np.flatnonzero(table.splits == name)
        shape = (len(rows), *table.images.shape[1:])
        described.append(f"{name} {shape} {fingerprint(table.images, table.labels, rows)}")
    return hashlib.sha256(" ".join(described).encode()).hexdigest()[:16]


_SUM, _SUM_OF_SQUARES, _HIGHEST = range(3)


def _levels(images: np.ndarray) -> np.ndarray:
    """int64 [N, 3, C]: the sum, sum of squares and highest value of each image's channels."""

    def total(values: np.ndarray) -> np.ndarray:
        # Reducing over the rows first is many times faster, and a sum over 1,024 rows cannot
        # overflow 32 bits.
        return values.sum(axis=1, dtype=np.uint32).sum(axis=1, dtype=np.int64)

    def of_block(block: np.ndarray) -> np.ndarray:
        squares = np.square(block, dtype=np.uint16)
        highest = block.max(axis=1).max(axis=1)
        return np.stack([total(block), total(squares), highest], axis=1)

    return np.concatenate([of_block(block) for block in blocks(images)])


def _with_statistics(info: DataInfo, levels: np.ndarray, table_shape: tuple[int, ...]) -> DataInfo:
    """`info` with each channel's exact mean and standard deviation.

    A constant channel gets a deviation of 1.
    """
    _, height, width, channels = table_shape
    count = len(levels) * height * width
    totals = levels.sum(axis=0).tolist()  # Python's integers do not overflow below.
    means, deviations = [], []
    for total, squares in zip(totals[_SUM], totals[_SUM_OF_SQUARES], strict=True):
        deviation = math.sqrt(count * squares - total * total) / (255 * count)
        means.append(total / (255 * count))
        deviations.append(deviation if deviation > 1e-6 else 1.0)
    return dataclasses.replace(
        info,
        # Files that were saved in colour may have turned out to be grey.
        shape=(*info.shape[:2], channels),
        mean=tuple(np.round(means, 8).tolist()),
        std=tuple(np.round(deviations, 8).tolist()),
    )
