"""The norms that bound a perturbation. Each supplies its own step, projection and random start.

Everything here takes a batch, [B, ...], and treats each image on its own. `eps` broadcasts to the
batch.
"""

import abc
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from sr_jax.errors import UserError
from sr_jax.types import Array

_NEWTON_STEPS = 16


class Norm(abc.ABC):
    """A way to measure a perturbation.

    Attributes:
      name: its key in `NORMS`.
      symbol: its name in messages and plots.
      usual_eps: RobustBench's bound for CIFAR-10.
      bounds_each_pixel: whether ε may differ from channel to channel.
      scale, unit: what tables and plots multiply a distance by, and the words for that.
    """

    name: ClassVar[str]
    symbol: ClassVar[str]
    usual_eps: ClassVar[float]
    bounds_each_pixel: ClassVar[bool]
    scale: ClassVar[int]
    unit: ClassVar[str]

    @abc.abstractmethod
    def length(self, change: Array) -> Array:
        """The norm of each image's change, [B]."""

    @abc.abstractmethod
    def diameter(self, image_shape: Sequence[int]) -> float:
        """The distance from a black image to a white one."""

    @abc.abstractmethod
    def direction(self, gradient: Array) -> Array:
        """The step of length 1 that rises most along `gradient`; 0 where that is 0 or NaN."""

    @abc.abstractmethod
    def project(self, x: Array, clean: Array, eps: Any) -> Array:
        """The nearest point to `x` that is within `eps` of `clean` and within [0, 1]."""

    @abc.abstractmethod
    def _draw(self, key: Array, size: int, dtype: Any) -> Array:
        """A uniform draw from the unit ball of `size` dimensions."""

    @abc.abstractmethod
    def describe(self, eps: float) -> str:
        """A distance as the field writes it."""

    def random_start(self, keys: Array, clean: Array, eps: Any) -> Array:
        """A uniform draw from the ball around each image, clipped to [0, 1].

        `keys` has one key an image.
        """
        noise = jax.vmap(lambda key: self._draw(key, math.prod(clean.shape[1:]), clean.dtype))(keys)
        return self.project(clean + eps * noise.reshape(clean.shape), clean, eps)

    def step_to_plane(self, x: Array, normal: Array, rise: Array) -> Array:
        """The shortest δ with ⟨normal, δ⟩ = rise [B] and x + δ in [0, 1], or the closest to that.

        In either norm it is a multiple of `direction(normal)`, clipped to the valid pixels.
        """
        towards = self.direction(normal) * per_image(jnp.sign(rise), x)
        room = jnp.where(towards > 0, 1 - x, x)
        weight = jnp.abs(normal)
        scale = _fill(weight * jnp.abs(towards), weight * room, jnp.abs(rise))
        return jnp.clip(per_image(scale, x) * towards, -x, 1 - x)


class _Linf(Norm):
    name = "linf"
    symbol = "L∞"
    usual_eps = 8 / 255
    bounds_each_pixel = True
    scale = 255
    unit = "in pixel levels of 255"

    def length(self, change: Array) -> Array:
        return jnp.abs(_flat(change)).max(axis=1)

    def diameter(self, image_shape: Sequence[int]) -> float:
        return 1.0

    def direction(self, gradient: Array) -> Array:
        return jnp.sign(jnp.nan_to_num(gradient))

    def project(self, x: Array, clean: Array, eps: Any) -> Array:
        return jnp.clip(jnp.clip(x, clean - eps, clean + eps), 0, 1)

    def _draw(self, key: Array, size: int, dtype: Any) -> Array:
        return jax.random.uniform(key, (size,), dtype, -1, 1)

    def describe(self, eps: float) -> str:
        return f"{eps * 255:.4g}/255"


class _L2(Norm):
    name = "l2"
    symbol = "L2"
    usual_eps = 0.5
    bounds_each_pixel = False
    scale = 1
    unit = "in L2, for pixels in [0, 1]"

    def length(self, change: Array) -> Array:
        return jnp.sqrt(jnp.square(_flat(change)).sum(axis=1))

    def diameter(self, image_shape: Sequence[int]) -> float:
        return math.sqrt(math.prod(image_shape))

    def direction(self, gradient: Array) -> Array:
        gradient = jnp.nan_to_num(gradient, posinf=1e30, neginf=-1e30)
        # The square of a tiny gradient would underflow to 0, so the gradient is first scaled up.
        largest = per_image(jnp.abs(_flat(gradient)).max(axis=1), gradient)
        scaled = gradient / jnp.where(largest > 0, largest, 1)
        # Its length is now at least 1, or else it is 0 and must not divide.
        return scaled / per_image(jnp.maximum(self.length(scaled), 0.5), gradient)

    def project(self, x: Array, clean: Array, eps: Any) -> Array:
        # Shrinking first and clipping afterwards would spend part of ε on pixels that cannot move.
        change = x - clean
        radius = _flat(jnp.broadcast_to(eps, x.shape))[:, 0]
        room = jnp.where(change > 0, 1 - clean, clean)
        scale = jnp.sqrt(_fill(change**2, room**2, radius**2))
        shrunk = clean + change * per_image(scale, x)
        clipped = jnp.clip(x, 0, 1)
        is_inside = self.length(clipped - clean) <= radius
        return jnp.where(per_image(is_inside, x), clipped, jnp.clip(shrunk, 0, 1))

    def _draw(self, key: Array, size: int, dtype: Any) -> Array:
        # All but two coordinates of a point on a sphere are uniform in the ball.
        point = jax.random.normal(key, (size + 2,), dtype)
        return point[:size] / jnp.linalg.norm(point)

    def describe(self, eps: float) -> str:
        return f"{eps:.4g} (L2)"


NORMS: dict[str, Norm] = {norm.name: norm for norm in (_Linf(), _L2())}


def named(name: str) -> Norm:
    """The norm of that name."""
    if not isinstance(name, str) or name not in NORMS:
        raise UserError(f"There is no norm {name!r}. Choose from: {', '.join(NORMS)}.")
    return NORMS[name]


def per_image(values: Array, like: Array) -> Array:
    """`values` [B], shaped to broadcast against the batch `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def _flat(x: Array) -> Array:
    return x.reshape(len(x), -1)


def _fill(slopes: Array, caps: Array, total: Array) -> Array:
    """Each image's least t at which Σ min(t · slopes, caps) reaches `total`, or stops growing.

    The sum is concave and piecewise linear in t, so Newton's method rises to the answer and never
    passes it.
    """
    slopes = _flat(slopes)
    caps = _flat(caps)

    def newton(_: Array, t: Array) -> Array:
        levels = t[:, None] * slopes
        slope = jnp.where(levels < caps, slopes, 0).sum(axis=1)
        missing = jnp.maximum(total - jnp.minimum(levels, caps).sum(axis=1), 0)
        return jnp.minimum(t + jnp.where(slope > 0, missing / slope, 0), jnp.finfo(t.dtype).max)

    return lax.fori_loop(0, _NEWTON_STEPS, newton, jnp.zeros_like(slopes[:, 0] * total))
