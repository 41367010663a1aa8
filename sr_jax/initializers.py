"""Initial weights, always float32."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from sr_jax import kernels
from sr_jax.types import Array

Shape = tuple[int, ...]


def he_uniform(key: Array, shape: Shape) -> Array:
    """For routing weights: U(±sqrt(6 / fan_in)).

    fan_in is the product of all axes but the first.
    """
    return _uniform(key, shape, math.sqrt(6 / math.prod(shape[1:])))


def he_kernel(key: Array, shape: Shape, dtype: object = None) -> Array:
    """For a convolution or dense kernel: the same, with the product of all axes but the last."""
    return _uniform(key, shape, math.sqrt(6 / math.prod(shape[:-1])))


def normal(deviation: float) -> Callable[[Array, Shape], Array]:
    """N(0, deviation²)."""
    return lambda key, shape: kernels.draw(
        lambda size: deviation * jax.random.normal(key, size, jnp.float32), shape
    )


def uniform(bound: float) -> Callable[[Array, Shape], Array]:
    """U(±bound)."""
    return lambda key, shape: _uniform(key, shape, bound)


def zeros(key: Array, shape: Shape) -> Array:
    """Zeros."""
    return jnp.zeros(shape, jnp.float32)


def _uniform(key: Array, shape: Shape, bound: float) -> Array:
    return kernels.draw(
        lambda size: jax.random.uniform(key, size, jnp.float32, -bound, bound), shape
    )
