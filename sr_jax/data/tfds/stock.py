"""Reads what stock TFDS prepares: any `tfds:NAME`, and its copies of the built-in sets."""

import contextlib
import functools
import importlib
import io
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from sr_jax.data import decoding_jobs, image_cache, near_copies, picture_files, resizing
from sr_jax.data.builtin.base import BuiltIn, Record
from sr_jax.data.identity import image_key
from sr_jax.data.rules import Rules
from sr_jax.data.tfds import prepared
from sr_jax.data.types import SPLITS, DataInfo, Source, Table
from sr_jax.errors import UserError
from sr_jax.runtime import phrases, storage

_SIZE_SAMPLE = 512
"""The number of training images from which the default size is chosen."""
_FACTS = np.dtype([("key", "<u8"), ("signature", "i1", near_copies.SIZE), ("label", "<i4")])

_Example = tuple[picture_files.Picture, int]
"""A picture and its label."""


def find(name: str, root: Path) -> Path | None:
    """The newest prepared folder for `NAME[/CONFIG][:VERSION]`, if there is one."""
    path, _, version = name.partition(":")
    base = root / path
    default = base / ".config" / "metadata.json"
    if default.is_file():
        base /= storage.read_json(storage.locate(default))["default_config_name"]
    folders = [file.parent for file in base.glob(f"{version or '*.*.*'}/dataset_info.json")]
    complete = [folder for folder in folders if folder.name.replace(".", "").isdigit()]
    return max(complete, key=_version_of, default=None)


def _version_of(folder: Path) -> list[int]:
    return [int(part) for part in folder.name.split(".")]


def builtin_records(builder: Any, split: str, data_set: BuiltIn) -> Iterator[Record]:
    """The records of stock TFDS's copy of a built-in set, in the form that our builders store."""
    records: Iterable[Record] = prepared.records(builder, split)
    # Stock TFDS shuffles the records. Without an id, their order is lost.
    if "id" in builder.info.features:
        records = sorted(records, key=lambda record: record["id"])
    return (data_set.from_stock(record, data_set.image_shape) for record in records)


def source(
    name: str, cache: str | None, image_size: tuple[int, int] | None, resize: str, rules: Rules
) -> Source:
    """Opens `tfds:NAME`.

    If its test split is missing or has no labels, its validation split is the test set.
    """
    root = prepared.data_dir(cache)
    folder = find(name, root) or _prepare(name, root)
    with prepared.reading(folder) as builder:
        image_name, label_name = _feature_names(name, builder.info)
        feature = builder.info.features[image_name]

        def examples(split: str) -> Iterator[_Example]:
            for record in prepared.records(builder, split):
                yield _picture(record[image_name], feature), record[label_name]

        stock_splits = _stock_splits(name, builder.info, examples)
        sample = itertools.islice(examples("train"), _SIZE_SAMPLE)
        sizes = [picture_files.header(picture)[:2] for picture, _ in sample]
        size = image_size or resizing.default_size(sizes, rules)
        channels = 1 if feature.shape[2:] in ((), (1,)) else 3
        shape = (*size, channels)
        counts = {
            split: builder.info.splits[stock_split].num_examples
            for split, stock_split in stock_splits.items()
        }
        classes = tuple(builder.info.features[label_name].names)

    def all_examples() -> Iterator[_Example]:
        for stock_split in stock_splits.values():
            yield from examples(stock_split)

    def read() -> Table:
        splits = np.repeat(list(counts), list(counts.values()))
        files = sorted(folder.iterdir())
        origins = decoding_jobs.Origins.of_rows(files, name, np.arange(len(splits)))
        decode = functools.partial(_decode, shape=shape, resize=resize)
        job = decoding_jobs.Job(origins, all_examples, decode, shape, _FACTS)
        # A shared copy may be read-only.
        writable_cache = cache if os.access(root, os.W_OK) else None
        with prepared.reading(folder):
            decoded = image_cache.decoded(job, (folder.resolve(), resize), writable_cache)
        pixels, facts = decoding_jobs.joined([decoded])
        return Table(
            pixels, facts["label"].copy(), splits, keys=facts["key"], signatures=facts["signature"]
        )

    return Source(DataInfo(shape, classes, examples=counts, resize=resize), read)


def _stock_splits(
    name: str, info: Any, examples: Callable[[str], Iterator[_Example]]
) -> dict[str, str]:
    """For each split of a run, the name of the set's own split that serves as it."""

    def is_labelled(split: str) -> bool:
        _, label = next(examples(split))
        return label >= 0  # TFDS gives an unlabelled image the label −1.

    labelled = [split for split in SPLITS if split in info.splits and is_labelled(split)]
    if "train" not in labelled:
        raise UserError(
            f"tfds:{name} has no labelled `train` split, only: {', '.join(info.splits)}."
        )
    stock_splits = {"train": "train"}
    if "test" in labelled:
        stock_splits["test"] = "test"
        if "validation" in labelled:
            stock_splits["validation"] = "validation"
    elif "validation" in labelled:
        stock_splits["test"] = "validation"
    return stock_splits


def _decode(example: _Example, shape: tuple[int, ...], resize: str) -> decoding_jobs.Row:
    """An example's pixels, as uint8 `shape`, and its `_FACTS`."""
    picture, label = example
    height, width, _ = picture_files.header(picture)
    original = picture_files.read_published(picture, (height, width, shape[2]))
    if original.shape == shape:
        pixels = original
    else:
        pixels = picture_files.read_published(original, shape, resize)
    signature = near_copies.signatures(original[None])[0]
    return pixels, (image_key(original), signature, label)


def _feature_names(name: str, info: Any) -> tuple[str, str]:
    """The names of the features that hold the image and the label."""
    keys = info.supervised_keys or ("image", "label")
    features = info.features
    if all(isinstance(key, str) and key in features for key in keys[:2]):
        image_name, label_name = keys[0], keys[1]
        has_classes = isinstance(features[label_name], tfds.features.ClassLabel)
        if _is_image(features[image_name]) and has_classes:
            return image_name, label_name
    raise UserError(
        f"tfds:{name} is not an image classification set. Its features are: {', '.join(features)}."
    )


def _is_image(feature: Any) -> bool:
    """Whether a feature holds encoded pictures, or grey or RGB uint8 arrays of one size."""
    if isinstance(feature, tfds.features.Image):
        return len(feature.shape) > 1
    if not isinstance(feature, tfds.features.Tensor) or feature.np_dtype != np.uint8:
        return False
    shape = feature.shape
    return None not in shape and len(shape) > 1 and shape[2:] in ((), (1,), (3,))


def _picture(value: Any, feature: Any) -> picture_files.Picture:
    if isinstance(feature, tfds.features.Image):
        return io.BytesIO(value)
    if isinstance(value, bytes):
        return np.frombuffer(value, np.uint8).reshape(feature.shape)
    return np.array(value, np.uint8).reshape(feature.shape)


def _prepare(name: str, root: Path) -> Path:
    """Has stock TFDS download and prepare a set. Returns its folder."""
    try:
        tensorflow = importlib.import_module("tensorflow")
    except Exception as error:
        # A TensorFlow that does not fit the installed NumPy raises anything.
        raise UserError(
            f"tfds:{name} is not prepared in {root}, and stock TFDS needs TensorFlow to prepare "
            "it. Install the `tensorflow` extra (pip install '.[tensorflow]' in the checkout), "
            "or point data.cache at a prepared copy. "
            f"Importing it gave: {phrases.first_line(error)}"
        ) from error
    # TensorFlow would reserve most of a GPU's memory. If the caller's program has started it
    # already, that cannot change.
    with contextlib.suppress(RuntimeError):
        tensorflow.config.set_visible_devices([], "GPU")

    def work() -> Path:
        try:
            builder = tfds.builder(name, data_dir=root)
            builder.download_and_prepare()
        except Exception as error:
            # Each builder fails in its own way.
            raise UserError(f"TFDS could not prepare {name}: {str(error).strip()[:400]}") from error
        return Path(builder.data_dir)

    set_name = re.split("[/:]", name)[0]
    return prepared.one_at_a_time(root, set_name, work)
