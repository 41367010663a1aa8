"""Keeps decoded images on disk, so that a large set is decoded only once.

An entry holds the images of one source that were read in one way, whatever their labels and splits.
It has two files, `pixels` and `records`, to which rows are only ever appended. So a killed process
loses nothing, and a process that is reading never sees a row change. Each record has the state of
its image's file, and checksums of the pixels and of itself.
"""

import contextlib
import os
import shutil
import threading
import zlib
from pathlib import Path

import numpy as np
import PIL

from sr_jax import __version__
from sr_jax.data import decoding_jobs, disk_images
from sr_jax.data.decoding_jobs import Decoded, Job
from sr_jax.data.identity import text_key
from sr_jax.errors import UserError
from sr_jax.runtime import console, locks, memory, storage

MOST_BYTES = 20 * 10**9
"""The entries that were used longest ago are deleted to stay within this.

One entry may be larger by itself.
"""
_MISSING = -1


def decoded(job: Job, settings: object, cache: str | None) -> Decoded:
    """A job's images.

    They are cached if they are many, or if `cache`, the config's `data.cache`, is set.

    Args:
      job: the images.
      settings: its `repr` must have the source, and all that decides how an image is read.
      cache: a folder to use in place of the usual one.
    """
    if cache and storage.is_remote(cache):
        raise UserError(
            f"data.cache={cache} must be a folder on a disk. Only run folders may be in a bucket."
        )
    if not cache and job.cost <= disk_images.MOST_IN_MEMORY:
        return decoding_jobs.in_memory(job)

    root = Path(storage.locate(cache), "sr_jax_images") if cache else storage.cache_folder("images")
    try:
        mode = 0o777 if cache else 0o700  # The images may be private.
        root.mkdir(mode, parents=True, exist_ok=True)
    except OSError as error:
        message = (
            f"the cache {root} cannot be made: {error.strerror}. Set data.cache to another folder."
        )
        if cache or 2 * len(job) * job.image_bytes > memory.on_host():
            raise UserError(f"The images cannot be decoded, because {message}") from error
        console.warn(f"the images are held in memory, because {message}")
        return decoding_jobs.in_memory(job)
    name = text_key(settings, job.shape, job.facts, __version__, PIL.__version__)
    return _Entry(root / f"{name:016x}", job).decoded()


class _Entry:
    """The rows of a cache's entry that one job needs."""

    def __init__(self, folder: Path, job: Job) -> None:
        self._folder = folder
        self._job = job
        self._pixels_file = folder / "pixels"
        self._records_file = folder / "records"
        fields = [
            ("place", "<u8"),
            ("state", "<u8"),
            ("facts", job.facts),
            ("pixels_crc", "<u4"),
            ("crc", "<u4"),
        ]
        self._record = np.dtype(fields)
        # Several threads read, and one of them may have to mend the entry.
        self._lock = threading.RLock()
        self._load()

    def decoded(self) -> Decoded:
        """Decodes the images that the entry lacks."""
        broken = self._complete() if (self._rows == _MISSING).any() else {}
        with contextlib.suppress(OSError):  # A cache that is read-only still serves its images.
            os.utime(self._folder)
        facts = np.zeros(len(self._job), self._job.facts)
        is_present = self._rows != _MISSING
        facts[is_present] = self._records["facts"][self._rows[is_present]]
        return Decoded(self._read, facts, broken, notes=self._folder / "notes")

    def _load(self, checks_pixels: bool = False) -> None:
        """Maps the files, and finds the latest undamaged row of each of the job's images."""
        records, pixels = self._whole_rows()
        is_undamaged = _checksums_of(records) == records["crc"]
        if checks_pixels:
            is_undamaged &= _checksums(pixels) == records["pixels_crc"]
        undamaged = np.flatnonzero(is_undamaged)
        row_of = dict(zip(records["state"][undamaged].tolist(), undamaged.tolist(), strict=True))
        rows = [row_of.get(state, _MISSING) for state in self._job.origins.states.tolist()]
        self._records = records
        self._pixels = pixels
        self._rows = np.array(rows, int)

    def _whole_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """The records and the pixels of the rows that both files have in full."""
        job = self._job
        count = _size(self._records_file) // self._record.itemsize
        if job.image_bytes:
            count = min(count, _size(self._pixels_file) // job.image_bytes)
        if count:
            records = np.fromfile(self._records_file, self._record, count)
        else:
            records = np.zeros(0, self._record)

        shape = (count, *job.shape)
        if count and job.image_bytes:
            pixels = np.asarray(np.memmap(self._pixels_file, np.uint8, "r", shape=shape))
        else:
            pixels = np.zeros(shape, np.uint8)
        return records, pixels

    def _read(self, indices: np.ndarray) -> np.ndarray:
        """The job's images at `indices`.

        Each is checked as it is read, since checking all would delay every start.
        """
        with self._lock:
            rows = self._rows[indices]
            pixels = self._pixels
            records = self._records
        images = pixels[rows]
        if (_checksums(images) == records["pixels_crc"][rows]).all():
            return images
        with self._lock:
            if self._pixels is pixels:  # Otherwise another thread has mended it.
                console.say(
                    f"Some images in {self._folder} are damaged, so they are decoded again."
                )
                broken = self._complete(checks_pixels=True)
                if broken:
                    raise UserError("\n".join(broken.values()))
            return self._pixels[self._rows[indices]]

    def _complete(self, checks_pixels: bool = False) -> dict[int, str]:
        """Appends the images that are missing, under the entry's lock.

        Returns the messages for the broken ones.
        """
        folder = storage.locate(self._folder)

        def work() -> dict[int, str]:
            with locks.exclusive(folder), storage.writing(folder):
                self._load(checks_pixels)  # Another process may have decoded them meanwhile.
                self._start_again_if_outdated()
                self._make_room()
                broken = self._append()
                self._load()
                return broken

        return locks.in_turn(folder, work)

    def _start_again_if_outdated(self) -> None:
        """Empties the entry if most of its rows are of files that have changed since."""
        origins = self._job.origins
        has_same_place = np.isin(self._records["place"], origins.places)
        has_same_state = np.isin(self._records["state"], origins.states)
        is_outdated = has_same_place & ~has_same_state
        if 2 * is_outdated.sum() > len(self._records):
            for file in self._folder.glob("[!.]*"):  # All but the lock.
                file.unlink()
            self._load()

    def _make_room(self) -> None:
        missing = int((self._rows == _MISSING).sum())
        needed = missing * (self._job.image_bytes + self._record.itemsize)
        _evict(self._folder, needed)
        free = shutil.disk_usage(self._folder).free
        if needed > free:
            raise UserError(
                f"The decoded images need {console.size(needed)} in {self._folder.parent}, and "
                f"{console.size(free)} is free. Free some space, set data.cache to a folder on "
                "another disk, or lower data.image_size."
            )
        if needed > disk_images.MOST_IN_MEMORY:
            console.say(f"Decoding {missing:,} images ({console.size(needed)}) into {self._folder}")

    def _append(self) -> dict[int, str]:
        broken = {}
        with (
            self._pixels_file.open("ab") as pixels_file,
            self._records_file.open("ab") as records_file,
        ):
            # A killed process may have left part of a row.
            pixels_file.truncate(len(self._records) * self._job.image_bytes)
            records_file.truncate(len(self._records) * self._record.itemsize)
            for index, row in self._job.rows(self._rows == _MISSING):
                if isinstance(row, str):
                    broken[index] = row
                    continue
                image, facts = row
                pixels = np.ascontiguousarray(image).tobytes()
                record = self._new_record(index, pixels, facts)
                pixels_file.write(pixels)
                records_file.write(record)
        return broken

    def _new_record(self, index: int, pixels: bytes, facts: tuple[object, ...]) -> bytes:
        """The record of the job's image `index`, as it is stored."""
        origins = self._job.origins
        fields = (origins.places[index], origins.states[index], facts, zlib.crc32(pixels), 0)
        record = np.array([fields], self._record)
        record["crc"] = _checksums_of(record)
        return record.tobytes()


def _size(file: Path) -> int:
    return file.stat().st_size if file.exists() else 0


def _folder_size(folder: Path) -> int:
    return sum(_size(file) for file in folder.rglob("*") if file.is_file())


def _checksums(rows: np.ndarray) -> np.ndarray:
    return np.fromiter((zlib.crc32(row) for row in rows), np.uint32, len(rows))


def _checksums_of(records: np.ndarray) -> np.ndarray:
    """The checksum of each record's bytes, apart from its last four, which hold that checksum."""
    as_bytes = records.view(np.uint8).reshape(len(records), records.itemsize)
    return _checksums(as_bytes[:, :-4])


def _evict(kept: Path, needed: int) -> None:
    """Deletes entries other than `kept` until `needed` more bytes are within the cache's bound.

    The least recently used go first.
    """
    with contextlib.suppress(OSError):  # Another process may be deleting the same entries.
        entries = [entry for entry in kept.parent.iterdir() if entry.is_dir()]
        entries.sort(key=os.path.getmtime)
        sizes = {entry: _folder_size(entry) for entry in entries}
        excess = sum(sizes.values()) + needed - MOST_BYTES
        for entry in entries:
            # A process that is reading a deleted entry keeps its mapping of the files.
            if excess > 0 and entry != kept and not locks.is_held(storage.locate(entry)):
                shutil.rmtree(entry)
                excess -= sizes[entry]
