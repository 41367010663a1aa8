"""A convolution of any size, stride and padding, as a matrix product with a block of windows.

The block stays in the cache. The input is floats [images, height, width, channels], so it may have
any number of channels. A window is one row of size² · channels floats. A deep window is taken one
slab at a time. The output is vectors [pixels, features], whose lanes are features.
"""

from typing import Annotated, Any, NamedTuple

from sr_jax.kernels.cpu.activation import activate_pixels, gradient_of_pixels
from sr_jax.kernels.cpu.elementwise import clear
from sr_jax.kernels.cpu.kernel import In, Out, Scratch, kernel, parts_for, share
from sr_jax.kernels.cpu.layout import rows_to_lanes, vectors_in
from sr_jax.kernels.cpu.matmul import WIDEST, matmul
from sr_jax.kernels.cpu.vectors import (
    LANES,
    Floats,
    Masks,
    Vectors,
    fetch,
    floats,
    inlined,
    load,
    reshaped,
    splat,
    store,
    where,
)
from sr_jax.types import Array

_PIXELS_IN_A_BLOCK = 96
_PIXELS_IN_A_DEEP_BLOCK = 252
_SLAB_DEPTH = 256
_AHEAD = 4096  # So many floats after those that a window reads, the image is fetched.


class Geometry(NamedTuple):
    """The kernel's side, the stride, the padding, and the output's rows and columns."""

    size: int
    stride: int
    padding: int
    rows: int
    columns: int

    @classmethod
    def of(cls, x: Array, size: int, stride: int, padding: int) -> "Geometry":
        """For an input [B, H, W, C]."""
        rows, columns = ((side + 2 * padding - size) // stride + 1 for side in x.shape[1:3])
        return cls(size, stride, padding, rows, columns)


@inlined
def _move(
    picture: Floats, source: int, window: Floats, target: int, count: int, is_backward: bool
) -> None:
    """Copies `count` floats of a picture into a window.

    Backward, it adds the window's into the picture.

    It moves whole vectors. Past the `count`, it adds zeros, or writes zeros that the window's next
    line replaces.
    """
    at = 0
    while at < count:
        lanes = (1 << min(count - at, LANES)) - 1
        fetch(picture, source + at + _AHEAD)
        if is_backward:
            store(
                picture,
                source + at,
                load(picture, source + at) + where(lanes, load(window, target + at), 0),
            )
        else:
            store(window, target + at, where(lanes, load(picture, source + at), 0))
        at += LANES


@inlined
def _move_windows(
    x: Floats, geometry: Geometry, first: int, slab: slice, windows: Floats, is_backward: bool
) -> None:
    """Copies a slab of the windows of the output's pixels from `first` on out of x.

    Backward, it adds them into x.
    """
    size, stride, padding, rows, columns = geometry
    images, height, width, channels = x.shape
    pictures = reshaped(x, (images, height * width * channels))
    line = size * channels
    x_line = width * channels
    done = 0
    while done < len(windows):  # Each turn takes the windows of one row of the output.
        image, place = divmod(first + done, rows * columns)
        row, column = divmod(place, columns)
        run = windows[done : done + columns - column]
        for i in range(slab.start // line, min((slab.stop + line - 1) // line, size)):
            # The slab has `count` floats of line i of a window, of which the first is `skipped`
            # floats into that line.
            skipped = max(slab.start - i * line, 0)
            count = min(slab.stop - i * line, line) - skipped
            target, x_row = i * line + skipped - slab.start, row * stride - padding + i
            for index in range(len(run)):
                left = ((column + index) * stride - padding) * channels + skipped
                if 0 <= x_row < height and 0 <= left <= x_line - count:
                    _move(
                        pictures[image],
                        x_row * x_line + left,
                        run[index],
                        target,
                        count,
                        is_backward,
                    )
                    continue
                # This line of the window reaches into the padding.
                if not is_backward:
                    for at in range(target, target + count, LANES):
                        store(run[index], at, splat(0))
                start, stop = max(left, 0), min(left + count, x_line)
                if 0 <= x_row < height:
                    _move(
                        pictures[image],
                        x_row * x_line + start,
                        run[index],
                        target + start - left,
                        stop - start,
                        is_backward,
                    )
        done += len(run)


@inlined
def _copy(source: Vectors, target: Vectors) -> None:
    for i in range(source.shape[0]):
        for j in range(source.shape[1]):
            target[i, j] = source[i, j]


@kernel
def _forward(
    part: int,
    parts: int,
    x: Annotated[Floats, In("images height width channels", "floats")],
    weights: Annotated[Vectors, In("depth features")],
    factor: Annotated[Vectors, In("features")],
    offset: Annotated[Vectors, In("features")],
    shortcut: Annotated[Vectors, In("pixels features")],
    geometry: Geometry,
    relu: int,
    ranges: int,
    z: Annotated[Vectors, Out("pixels features")],
    mask: Annotated[Masks, Out("pixels features", "masks")],
    sums: Annotated[Vectors, Out("parts 2 features")],
    windows: Annotated[Vectors, Scratch("block window")],
    packed: Annotated[Vectors, Scratch("slab panel")],
) -> None:
    """A part takes one of so many `ranges` of the pixels, and a share of the features."""
    pixels, features = z.shape
    first, last = share(pixels, part % ranges, ranges)
    first_feature, last_feature = share(features, part // ranges, parts // ranges)
    own = slice(first_feature, last_feature)
    clear(sums[part])
    for start in range(first, last, len(windows)):
        block = slice(start, min(start + len(windows), last))
        own_windows = floats(windows[: len(z[block])])
        for depth in range(0, len(weights), len(packed)):
            slab = slice(depth, depth + len(packed))
            _move_windows(x, geometry, start, slab, own_windows, False)
            for feature in range(first_feature, last_feature, WIDEST):
                panel = slice(feature, min(feature + WIDEST, last_feature))
                own_weights = weights[slab, panel]
                # Rows that lie far apart would compete for a few sets of the cache.
                if features > WIDEST:
                    _copy(own_weights, packed)
                    own_weights = packed[: len(own_weights), : own_weights.shape[1]]
                matmul(own_windows, own_weights, z[block, panel], depth > 0)
        y = z[block, own]
        activate_pixels(
            y,
            factor[own],
            offset[own],
            shortcut[block, own],
            relu,
            y,
            mask[block, own],
            sums[part, :, own],
        )


@kernel
def _weights_gradient(
    part: int,
    parts: int,
    d_z: Annotated[Vectors, In("pixels features")],
    mask: Annotated[Masks, In("pixels features", "masks")],
    z: Annotated[Vectors, In("pixels features")],
    d_sums: Annotated[Vectors, In("2 features")],
    x: Annotated[Floats, In("images height width channels", "floats")],
    geometry: Geometry,
    slab_depth: int,
    d_weights: Annotated[Vectors, Out("ranges depth features")],
    windows: Annotated[Vectors, Scratch("block window")],
    d_y: Annotated[Vectors, Scratch("block spaced_features")],
) -> None:
    """A part takes one of the ranges of the pixels, and a share of the windows' depth."""
    pixels, features = d_z.shape
    ranges = len(d_weights)
    first, last = share(pixels, part % ranges, ranges)
    first_depth, last_depth = share(d_weights.shape[1], part // ranges, parts // ranges)
    for start in range(first, last, len(windows)):
        block = slice(start, min(start + len(windows), last))
        own_d_y = d_y[: len(d_z[block]), :features]
        gradient_of_pixels(d_z[block], mask[block], z[block], d_sums, own_d_y)
        own_windows = floats(windows[: len(own_d_y)])
        for depth in range(first_depth, last_depth, slab_depth):
            slab = slice(depth, min(depth + slab_depth, last_depth))
            _move_windows(x, geometry, start, slab, own_windows, False)
            matmul(own_windows.T, own_d_y, d_weights[part % ranges, slab], start > first)


@kernel
def _input_gradient(
    part: int,
    parts: int,
    d_z: Annotated[Vectors, In("pixels features")],
    mask: Annotated[Masks, In("pixels features", "masks")],
    z: Annotated[Vectors, In("pixels features")],
    d_sums: Annotated[Vectors, In("2 features")],
    turned: Annotated[Vectors, In("turned_depth turned_features")],
    geometry: Geometry,
    slab_depth: int,
    d_x: Annotated[Floats, Out("images height width channels", "floats")],
    windows: Annotated[Vectors, Scratch("block window")],
    d_y: Annotated[Vectors, Scratch("block spaced_features")],
) -> None:
    """`turned` is the weights, with their depth in the lanes.

    Windows overlap, so a part takes whole images.
    """
    first_image, last_image = share(len(d_x), part, parts)
    own_images = d_x[first_image:last_image]
    for at in range(0, own_images.size, LANES):
        store(reshaped(own_images, (own_images.size,)), at, splat(0))
    first = first_image * geometry.rows * geometry.columns
    last = last_image * geometry.rows * geometry.columns
    for start in range(first, last, len(windows)):
        block = slice(start, min(start + len(windows), last))
        own_d_y = d_y[: len(d_z[block]), : d_z.shape[1]]
        gradient_of_pixels(d_z[block], mask[block], z[block], d_sums, own_d_y)
        for depth in range(0, len(turned) * LANES, slab_depth):
            own_turned = turned[depth // LANES : (depth + slab_depth) // LANES]
            matmul(floats(own_d_y), own_turned.T, windows, False)
            slab = slice(depth, depth + len(own_turned) * LANES)
            _move_windows(d_x, geometry, start, slab, floats(windows[: len(own_d_y)]), True)


def _plan(x: Array, weights: Array, geometry: Geometry) -> tuple[int, dict[str, int]]:
    """The number of operations on vectors, and the axes' sizes."""
    depth, features, _ = weights.shape
    assert depth == geometry.size**2 * x.shape[3]
    pixels = len(x) * geometry.rows * geometry.columns
    # Weights that are too many for the cache are read once for each block, so their blocks are
    # larger.
    is_deep = depth > 2 * _SLAB_DEPTH
    block = min(pixels, _PIXELS_IN_A_DEEP_BLOCK if is_deep else _PIXELS_IN_A_BLOCK)
    slab = _SLAB_DEPTH if is_deep else vectors_in(depth) * LANES
    # Odd lengths keep rows from competing for a few sets of the cache.
    sizes = {"window": slab // LANES | 1, "spaced_features": features | 1, "panel": WIDEST}
    sizes |= {"pixels": pixels, "depth": depth, "block": block, "slab": slab}
    work = pixels * features * (depth + 32)
    return work, sizes


def _divisor(parts: int, most: int) -> int:
    """The largest divisor of `parts` that is at most `most`, or 1."""
    return max((number for number in range(1, most + 1) if parts % number == 0), default=1)


def forward(
    x: Array, weights: Array, geometry: Geometry, relu: bool, without: tuple[str, ...], **terms: Any
) -> Any:
    """Floats x [B, H, W, C] and vectors [size² · C, F] -> z, its mask, and each part's sums."""
    work, sizes = _plan(x, weights, geometry)
    parts = parts_for(work, sizes["pixels"] * weights.shape[1])
    # Every range reads all the weights, so a few pixels are not cut if the features can be.
    most_ranges = max(sizes["pixels"] // _PIXELS_IN_A_BLOCK, parts * WIDEST // weights.shape[1])
    return _forward(
        parts,
        x=x,
        weights=weights,
        geometry=geometry,
        relu=relu,
        ranges=_divisor(parts, min(most_ranges, parts)),
        sizes=sizes,
        without=without,
        **terms,
    )


def weights_gradient(x: Array, weights: Array, geometry: Geometry, **cotangents: Any) -> Any:
    """The gradient of `forward`'s weights."""
    work, sizes = _plan(x, weights, geometry)
    parts = parts_for(work, sizes["pixels"])
    # Every range has its own copy of the gradient, so the pixels are not cut if the depth can be.
    sizes["ranges"] = parts // _divisor(parts, min(len(weights) // _SLAB_DEPTH, parts))
    (shares,) = _weights_gradient(
        parts, x=x, geometry=geometry, slab_depth=sizes["slab"], sizes=sizes, **cotangents
    )
    return sum(shares)


def input_gradient(x: Array, weights: Array, geometry: Geometry, **cotangents: Any) -> Array:
    """The gradient of `forward`'s x."""
    work, sizes = _plan(x, weights, geometry)
    sizes |= dict(zip(("images", "height", "width", "channels"), x.shape, strict=True))
    parts = parts_for(work, len(x))
    turned = rows_to_lanes(weights.reshape(len(weights), -1))
    (d_x,) = _input_gradient(
        parts, turned=turned, geometry=geometry, slab_depth=sizes["slab"], sizes=sizes, **cotangents
    )
    return d_x
