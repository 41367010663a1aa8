"""The reconstruction decoder."""

import math

import flax.linen as nn
import jax.numpy as jnp

from sr_jax.initializers import he_kernel
from sr_jax.types import Array


class Decoder(nn.Module):
    """Draws an image from one class's pose.

    The other poses are set to 0, and dense layers end in a sigmoid.

    Attributes:
      image_shape: (H, W, C).
      widths: of the hidden layers, each with a ReLU.

    Example:
      >>> import jax
      >>> poses, labels = jnp.ones((2, 10, 16)), jnp.array([3, 7])
      >>> images, _ = Decoder((8, 8, 1)).init_with_output(jax.random.key(0), poses, labels)
      >>> images.shape
      (2, 8, 8, 1)

    Reference:
      Sabour, Frosst and Hinton, Dynamic Routing Between Capsules, 2017, section 4.1.
    """

    image_shape: tuple[int, ...]
    widths: tuple[int, ...] = (512, 1024)

    @nn.compact
    def __call__(self, poses: Array, labels: Array) -> Array:
        """poses [B, classes, D] and integer labels [B] -> images [B, H, W, C] in [0, 1]."""
        is_label = nn.one_hot(labels, poses.shape[1], dtype=bool)
        x = jnp.where(is_label[..., None], poses, 0).reshape(poses.shape[0], -1)
        for index, width in enumerate(self.widths):
            x = nn.relu(nn.Dense(width, kernel_init=he_kernel, name=f"hidden{index}")(x))
        x = nn.Dense(math.prod(self.image_shape), name="pixels")(x)
        return nn.sigmoid(x).reshape(x.shape[0], *self.image_shape)
