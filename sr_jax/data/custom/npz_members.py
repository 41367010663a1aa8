"""Reads the arrays in an .npz a few rows at a time. Nothing is unpickled."""

import contextlib
import dataclasses
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from sr_jax.data import files, limits
from sr_jax.data.custom import arrays
from sr_jax.data.custom.survey import Survey
from sr_jax.errors import UserError


@dataclasses.dataclass(eq=False)
class Member:
    """An array in an .npz.

    Attributes:
      name: its key, after the file's name if there are several files.
      start: where its first row begins. None for Fortran's order, in which the rows cannot be read
          one by one.
    """

    file: Path
    entry: zipfile.ZipInfo
    header: limits.ArrayHeader
    name: str
    start: int | None

    @property
    def key(self) -> str:
        """What `np.load` calls it."""
        return self.entry.filename.removesuffix(".npy")

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that its header declares."""
        return self.header.shape

    @property
    def could_be_images(self) -> bool:
        """Whether it has at least the axes [N, H, W]."""
        return len(self.shape) > 2

    def is_like(self, images: "Member") -> bool:
        """Whether this array holds several images of the same shape as `images`."""
        return self.could_be_images and self.shape[1:] == images.shape[1:] and self.shape[0] > 1

    def stored(self) -> arrays.Stored:
        """The array, once its header has been checked."""
        header = self.header
        if header.dtype.hasobject:
            raise UserError(
                f"{self._where} holds Python objects, which are not loaded because that could run "
                "code. Save labels as numbers or with .astype(str), and save images of one size "
                "with np.stack."
            )
        stored_bytes = min(self.entry.compress_size, self.file.stat().st_size)
        held_bytes = header.row_bytes if self.start and self.could_be_images else header.nbytes
        rows = self.shape[0] if self.shape else 1
        limits.require_plausible(self._where, header.nbytes, stored_bytes, rows, held_bytes)
        if header.nbytes > self.entry.file_size:
            raise UserError(
                f"{self._where} is damaged or cut short: its header promises more than it has. "
                "Get it again."
            )
        return arrays.Stored(self.name, self.shape, self._load, self._blocks, self.file)

    @property
    def _where(self) -> str:
        return f"{self.key} in {self.file}"

    @contextlib.contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        with (
            files.parsing(self._where),
            zipfile.ZipFile(self.file) as archive,
            archive.open(self.entry) as stream,
        ):
            yield stream

    def _load(self) -> np.ndarray:
        with self._opened() as stream:
            return npy.read_array(stream, allow_pickle=False)

    def _blocks(self) -> Iterator[np.ndarray]:
        if self.start is None:
            yield self._load()
            return
        with self._opened() as stream:
            stream.read(self.start)
            yield from limits.read_blocks(stream, self.header)


def members_of(file: Path, prefix: str, survey: Survey) -> list[Member]:
    """Reads the headers of a file's arrays. Their names start with `prefix`."""
    other_format = None if zipfile.is_zipfile(file) else files.other_format(file)
    if other_format:
        raise UserError(f"{file} is not an .npz, but {other_format}.")
    members = []
    with files.parsing(file), zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            name = prefix + entry.filename.removesuffix(".npy")
            if survey.excludes(name):
                continue
            with archive.open(entry) as stream:
                if stream.read(len(npy.MAGIC_PREFIX)) != npy.MAGIC_PREFIX:
                    survey.leave_out(name, "not an array")
                    continue
                version = stream.read(2)
                if version == b"\1\0":
                    shape, is_fortran, dtype = npy.read_array_header_1_0(stream)
                else:
                    shape, is_fortran, dtype = npy.read_array_header_2_0(stream)
                start = None if is_fortran else stream.tell()
            members.append(Member(file, entry, limits.ArrayHeader(shape, dtype), name, start))
    return members
