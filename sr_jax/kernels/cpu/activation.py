"""z = ReLU(y · factor + offset + shortcut) and its gradient.

The maps are [pixels, channels], and their lanes are channels. Each of the terms may be absent. The
backward pass reads a mask of where z is positive, which is a thirty-second of z. The convolutions
call the two functions at the top on pixels that are still in the cache.
"""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any

from sr_jax.kernels import xla_convolution
from sr_jax.kernels.cpu.elementwise import clear
from sr_jax.kernels.cpu.kernel import In, Out, kernel, parts_for, share
from sr_jax.kernels.cpu.layout import as_vectors, from_vectors
from sr_jax.kernels.cpu.operation import Arrays, Operation
from sr_jax.kernels.cpu.vectors import Masks, Vectors, exceeds, fetch, inlined, splat, where
from sr_jax.types import Array, PyTree

_WORK_OF_A_VECTOR = 12  # Memory sets the pace here, and not arithmetic.


@inlined
def activate_pixels(
    y: Vectors,
    factor: Vectors,
    offset: Vectors,
    shortcut: Vectors,
    relu: int,
    z: Vectors,
    mask: Masks,
    sums: Vectors,
) -> None:
    """Writes z and its mask, and adds Σ z and Σ z² to `sums` [2, channels].

    y and z may be one array.
    """
    for channel in range(z.shape[1]):
        scale = factor[channel] if factor.size else splat(1)
        shift = offset[channel] if offset.size else splat(0)
        total = squares = splat(0)
        for pixel in range(len(z)):
            value = y[pixel, channel] * scale + shift
            if shortcut.size:
                value += shortcut[pixel, channel]
            if relu:
                is_positive = exceeds(value, 0)
                value = where(is_positive, value, 0)
                if mask.size:
                    mask[pixel, channel] = is_positive
            z[pixel, channel] = value
            total += value
            squares += value * value
        if sums.size:
            sums[0, channel] += total
            sums[1, channel] += squares


@inlined
def gradient_of_pixels(
    d_z: Vectors, mask: Masks, z: Vectors, d_sums: Vectors, d_y: Vectors
) -> None:
    """The gradient of y in `activate_pixels` without a factor, from those of z and the sums."""
    for channel in range(d_y.shape[1]):
        constant = d_sums[0, channel] if d_sums.size else splat(0)
        slope = 2 * d_sums[1, channel] if d_sums.size else splat(0)
        for pixel in range(len(d_y)):
            gradient = d_z[pixel, channel]
            if d_sums.size:
                gradient += constant + slope * z[pixel, channel]
            if mask.size:
                gradient = where(mask[pixel, channel], gradient, 0)
            d_y[pixel, channel] = gradient


@inlined
def _pixels_at_once(channels: int) -> int:
    """How many pixels a block has.

    A channel's sums stay in registers for a block. It is short enough to be read almost in order.
    """
    return max(64 // channels, 4)


@kernel
def _forward(
    part: int,
    parts: int,
    y: Annotated[Vectors, In("pixels channels")],
    factor: Annotated[Vectors, In("channels")],
    offset: Annotated[Vectors, In("channels")],
    shortcut: Annotated[Vectors, In("pixels channels")],
    relu: int,
    z: Annotated[Vectors, Out("pixels channels")],
    mask: Annotated[Masks, Out("pixels channels", "masks")],
) -> None:
    first, last = share(len(y), part, parts)
    step = _pixels_at_once(y.shape[1])
    for start in range(first, last, step):
        block = slice(start, min(start + step, last))
        activate_pixels(
            y[block], factor, offset, shortcut[block], relu, z[block], mask[block], z[:0]
        )


@kernel
def _backward(
    part: int,
    parts: int,
    d_z: Annotated[Vectors, In("pixels channels")],
    mask: Annotated[Masks, In("pixels channels", "masks")],
    y: Annotated[Vectors, In("pixels channels")],
    factor: Annotated[Vectors, In("channels")],
    d_y: Annotated[Vectors, Out("pixels channels")],
    d_shortcut: Annotated[Vectors, Out("pixels channels")],
    d_terms: Annotated[Vectors, Out("parts 2 channels")],
) -> None:
    """`d_terms` is each part's share of the gradients of the factor and the offset."""
    clear(d_terms[part])
    first, last = share(len(d_z), part, parts)
    step = _pixels_at_once(d_z.shape[1])
    for start in range(first, last, step):
        for channel in range(d_z.shape[1]):
            scale = factor[channel] if factor.size else splat(1)
            d_factor = d_offset = splat(0)
            for pixel in range(start, min(start + step, last)):
                gradient = d_z[pixel, channel]
                fetch(d_z[:, channel], pixel + 2 * step)
                if mask.size:
                    gradient = where(mask[pixel, channel], gradient, 0)
                if y.size:
                    fetch(y[:, channel], pixel + 2 * step)
                    d_factor += gradient * y[pixel, channel]
                d_offset += gradient
                d_y[pixel, channel] = gradient * scale
                if d_shortcut.size:
                    d_shortcut[pixel, channel] = gradient
            d_terms[part, 0, channel] += d_factor
            d_terms[part, 1, channel] += d_offset


def as_pixels(x: Any) -> Any:
    """A map [..., C] -> vectors [pixels, channels]. None stays None."""
    return None if x is None else as_vectors(x.reshape(-1, x.shape[-1]))


def pull_back(
    d_z: Array, mask: Any, y: Any = None, factor: Any = None, has_shortcut: bool = False
) -> list[Array]:
    """The gradients of y, the shortcut, the factor and the offset, as vectors."""
    d_y, d_shortcut, d_terms = _backward(
        _parts(d_z),
        d_z=d_z,
        mask=mask,
        y=y,
        factor=factor,
        without=() if has_shortcut else ("d_shortcut",),
        reuses={"d_z": "d_y"},
    )
    return [d_y, d_shortcut, *d_terms.sum(axis=0)]


def _parts(pixels: Array) -> int:
    return parts_for(_WORK_OF_A_VECTOR * pixels.shape[0] * pixels.shape[1], len(pixels))


@dataclasses.dataclass(frozen=True)
class Activation(Operation):
    """y [..., C], factor [C], offset [C] and a shortcut or None -> z."""

    relu: bool

    def in_xla(self, y: Array, factor: Array, offset: Array, shortcut: Any) -> Array:
        return xla_convolution.activate(y, factor, offset, shortcut, self.relu)

    def forward(
        self, has_backward: bool, y: Array, factor: Array, offset: Array, shortcut: Any
    ) -> PyTree:
        pixels = as_pixels(y)
        has_mask = self.relu and has_backward
        z, mask = _forward(
            _parts(pixels),
            y=pixels,
            factor=as_vectors(factor),
            offset=as_vectors(offset),
            shortcut=as_pixels(shortcut),
            relu=self.relu,
            without=() if has_mask else ("mask",),
        )
        return from_vectors(z, y.shape[-1]).reshape(y.shape), mask if has_mask else None

    def backward(self, wanted: Sequence[bool], inputs: Arrays, mask: Any, d_z: Array) -> Arrays:
        y, factor, _, _ = inputs
        _, wants_factor, _, wants_shortcut = wanted
        pixels = as_pixels(y) if wants_factor else None
        d_y, d_shortcut, d_factor, d_offset = pull_back(
            as_pixels(d_z), mask, pixels, as_vectors(factor), wants_shortcut
        )
        channels = y.shape[-1]
        return (
            from_vectors(d_y, channels).reshape(y.shape),
            from_vectors(d_factor, channels),
            from_vectors(d_offset, channels),
            from_vectors(d_shortcut, channels).reshape(y.shape) if wants_shortcut else None,
        )
