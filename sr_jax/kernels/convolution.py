"""The convolution with what follows it: by the CPU's kernels where they apply, or else by XLA."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from sr_jax.kernels import platforms, xla_convolution
from sr_jax.kernels.cpu_choice import CpuKernels, cpu_kernels
from sr_jax.kernels.xla_convolution import Moments
from sr_jax.types import Array


@dataclasses.dataclass(frozen=True)
class Convolution:
    """Maps x [B, H, W, C] and a kernel [k, k, C / groups, F] to [B, H', W', F].

    H' = (H + 2 padding − k) // stride + 1.

    Attributes:
      plain: use XLA's own operations on every platform. They also have a forward derivative.
    """

    stride: int
    padding: int
    plain: bool = False

    def __call__(
        self,
        x: Array,
        kernel: Array,
        bias: Array | None = None,
        factor: Array | None = None,
        offset: Array | None = None,
        shortcut: Array | None = None,
        relu: bool = False,
    ) -> Array:
        """ReLU((conv(x) + bias) · factor + offset + shortcut), without the terms that are None."""
        cpu = self._cpu_kernels(x, kernel, bias, factor, offset, shortcut)
        if cpu:
            if bias is not None:  # The kernels have no bias, so it joins the offset.
                scaled_bias = bias if factor is None else bias * factor
                offset = scaled_bias if offset is None else offset + scaled_bias
            convolve = cpu.Convolution(self.stride, self.padding, relu)
            z, _ = convolve(x, kernel, factor, offset, shortcut)
            return z
        return activate(self._in_xla(x, kernel, bias), factor, offset, shortcut, relu, self.plain)

    def with_moments(
        self, x: Array, kernel: Array, bias: Array | None = None
    ) -> tuple[Array, Moments]:
        """y = conv(x) + bias, and the mean of y and of y² for each channel."""
        cpu = self._cpu_kernels(x, kernel, bias)
        if cpu:
            convolve = cpu.Convolution(self.stride, self.padding, gives_moments=True)
            return convolve(x, kernel, None, bias, None)
        y = self._in_xla(x, kernel, bias)
        return y, xla_convolution.moments(y)

    def _in_xla(self, x: Array, kernel: Array, bias: Array | None) -> Array:
        has_large_groups = kernel.shape[2] < x.shape[-1] and len(kernel) > 3
        if has_large_groups and not self.plain and platforms.platform() == "cpu":
            y = xla_convolution.convolve_groups(x, kernel, self.stride, self.padding)
        else:
            y = xla_convolution.convolve(x, kernel, self.stride, self.padding)
        return y if bias is None else y + bias.astype(y.dtype)

    def _cpu_kernels(self, x: Array, kernel: Array, *terms: Array | None) -> CpuKernels:
        has_groups = kernel.shape[2] < x.shape[-1]
        return None if self.plain or has_groups else cpu_kernels(x, kernel, *terms)


def activate(
    y: Array,
    factor: Array | None,
    offset: Array | None,
    shortcut: Array | None = None,
    relu: bool = False,
    plain: bool = False,
) -> Array:
    """ReLU(y [..., C] · factor [C] + offset [C] + shortcut), without the terms that are None."""
    has_terms = factor is not None and offset is not None
    cpu = cpu_kernels(y, factor, offset, shortcut) if has_terms and not plain else None
    if cpu:
        return cpu.Activation(relu)(y, factor, offset, shortcut)
    return xla_convolution.activate(y, factor, offset, shortcut, relu)


def max_pool(x: Array, size: int, stride: int, padding: int, plain: bool = False) -> Array:
    """The largest entry of each window of x [B, H, W, C]."""
    cpu = None if plain else cpu_kernels(x)
    if cpu:
        return cpu.MaxPool(size, stride, padding)(x)
    return xla_convolution.max_pool(x, size, stride, padding)


def subsample_and_pad(x: Array, stride: int, features: int, plain: bool = False) -> Array:
    """Every `stride`-th row and column of x [B, H, W, C], padded to `features` channels."""
    channels = x.shape[-1]
    before = (features - channels) // 2
    cpu = cpu_kernels(x) if stride > 1 and not plain else None
    if cpu:
        # XLA would move one number at a time. A convolution with ones and zeros is faster, and just
        # as exact.
        kernel = np.eye(channels, features, before, np.float32)[None, None]
        return cpu.Convolution(stride, 0)(x, kernel, None, None, None)[0]
    after = features - channels - before
    return jnp.pad(x[:, ::stride, ::stride], [(0, 0), (0, 0), (0, 0), (before, after)])
