"""Decodes a split's images in parallel: a small split into memory, and a large one into a cache on
disk, only once.

A split's entry is a folder SETTINGS/FILES, named by digests of how it is read and of the state of
its files. Each column is a file to which rows are only ever appended. So the files' lengths say how
far a killed process came.
"""

import contextlib
import dataclasses
import functools
import hashlib
import io
import itertools
import os
import shutil
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import PIL

from sr_jax import __version__
from sr_jax.data import disk_images
from sr_jax.data.files import parsing
from sr_jax.errors import UserError
from sr_jax.runtime import console, parallel, storage

_BYTES_TO_OPEN_A_FILE = 4096
_LEAST_BYTES_FOR_THREADS = 16 << 10
"""A smaller image spends its time in Python, where threads only wait for each other."""
_MOST_THREADS = 16


@dataclasses.dataclass
class Job:
    """Rows to decode.

    Attributes:
      files: all that the rows are read from.
      count: the number of rows.
      items: one for each row. They are not asked for if the cache has all the rows.
      decode: an item -> its value for each column, or a message if it is broken. Several threads
        call it at once.
      columns: each column's type. For images, the pixels come first, and then a record with at
        least their `key`.
      label: of the progress bar.
    """

    files: Sequence[Path]
    count: int
    items: Iterable[Any]
    decode: Callable[[Any], Sequence[Any] | str]
    columns: Sequence[np.dtype]
    label: str = "reading images"

    @functools.cached_property
    def states(self) -> list[tuple[int, int, int, int, str]]:
        """What shows that a file has changed.

        The system sets `ctime` even if a program restores `mtime`.
        """
        found = []
        for file in self.files:
            with parsing(file):
                state = file.stat()
            found.append(
                (state.st_size, state.st_mtime_ns, state.st_ctime_ns, state.st_ino, file.name)
            )
        return found

    @property
    def row_bytes(self) -> int:
        return sum(column.itemsize for column in self.columns)

    @property
    def cost(self) -> int:
        """About how many bytes are read and written."""
        return (
            sum(state[0] + _BYTES_TO_OPEN_A_FILE for state in self.states)
            + self.count * self.row_bytes
        )


class Result(NamedTuple):
    """A job's columns, of which there are none if any item is `broken`.

    `folder` exists only if they are cached.
    """

    columns: list[np.ndarray]
    broken: list[str]
    folder: Path = Path()


def in_memory(job: Job) -> Result:
    """Decodes all rows, and stores nothing."""
    buffers = [io.BytesIO() for _ in job.columns]
    if broken := _append(job, buffers, 0):
        return Result([], broken)
    return Result(
        [
            np.frombuffer(x.getbuffer(), t, job.count)
            for x, t in zip(buffers, job.columns, strict=True)
        ],
        [],
    )


def decoded(job: Job, settings: object, cache: str | None) -> Result:
    """A job's rows.

    They are cached if they are many, or if `cache`, the config's `data.cache`, is set.

    The `repr` of `settings` must have all that decides the rows, besides the files, and tell data
    sets apart.
    """
    if cache and storage.is_remote(cache):
        raise UserError(
            f"data.cache={cache} must be a folder on a disk. Only run folders may be in a bucket."
        )
    root = Path(storage.locate(cache), "sr_jax_images") if cache else storage.cache_folder("images")
    folder = (
        root
        / _digest(settings, job.columns)
        / _digest(job.states, job.count, __version__, PIL.__version__)
    )
    if not cache and job.cost <= disk_images.MOST_IN_MEMORY:
        return in_memory(job)._replace(folder=folder)
    files = [folder / f"column{index}" for index in range(len(job.columns))]
    if _rows_in(files, job) < job.count:
        try:
            # The images may be private.
            root.mkdir(0o777 if cache else 0o700, parents=True, exist_ok=True)
        except OSError as error:
            message = (
                f"the cache {root} cannot be made: "
                f"{error.strerror}. Set data.cache to another folder."
            )
            if cache or 2 * job.count * job.row_bytes > parallel.host_memory():
                raise UserError(f"The images cannot be decoded, because {message}") from error
            console.warn(f"the images are held in memory, because {message}")
            return in_memory(job)._replace(folder=folder)
        if broken := storage.in_turn(
            storage.locate(folder.parent), lambda: _complete(job, folder, files)
        ):
            return Result([], broken)
    maps = (np.memmap(file, mode="r") for file in files)
    return Result(
        [np.frombuffer(x, t, job.count) for x, t in zip(maps, job.columns, strict=True)], [], folder
    )


def joined(results: Sequence[Result]) -> tuple[np.ndarray, np.ndarray]:
    """The images and the records of several jobs, one after the other.

    Many cached images stay on disk.
    """
    parts, records = (
        [x.columns[0] for x in results],
        np.concatenate([x.columns[1] for x in results]),
    )
    if not (home := next((x.folder for x in results if x.folder.is_dir()), None)):
        return np.concatenate(parts), records
    starts = np.cumsum([0, *map(len, parts)])

    def read(rows: np.ndarray) -> np.ndarray:
        images, owners = (
            np.empty((len(rows), *parts[0].shape[1:]), np.uint8),
            starts.searchsorted(rows, "right") - 1,
        )
        for place, (owner, row) in enumerate(
            zip(owners.tolist(), (rows - starts[owners]).tolist(), strict=True)
        ):
            images[place] = parts[owner][row]
        return images

    notes = home / _digest([x.folder.parts[-2:] for x in results])
    return disk_images.select(
        disk_images.DiskImages(read, np.arange(starts[-1]), notes), slice(None)
    ), records


def _digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:20]


def _rows_in(files: Sequence[Path], job: Job) -> int:
    """The number of rows that all columns have."""
    sizes = (os.path.getsize(file) if os.path.exists(file) else 0 for file in files)
    return min(size // column.itemsize for size, column in zip(sizes, job.columns, strict=True))


def _complete(job: Job, folder: Path, files: Sequence[Path]) -> list[str]:
    """Decodes the rows that an entry lacks, under its lock.

    Entries for earlier states of the files are deleted.
    """
    with (
        storage.exclusive(storage.locate(folder.parent)),
        storage.writing(folder),
        contextlib.ExitStack() as stack,
    ):
        if (done := _rows_in(files, job)) == job.count:
            return []  # Another process has finished it.
        for stale in [
            other for other in folder.parent.iterdir() if other.is_dir() and other != folder
        ]:
            storage.remove(storage.locate(stale))
        folder.mkdir(exist_ok=True)
        needed, free = (job.count - done) * job.row_bytes, shutil.disk_usage(folder).free
        if needed > free:
            raise UserError(
                f"The decoded images need {console.size(needed)} in {folder.parents[1]}, and "
                f"{console.size(free)} is free. Free some space, set data.cache to a folder on "
                "another disk, or lower data.image_size."
            )
        if needed > disk_images.MOST_IN_MEMORY:
            console.say(
                f"Decoding {job.count - done:,} images ({console.size(needed)}) into "
                f"{folder.parent}"
            )
        outputs = [stack.enter_context(file.open("ab")) for file in files]
        for output, column in zip(outputs, job.columns, strict=True):
            output.truncate(done * column.itemsize)
        return _append(job, outputs, done)


def _append(job: Job, outputs: Sequence[IO[bytes]], start: int) -> list[str]:
    """Writes the rows from `start` on.

    After a broken item nothing is written, but the other broken ones are found.
    """
    each, items = 1 + job.cost // max(1, job.count), itertools.islice(job.items, start, None)
    chunks = iter(lambda: list(itertools.islice(items, 1 + (256 << 10) // each)), [])
    threads = min(_MOST_THREADS, os.cpu_count() or 1) if each > _LEAST_BYTES_FOR_THREADS else 1
    results = parallel.prefetched(
        lambda chunk: [job.decode(item) for item in chunk], chunks, threads
    )
    broken: list[str] = []
    bar = console.progress(job.count, job.label, "image", initial=start)
    # Threads that each silence Pillow would leave the process's filters for warnings changed. This
    # restores them.
    with bar, warnings.catch_warnings(), contextlib.closing(results):
        warnings.filterwarnings("ignore", module="PIL")
        for rows in results:
            broken += [row for row in rows if isinstance(row, str)]
            for index, output in enumerate(() if broken else outputs):
                output.write(
                    np.array([row[index] for row in rows], job.columns[index].base, order="C").data
                )
                output.flush()
            bar.update(len(rows))
    return broken
