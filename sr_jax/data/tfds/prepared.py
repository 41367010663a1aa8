"""Prepares each built-in set once, in TFDS's data directory, and reads what is prepared there.

Our builders need no TensorFlow, and keep the order of the original files.
"""

import contextlib
import importlib.util
import io
import logging
import os
import shutil
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.proto import tf_example_pb2

from sr_jax.data.builtin.base import BuiltIn, Columns, Record, records_of
from sr_jax.errors import UserError
from sr_jax.runtime import console, locks, storage

T = TypeVar("T")

_VERSION = "1.0.0"
_RECORDS_AT_ONCE = 1024
GetFiles = Callable[[Path], Sequence[Path]]
"""Takes the folder for downloads, and returns a data set's original files."""


def data_dir(cache: str | None) -> Path:
    """The folder of prepared sets: `data.cache`, or else TFDS's own default."""
    if cache and storage.is_remote(cache):
        raise UserError(
            f"data.cache={cache} must be a folder on a disk. Only run folders may be in a bucket."
        )
    folder = cache or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    return Path(folder).expanduser().absolute()


def one_at_a_time(root: Path, name: str, work: Callable[[], T]) -> T:
    """Calls `work`, which prepares `name`, once no other process is doing that.

    Its messages go to standard error.
    """
    lock = storage.locate(root / f".{name}")

    def locked() -> T:
        with locks.exclusive(lock), storage.writing(root), contextlib.redirect_stdout(sys.stderr):
            return work()

    return locks.in_turn(lock, locked)


def folder_of(name: str, variant: str, root: Path) -> Path:
    """Where the built-in set `name` is kept.

    `variant` keeps other files apart from the official ones.
    """
    return root / f"sr_jax_{name}" / variant / _VERSION


def prepare(name: str, variant: str, root: Path, data_set: BuiltIn, get_files: GetFiles) -> None:
    """Makes `folder_of(name, variant, root)`, unless it exists.

    The folder appears only when it is complete.
    """
    folder = folder_of(name, variant, root)

    def work() -> None:
        # A process that was killed left these.
        for abandoned in folder.parent.glob("*incomplete*"):
            shutil.rmtree(abandoned)
        if folder.exists():  # Another process has prepared it meanwhile.
            return
        console.say(f"Preparing {name} in {folder}")
        # ArrayRecord has wheels only for Linux. TFDS itself brings Parquet on every system.
        file_format = "array_record" if importlib.util.find_spec("array_record") else "parquet"
        config = tfds.core.BuilderConfig(name=variant, version=_VERSION)
        try:
            with _quiet():
                builder_class = _builder(name, data_set, get_files)
                builder = builder_class(data_dir=root, config=config, file_format=file_format)
                offline = tfds.download.DownloadConfig(try_download_gcs=False)
                builder.download_and_prepare(download_config=offline)
        except RuntimeError as error:
            # This is how ArrayRecord reports a full disk.
            raise OSError(str(error).splitlines()[0]) from error

    if not folder.exists():
        one_at_a_time(root, f"sr_jax_{name}", work)


class OfflineInfo(tfds.core.DatasetInfo):
    """The description of a set that is not in TFDS's public bucket."""

    def initialize_from_bucket(self) -> None:
        """Asks the bucket nothing."""


def _builder(set_name: str, data_set: BuiltIn, get_files: GetFiles) -> Any:
    features = {
        "image": tfds.features.Tensor(shape=data_set.image_shape, dtype=np.uint8, encoding="bytes"),
        "label": tfds.features.ClassLabel(names=data_set.info.classes),
        **dict.fromkeys(data_set.conditions, np.int32),
    }

    class Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
        name = f"sr_jax_{set_name}"
        VERSION = tfds.core.Version(_VERSION)

        def _info(self) -> tfds.core.DatasetInfo:
            return OfflineInfo(
                builder=self,
                description=data_set.credit,
                features=tfds.features.FeaturesDict(features),
                supervised_keys=("image", "label"),
                disable_shuffling=True,
            )

        def _split_generators(self, dl_manager: tfds.download.DownloadManager) -> dict[str, Any]:
            splits = data_set.parse(get_files(Path(dl_manager.download_dir)))
            return {split: self._generate_examples(columns) for split, columns in splits.items()}

        def _generate_examples(self, columns: Columns) -> Iterator[tuple[int, Record]]:
            with console.progress(len(columns["label"]), f"preparing {set_name}", "example") as bar:
                for index, record in enumerate(records_of(columns)):
                    yield index, record
                    bar.update()

    return Builder


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Turns off TFDS's progress bars and notices, since our builders show their own progress."""
    logger = logging.getLogger("absl")
    level = logger.level
    logger.setLevel(logging.ERROR)
    tfds.disable_progress_bar()
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        tfds.enable_progress_bar()
        logger.setLevel(level)


@contextlib.contextmanager
def reading(folder: Path) -> Iterator[Any]:
    """Yields a read-only builder for a prepared folder.

    An error inside the block is reported as damage.
    """
    try:
        yield tfds.builder_from_directory(folder)
    except (UserError, MemoryError):
        raise
    except Exception as error:
        # Each file format raises its own kinds of error.
        cause = f"{type(error).__name__}: {str(error)[:200]}"
        raise UserError(
            f"The prepared data in {folder} cannot be read ({cause}). Delete that folder."
        ) from error


def records(builder: Any, split: str) -> Iterator[Record]:
    """A split's records in stored order, as bytes and integers.

    TFDS's own decoding is far slower.
    """
    for raw in _raw_records(builder, split):
        features = tf_example_pb2.Example.FromString(bytes(raw)).features.feature
        yield {key: _value_of(feature) for key, feature in features.items()}


def _value_of(feature: Any) -> Any:
    kind = feature.WhichOneof("kind") or "bytes_list"
    values = getattr(feature, kind).value
    return values[0] if len(values) == 1 else list(values)


def _raw_records(builder: Any, split: str) -> Iterator[bytes]:
    if builder.info.file_format in (None, tfds.core.FileFormat.TFRECORD):
        for path in builder.info.splits[split].filepaths:
            yield from _tfrecords(path)
        return
    source = builder.as_data_source(
        split, deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES
    )
    for start in range(0, len(source), _RECORDS_AT_ONCE):
        stop = min(start + _RECORDS_AT_ONCE, len(source))
        yield from source.__getitems__(list(range(start, stop)))


def _tfrecords(path: storage.PathLike) -> Iterator[bytes]:
    """The records of a TFRecord file, which TFDS reads only through TensorFlow.

    Each is stored as its length and its bytes, with a checksum after each of the two.
    """
    with open(path, "rb") as file:
        while header := file.read(12):
            (length,) = struct.unpack("<Q4x", header)
            (record,) = struct.unpack(f"{length}s4x", file.read(length + 4))
            yield record


def own_records(builder: Any, split: str, data_set: BuiltIn) -> Iterator[Record]:
    """The records of a split that `prepare` stored."""
    for record in records(builder, split):
        image = np.frombuffer(record["image"], np.uint8).reshape(data_set.image_shape)
        yield {**record, "image": image}
