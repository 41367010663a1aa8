"""Augmentation, on the device, one image at a time."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from sr_jax.data import resizing
from sr_jax.data.affine import affine_matrix, warp
from sr_jax.kernels import platforms
from sr_jax.types import Array


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """Random changes to a training image.

    It pads the image, warps it, crops it, flips it, and changes its brightness and contrast.

    Attributes:
      size: (H, W) of the result. A smaller image is first centred on a black canvas of this size.
      pad: pixels of black on each side, and so the largest translation.
      flip: whether to mirror half of the images.
      brightness: multiplies by U(1 ± `brightness`).
      contrast: multiplies by U(1 ± `contrast`) about the image's mean.
      rotate: turns by U(± `rotate`) degrees.
      scale: enlarges by U(1 ± `scale`).
      shear: leans by U(± `shear`) degrees.
      reflect: pad with the image's mirror image, and not with black.
      alternate_flips: mirror each image in every other epoch, and not at random (Jordan, 2024).

    Example:
      >>> image = jnp.full((4, 4, 1), 255, jnp.uint8)
      >>> moved = Augmentation((8, 8), pad=2)(jax.random.key(0), image)
      >>> moved.sum().item()  # It is anywhere, but whole.
      16.0
    """

    size: tuple[int, ...]
    pad: int = 0
    flip: bool = False
    brightness: float = 0.0
    contrast: float = 0.0
    rotate: float = 0.0
    scale: float = 0.0
    shear: float = 0.0
    reflect: bool = False
    alternate_flips: bool = False

    def __call__(self, key: Array, image: Array, epoch: Array | int = 0) -> Array:
        """uint8 [H, W, C] -> float32 [size[0], size[1], C] in [0, 1]."""
        row, column, flip, bright, contrast, order = jax.random.uniform(key, (6,), jnp.float32)
        if self.alternate_flips:  # The pixels' sum tells which half of the images goes first.
            flip = (image.sum(dtype=jnp.int32) + epoch) % 2
        image = jnp.pad(image, [*resizing.margins(image.shape, self.size), (0, 0)])
        border = [(self.pad, self.pad), (self.pad, self.pad), (0, 0)]
        image = jnp.pad(image, border, "reflect" if self.reflect else "constant")
        if self.rotate or self.scale or self.shear:
            image = self._warped(key, image)
        for axis, draw in enumerate((row, column)):
            start = (draw * (image.shape[axis] - self.size[axis] + 1)).astype(jnp.int32)
            image = _crop(image, start, self.size[axis], axis)
        if self.flip:
            image = jnp.where(flip < 0.5, image[:, ::-1], image)
        x = image.astype(jnp.float32) / 255
        if not (self.brightness or self.contrast):
            return x

        def brighten(x: Array) -> Array:
            brightened = x * (1 + self.brightness * (2 * bright - 1))
            return jnp.clip(brightened, 0, 1)

        def stretch(x: Array) -> Array:
            stretched = x.mean() + (x - x.mean()) * (1 + self.contrast * (2 * contrast - 1))
            return jnp.clip(stretched, 0, 1)

        return jnp.where(order < 0.5, stretch(brighten(x)), brighten(stretch(x)))

    def _warped(self, key: Array, image: Array) -> Array:
        # The warp has its own key, so that the other draws are the same with and without it.
        warp_key = jax.random.fold_in(key, 1 << 16)
        turn, zoom, lean = jax.random.uniform(warp_key, (3,), jnp.float32, -1, 1)
        matrix = affine_matrix(self.rotate * turn, 1 + self.scale * zoom, self.shear * lean)
        return jnp.minimum(warp(image, matrix), 255)


def _crop(image: Array, start: Array, size: int, axis: int) -> Array:
    """`size` rows (axis 0) or columns (axis 1) of an image [H, W, C], from `start` on."""
    if size == image.shape[axis]:
        return image
    if platforms.platform() != "tpu":
        return lax.dynamic_slice_in_dim(image, start, size, axis)
    # Over a batch, that slice becomes a gather, which is slow on a TPU. A product with zeros and
    # ones is exact too.
    positions = jnp.minimum(start, image.shape[axis] - size) + jnp.arange(size)
    chosen = jax.nn.one_hot(positions, image.shape[axis]).astype(jnp.float32)
    formula = "sh,hwc->swc" if axis == 0 else "sw,hwc->hsc"
    return jnp.einsum(formula, chosen, image.astype(jnp.float32), precision="highest")
