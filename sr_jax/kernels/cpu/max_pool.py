"""The largest entry of each window, for each channel.

XLA's gradient of it takes a fifth of a ResNet-18's step.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Annotated

from sr_jax.kernels import xla_convolution
from sr_jax.kernels.cpu.direct import Geometry
from sr_jax.kernels.cpu.elementwise import clear
from sr_jax.kernels.cpu.kernel import In, Out, kernel, parts_for, share
from sr_jax.kernels.cpu.layout import as_vectors, from_vectors
from sr_jax.kernels.cpu.operation import Arrays, Operation
from sr_jax.kernels.cpu.vectors import Vector, Vectors, exceeds, inlined, splat, where
from sr_jax.types import Array, PyTree


@inlined
def _span(place: int, geometry: Geometry) -> slice:
    """The rows or columns of the input that a row or column of the output sees."""
    start = place * geometry.stride - geometry.padding
    return slice(max(start, 0), start + geometry.size)


@inlined
def _largest(window: Vectors) -> Vector:
    largest = splat(-math.inf)
    for i in range(window.shape[0]):
        for j in range(window.shape[1]):
            # The second comparison is true only of a NaN, which then stays.
            is_new = exceeds(window[i, j], largest) & ~exceeds(largest, largest)
            largest = where(is_new, window[i, j], largest)
    return largest


@kernel
def _forward(
    part: int,
    parts: int,
    x: Annotated[Vectors, In("images height width channels")],
    geometry: Geometry,
    y: Annotated[Vectors, Out("images rows columns channels")],
) -> None:
    images, rows, columns, channels = y.shape
    for line in range(*share(images * rows, part, parts)):
        image, row = divmod(line, rows)
        for column in range(columns):
            window = x[image, _span(row, geometry), _span(column, geometry)]
            for channel in range(channels):
                y[image, row, column, channel] = _largest(window[:, :, channel])


@kernel
def _backward(
    part: int,
    parts: int,
    x: Annotated[Vectors, In("images height width channels")],
    d_y: Annotated[Vectors, In("images rows columns channels")],
    geometry: Geometry,
    d_x: Annotated[Vectors, Out("images height width channels")],
) -> None:
    """As in XLA, the first of a window's largest entries gets the whole gradient."""
    images, rows, columns, channels = d_y.shape
    for image in range(*share(images, part, parts)):
        for line in range(d_x.shape[1]):
            clear(d_x[image, line])
        for row in range(rows):
            for column in range(columns):
                place = image, _span(row, geometry), _span(column, geometry)
                window, d_window = x[place], d_x[place]
                for channel in range(channels):
                    largest, unclaimed = (
                        _largest(window[:, :, channel]),
                        d_y[image, row, column, channel],
                    )
                    for i in range(window.shape[0]):
                        for j in range(window.shape[1]):
                            is_smaller = exceeds(largest, window[i, j, channel])
                            d_window[i, j, channel] += where(is_smaller, 0, unclaimed)
                            unclaimed = where(is_smaller, unclaimed, 0)


@dataclasses.dataclass(frozen=True)
class MaxPool(Operation):
    """x [B, H, W, C] -> [B, H', W', C]."""

    size: int
    stride: int
    padding: int

    def in_xla(self, x: Array) -> Array:
        return xla_convolution.max_pool(x, self.size, self.stride, self.padding)

    def forward(self, has_backward: bool, x: Array) -> PyTree:
        geometry = Geometry.of(x, self.size, self.stride, self.padding)
        vectors = as_vectors(x)
        parts = parts_for(vectors.size, len(x) * geometry.rows)
        (y,) = _forward(
            parts,
            x=vectors,
            geometry=geometry,
            sizes={"rows": geometry.rows, "columns": geometry.columns},
        )
        return from_vectors(y, x.shape[3]), None

    def backward(self, wanted: Sequence[bool], inputs: Arrays, saved: None, d_y: Array) -> Arrays:
        (x,) = inputs
        geometry = Geometry.of(x, self.size, self.stride, self.padding)
        (d_x,) = _backward(
            parts_for(x.size, len(x)), x=as_vectors(x), d_y=as_vectors(d_y), geometry=geometry
        )
        return (from_vectors(d_x, x.shape[3]),)
