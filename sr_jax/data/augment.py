"""Augmentation, on the device, one image at a time."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from sr_jax.types import Array


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """Pad with black, crop to `size` at random, flip half the time, and jitter in a random order.

    Brightness multiplies by U(1 ± `brightness`). Contrast multiplies by U(1 ± `contrast`) about the image's mean.
    """

    size: tuple[int, ...]
    pad: int = 0
    flip: bool = False
    brightness: float = 0.0
    contrast: float = 0.0

    def __call__(self, key: Array, image: Array) -> Array:
        """uint8 [H, W, C] -> float32 [size[0], size[1], C] in [0, 1]."""
        row, column, flip, bright, contrast, order = jax.random.uniform(key, (6,), jnp.float32)
        image = jnp.pad(image, [(self.pad, self.pad), (self.pad, self.pad), (0, 0)])
        for axis, draw in enumerate((row, column)):
            start = (draw * (image.shape[axis] - self.size[axis] + 1)).astype(jnp.int32)
            image = lax.dynamic_slice_in_dim(image, start, self.size[axis], axis)
        if self.flip:
            image = jnp.where(flip < 0.5, image[:, ::-1], image)
        x = image.astype(jnp.float32) / 255
        if not (self.brightness or self.contrast):
            return x

        def brighten(x: Array) -> Array:
            return jnp.clip(x * (1 + self.brightness * (2 * bright - 1)), 0, 1)

        def stretch(x: Array) -> Array:
            return jnp.clip(x.mean() + (x - x.mean()) * (1 + self.contrast * (2 * contrast - 1)), 0, 1)

        return jnp.where(order < 0.5, stretch(brighten(x)), brighten(stretch(x)))
