"""A convolution with its offset, shortcut and ReLU as one operation.

It chooses the algorithm from the shapes.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from sr_jax.kernels import xla_convolution
from sr_jax.kernels.cpu import activation, direct, winograd
from sr_jax.kernels.cpu.layout import as_vectors, from_vectors
from sr_jax.kernels.cpu.operation import Arrays, Operation
from sr_jax.kernels.cpu.vectors import LANES
from sr_jax.types import Array, PyTree

# A convolution on maps this small, and with fewer products for each tap, would not repay compiling
# Winograd's kernels.
_SMALL_MAP = 8 * 8
_LEAST_PRODUCTS = 1 << 21
# With fewer, transforming the weights takes longer than Winograd's algorithm saves.
_LEAST_TILES = 12


@dataclasses.dataclass(frozen=True)
class Convolution(Operation):
    """x [B, H, W, C], kernel [k, k, C, F], factor [F], offset [F], shortcut -> z and its moments.

    z = ReLU(conv(x) · factor + offset + shortcut), without the terms that are None. The moments are
    the mean of z and of z² for each channel, or None without `gives_moments`.
    """

    stride: int
    padding: int
    relu: bool = False
    gives_moments: bool = False

    def in_xla(self, x: Array, kernel: Array, factor: Any, offset: Any, shortcut: Any) -> PyTree:
        y = xla_convolution.convolve(x, kernel, self.stride, self.padding)
        z = xla_convolution.activate(y, factor, offset, shortcut, self.relu)
        return z, xla_convolution.moments(z) if self.gives_moments else None

    def forward(
        self, has_backward: bool, x: Array, kernel: Array, factor: Any, offset: Any, shortcut: Any
    ) -> PyTree:
        geometry = self._geometry(x, kernel)
        has_mask = self.relu and has_backward
        without = () if has_mask else ("mask",)
        terms = {
            "factor": as_vectors(factor),
            "offset": as_vectors(offset),
            "shortcut": activation.as_pixels(shortcut),
        }
        if self._is_winograd(x, kernel):
            z, mask, sums = winograd.forward(
                as_vectors(x), _padded(kernel), self.padding, self.relu, without, **terms
            )
        else:
            z, mask, sums = direct.forward(
                x, _matrix(kernel), geometry, self.relu, without, **terms
            )
        features = kernel.shape[3]
        moments = None
        if self.gives_moments:
            moments = tuple(from_vectors(sums.sum(axis=0), features) / len(z))
        saved = mask if has_mask else None, z if self.gives_moments else None
        maps = from_vectors(z, features).reshape(len(x), geometry.rows, geometry.columns, features)
        return (maps, moments), saved

    def backward(
        self, wanted: Sequence[bool], inputs: Arrays, saved: PyTree, cotangents: PyTree
    ) -> Arrays:
        x, kernel, factor, _, _ = inputs
        wants_x, wants_kernel, wants_factor, wants_offset, wants_shortcut = wanted
        mask, z = saved
        d_z = activation.as_pixels(cotangents[0])
        d_sums = as_vectors(jnp.stack(cotangents[1]) / len(d_z)) if self.gives_moments else None

        d_offset = d_shortcut = None
        # These two gradients need a pass of their own, which also applies the mask. Without them,
        # the convolution's kernels apply it as they read.
        if wants_offset or wants_shortcut:
            if d_sums is not None:
                d_z = d_z + d_sums[0] + 2 * d_sums[1] * z
                z = None
                d_sums = None
            d_z, _, _, d_offset = activation.pull_back(d_z, mask)
            mask = None
            d_offset = from_vectors(d_offset, kernel.shape[3])
            d_shortcut = from_vectors(d_z, kernel.shape[3]).reshape(cotangents[0].shape)

        # conv(x) · factor is the convolution with kernel · factor.
        scaled = kernel if factor is None else kernel * factor
        maps = {"d_z": d_z, "mask": mask, "z": z, "d_sums": d_sums}
        d_x, d_scaled = self._pull_back(x, scaled, wants_x, wants_kernel or wants_factor, maps)
        if factor is None or d_scaled is None:
            return d_x, d_scaled, None, d_offset, d_shortcut
        return d_x, d_scaled * factor, jnp.sum(d_scaled * kernel, (0, 1, 2)), d_offset, d_shortcut

    def _pull_back(
        self, x: Array, kernel: Array, wants_x: bool, wants_kernel: bool, maps: dict[str, Any]
    ) -> Arrays:
        """The gradients of x and the kernel."""
        channels, features = kernel.shape[2:]
        if self._is_winograd(x, kernel):
            d_x, d_kernel = winograd.backward(
                as_vectors(x), _padded(kernel), self.padding, wants_kernel, **maps
            )
            d_kernel = from_vectors(d_kernel, features)[:, :, :channels] if wants_kernel else None
            return from_vectors(d_x, channels), d_kernel
        operands = x, _matrix(kernel), self._geometry(x, kernel)
        d_input = direct.input_gradient(*operands, **maps) if wants_x else None
        if not wants_kernel:
            return d_input, None
        d_matrix = direct.weights_gradient(*operands, **maps)
        return d_input, from_vectors(d_matrix, features).reshape(kernel.shape)

    def _geometry(self, x: Array, kernel: Array) -> direct.Geometry:
        return direct.Geometry.of(x, len(kernel), self.stride, self.padding)

    def _is_winograd(self, x: Array, kernel: Array) -> bool:
        size, stride, padding, rows, columns = self._geometry(x, kernel)
        if (size, stride) != (3, 1) or padding > 2 or x.shape[3] <= LANES // 2:
            return False
        pixels = len(x) * rows * columns
        tiles = len(x) * -(-rows // 4) * -(-columns // 4)
        products = pixels * kernel.shape[2] * kernel.shape[3]
        is_tiny = rows * columns <= _SMALL_MAP and products < _LEAST_PRODUCTS
        if is_tiny or tiles < _LEAST_TILES:
            return False
        # A tile takes 36 multiplications, and a pixel alone 9. On a tiny map, most of a tile lies
        # outside.
        return 36 * tiles < 9 * pixels


def _padded(kernel: Array) -> Array:
    """The kernel as Winograd's algorithm takes it, with whole vectors of input channels."""
    return as_vectors(jnp.pad(kernel, [(0, 0), (0, 0), (0, -kernel.shape[2] % LANES), (0, 0)]))


def _matrix(kernel: Array) -> Array:
    """The kernel as the direct algorithm takes it: vectors [k² · C, F]."""
    return as_vectors(kernel.reshape(-1, kernel.shape[3]))
