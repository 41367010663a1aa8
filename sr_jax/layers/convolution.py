"""The convolution and the batch norm that every network here is made of."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import lax

from sr_jax import kernels
from sr_jax.errors import UserError
from sr_jax.initializers import he_kernel
from sr_jax.types import Array


class ConvNorm(nn.Module):
    """BN(conv(x)) + shortcut: [B, H, W, C] -> [B, H', W', features].

    H' = (H + 2 padding − size) // stride + 1.

    Attributes:
      dtype: the type of the convolution and of the result. By default, the input's.
      plain: use XLA's own convolution and gradient, so that `jax.jvp` works.
      axis_name: the `pmap` axis over which the batch statistics are shared.
      size: the kernel's side.
      groups: the channels are split into so many groups, each with a convolution of its own.
      padding: on both sides, at every stride. By default `size` // 2.
      bias: whether the convolution has one.
      normalises: whether BN follows.
      relu: whether a ReLU comes last.
    """

    features: int
    stride: int = 1
    dtype: Any = None
    plain: bool = False
    axis_name: str | None = None
    size: int = 3
    groups: int = 1
    padding: int | None = None
    bias: bool = False
    normalises: bool = True
    relu: bool = False

    @nn.compact
    def __call__(self, x: Array, train: bool, shortcut: Array | None = None) -> Array:
        kernel = self.param(
            "kernel", he_kernel, (self.size, self.size, x.shape[-1] // self.groups, self.features)
        )
        bias = (
            self.param("bias", nn.initializers.zeros, (self.features,), jnp.float32)
            if self.bias
            else None
        )
        dtype = self.dtype or x.dtype
        padding = self.size // 2 if self.padding is None else self.padding
        x, kernel = x.astype(dtype), kernel.astype(dtype)
        require_window_fits(self, x, self.size, padding)
        convolve = kernels.Convolution(self.stride, padding, self.plain)
        if not self.normalises:
            return convolve(x, kernel, bias, shortcut=shortcut, relu=self.relu)

        norm = BatchNorm(self.axis_name, self.plain, name="norm")
        if not train:  # The statistics are known in advance, so everything is one pass.
            factor, offset = norm.factor_and_offset(self.features, None, train)
            return convolve(x, kernel, bias, factor, offset, shortcut, self.relu)
        y, moments = convolve.with_moments(x, kernel, bias)
        factor, offset = norm.factor_and_offset(self.features, moments, train)
        return kernels.activate(y, factor, offset, shortcut, self.relu, self.plain)


def require_window_fits(layer: nn.Module, x: Array, kernel: int, padding: int) -> None:
    """Refuses a map [B, H, W, ...] that is smaller than the layer's window."""
    if min(x.shape[1:3]) + 2 * padding < kernel:
        raise UserError(
            f"The {kernel}×{kernel} window of {'/'.join(layer.path)} does not fit its "
            f"{x.shape[1]}×{x.shape[2]} input with a padding of {padding}. Use larger images, a "
            "smaller kernel, or more padding."
        )


class BatchNorm(nn.Module):
    """Normalises over all axes but the last, as PyTorch does.

    The variance is biased, epsilon is 1e-5, and running = 0.9 running + 0.1 batch.

    The statistics are float32 or wider, and shared over the `pmap` axis `axis_name`. They are
    folded into one factor and one offset a channel, so that the backward pass is two sums and one
    pass over the input. `nn.BatchNorm` has the same variables.

    Attributes:
      plain: leave the derivative to JAX on every platform, so that `jax.jvp` works.
    """

    axis_name: str | None = None
    plain: bool = False

    def __call__(self, x: Array, train: bool) -> Array:
        factor, offset = self.factor_and_offset(
            x.shape[-1], kernels.moments(x) if train else None, train
        )
        return kernels.activate(x, factor, offset, plain=self.plain)

    @nn.compact
    def factor_and_offset(
        self, channels: int, moments: kernels.Moments | None, train: bool
    ) -> tuple[Array, Array]:
        """BN(x) = x · factor + offset.

        Training needs the `moments`: the mean of x and of x² in this device's batch.
        """
        shape = (channels,)
        scale = self.param("scale", nn.initializers.ones, shape, jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, shape, jnp.float32)
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, shape, jnp.float32)
        running_var = self.variable("batch_stats", "var", jnp.ones, shape, jnp.float32)
        mean, var = running_mean.value, running_var.value
        if train:
            assert moments is not None
            mean, square = moments
            if self.axis_name and not self.is_initializing():
                mean, square = lax.pmean(jnp.stack([mean, square]), self.axis_name)
            var = jnp.maximum(square - jnp.square(mean), 0)
            if not self.is_initializing():
                running_mean.value = 0.9 * running_mean.value + 0.1 * mean
                running_var.value = 0.9 * running_var.value + 0.1 * var
        factor = scale * lax.rsqrt(var + 1e-5)
        return factor, bias - mean * factor
