"""Decodes many images in parallel: a few into memory, and many into `image_cache`."""

import contextlib
import dataclasses
import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sr_jax.data import disk_images
from sr_jax.data.files import parsing
from sr_jax.data.identity import text_key
from sr_jax.runtime import batches, console

_BYTES_TO_OPEN_A_FILE = 4096
_BYTES_FOR_A_THREAD = 256 << 10
"""A thread gets this much work at a time."""
_LEAST_BYTES_FOR_THREADS = 16 << 10
"""A smaller image spends its time in Python, where threads only wait for each other."""
_MOST_THREADS = 16

Row = tuple[np.ndarray, tuple[Any, ...]]
"""An image's pixels, and the facts about it."""


class Origins(NamedTuple):
    """Where N images come from, so that the cache can tell whether it has them.

    Attributes:
      places: uint64 [N], a key of each image's file, and of its row if the file has several.
      states: uint64 [N], a key that also changes whenever that file does.
      file_bytes: about how much must be read for all of them.
    """

    places: np.ndarray
    states: np.ndarray
    file_bytes: int

    @classmethod
    def of_files(cls, paths: Sequence[Path]) -> "Origins":
        """For files that each hold one image."""
        places = []
        states = []
        file_bytes = 0
        for path in paths:
            with parsing(path):
                stat = path.stat()
            place = os.path.abspath(path)
            places.append(text_key(place))
            # The system sets `ctime` even if a program restores `mtime`.
            state = text_key(place, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)
            states.append(state)
            file_bytes += stat.st_size + _BYTES_TO_OPEN_A_FILE
        return cls(np.array(places, np.uint64), np.array(states, np.uint64), file_bytes)

    @classmethod
    def of_rows(cls, paths: Sequence[Path], name: str, rows: np.ndarray) -> "Origins":
        """For `rows` of the array or column `name`, which lies in these files."""
        of_files = cls.of_files(paths)
        place = np.uint64(text_key(name, of_files.places.tolist()))
        state = np.uint64(text_key(name, of_files.states.tolist()))
        rows = rows.astype(np.uint64)
        return cls(place ^ rows, state ^ rows, of_files.file_bytes)

    @classmethod
    def joined(cls, parts: Sequence["Origins"]) -> "Origins":
        """The images of several, one after the other."""
        places, states, file_bytes = zip(*parts, strict=True)
        return cls(np.concatenate(places), np.concatenate(states), sum(file_bytes))


@dataclasses.dataclass(frozen=True)
class Job:
    """Images to decode.

    Attributes:
      origins: of the images.
      items: gives one item for each image. It is not called if the cache has them all.
      decode: an item -> its `Row`, or a message if it is broken. Several threads call it at once.
      shape: of an image's uint8 pixels.
      facts: the type of the facts about an image.
      label: of the progress bar.
    """

    origins: Origins
    items: Callable[[], Iterable[Any]]
    decode: Callable[[Any], Row | str]
    shape: tuple[int, ...]
    facts: np.dtype
    label: str = "reading images"

    def __len__(self) -> int:
        return len(self.origins.states)

    @property
    def image_bytes(self) -> int:
        """The size of one decoded image."""
        return int(np.prod(self.shape))

    @property
    def cost(self) -> int:
        """About how many bytes are read and written."""
        return self.origins.file_bytes + len(self) * (self.image_bytes + self.facts.itemsize)

    def rows(self, is_wanted: np.ndarray) -> Iterator[tuple[int, Row | str]]:
        """Decodes the images that are wanted, bool [N].

        Yields each one's index, and its row or a message.
        """
        wanted = itertools.compress(enumerate(self.items()), is_wanted)
        bytes_each = 1 + self.cost // max(1, len(self))
        chunks = _in_chunks(wanted, size=1 + _BYTES_FOR_A_THREAD // bytes_each)
        threads = 1
        if bytes_each > _LEAST_BYTES_FOR_THREADS:
            threads = min(_MOST_THREADS, os.cpu_count() or 1)

        def decode_chunk(chunk: list[tuple[int, Any]]) -> list[tuple[int, Row | str]]:
            return [(index, self.decode(item)) for index, item in chunk]

        results = batches.prefetched(decode_chunk, chunks, threads)
        bar = console.progress(len(self), self.label, "image", initial=int((~is_wanted).sum()))
        # Threads that each silence Pillow would leave the process's filters for warnings changed.
        # This restores them.
        with bar, warnings.catch_warnings(), contextlib.closing(results):
            warnings.filterwarnings("ignore", module="PIL")
            for chunk in results:
                yield from chunk
                bar.update(len(chunk))


def _in_chunks(items: Iterator[Any], size: int) -> Iterator[list[Any]]:
    while chunk := list(itertools.islice(items, size)):
        yield chunk


class Decoded(NamedTuple):
    """What a job gave.

    Attributes:
      read: indices [n] -> those images, uint8 [n, H, W, C].
      facts: [N].
      broken: the message for each image that could not be decoded, by its index. Its pixels and
          facts mean nothing.
      notes: the prefix of files in which results that depend on these images may be kept. None if
          they are in memory.
    """

    read: Callable[[np.ndarray], np.ndarray]
    facts: np.ndarray
    broken: dict[int, str]
    notes: Path | None = None


def in_memory(job: Job) -> Decoded:
    """Decodes all images, and stores nothing."""
    pixels = np.zeros((len(job), *job.shape), np.uint8)
    facts = np.zeros(len(job), job.facts)
    broken = {}
    for index, row in job.rows(np.ones(len(job), bool)):
        if isinstance(row, str):
            broken[index] = row
        else:
            pixels[index], facts[index] = row
    return Decoded(pixels.__getitem__, facts, broken)


def joined(results: Sequence[Decoded]) -> tuple[np.ndarray, np.ndarray]:
    """The images and the facts of several jobs, one after the other.

    Many cached images stay on disk.
    """
    facts = np.concatenate([result.facts for result in results])
    starts = np.cumsum([0, *(len(result.facts) for result in results)])
    shape = results[0].read(np.arange(0)).shape[1:]

    def read(rows: np.ndarray) -> np.ndarray:
        images = np.empty((len(rows), *shape), np.uint8)
        owners = starts.searchsorted(rows, "right") - 1
        for owner in np.unique(owners):
            is_owned = owners == owner
            images[is_owned] = results[owner].read(rows[is_owned] - starts[owner])
        return images

    every_row = np.arange(len(facts))
    cached = [result.notes for result in results if result.notes]
    if not cached:
        return read(every_row), facts
    # The facts have each image's key, so they tell these images from any others of the same entry.
    notes = Path(f"{cached[0]}-{text_key(shape, facts.tobytes()):x}")
    on_disk = disk_images.DiskImages(read, every_row, notes)
    # Selecting all the rows reads them into memory, if they are few.
    return disk_images.select(on_disk, slice(None)), facts
