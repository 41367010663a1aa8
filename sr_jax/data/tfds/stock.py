"""Reads what stock TFDS prepares: any `tfds:NAME`, and its copies of the built-in sets."""

import importlib.util
import io
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from sr_jax.data import images
from sr_jax.data.builtin.base import BuiltIn, Record
from sr_jax.data.cache import Job, decoded, joined
from sr_jax.data.tfds import cache
from sr_jax.data.types import DataInfo, Source, Table, image_key
from sr_jax.errors import UserError
from sr_jax.runtime import storage

_SIZE_SAMPLE = 512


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
    """The records of stock TFDS's copy of a built-in set, in the form that our own builders store."""
    records: Iterable[Record] = cache.records(builder, split)
    # Stock TFDS shuffles the records. Without an id, their order is lost.
    if "id" in builder.info.features:
        records = sorted(records, key=lambda record: record["id"])
    return (data_set.from_stock(record, data_set.image_shape) for record in records)


def source(name: str, cache_folder: str | None, image_size: tuple[int, int] | None) -> Source:
    """Opens `tfds:NAME`.

    If its test split is missing or has no labels, its validation split is the test set.
    """
    root = cache.data_dir(cache_folder)
    folder = find(name, root) or _prepare(name, root)
    with cache.reading(folder) as builder:
        image_name, label_name = _feature_names(name, builder.info)
        feature = builder.info.features[image_name]

        def pictures(split: str) -> Iterator[tuple[Any, int]]:
            for row in cache.records(builder, split):
                yield _picture(row[image_name], feature), row[label_name]

        labelled = [
            s
            for s in ("train", "validation", "test")
            if s in builder.info.splits and next(pictures(s))[1] >= 0
        ]
        if "train" not in labelled:
            raise UserError(
                f"tfds:{name} has no labelled `train` split, only: "
                f"{', '.join(builder.info.splits)}."
            )
        roles = {
            "train": "train",
            **dict(zip(("test", "validation"), reversed(labelled[1:]), strict=False)),
        }
        headers = [
            images.header(picture)
            for picture, _ in itertools.islice(pictures("train"), _SIZE_SAMPLE)
        ]
        shape = (
            *(image_size or images.usual_size(headers)),
            1 if feature.shape[2:] in ((), (1,)) else 3,
        )
        counts = {role: builder.info.splits[split].num_examples for role, split in roles.items()}
        info = DataInfo(shape, tuple(builder.info.features[label_name].names), examples=counts)

    def decode(row: tuple[Any, int]) -> tuple[np.ndarray, tuple[int, int]]:
        whole = images.read(row[0], (*images.header(row[0]).size, shape[2]))
        return whole if whole.shape == shape else images.read(whole, shape), (
            image_key(whole),
            row[1],
        )

    def read() -> Table:
        splits = np.repeat(list(counts), list(counts.values()))
        rows = itertools.chain.from_iterable(map(pictures, roles.values()))
        columns = np.dtype((np.uint8, shape)), np.dtype([("key", "<u8"), ("label", "<i4")])
        job = Job(sorted(folder.iterdir()), len(splits), rows, decode, columns)
        with cache.reading(folder):  # `data.cache` may be a shared copy that is read-only.
            where = cache_folder if os.access(root, os.W_OK) else None
            pixels, records = joined([decoded(job, folder.resolve(), where)])
        return Table(pixels, records["label"].copy(), splits, keys=records["key"])

    return Source(info, read)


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
    if not importlib.util.find_spec("tensorflow"):
        raise UserError(
            f"tfds:{name} is not prepared in {root}, and stock TFDS needs TensorFlow to prepare "
            "it. Install the `tensorflow` extra (pip install '.[tensorflow]' in the checkout), "
            "or point data.cache at a prepared copy."
        )
    with cache.preparing(root, name.split("/", maxsplit=1)[0].split(":", maxsplit=1)[0]):
        try:
            builder = tfds.builder(name, data_dir=root)
            builder.download_and_prepare()
        except Exception as error:  # Each builder fails in its own way.
            raise UserError(f"TFDS could not prepare {name}: {str(error).strip()[:400]}") from error
    return Path(builder.data_dir)
