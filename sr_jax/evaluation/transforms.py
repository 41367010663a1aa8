"""The shifts of test images.

Each is a function of one image, a severity and a random key, and has an entry in `SHIFTS`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sr_jax.attacks.checks import check_images
from sr_jax.attacks.core import keys_for
from sr_jax.data import affine_matrix, warp
from sr_jax.errors import UserError
from sr_jax.numerics import to_unit
from sr_jax.types import Array

Transform = Callable[[Array, Array, Array], Array]
"""(image [H, W, C] in [0, 1], severity, key) -> such an image, or an affine map [2, 3]."""


class Shift(NamedTuple):
    """One kind of change to test images.

    Attributes:
      transform: gives the changed image. If the shift `is_geometric`, it gives the affine map
        instead.
      severities: the default ones.
      unit: what a severity is, for axes and messages.
      least, most: the range of a severity.
    """

    transform: Transform
    severities: tuple[float, ...]
    unit: str
    least: float
    most: float
    is_geometric: bool = False


def _rotate(image: Array, degrees: Array, key: Array) -> Array:
    return affine_matrix(rotate=degrees)


def _translate(image: Array, pixels: Array, key: Array) -> Array:
    """Up, down, left or right, at random. Along an axis, whole pixels need no interpolation."""
    directions = jnp.array([[-1, 0], [1, 0], [0, -1], [0, 1]])
    down, right = pixels * jax.random.choice(key, directions)
    return affine_matrix(translate=(down, right))


def _scale(image: Array, factor: Array, key: Array) -> Array:
    return affine_matrix(scale=factor)


def _shear(image: Array, degrees: Array, key: Array) -> Array:
    return affine_matrix(shear=degrees)


def _affine(image: Array, severity: Array, key: Array) -> Array:
    """Rotates, then shears, then scales, then translates, in the order of affNIST.

    At severity 1 the ranges are affNIST's too: ±20°, a vertical shear factor of ±0.2, a factor of
    0.8 to 1.2 for each side, and any translation that keeps all ink in the frame. The image is not
    translated along an axis where the ink does not fit.
    """
    linear_key, place_key = jax.random.split(key)
    draws = severity * jax.random.uniform(linear_key, (4,), minval=-1)
    rotation, shear, height, width = draws
    down, right = affine_matrix(rotate=20 * rotation)  # These are the two rows of the matrix.
    down = (1 + 0.2 * height) * (down + 0.2 * shear * right)
    right = (1 + 0.2 * width) * right
    matrix = jnp.stack([down, right])
    return matrix.at[:, 2].set(_offset_within_frame(image, matrix, severity, place_key))


def _offset_within_frame(image: Array, matrix: Array, severity: Array, key: Array) -> Array:
    """A random translation (down, right) that keeps the ink in the frame, after `matrix`."""
    middle = (jnp.array(image.shape[:2]) - 1) / 2
    rows, columns = jnp.indices(image.shape[:2]) - middle[:, None, None]
    moved = matrix[:, 0, None, None] * rows + matrix[:, 1, None, None] * columns
    is_ink = (image > 0).any(axis=-1)
    lowest = -middle - moved.min(axis=(1, 2), where=is_ink, initial=jnp.inf)
    highest = middle - moved.max(axis=(1, 2), where=is_ink, initial=-jnp.inf)
    offset = lowest + jax.random.uniform(key, (2,)) * (highest - lowest)
    ink_fits = (lowest <= highest) & is_ink.any()
    return jnp.where(ink_fits, jnp.minimum(severity, 1) * offset, 0)


def _noise(image: Array, deviation: Array, key: Array) -> Array:
    return image + deviation * jax.random.normal(key, image.shape)


def _blur(image: Array, deviation: Array, key: Array) -> Array:
    """Each pixel becomes a Gaussian-weighted mean of the image's, so the edges do not darken."""

    def weights(side: int) -> Array:
        distances = jnp.arange(side)[:, None] - jnp.arange(side)
        return jax.nn.softmax(-0.5 * (distances / jnp.maximum(deviation, 1e-3)) ** 2)

    vertical = weights(image.shape[0])
    horizontal = weights(image.shape[1])
    return jnp.einsum("ih,hwc,jw->ijc", vertical, image, horizontal, precision="highest")


def _contrast(image: Array, factor: Array, key: Array) -> Array:
    return factor * image + (1 - factor) * image.mean()


SHIFTS = {
    "rotate": Shift(
        _rotate, (0, 15, 30, 45, 60, 90), "degrees anticlockwise", -360, 360, is_geometric=True
    ),
    "translate": Shift(_translate, (0, 1, 2, 3, 4), "pixels", 0, 1024, is_geometric=True),
    "scale": Shift(_scale, (0.6, 0.8, 1, 1.2, 1.4), "factor", 0.05, 20, is_geometric=True),
    "shear": Shift(_shear, (0, 10, 20, 30, 45), "degrees", -80, 80, is_geometric=True),
    "affine": Shift(
        _affine, (0, 0.5, 1, 1.5), "multiple of affNIST's ranges", 0, 4, is_geometric=True
    ),
    "noise": Shift(_noise, (0, 0.05, 0.1, 0.2, 0.4), "standard deviation, in pixel units", 0, 1),
    "blur": Shift(_blur, (0, 0.5, 1, 1.5, 2), "standard deviation, in pixels", 0, 1024),
    "contrast": Shift(_contrast, (1, 0.6, 0.4, 0.2, 0.1), "factor", 0, 20),
}


def find(shift: str | Transform, severities: Sequence[Any]) -> Shift:
    """The shift of that name, or the user's own function as one, if it takes these severities."""
    if callable(shift):
        # A new function each time, so that `jit` sees the present values of whatever it closes
        # over.
        def transform(image: Array, severity: Array, key: Array) -> Array:
            return shift(image, severity, key)

        definition = Shift(transform, (), "a number", -math.inf, math.inf)
    elif shift in SHIFTS:
        definition = SHIFTS[shift]
    else:
        raise UserError(f"There is no shift {shift!r}. Choose from: {', '.join(SHIFTS)}.")
    for severity in severities:
        is_number = isinstance(severity, int | float | np.number)
        if not (is_number and definition.least <= severity <= definition.most):
            raise UserError(
                f"The severity of {shift} ({definition.unit}) must be from {definition.least:g} to "
                f"{definition.most:g}, not {severity}."
            )
    return definition


def checked_images(images: Any, model: Any = None) -> np.ndarray:
    """A batch of uint8 pixels, or of floats in [0, 1], as float32 in [0, 1]."""
    images = to_unit(np.asarray(images))
    if images.ndim != 4:
        raise UserError(f"Shifts take a batch of images, [B, H, W, C], not {list(images.shape)}.")
    check_images(images, model)
    return np.asarray(images, np.float32)


@functools.partial(jax.jit, static_argnums=0)
def shifted(
    shift: Shift, images: Array, severity: float, seed: int, numbers: Array
) -> tuple[Array, Array]:
    """The shifted images [B, H, W, C], and each one's affine map [B, 6].

    The maps are zeros if the shift is not geometric. What is random depends on the seed and on each
    image's number alone, so not on its batch or the severity.
    """
    keys = keys_for(jax.random.key(seed), numbers)
    transform_batch = jax.vmap(shift.transform, (0, None, 0))
    result = transform_batch(images, jnp.asarray(severity, jnp.float32), keys)
    if shift.is_geometric:
        return warp(images, result).clip(0, 1), result.reshape(-1, 6)
    return result.clip(0, 1), jnp.zeros((len(images), 6))
