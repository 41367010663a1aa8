"""The convolution, batch norm's two passes and the ReLU as XLA's own operations.

They are the specification.
"""

import jax
import jax.numpy as jnp
from jax import lax

from sr_jax.numerics import widen
from sr_jax.types import Array

Moments = tuple[Array, Array]


def convolve(x: Array, kernel: Array, stride: int, padding: int) -> Array:
    """x [B, H, W, C] and kernel [k, k, C / groups, F] -> [B, H', W', F]."""
    groups = x.shape[-1] // kernel.shape[2]
    if (len(kernel), groups, padding) == (1, 1, 0):
        return x[:, ::stride, ::stride] @ kernel[0, 0]
    return lax.conv_general_dilated(
        x,
        kernel,
        (stride, stride),
        [(padding, padding)] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=groups,
    )


def convolve_groups(x: Array, kernel: Array, stride: int, padding: int) -> Array:
    """`convolve` as a product with the windows.

    On a CPU, XLA's gradient of a large kernel in groups is far slower.
    """
    size, _, channels, features = kernel.shape
    x = jnp.pad(x, [(0, 0), (padding, padding), (padding, padding), (0, 0)])
    rows, columns = (range(0, side - size + 1, stride) for side in x.shape[1:3])
    strips = jnp.stack([x[:, :, at : at + size] for at in columns], axis=1)
    windows = jnp.stack([strips[:, :, at : at + size] for at in rows], axis=1)
    groups = x.shape[-1] // channels
    weights = kernel.reshape(size**2, channels, groups, -1)
    y = jnp.einsum("btgc,tcgf->bgf", windows.reshape(-1, size**2, groups, channels), weights)
    return y.reshape(*windows.shape[:3], features)


def max_pool(x: Array, size: int, stride: int, padding: int) -> Array:
    """The largest entry of each window of x [B, H, W, C]. The padding never wins."""
    margins = [(0, 0), (padding, padding), (padding, padding), (0, 0)]
    return lax.reduce_window(
        x, -jnp.inf, lax.max, (1, size, size, 1), (1, stride, stride, 1), margins
    )


def moments(x: Array) -> Moments:
    """The mean of x [..., C] and of x², for each channel, in float32 or wider."""
    axes = tuple(range(x.ndim - 1))
    return widen(x).mean(axes), jnp.square(widen(x)).mean(axes)


def activate(
    y: Array, factor: Array | None, offset: Array | None, shortcut: Array | None, relu: bool
) -> Array:
    """ReLU(y [..., C] · factor [C] + offset [C] + shortcut), without the terms that are None.

    The first two steps are computed in float32 or wider, and rounded to the type of y.
    """
    axes = tuple(range(y.ndim - 1))
    z = widen(y)
    if factor is not None:
        z = z * jnp.expand_dims(factor, axes)
    if offset is not None:
        z = z + jnp.expand_dims(offset, axes)
    z = z.astype(y.dtype)
    if shortcut is not None:
        z = z + shortcut
    return jax.nn.relu(z) if relu else z
