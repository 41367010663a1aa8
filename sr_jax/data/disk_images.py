"""Images that stay on disk until they are indexed.

The functions here take these and NumPy arrays alike.
"""

import contextlib
import hashlib
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from sr_jax.errors import UserError
from sr_jax.runtime import batches, console, storage

MOST_IN_MEMORY = 128 << 20
"""Images of up to so many bytes are a plain array."""
_BLOCK_BYTES = 4 << 20


class DiskImages(np.lib.mixins.NDArrayOperatorsMixin):
    """Read-only images, uint8 [N, H, W, C].

    Indexing reads only the rows asked for, and gives an array. Anything else that an array can do,
    such as `astype` or `np.asarray`, first reads all the rows.

    Args:
      read: row numbers [n] -> those images.
      rows: [N], the numbers of the rows that this has.
      notes: the prefix of the files that `remembered` stores. Each `read` has its own.
    """

    dtype = np.dtype(np.uint8)
    ndim = 4

    def __init__(
        self, read: Callable[[np.ndarray], np.ndarray], rows: np.ndarray, notes: Path
    ) -> None:
        self.read = read
        self.rows = rows
        self.notes = notes
        self.shape = (len(rows), *read(rows[:0]).shape[1:])
        self.size = self.nbytes = math.prod(self.shape)

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"DiskImages(shape={self.shape})"

    def __getitem__(self, index: Any) -> np.ndarray:
        first, *rest = index if isinstance(index, tuple) else (index,)
        if first is None or first is Ellipsis:
            return np.asarray(self)[index]
        rows = self.rows[first]
        images = self.read(rows.ravel())
        if not rest:
            return images.reshape(*rows.shape, *self.shape[1:])
        # NumPy places the axes of a slice and of an array of indices differently, so the kind of
        # the first index is kept.
        if isinstance(first, slice):
            return images[(slice(None), *rest)]
        places = np.arange(rows.size).reshape(rows.shape)
        return images[(places, *rest)]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.read(self.rows), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(x, DiskImages) for x in options.get("out", ())):
            raise ValueError(
                "Images on disk are read-only. Change a copy of them, np.asarray(images)."
            )
        arrays = [np.asarray(x) if isinstance(x, DiskImages) else x for x in inputs]
        return getattr(ufunc, method)(*arrays, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        whole = np.asarray(self)
        whole.flags.writeable = False  # A change in place would be lost.
        return getattr(whole, name)


def select(images: Any, rows: Any) -> Any:
    """`images[rows]`, except that many images on disk stay there.

    `rows` is a slice, indices or a mask.
    """
    if not isinstance(images, DiskImages) or images.rows[rows].ndim != 1:
        return images[rows]
    view = DiskImages(images.read, images.rows[rows], images.notes)
    return view if view.nbytes > MOST_IN_MEMORY else np.asarray(view)


def blocks(images: np.ndarray, rows: np.ndarray | None = None) -> Iterator[np.ndarray]:
    """The images at `rows`, by default all, in blocks of about 4 MB.

    So they are never all copied at once.
    """
    rows = np.arange(len(images)) if rows is None else rows
    total_bytes = len(rows) * math.prod(images.shape[1:])
    block_count = max(1, min(len(rows), total_bytes // _BLOCK_BYTES))
    parts = np.array_split(rows, block_count)
    with console.progress(len(rows), "checking images", "image") as bar:
        for block in batches.prefetched(lambda part: images[part], parts, threads=1):
            yield block
            bar.update(len(block))


def remembered(
    images: Any, name: str, compute: Callable[[], np.ndarray], *inputs: np.ndarray
) -> np.ndarray:
    """`compute()`, which depends only on `images` and `inputs`.

    For images on disk it is stored beside them.
    """
    if not isinstance(images, DiskImages):
        return compute()
    digest = hashlib.sha256()
    for numbers in (images.shape, images.rows, *inputs):
        digest.update(np.asarray(numbers, "<i8").tobytes())
    file = storage.locate(f"{images.notes}-{name}-{digest.hexdigest()[:32]}.npz")
    with contextlib.suppress(UserError, KeyError):  # It is missing or damaged.
        return storage.read_arrays(file)["result"]
    result = compute()
    # A cache that is read-only or full still serves its images.
    with contextlib.suppress(UserError):
        storage.write_arrays(file, {"result": result})
    return result
