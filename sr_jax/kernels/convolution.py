"""The convolution and ReLU, arranged for the platform."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from sr_jax.kernels import platforms, winograd
from sr_jax.types import Array

_LAYOUT = ("NHWC", "HWIO", "NHWC")
_MANY_CHANNELS = 16


def convolve(x: Array, kernel: Array, stride: int, plain: bool = False, padding: int = 1) -> Array:
    """x [B, H, W, C] and kernel [k, k, C / groups, F] -> [B, H', W', F], where H' = (H + 2 padding − k) // stride + 1.

    With `plain` it is XLA's own convolution on every platform, which also has a forward derivative.
    """
    if plain or not platforms.tuning().own_convolutions:
        return _convolve(x, kernel, stride, padding)
    if len(kernel) > 3 and x.shape[-1] >= _MANY_CHANNELS:
        return _convolve_as_product(x, kernel, stride, padding)
    if kernel.shape[2] < x.shape[-1]:
        return _convolve(x, kernel, stride, padding)
    if (len(kernel), stride, padding) == (3, 1, 1) and winograd.pays(x):
        return winograd.convolve(x, kernel)
    return _convolve_on_cpu(x, kernel, stride, padding)


def relu(x: Array) -> Array:
    """max(x, 0), materialised: the next convolution's gradient transposes it."""
    is_narrow_on_cpu = x.dtype == jnp.bfloat16 and platforms.tuning().guide_fusion
    return platforms.materialise(_narrow_relu(x) if is_narrow_on_cpu else jax.nn.relu(x))


@jax.custom_jvp
def _narrow_relu(x: Array) -> Array:
    return _where_positive(x, x)


@_narrow_relu.defjvp
def _narrow_relu_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    y = _narrow_relu(*primals)
    slope = _where_positive(lax.stop_gradient(y), jnp.ones_like(y))
    return y, platforms.materialise(tangents[0].ravel() * slope.ravel()).reshape(y.shape)


def _where_positive(x: Array, values: Array) -> Array:
    """`values` where the bfloat16 x is above 0 or NaN, else 0. By their bits: a CPU compares bfloat16 one at a time."""
    bits, kept = (lax.bitcast_convert_type(y.ravel(), jnp.int16) for y in (x, values))
    is_kept = (bits > 0) | (bits & 0x7FFF > 0x7F80)
    return platforms.materialise(lax.bitcast_convert_type(jnp.where(is_kept, kept, 0), jnp.bfloat16)).reshape(x.shape)


def _convolve(x: Array, kernel: Array, stride: int, padding: int = 1) -> Array:
    return lax.conv_general_dilated(
        x, kernel, (stride, stride), [(padding, padding)] * 2, dimension_numbers=_LAYOUT,
        feature_group_count=x.shape[-1] // kernel.shape[2],
    )  # fmt: skip


def _convolve_as_product(x: Array, kernel: Array, stride: int, padding: int) -> Array:
    """Copies out the windows, and multiplies them by the kernel. XLA's gradient of a large kernel is far slower."""
    size, x = len(kernel), jnp.pad(x, [(0, 0), (padding, padding), (padding, padding), (0, 0)])
    rows, columns = (range(0, side - size + 1, stride) for side in x.shape[1:3])
    strips = platforms.materialise(jnp.stack([x[:, :, at : at + size] for at in columns], axis=1))
    windows = platforms.materialise(jnp.stack([strips[:, :, at : at + size] for at in rows], axis=1))
    channels, groups = kernel.shape[2], x.shape[-1] // kernel.shape[2]
    weights = kernel.reshape(size**2, channels, groups, -1)
    if groups == 1:
        y = windows.reshape(-1, size**2 * channels) @ weights.reshape(size**2 * channels, -1)
    else:
        y = jnp.einsum("btgc,tcgf->bgf", windows.reshape(-1, size**2, groups, channels), weights)
    return y.reshape(*windows.shape[:3], kernel.shape[3])


def _convolve_padded(x: Array, kernel: Array, stride: int, padding: Sequence[tuple[int, int, int]]) -> Array:
    """`padding` is (before, after, between) for rows and for columns.

    XLA's CPU back end takes a naive loop for a map that is smaller than the kernel, and widens bfloat16 where
    there is padding between the entries, unless the map is padded first.
    """
    if min(x.shape[1:3]) < len(kernel) or (x.dtype == jnp.bfloat16 and padding[0][2]):
        x = platforms.materialise(lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *padding, (0, 0, 0)]))
        padding = [(0, 0, 0)] * 2
    return lax.conv_general_dilated(
        x, kernel, (stride, stride), [p[:2] for p in padding], [p[2] + 1 for p in padding], dimension_numbers=_LAYOUT
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _convolve_on_cpu(x: Array, kernel: Array, stride: int, padding: int = 1) -> Array:
    return _convolve_padded(x, kernel, stride, [(padding, padding, 0)] * 2)


def _forward(x: Array, kernel: Array, stride: int, padding: int) -> tuple[Array, tuple[Array, Array]]:
    return _convolve_on_cpu(x, kernel, stride, padding), (x, kernel)


def _backward(stride: int, padding: int, saved: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    """Both gradients as NHWC/HWIO convolutions, the only kind that stays fast inside a loop."""
    x, kernel = saved
    g, size = platforms.materialise(g), len(kernel)
    # For rows and for columns: how far the last window reaches past the map.
    beyond = [(m - 1) * stride + size - padding - n for n, m in zip(x.shape[1:3], g.shape[1:3], strict=True)]
    flipped = platforms.materialise(kernel[::-1, ::-1]).swapaxes(2, 3)
    if (size, stride, padding, *beyond) == (3, 2, 1, 0, 0) and x.shape[-1] <= _MANY_CHANNELS and x.dtype.itemsize >= 4:
        d_x = _by_phases(g, flipped)
    else:
        d_x = _convolve_padded(g, flipped, 1, [(size - 1 - padding, size - 1 - last, stride - 1) for last in beyond])
    is_usual = (size, stride, padding) == (3, 1, 1)
    if is_usual and x.dtype == jnp.bfloat16 and g.shape[-1] > x.shape[-1]:  # oneDNN repacks the second operand.
        mirrored = _convolve(g.transpose(3, 1, 2, 0), x.transpose(1, 2, 0, 3), 1)
        return d_x, mirrored[:, ::-1, ::-1].transpose(1, 2, 3, 0)
    d_kernel = lax.conv_general_dilated(
        x.transpose(3, 1, 2, 0), g.transpose(1, 2, 0, 3), (1, 1), [(padding, last) for last in beyond],
        rhs_dilation=(stride, stride), dimension_numbers=_LAYOUT,
    )  # fmt: skip
    return d_x, d_kernel.transpose(1, 2, 0, 3)


def _by_phases(g: Array, flipped: Array) -> Array:
    """The input's gradient at stride 2, as one 2×2 convolution for even and odd rows and columns together.

    With few channels, this beats a convolution over `g` with zeros between its entries.
    """
    (batch, height, width, features), channels = g.shape, flipped.shape[-1]
    taps = jnp.pad(flipped, [(0, 1), (0, 1), (0, 0), (0, 0)]).reshape(2, 2, 2, 2, features, channels)[:, ::-1, :, ::-1]
    taps = platforms.materialise(taps.transpose(0, 2, 4, 1, 3, 5).reshape(2, 2, features, -1))
    phases = platforms.materialise(_convolve_padded(g, taps, 1, [(0, 1, 0)] * 2))
    return (
        phases.reshape(batch, height, width, 2, 2 * channels)
        .swapaxes(2, 3)
        .reshape(batch, 2 * height, 2 * width, channels)
    )


_convolve_on_cpu.defvjp(_forward, _backward)
