"""IDX, the file format of MNIST and of the sets that copy it."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from sr_jax.data import limits
from sr_jax.data.files import parsing

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def header(file: Path) -> limits.ArrayHeader:
    """The array's shape and type, if they are within the limits."""
    with parsing(file), limits.unpacked(file) as stream:
        array = _header(stream)
        stored = file.stat().st_size
        limits.require_plausible(
            file, array.nbytes, stored, examples=array.shape[0], held=array.row_bytes
        )
        return array


def read(file: Path) -> np.ndarray:
    """The array in a file, gzipped or not."""
    with parsing(file), limits.unpacked(file) as stream:
        return limits.read_array(file, stream, _header(stream))


def blocks(file: Path) -> Iterator[np.ndarray]:
    """The array in blocks of rows. Call `header` first, which checks the limits."""
    with parsing(file), limits.unpacked(file) as stream:
        yield from limits.read_blocks(stream, _header(stream))


def _header(stream: IO[bytes]) -> limits.ArrayHeader:
    """Reads two zero bytes, the type's code, the number of axes, and the size of each axis."""
    start = stream.read(4)
    if len(start) < 4 or start[:2] != b"\0\0" or start[2] not in _TYPES or not start[3]:
        raise ValueError("it does not start as an IDX file does")
    type_code, axes = start[2:]
    shape = np.frombuffer(stream.read(4 * axes), ">u4", axes)
    return limits.ArrayHeader(tuple(shape.tolist()), np.dtype(_TYPES[type_code]))
