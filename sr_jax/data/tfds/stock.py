"""Reads what stock TFDS prepares: any `tfds:NAME`, and its copies of the built-in sets."""

import contextlib
import importlib
import io
import itertools
import os
import re
from collections.abc import Iterable, Iterator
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
"""The default size of the images is that of the first so many."""
_FACTS = np.dtype([("key", "<u8"), ("signature", "i1", near_copies.SIZE), ("label", "<i4")])


def find(name: str, root: Path) -> Path | None:
    """The newest prepared folder for `NAME[/CONFIG][:VERSION]`, if there is one."""
    path, _, version = name.partition(":")
    base = root / path
    default = base / ".config" / "metadata.json"
    if default.is_file():
        base /= storage.read_json(storage.locate(default))["default_config_name"]
    found = [file.parent for file in base.glob(f"{version or '*.*.*'}/dataset_info.json")]
    whole = [folder for folder in found if folder.name.replace(".", "").isdigit()]
    return max(
        whole, key=lambda folder: [int(part) for part in folder.name.split(".")], default=None
    )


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

        def examples(split: str) -> Iterator[tuple[Any, int]]:
            for record in prepared.records(builder, split):
                yield _picture(record[image_name], feature), record[label_name]

        # TFDS gives an unlabelled image the label −1.
        labelled = [
            split
            for split in SPLITS
            if split in builder.info.splits and next(examples(split))[1] >= 0
        ]
        if "train" not in labelled:
            raise UserError(
                f"tfds:{name} has no labelled `train` split, only: "
                f"{', '.join(builder.info.splits)}."
            )
        held_out = dict(zip(("test", "validation"), reversed(labelled[1:]), strict=False))
        their_splits = {"train": "train", **held_out}

        first = itertools.islice(examples("train"), _SIZE_SAMPLE)
        sizes = [picture_files.header(picture)[:2] for picture, _ in first]
        channels = 1 if feature.shape[2:] in ((), (1,)) else 3
        shape = (*(image_size or resizing.default_size(sizes, rules)), channels)
        counts = {
            ours: builder.info.splits[theirs].num_examples for ours, theirs in their_splits.items()
        }
        classes = tuple(builder.info.features[label_name].names)

    def decode(example: tuple[Any, int]) -> decoding_jobs.Row:
        picture, label = example
        height, width, _ = picture_files.header(picture)
        whole = picture_files.read_published(picture, (height, width, channels))
        pixels = (
            whole if whole.shape == shape else picture_files.read_published(whole, shape, resize)
        )
        return pixels, (image_key(whole), near_copies.signatures(whole[None])[0], label)

    def all_examples() -> Iterator[tuple[Any, int]]:
        return itertools.chain.from_iterable(map(examples, their_splits.values()))

    def read() -> Table:
        splits = np.repeat(list(counts), list(counts.values()))
        origins = decoding_jobs.Origins.of_rows(
            sorted(folder.iterdir()), name, np.arange(len(splits))
        )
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


def _feature_names(name: str, info: Any) -> tuple[str, str]:
    """The names of the features that hold the image and the label."""
    keys = info.supervised_keys or ("image", "label")
    features = info.features
    if all(isinstance(key, str) and key in features for key in keys[:2]):
        image, label = features[keys[0]], features[keys[1]]
        is_raw = (
            isinstance(image, tfds.features.Tensor)
            and image.np_dtype == np.uint8
            and None not in image.shape
        )
        is_image = isinstance(image, tfds.features.Image) or (
            is_raw and image.shape[2:] in ((), (1,), (3,))
        )
        if is_image and len(image.shape) > 1 and isinstance(label, tfds.features.ClassLabel):
            return keys[0], keys[1]
    raise UserError(
        f"tfds:{name} is not an image classification set. Its features are: {', '.join(features)}."
    )


def _picture(value: Any, feature: Any) -> Any:
    if isinstance(feature, tfds.features.Image):
        return io.BytesIO(value)
    pixels = (
        np.frombuffer(value, np.uint8) if isinstance(value, bytes) else np.array(value, np.uint8)
    )
    return pixels.reshape(feature.shape)


def _prepare(name: str, root: Path) -> Path:
    try:
        tensorflow = importlib.import_module("tensorflow")
    # A TensorFlow that does not fit the installed NumPy raises anything.
    except Exception as error:
        raise UserError(
            f"tfds:{name} is not prepared in {root}, and stock TFDS needs TensorFlow to prepare "
            "it. Install the `tensorflow` extra (pip install '.[tensorflow]' in the checkout), "
            "or point data.cache at a prepared copy. "
            f"Importing it gave: {phrases.first_line(error)}"
        ) from error
    # It would reserve most of a GPU's memory. If the caller's program has started it already, that
    # cannot change.
    with contextlib.suppress(RuntimeError):
        tensorflow.config.set_visible_devices([], "GPU")

    def work() -> Path:
        try:
            builder = tfds.builder(name, data_dir=root)
            builder.download_and_prepare()
        except Exception as error:  # Each builder fails in its own way.
            raise UserError(f"TFDS could not prepare {name}: {str(error).strip()[:400]}") from error
        return Path(builder.data_dir)

    return prepared.one_at_a_time(root, re.split("[/:]", name)[0], work)
