"""smallNORB: stereo pairs, with the conditions that each was photographed in."""

import dataclasses
import functools
import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from sr_jax.data import limits, picture_files
from sr_jax.data.builtin.base import BuiltIn, Columns, Record, checked
from sr_jax.data.download import Download
from sr_jax.data.files import parsing
from sr_jax.data.identity import image_key
from sr_jax.data.types import DataInfo, Table

TRAIN = "smallnorb-5x46789x9x18x6x2x96x96-training"
TEST = "smallnorb-5x01235x9x18x6x2x96x96-testing"
_HOME = "https://cs.nyu.edu/~ylclab/data/norb-v1.0-small/"
_TYPES = {0x1E3D4C55: "u1", 0x1E3D4C54: "<i4"}
_CONDITIONS = ("instance", "elevation", "azimuth", "lighting")
_SIZE = (48, 48)
_MARGIN = 16
"""A stored image is this much larger than the crop that a model takes."""


def parse(files: Sequence[Path]) -> dict[str, Columns]:
    """Reads the -dat, -cat and -info files of the training set, then of the test set.

    A record is a stereo pair.
    """
    splits = {}
    for split, (dat, cat, info) in (("train", files[:3]), ("test", files[3:])):
        pairs = _matrix(dat)
        labels = _matrix(cat)
        conditions = _matrix(info)
        with parsing(f"{dat}, with its -cat and -info files,"):
            if conditions.shape != (len(pairs), 4):
                raise ValueError(
                    f"{len(pairs)} pairs come with conditions of shape {conditions.shape}"
                )
            columns = dict(zip(_CONDITIONS, conditions.T, strict=True))
            splits[split] = {**checked(pairs, labels, (2, 96, 96), 5), **columns}
    return splits


def _matrix(file: Path) -> np.ndarray:
    with parsing(file), limits.unpacked(file) as stream:
        magic, rank = np.frombuffer(stream.read(8), "<i4", 2).tolist()
        if magic not in _TYPES or not 1 <= rank <= 4:
            raise ValueError("it does not start as a smallNORB matrix does")
        sizes = stream.read(4 * max(3, rank))  # The header has room for at least three.
        shape = tuple(np.frombuffer(sizes, "<u4", rank).tolist())
        header = limits.ArrayHeader(shape, np.dtype(_TYPES[magic]))
        return limits.read_array(file, stream, header)


def _from_stock(record: Record, shape: tuple[int, ...]) -> Record:
    _, height, width = shape
    pair = []
    for camera in ("image", "image2"):
        pixels = picture_files.read_published(io.BytesIO(record[camera]), (height, width, 1))
        pair.append(pixels[..., 0])
    return {
        "image": np.stack(pair),
        "label": record["label_category"],
        "instance": record["instance"],
        "elevation": record["label_elevation"],
        "azimuth": 2 * record["label_azimuth"],  # Stock TFDS halves it.
    }


def _resize(record: Record, size: tuple[int, ...] = _SIZE) -> Record:
    """Shrinks both images of a pair from 96×96 to `size`."""
    height, width = size[:2]
    pair = record["image"]
    pictures = [Image.fromarray(image) for image in pair]
    small = [picture.resize((width, height), Image.Resampling.BILINEAR) for picture in pictures]
    keys = np.array([image_key(image[..., None]) for image in pair], np.uint64)
    return {**record, "image": np.array(small), "keys": keys}


def _to_table(pairs: Columns) -> Table:
    """Each camera's image is one example.

    Its group is the toy that it shows: one of ten instances of a class.
    """
    return Table(
        images=pairs["image"].reshape(-1, *pairs["image"].shape[2:], 1),
        labels=pairs["label"].astype(np.int32).repeat(2),
        splits=pairs["split"].repeat(2),
        groups=(10 * pairs["label"] + pairs["instance"]).repeat(2),
        keys=pairs["keys"].ravel(),
        views=np.stack([pairs["elevation"], pairs["azimuth"]], axis=1).repeat(2, axis=0),
    )


def _to_stereo_table(pairs: Columns) -> Table:
    """A pair is one example with two channels. It is known by the key of its left image."""
    columns = _to_table(pairs)._asdict()
    of_left_images = {name: column[::2] for name, column in columns.items() if column is not None}
    both_images = np.ascontiguousarray(np.moveaxis(pairs["image"], 1, 3))
    return Table(**of_left_images)._replace(images=both_images)


def arranged(stereo: bool, size: tuple[int, ...] | None) -> BuiltIn:
    """The set as `data.stereo` and `data.image_size` ask for it.

    All arrangements share the same prepared files.
    """
    size = size or SET.info.shape[:2]
    cameras = 2 if stereo else 1
    stored = tuple(side + _MARGIN for side in size)
    info = dataclasses.replace(
        SET.info,
        shape=(*size, cameras),
        stored_size=stored,
        mean=(0.0,) * cameras,
        std=(1.0,) * cameras,
        examples={split: count // cameras for split, count in SET.info.examples.items()},
    )
    resize = functools.partial(_resize, size=stored)
    to_table = _to_stereo_table if stereo else _to_table
    return dataclasses.replace(SET, info=info, resize=resize, to_table=to_table)


SET = BuiltIn(
    credit=(
        "smallNORB (LeCun, Huang and Bottou, 2004): stereo "
        "pairs, with conditions as in the original files."
    ),
    info=DataInfo(
        (32, 32, 1),
        ("animal", "human", "airplane", "truck", "car"),
        mean=(0.0,),
        std=(1.0,),
        stored_size=_SIZE,
        examples={"train": 48_600, "test": 48_600},
    ),
    parse=parse,
    downloads=(
        Download(
            f"{_HOME}{TRAIN}-dat.mat.gz",
            131_896_188,
            "5ffd6272a07d32695ee1082a26a41a93a37aab8c28da047f8c34ed348d214873",
        ),
        Download(
            f"{_HOME}{TRAIN}-cat.mat.gz",
            348,
            "2784e542c1922060691090952b6cd6278879a216c90f81476f0f00256d42cdaa",
        ),
        Download(
            f"{_HOME}{TRAIN}-info.mat.gz",
            71_052,
            "de7eb932ebe7a4ee16217fead60660d0eb3d23632c2f4d1c51f88c501c17bf32",
        ),
        Download(
            f"{_HOME}{TEST}-dat.mat.gz",
            130_799_817,
            "cf7104eed3e51174d2f65b66d1e5878b9da233b886f161b0d88f4510ba2c7474",
        ),
        Download(
            f"{_HOME}{TEST}-cat.mat.gz",
            347,
            "ecaf6d5bb8c3bc5eab9cf0258f6d2198dd474e016e374836fc097f2e5ff509ff",
        ),
        Download(
            f"{_HOME}{TEST}-info.mat.gz",
            10_428,
            "16adf314226327ee006d1a44db8cfef52773c06c829951d5653a9f6f310248a2",
        ),
    ),
    md5={
        f"{TRAIN}-dat.mat": "8138a0902307b32dfa0025a36dfa45ec",
        f"{TRAIN}-cat.mat": "fd5120d3f770ad57ebe620eb61a0b633",
        f"{TRAIN}-info.mat": "19faee774120001fc7e17980d6960451",
        f"{TEST}-dat.mat": "e9920b7f7b2869a8f1a12e945b2c166c",
        f"{TEST}-cat.mat": "fd5120d3f770ad57ebe620eb61a0b633",
        f"{TEST}-info.mat": "7c5b871cc69dcadec1bf6a18141f5edc",
    },
    augmentation={"brightness": 32 / 255, "contrast": 0.3},
    record_shape=(2, 96, 96),
    conditions=_CONDITIONS,
    resize=_resize,
    to_table=_to_table,
    stock_name="smallnorb",
    from_stock=_from_stock,
)
