"""Schedules of the learning rate."""

import collections
import dataclasses
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import optax

from sr_jax import parts
from sr_jax.types import Array

Shape = Callable[[float, int, Sequence[int]], optax.Schedule]
"""(the peak rate, the total number of steps, the steps at which the rate drops) -> a schedule."""


def steps(learning_rate: float, total: int, drops: Sequence[int]) -> optax.Schedule:
    """Divides the rate by 10 at each step in `drops`. The other schedules ignore `drops`."""
    factors = {drop: 0.1**times for drop, times in collections.Counter(drops).items()}
    return optax.piecewise_constant_schedule(learning_rate, factors)


def linear(learning_rate: float, total: int, drops: Sequence[int]) -> optax.Schedule:
    """Rises linearly over the first tenth of the `total` steps, and falls linearly to 0."""
    return _warmed_up(
        learning_rate, total, lambda length: optax.linear_schedule(learning_rate, 0.0, length)
    )


def cosine(learning_rate: float, total: int, drops: Sequence[int]) -> optax.Schedule:
    """Rises in the same way, and falls to 0 along half a cosine."""
    return _warmed_up(
        learning_rate, total, lambda length: optax.cosine_decay_schedule(learning_rate, length)
    )


def constant(learning_rate: float, total: int, drops: Sequence[int]) -> optax.Schedule:
    """Rises in the same way, and then stays at the peak."""
    return _warmed_up(learning_rate, total, lambda length: optax.constant_schedule(learning_rate))


def _warmed_up(
    learning_rate: float, total: int, decay: Callable[[int], optax.Schedule]
) -> optax.Schedule:
    rise = max(1, total // 10)
    warm_up = optax.linear_schedule(learning_rate / rise, learning_rate, rise - 1)
    return optax.join_schedules([warm_up, decay(max(1, total - rise))], [rise])


BUILT_IN: dict[str, Shape] = {
    "steps": steps,
    "linear": linear,
    "cosine": cosine,
    "constant": constant,
}


def find(name: str) -> Shape:
    """The schedule called `name`. The user's own function takes only the rate and the total."""
    found = parts.find(name, BUILT_IN, "train.schedule")
    if name in BUILT_IN:
        return found
    return lambda learning_rate, total, drops: found(learning_rate, total)


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The learning rate of each step, counted from 0.

    Unlike Optax's schedules, two with equal settings are equal, so their runs share a compiled
    step.

    Attributes:
      drops: the epochs after which the `steps` schedule lowers the rate.
    """

    peak: float
    shape: Shape = steps
    epochs: int = 1
    drops: tuple[int, ...] = ()
    steps_per_epoch: int = 1

    def __call__(self, step: Array | int) -> Array:
        drops = tuple(epoch * self.steps_per_epoch for epoch in self.drops)
        schedule = self.shape(self.peak, self.epochs * self.steps_per_epoch, drops)
        return jnp.asarray(schedule(step))
