"""The 3×3 convolution and the batch norm that every network here is made of."""

import functools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

from sr_jax import platforms, winograd
from sr_jax.initializers import he_kernel
from sr_jax.numerics import widen
from sr_jax.types import Array

_LAYOUT = ("NHWC", "HWIO", "NHWC")


def _convolve(x: Array, kernel: Array, stride: int) -> Array:
    return lax.conv_general_dilated(x, kernel, (stride, stride), ((1, 1), (1, 1)), dimension_numbers=_LAYOUT)


def _convolve_padded(x: Array, kernel: Array, stride: int, padding: Sequence[tuple[int, int, int]]) -> Array:
    """`padding` is (before, after, between) for rows and for columns.

    XLA's CPU back end takes a naive loop for a map that is smaller than the kernel, unless it is padded first.
    """
    if min(x.shape[1:3]) < 3:
        x = platforms.materialise(lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *padding, (0, 0, 0)]))
        padding = [(0, 0, 0)] * 2
    return lax.conv_general_dilated(
        x, kernel, (stride, stride), [p[:2] for p in padding], [p[2] + 1 for p in padding], dimension_numbers=_LAYOUT
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _convolve_on_cpu(x: Array, kernel: Array, stride: int) -> Array:
    return _convolve_padded(x, kernel, stride, [(1, 1, 0)] * 2)


def _forward(x: Array, kernel: Array, stride: int) -> tuple[Array, tuple[Array, Array]]:
    return _convolve_on_cpu(x, kernel, stride), (x, kernel)


def _backward(stride: int, saved: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    """Both gradients as NHWC/HWIO convolutions, the only kind that stays fast inside a loop."""
    x, kernel = saved
    g = platforms.materialise(g)
    sizes = list(zip(x.shape[1:3], g.shape[1:3], strict=True))
    flipped = platforms.materialise(kernel[::-1, ::-1]).swapaxes(2, 3)
    d_x = _convolve_padded(g, flipped, 1, [(1, n - (m - 1) * stride, stride - 1) for n, m in sizes])
    d_kernel = lax.conv_general_dilated(
        x.transpose(3, 1, 2, 0), g.transpose(1, 2, 0, 3), (1, 1), [(1, (m - 1) * stride + 2 - n) for n, m in sizes],
        rhs_dilation=(stride, stride), dimension_numbers=_LAYOUT,
    )  # fmt: skip
    return d_x, d_kernel.transpose(1, 2, 0, 3)


_convolve_on_cpu.defvjp(_forward, _backward)


class ConvNorm(nn.Module):
    """BN(conv(x)): [B, H, W, C] -> [B, ceil(H / stride), ceil(W / stride), features].

    The convolution is 3×3 with no bias, and pads 1 on both sides at every stride.

    Attributes:
      dtype: the type of the convolution and of the result. By default, the input's.
      plain: use XLA's own convolution and gradient, so that `jax.jvp` works.
      axis_name: the `pmap` axis over which the batch statistics are shared.
    """

    features: int
    stride: int = 1
    dtype: Any = None
    plain: bool = False
    axis_name: str | None = None

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        kernel = self.param("kernel", he_kernel, (3, 3, x.shape[-1], self.features))
        dtype = self.dtype or x.dtype
        x, kernel = x.astype(dtype), kernel.astype(dtype)
        if self.plain or not platforms.tuning().own_convolutions:
            x = _convolve(x, kernel, self.stride)
        elif self.stride == 1 and winograd.pays(x):
            x = winograd.convolve(x, kernel)
        else:
            x = _convolve_on_cpu(x, kernel, self.stride)
        return BatchNorm(self.axis_name, name="norm")(x, train)


class BatchNorm(nn.Module):
    """Normalises over all axes but the last: biased variance, epsilon 1e-5, running = 0.9 running + 0.1 batch.

    The statistics are float32 or wider, and shared over the `pmap` axis `axis_name`. They are folded into
    one factor and one offset a channel, so that the backward pass is two sums and one pass over the input.
    """

    axis_name: str | None = None

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        shape, axes = x.shape[-1:], tuple(range(x.ndim - 1))
        scale = self.param("scale", nn.initializers.ones, shape, jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, shape, jnp.float32)
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, shape, jnp.float32)
        running_var = self.variable("batch_stats", "var", jnp.ones, shape, jnp.float32)
        mean, var = running_mean.value, running_var.value
        if train:
            mean, square = widen(x).mean(axes), jnp.square(widen(x)).mean(axes)
            if self.axis_name and not self.is_initializing():
                mean, square = lax.pmean(jnp.stack([mean, square]), self.axis_name)
            var = jnp.maximum(square - jnp.square(mean), 0)
            if not self.is_initializing():
                running_mean.value = 0.9 * running_mean.value + 0.1 * mean
                running_var.value = 0.9 * running_var.value + 0.1 * var
        factor = scale * lax.rsqrt(var + 1e-5)
        offset = bias - mean * factor
        return (widen(x) * jnp.expand_dims(factor, axes) + jnp.expand_dims(offset, axes)).astype(x.dtype)


def relu(x: Array) -> Array:
    """max(x, 0), materialised: the next convolution's gradient transposes it."""
    return platforms.materialise(nn.relu(x))
