"""Limits on the size that a file's header declares. They are checked before any values are read."""

import gzip
import math
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple, cast

import numpy as np

from sr_jax.errors import UserError
from sr_jax.runtime import console, memory

MOST_EXAMPLES = 100_000_000
MOST_EXPANSION = 500
"""Gzip shrinks MNIST 5 times, and a run of one value about 1,000 times."""
_ALWAYS_ALLOWED = 64 << 20


class ArrayHeader(NamedTuple):
    """What a file says of an array."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


def most_bytes(stored: int) -> int:
    """The largest size that a file of `stored` bytes may have once it is unpacked."""
    return max(_ALWAYS_ALLOWED, MOST_EXPANSION * stored)


def require_plausible(
    name: object, promised: int, stored: int, examples: int = 0, held: int | None = None
) -> None:
    """Refuses a file whose header declares too many bytes or examples.

    Args:
      name: of the file, for messages.
      promised: the bytes that the header declares.
      stored: the bytes that the file takes on the disk.
      examples: the rows that the header declares.
      held: the bytes that are in memory at once. By default, all that are promised.
    """
    if examples > MOST_EXAMPLES:
        raise UserError(
            f"The header of {name} promises {examples:,} rows, and the limit is {MOST_EXAMPLES:,}. "
            "If the file is damaged, get it again."
        )
    if promised > most_bytes(stored):
        raise UserError(
            f"{name} takes {stored:,} bytes and promises {console.size(promised)}. The limit is "
            f"{MOST_EXPANSION} times a file's size. If the file is damaged, get it again; if it "
            "is right, save it uncompressed."
        )
    if held is None:
        held = promised
    free = memory.on_host()
    if held > free:
        raise UserError(
            f"{name} promises {console.size(promised)}, and the limit is the free memory, "
            f"{console.size(free)}. Save fewer or smaller images."
        )


def unpacked(path: Path) -> IO[bytes]:
    """A file as a stream, unpacked if it is gzipped, whatever its name says."""
    with path.open("rb") as file:
        is_gzipped = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if is_gzipped else path.open("rb")


def chunks(stream: IO[bytes], most_bytes: int) -> Iterator[bytes]:
    """A stream's content, some megabytes at a time.

    It stops once more than `most_bytes` have come.
    """
    while most_bytes >= 0:
        chunk = stream.read(1 << 22)
        if not chunk:
            return
        most_bytes -= len(chunk)
        yield chunk


def read_array(path: Path, stream: IO[bytes], header: ArrayHeader) -> np.ndarray:
    """The rest of a file, which must be the array that its header promised.

    No more than that is unpacked.
    """
    require_plausible(path, header.nbytes, path.stat().st_size, math.prod(header.shape[:1]))
    return next(read_blocks(stream, header, header.nbytes))


def read_blocks(
    stream: IO[bytes], header: ArrayHeader, block_bytes: int = 16 << 20
) -> Iterator[np.ndarray]:
    """`read_array` in blocks of rows, for an array that need not fit in memory."""
    count = header.shape[0]
    row_bytes = header.row_bytes
    promise = f"its header promises {math.prod(header.shape):,} values"
    rows_at_once = max(1, block_bytes // row_bytes if row_bytes else count)
    for start in range(0, max(1, count), rows_at_once):
        rows = min(rows_at_once, count - start)
        data = stream.read(rows * row_bytes)
        if len(data) < rows * row_bytes:
            values = (start * row_bytes + len(data)) // header.dtype.itemsize
            raise ValueError(f"{promise}, and it has {values:,}")
        if start + rows == count and stream.read(1):
            raise ValueError(f"{promise}, and it has more")
        yield np.frombuffer(data, header.dtype).reshape(rows, *header.shape[1:])
