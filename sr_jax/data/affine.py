"""Affine maps of images, on the device."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy import ndimage
from jax.typing import ArrayLike

from sr_jax.kernels import platforms
from sr_jax.types import Array

# The matrix products grow with the fourth power of the side, and a gather with its square.
_LARGEST_PRODUCT_SIDE = 256


def affine_matrix(
    rotate: ArrayLike = 0.0,
    scale: ArrayLike | tuple[Any, Any] = 1.0,
    shear: ArrayLike = 0.0,
    translate: tuple[Any, Any] = (0.0, 0.0),
) -> Array:
    """The map that scales an image about its centre, then shears, rotates and translates it.

    A point p = (row, column), measured from the centre, goes to A p + t, where

        A = [[cos θ, −sin θ], [sin θ, cos θ]] · [[1, 0], [−tan φ, 1]] · diag(s_rows, s_columns).

    Args:
      rotate: θ in degrees. A positive angle is anticlockwise.
      scale: s, or the tuple (s_rows, s_columns). Above 1 enlarges.
      shear: φ in degrees. A positive angle leans the top to the right.
      translate: t, as (down, right) in pixels.

    Returns:
      [A | t], float32 [2, 3]; or [B, 2, 3], if any value is an array [B].

    Example:
      >>> affine_matrix(scale=2, translate=(0, 3)).astype(int).tolist()
      [[2, 0, 0], [0, 2, 3]]
    """
    scales = scale if isinstance(scale, tuple) else (scale, scale)
    values = [jnp.asarray(value, jnp.float32) for value in (rotate, shear, *scales, *translate)]
    angle, lean, tall, wide, down, right = jnp.broadcast_arrays(*values)
    cos = _exact_at_right_angles(jnp.cos(jnp.radians(angle)), angle)
    sin = _exact_at_right_angles(jnp.sin(jnp.radians(angle)), angle)
    tan = jnp.tan(jnp.radians(lean))
    rows = (
        [(cos + sin * tan) * tall, -sin * wide, down],
        [(sin - cos * tan) * tall, cos * wide, right],
    )
    return jnp.stack([jnp.stack(row, axis=-1) for row in rows], axis=-2)


def _exact_at_right_angles(sine_or_cosine: Array, degrees: Array) -> Array:
    """π is not a float, so these values are rounded to the whole numbers that they are."""
    return jnp.where(degrees % 90 == 0, jnp.round(sine_or_cosine), sine_or_cosine)


def warp(images: ArrayLike, matrix: ArrayLike) -> Array:
    """Moves images by an affine map, within their frame: bilinear, and black outside.

    output(q) = image(A⁻¹ (q − t)), as `scipy.ndimage.affine_transform` with `order=1,
    mode="grid-constant"`. Right angles and whole pixels are exact. It works under `jit`, `vmap` and
    `grad`.

    Args:
      images: [H, W, C] or [B, H, W, C].
      matrix: [A | t] from `affine_matrix`: [2, 3], or [B, 2, 3] to give each image its own map.

    Returns:
      float32 images of the same shape and scale.

    Example:
      >>> image = jnp.array([[1, 2], [3, 4]])[..., None]
      >>> warp(image, affine_matrix(rotate=90))[..., 0].tolist()
      [[2.0, 4.0], [1.0, 3.0]]
    """
    warp_each = jnp.vectorize(_warp_one, signature="(h,w,c),(i,j)->(h,w,c)")
    return warp_each(jnp.asarray(images, jnp.float32), jnp.asarray(matrix, jnp.float32))


def _warp_one(image: Array, matrix: Array) -> Array:
    (a, b, down), (c, d, right) = matrix
    height, width, _ = image.shape
    middle_row = (height - 1) / 2
    middle_column = (width - 1) / 2
    rows = jnp.arange(height, dtype=jnp.float32)[:, None] - middle_row - down
    columns = jnp.arange(width, dtype=jnp.float32) - middle_column - right
    # The inverse is written out, because an accelerator's matrix product may round to 10 bits.
    determinant = a * d - b * c
    origins = [
        (d * rows - b * columns) / determinant + middle_row,
        (a * columns - c * rows) / determinant + middle_column,
    ]
    if platforms.platform() == "tpu" and max(height, width) <= _LARGEST_PRODUCT_SIDE:
        # This makes one row of the output at a time.
        return lax.map(lambda origin: _sample_by_products(image, *origin), origins)

    def sample(plane: Array) -> Array:
        return ndimage.map_coordinates(plane, origins, order=1)

    return jax.vmap(sample, in_axes=2, out_axes=2)(image)


def _sample_by_products(image: Array, rows: Array, columns: Array) -> Array:
    """The image [H, W, C] at N points, bilinearly: [N, C].

    A TPU is fast at matrix products, and slow at gathers.
    """

    def weights(places: Array, size: int) -> Array:
        below = jnp.floor(places)[:, None]
        share = places[:, None] - below
        pixels = jnp.arange(size, dtype=jnp.float32)
        return jnp.where(pixels == below, 1 - share, 0) + jnp.where(pixels == below + 1, share, 0)

    height, width, _ = image.shape
    mixed_rows = jnp.einsum("nh,hwc->nwc", weights(rows, height), image, precision="highest")
    return (weights(columns, width)[..., None] * mixed_rows).sum(axis=1)
