"""CIFAR-10: six batches, binary or pickled, as separate files or in a tar archive."""

import io
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from sr_jax.data import limits
from sr_jax.data.builtin.base import BuiltIn, Columns, checked
from sr_jax.data.download import Download
from sr_jax.data.files import parsing
from sr_jax.data.types import DataInfo
from sr_jax.errors import UserError
from sr_jax.runtime import pickles

BATCHES = (*(f"data_batch_{index}" for index in range(1, 6)), "test_batch")
_RECORD_BYTES = 1 + 3 * 32 * 32
"""A binary record is a label and three planes of pixels."""


def parse(files: Sequence[Path]) -> dict[str, Columns]:
    """Reads the six batch files, binary or pickled, or one tar archive of them."""
    batches = {}
    for name, where, data in _batch_files(files):
        with parsing(where):
            read = _from_binary if name.endswith(".bin") else _from_pickle
            batches[name.removesuffix(".bin")] = read(data)
    missing = [name for name in BATCHES if name not in batches]
    if missing:
        raise UserError(f"{files[0]} has no {', '.join(missing)}, so it is not CIFAR-10.")
    *train, test = [batches[name] for name in BATCHES]
    joined = {key: np.concatenate([batch[key] for batch in train]) for key in test}
    return {"train": joined, "test": test}


def _batch_files(files: Sequence[Path]) -> Iterator[tuple[str, str, bytes]]:
    """Each batch's name, its place for messages, and its content."""
    for file in files:
        with parsing(file):
            if len(files) == 1:
                yield from _batches_in_archive(file)
            else:
                yield file.name, str(file), file.read_bytes()


def _batches_in_archive(file: Path) -> Iterator[tuple[str, str, bytes]]:
    with tarfile.open(file) as archive:  # Members are read into memory; none is extracted.
        for member in archive:
            name = member.name.rpartition("/")[2]
            if member.isfile() and name.removesuffix(".bin") in BATCHES:
                where = f"{member.name} in {file}"
                limits.require_plausible(where, member.size, file.stat().st_size)
                stream = archive.extractfile(member) or io.BytesIO()
                yield name, where, stream.read()


def _from_binary(data: bytes) -> Columns:
    if not data or len(data) % _RECORD_BYTES:
        raise ValueError(
            f"its {len(data):,} bytes are not a whole number of {_RECORD_BYTES:,}-byte records"
        )
    records = np.frombuffer(data, np.uint8).reshape(-1, _RECORD_BYTES)
    return _columns(records[:, 1:], records[:, 0])


def _from_pickle(data: bytes) -> Columns:
    batch = pickles.Reader(io.BytesIO(data)).load()
    values = {}
    for key, value in batch.items():
        # Python 2 wrote the official files, so their keys are bytes.
        name = key.decode() if isinstance(key, bytes) else key
        values[name] = value
    return _columns(_as_array(values["data"]), _as_array(values["labels"]))


def _as_array(value: object) -> np.ndarray:
    return value.array() if isinstance(value, pickles.PickledArray) else np.asarray(value)


def _columns(planes: np.ndarray, labels: np.ndarray) -> Columns:
    images = planes.reshape(len(planes), 3, 32, 32).transpose(0, 2, 3, 1)
    return checked(images, labels, (32, 32, 3), 10)


SET = BuiltIn(
    credit="CIFAR-10 (Krizhevsky, 2009).",
    info=DataInfo(
        (32, 32, 3),
        ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"),
        mean=(0.4914, 0.4822, 0.4465),
        std=(0.2023, 0.1994, 0.2010),
        examples={"train": 50_000, "test": 10_000},
    ),
    parse=parse,
    downloads=(
        Download(
            "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
            170_052_171,
            "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
        ),
    ),
    other_downloads=(
        Download(
            "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz",
            170_498_071,
            "6d958be074577803d12ecdefd02955f39262c83c16fe9348329d7fe0b5c001ce",
        ),
    ),
    forms=(
        tuple(f"{name}.bin" for name in BATCHES),
        BATCHES,
        ("cifar-10-binary.tar",),
        ("cifar-10-python.tar",),
    ),
    md5={
        "data_batch_1.bin": "5dd7e06a14cb22eb9f671a540d1b7c25",
        "data_batch_2.bin": "5ea93a67294ea407fff1d09f752e9692",
        "data_batch_3.bin": "942cd6a4bcdd0dd3c604fbe906cb4421",
        "data_batch_4.bin": "ae636b3ba5c66a11e91e8cb52e771fcb",
        "data_batch_5.bin": "53f37980c15c3d472c316c40844f3f0d",
        "test_batch.bin": "803d5f7f4d78ea53de84dbe85f74fb6d",
        "data_batch_1": "c99cafc152244af753f735de768cd75f",
        "data_batch_2": "d4bba439e000b95fd0a9bffe97cbabec",
        "data_batch_3": "54ebc095f3ab1f0389bbae665268c751",
        "data_batch_4": "634d18415352ddfa80567beed471001a",
        "data_batch_5": "482c414d41f54cd18b22e5b47cb7c3cb",
        "test_batch": "40351d587109b95175f43aff81a1287e",
        "cifar-10-python.tar.gz": "c58f30108f718f92721af3b95e74349a",
    },
    augmentation={"pad": 4, "flip": True},
    stock_name="cifar10",
)
