"""A 3×3 convolution at stride 1 by Winograd's algorithm.

It works on blocks of strips that stay in the cache. Maps are vectors [images, rows, columns,
channels], whose lanes are channels. In float32 the error is about 3e-6.
"""

import math
from typing import Annotated, Any

from sr_jax.kernels.cpu import winograd_transforms as transforms
from sr_jax.kernels.cpu.activation import activate_pixels, gradient_of_pixels
from sr_jax.kernels.cpu.elementwise import clear
from sr_jax.kernels.cpu.kernel import In, Out, Scratch, kernel, share
from sr_jax.kernels.cpu.matmul import matmul
from sr_jax.kernels.cpu.tasks import GROUP, Tasks, task_at, tasks_of
from sr_jax.kernels.cpu.vectors import (
    LANES,
    Masks,
    Vectors,
    fetch,
    floats,
    inlined,
    reshaped,
    transpose_square,
)
from sr_jax.types import Array

_TILES_IN_A_BLOCK = 48


@inlined
def _tiles_in(side: int) -> int:
    return (side + 3) // 4


@inlined
def _pixels(image: int, top: int, bottom: int, height: int, width: int) -> slice:
    """Where some rows of an image lie among the pixels of a batch."""
    return slice((image * height + top) * width, (image * height + min(bottom, height)) * width)


@inlined
def _first_pixel(strip: int, height: int, width: int) -> int:
    """Where a strip starts among the pixels of a batch."""
    image, row = divmod(strip, _tiles_in(height))
    return (image * height + 4 * row) * width


@inlined
def _these_and_coming(start: int, count: int, height: int, width: int) -> tuple[slice, slice]:
    """The pixels of a block of strips, and roughly those that the next block is first to read."""
    first = _first_pixel(start, height, width)
    last = _first_pixel(start + count, height, width)
    return slice(first, last), slice(last + width, 2 * last - first + width)


@inlined
def _fetch_share(pixels: Vectors, point: int) -> None:
    """Fetches a thirty-sixth of some pixels.

    So memory is read during the 36 products, which do not need it.
    """
    for pixel in range(*share(len(pixels), point, 36)):
        for channel in range(pixels.shape[1]):
            fetch(pixels[pixel], channel)


@kernel
def _forward(
    part: int,
    parts: int,
    x: Annotated[Vectors, In("images rows columns channels")],
    weights: Annotated[Vectors, In("3 3 depth features")],
    factor: Annotated[Vectors, In("features")],
    offset: Annotated[Vectors, In("features")],
    shortcut: Annotated[Vectors, In("pixels features")],
    padding: int,
    relu: int,
    ranges: int,
    z: Annotated[Vectors, Out("pixels features")],
    mask: Annotated[Masks, Out("pixels features", "masks")],
    sums: Annotated[Vectors, Out("parts 2 features")],
    u: Annotated[Vectors, Scratch("6 6 spaced_depth group")],
    v: Annotated[Vectors, Scratch("6 6 spaced_tiles channels")],
    m: Annotated[Vectors, Scratch("6 6 spaced_tiles group")],
    strip: Annotated[Vectors, Scratch("strip 6")],
) -> None:
    """As in the paper, u, v and m are the transformed weights, inputs and outputs."""
    images = len(x)
    height = x.shape[1] + 2 * padding - 2
    width = x.shape[2] + 2 * padding - 2
    features = z.shape[1]
    maps = reshaped(z, (images, height, width, features))
    x_pixels = reshaped(x, (x.size // x.shape[3], x.shape[3]))
    strips = _tiles_in(height)
    tiles = _tiles_in(width)
    block = v.shape[2] // tiles
    depth = weights.shape[2]
    clear(sums[part])
    for task in tasks_of(part, parts, ranges, features):
        _, first, last, group = task_at(task, ranges, images * strips, features)
        own_weights = weights[:, :, :, group]
        transforms.transform_weights(own_weights, u)
        for start in range(first, last, block):
            count = min(block, last - start)
            for index in range(count):
                image, row = divmod(start + index, strips)
                own_tiles = slice(index * tiles, (index + 1) * tiles)
                transforms.transform_inputs(
                    x[image], 4 * row - padding, -padding, strip, v[:, :, own_tiles]
                )
            these, coming = _these_and_coming(start, count, height, width)
            for point in range(36):
                i, j = divmod(point, 6)
                _fetch_share(x_pixels[coming], point)
                _fetch_share(z[these, group], point)
                _fetch_share(shortcut[these, group], point)
                matmul(
                    floats(v[i, j, : count * tiles]),
                    u[i, j, :depth, : own_weights.shape[3]],
                    m[i, j],
                    False,
                )
            for index in range(count):
                image, row = divmod(start + index, strips)
                top, bottom = 4 * row, 4 * row + 4
                own_tiles = slice(index * tiles, (index + 1) * tiles)
                transforms.transform_outputs(
                    m[:, :, own_tiles], strip, maps[image, top:bottom, :, group], False
                )
                pixels = _pixels(image, top, bottom, height, width)
                y, own_shortcut, own_mask = (
                    z[pixels, group],
                    shortcut[pixels, group],
                    mask[pixels, group],
                )
                activate_pixels(
                    y,
                    factor[group],
                    offset[group],
                    own_shortcut,
                    relu,
                    y,
                    own_mask,
                    sums[part, :, group],
                )


@inlined
def _transform_turned_weights(weights: Vectors, square: Vectors, u: Vectors) -> None:
    """Turns weights [3, 3, C, F] by 180°, exchanges C and F, and transforms them.

    It takes one square of C and F at a time.
    """
    for channel in range(weights.shape[2] // LANES):
        for feature in range(weights.shape[3]):
            for i in range(3):
                for j in range(3):
                    source = weights[i, j, channel * LANES : (channel + 1) * LANES, feature]
                    transpose_square(source, square[2 - i, 2 - j, :, 0])
            transforms.transform_weights(square, u[:, :, feature * LANES :, channel:])


@kernel
def _backward(
    part: int,
    parts: int,
    d_z: Annotated[Vectors, In("pixels features")],
    mask: Annotated[Masks, In("pixels features", "masks")],
    z: Annotated[Vectors, In("pixels features")],
    d_sums: Annotated[Vectors, In("2 features")],
    x: Annotated[Vectors, In("images rows columns channels")],
    weights: Annotated[Vectors, In("3 3 depth features")],
    padding: int,
    ranges: int,
    d_x: Annotated[Vectors, Out("images rows columns channels")],
    d_weights: Annotated[Vectors, Out("ranges 3 3 depth features")],
    u: Annotated[Vectors, Scratch("6 6 spaced_depth group")],
    d_u: Annotated[Vectors, Scratch("6 6 d_u_depth slab")],
    v: Annotated[Vectors, Scratch("6 6 spaced_tiles slab")],
    m: Annotated[Vectors, Scratch("6 6 spaced_tiles group")],
    d_y: Annotated[Vectors, Scratch("six_rows slab")],
    strip: Annotated[Vectors, Scratch("strip 6")],
    square: Annotated[Vectors, Scratch("3 3 lanes 1")],
) -> None:
    """The gradient of x is the convolution of the output's gradient with the turned weights.

    The weights' gradient is that convolution's own gradient, with x in the place of the cotangent.
    So the two share v. Without x, only the first is computed. One slab of the features is done at a
    time, so that u and d_u stay small.
    """
    images, height, width, channels = d_x.shape
    strips = _tiles_in(height)
    tiles = _tiles_in(width)
    block = v.shape[2] // tiles
    margin = 2 - padding
    z_height = height + 2 * padding - 2
    z_width = width + 2 * padding - 2
    x_pixels = reshaped(x, (x.size // channels, channels))
    d_x_pixels = reshaped(d_x, (d_x.size // channels, channels))
    for task in tasks_of(part, parts, ranges, channels):
        number, first, last, group = task_at(task, ranges, images * strips, channels)
        own_depth = slice(group.start * LANES, group.stop * LANES)
        for feature in range(0, d_z.shape[1], v.shape[3]):
            slab = slice(feature, feature + v.shape[3])
            own_weights = weights[:, :, own_depth, slab]
            own_channels, own_features = own_weights.shape[2] // LANES, own_weights.shape[3]
            _transform_turned_weights(own_weights, square, u)
            for start in range(first, last, block):
                count = min(block, last - start)
                # Transform the output's gradient into v.
                for index in range(count):
                    image, row = divmod(start + index, strips)
                    top, bottom = max(4 * row - margin, 0), min(4 * row - margin + 6, z_height)
                    pixels = _pixels(image, top, bottom, z_height, z_width)
                    own_d_y = d_y[: (bottom - top) * z_width, :own_features]
                    gradient_of_pixels(
                        d_z[pixels, slab],
                        mask[pixels, slab],
                        z[pixels, slab],
                        d_sums[:, slab],
                        own_d_y,
                    )
                    rows = reshaped(d_y, (bottom - top, z_width, d_y.shape[1]))[:, :, :own_features]
                    own_tiles = slice(index * tiles, (index + 1) * tiles)
                    transforms.transform_inputs(
                        rows, 4 * row - margin - top, -margin, strip, v[:, :, own_tiles]
                    )

                these, coming = _these_and_coming(start, count, height, width)
                own_v = v[:, :, : count * tiles, :own_features]
                for point in range(36):
                    i, j = divmod(point, 6)
                    _fetch_share(x_pixels[these, group], point)
                    _fetch_share(d_x_pixels[these, group], point)
                    if not x.size:
                        _fetch_share(d_z[coming, slab], point)
                    matmul(floats(own_v[i, j]), u[i, j, :, :own_channels], m[i, j], False)

                # m gives the gradient of x. It is then free to hold the transformed x.
                for index in range(count):
                    image, row = divmod(start + index, strips)
                    own_rows, own_m = (
                        slice(4 * row, 4 * row + 4),
                        m[:, :, index * tiles : (index + 1) * tiles],
                    )
                    transforms.transform_outputs(
                        own_m, strip, d_x[image, own_rows, :, group], feature > 0
                    )
                    if x.size:
                        transforms.spread_outputs(x[image, own_rows, :, group], strip, own_m)
                for point in range(36 if x.size else 0):
                    i, j = divmod(point, 6)
                    _fetch_share(d_z[coming, slab], point)
                    _fetch_share(z[coming, slab], point)
                    matmul(
                        floats(m[i, j, :, :own_channels]).T, own_v[i, j], d_u[i, j], start > first
                    )
            if x.size:
                transforms.weights_gradient(d_u, d_weights[number, ::-1, ::-1, own_depth, slab])


def _plan(shape: tuple[int, ...], depth: int) -> tuple[Tasks, dict[str, int]]:
    """The tasks and the axes' sizes.

    The result is vectors of `shape` [B, H, W, F], and each of them sums over `depth` floats.
    """
    images, height, width, features = shape
    strips = images * -(-height // 4)
    tiles = -(-width // 4)
    tasks = Tasks.of(36 * strips * tiles * features * (depth + 16), strips, features)
    block = min(max(_TILES_IN_A_BLOCK // tiles, 1), strips)
    # An odd distance between the 36 points keeps them from competing for one set of the cache.
    sizes = {"spaced_depth": depth | 1, "spaced_tiles": block * tiles | 1, "strip": 4 * tiles + 2}
    return tasks, {**sizes, "group": tasks.group}


def forward(
    x: Array, weights: Array, padding: int, relu: bool, without: tuple[str, ...], **terms: Any
) -> list[Array]:
    """Vectors x [B, H, W, C] and weights [3, 3, C · LANES, F] -> z, its mask, each part's sums."""
    images, height, width, channels, _ = x.shape
    assert weights.shape[2] == channels * LANES
    shape = images, height + 2 * padding - 2, width + 2 * padding - 2, weights.shape[3]
    tasks, sizes = _plan(shape, channels * LANES)
    return _forward(
        tasks.parts,
        x=x,
        weights=weights,
        padding=padding,
        relu=relu,
        ranges=tasks.ranges,
        sizes={**sizes, "pixels": math.prod(shape[:3])},
        without=without,
        **terms,
    )


def backward(
    x: Array, weights: Array, padding: int, wants_weights: bool, **cotangents: Any
) -> tuple[Array, Any]:
    """The gradients of `forward`'s x and weights."""
    assert 0 <= padding <= 2 and weights.shape[2] == x.shape[3] * LANES
    tasks, sizes = _plan(x.shape[:4], weights.shape[3] * LANES)
    z_height, z_width = (side + 2 * padding - 2 for side in x.shape[1:3])
    sizes |= dict(zip(("images", "rows", "columns", "channels"), x.shape[:4], strict=True))
    sizes |= {
        "pixels": len(x) * z_height * z_width,
        "six_rows": 6 * z_width,
        "ranges": tasks.ranges,
        "lanes": LANES,
    }
    slab = min(weights.shape[3], GROUP)
    sizes |= {"slab": slab, "spaced_depth": slab * LANES | 1}
    sizes["d_u_depth"] = tasks.group * LANES | 1 if wants_weights else 0
    d_x, d_weights = _backward(
        tasks.parts,
        x=x if wants_weights else None,
        weights=weights,
        padding=padding,
        ranges=tasks.ranges,
        sizes=sizes,
        without=() if wants_weights else ("d_weights",),
        **cotangents,
    )
    return d_x, sum(d_weights) if wants_weights else None
