"""A 3×3 convolution as Winograd's F(4×4, 3×3) (Lavin and Gray, 2016): a quarter of the multiplications.

    y = Aᵀ [(G k Gᵀ) ⊙ (Bᵀ x B)] A        for each 6×6 tile x, which gives 4×4 outputs y

Every step is a matrix product, so JAX derives gradients that are as cheap. In float32 the error is about 3e-6.
"""

import jax.numpy as jnp
import numpy as np

from sr_jax.kernels.platforms import materialise
from sr_jax.types import Array

_POINTS = (0, 0.625, -0.625, 1.5, -1.5)  # And infinity. These round less than the usual 0, ±1 and ±2.


def _evaluation(terms: int) -> np.ndarray:
    """[6, terms]: from a polynomial's coefficients to its values at the points."""
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


def _tiles(size: int) -> np.ndarray:
    """[6, tiles, size]: Bᵀ for each tile of a row that is padded by 1."""
    transform = np.linalg.inv(_evaluation(6)).T
    return np.stack([np.pad(transform, [(0, 0), (at, size - 4 - at)])[:, 1:-1] for at in range(0, size, 4)], axis=1)


def pays(x: Array) -> bool:
    """Whether it applies to `x`, and beats a direct convolution: on small maps with many channels."""
    is_small = x.shape[1] in (4, 8) and x.shape[2] in (4, 8) and x.shape[3] >= 64
    return (is_small or (x.shape[1:3] == (16, 16) and 32 <= x.shape[3] <= 64)) and x.dtype.itemsize >= 4


def convolve(x: Array, kernel: Array) -> Array:
    """x [B, H, W, C] and kernel [3, 3, C, F] -> [B, H, W, F], with stride 1 and padding 1. 4 divides H and W."""
    (batch, height, width, channels), features = x.shape, kernel.shape[-1]
    if height > 8:
        return _by_rows_and_columns(x, kernel)

    def transformed(matrix: np.ndarray, values: Array) -> Array:
        return jnp.asarray(matrix, x.dtype) @ materialise(values).reshape(matrix.shape[1], -1)

    cut = np.einsum("aih,bjw->abijhw", _tiles(height), _tiles(width)).reshape(-1, height * width)
    tiles = transformed(cut, x.transpose(1, 2, 0, 3)).reshape(36, -1, channels)
    weights = transformed(np.kron(_evaluation(3), _evaluation(3)), kernel).reshape(36, channels, features)
    y = transformed(np.kron(_evaluation(4), _evaluation(4)).T, materialise(tiles) @ materialise(weights))
    y = y.reshape(4, 4, height // 4, width // 4, batch, features).transpose(4, 2, 0, 3, 1, 5)
    return materialise(materialise(y).reshape(batch, height, width, features))


def _by_rows_and_columns(x: Array, kernel: Array) -> Array:
    """`convolve` with each transform in two steps. On a larger map, one matrix for both would be mostly zeros."""
    (batch, height, width, channels), features = x.shape, kernel.shape[-1]

    def product(matrix: np.ndarray, values: Array) -> Array:
        return materialise(jnp.broadcast_to(matrix.astype(x.dtype), values.shape[:-2] + matrix.shape) @ values)

    tiles = product(_tiles(width).reshape(-1, width), materialise(x.transpose(2, 1, 0, 3)).reshape(width, -1))
    tiles = product(_tiles(height).reshape(-1, height), tiles.reshape(len(tiles), height, -1))
    weights = product(np.kron(_evaluation(3), _evaluation(3)), kernel.swapaxes(0, 1).reshape(9, -1))
    weights = materialise(weights.reshape(6, 1, 6, channels, features).repeat(width // 4, axis=1))
    y = materialise(tiles.reshape(6, width // 4, 6, -1, channels) @ weights)
    y = product(_evaluation(4).T, product(_evaluation(4).T, y.reshape(6, -1)).reshape(width, 6, -1))
    y = y.reshape(4, width // 4, 4, height // 4, batch, features).transpose(4, 3, 2, 1, 0, 5)
    return materialise(y.reshape(batch, height, width, features))
