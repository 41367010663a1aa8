"""Lays JAX's arrays out as vectors, and back. Zeros fill the last vector."""

from typing import Annotated, Any

import jax.numpy as jnp

from sr_jax.kernels.cpu.kernel import In, Out, kernel, parts_for, share
from sr_jax.kernels.cpu.vectors import LANES, Vectors, transpose_square
from sr_jax.types import Array

_WORK_OF_A_SQUARE = 12 * LANES


def vectors_in(size: int) -> int:
    """How many vectors hold so many floats."""
    return -(-size // LANES)


def as_vectors(x: Any) -> Any:
    """[..., C] -> vectors [..., ⌈C / LANES⌉].

    It copies nothing if `LANES` divides C. None stays None.
    """
    if x is None:
        return None
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % LANES)])
    return x.reshape(*x.shape[:-1], -1, LANES)


def from_vectors(x: Array, size: int) -> Array:
    """Undoes `as_vectors`, where C is `size`."""
    return x.reshape(*x.shape[:-2], -1)[..., :size]


def rows_to_lanes(x: Array) -> Array:
    """[B, ...] -> vectors [⌈B / LANES⌉, ...], whose lanes are the rows."""
    rows = as_vectors(x.reshape(len(x), -1))
    blocks = vectors_in(len(x))
    squares = blocks * rows.shape[1]
    parts = parts_for(_WORK_OF_A_SQUARE * squares, squares)
    (lanes,) = _to_lanes(parts, rows=rows, sizes={"blocks": blocks, "entries": x.size // len(x)})
    return lanes.reshape(blocks, *x.shape[1:], LANES)


def lanes_to_rows(x: Array, count: int) -> Array:
    """Undoes `rows_to_lanes`, where B is `count`."""
    assert len(x) == vectors_in(count)
    lanes = x.reshape(len(x), -1, LANES)
    width = vectors_in(lanes.shape[1])
    parts = parts_for(_WORK_OF_A_SQUARE * len(x) * width, len(x) * width)
    (rows,) = _to_rows(parts, lanes=lanes, sizes={"rows": count, "width": width})
    return from_vectors(rows, lanes.shape[1]).reshape(count, *x.shape[1:-1])


@kernel
def _to_lanes(
    part: int,
    parts: int,
    rows: Annotated[Vectors, In("rows width")],
    lanes: Annotated[Vectors, Out("blocks entries")],
) -> None:
    for square in range(*share(len(lanes) * rows.shape[1], part, parts)):
        block, column = divmod(square, rows.shape[1])
        source = rows[block * LANES : (block + 1) * LANES, column]
        transpose_square(source, lanes[block, column * LANES : (column + 1) * LANES])


@kernel
def _to_rows(
    part: int,
    parts: int,
    lanes: Annotated[Vectors, In("blocks entries")],
    rows: Annotated[Vectors, Out("rows width")],
) -> None:
    for square in range(*share(len(lanes) * rows.shape[1], part, parts)):
        block, column = divmod(square, rows.shape[1])
        source = lanes[block, column * LANES : (column + 1) * LANES]
        transpose_square(source, rows[block * LANES : (block + 1) * LANES, column])
