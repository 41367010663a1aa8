"""What the attacks share: the ball, the losses' gradients, and the loop."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sr_jax import losses
from sr_jax.errors import NonFiniteGradient, UserError
from sr_jax.types import Array, LogProbFn

State = TypeVar("State")
Objective = Callable[[Array, "Problem"], Array]


class Outcome(NamedTuple):
    """An attack's images, which of them reached its goal, and for which it met a NaN on the way."""

    images: Array
    succeeded: Array
    met_nan: Array


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Goal:
    """What counts as success. It is part of the compiled program."""

    targeted: bool


class Problem(NamedTuple):
    """One batch to attack. Everything in it is traced, so another ε or model weight compiles nothing.

    Attributes:
      model: judges success. A pytree.
      clean: float [B, H, W, C].
      labels: [B]; the true classes, or with `goal.targeted` the classes to reach.
      eps: broadcast to the images' shape.
      keys: [B]; each image has its own, so its result does not depend on its batch.
    """

    model: LogProbFn
    clean: Array
    labels: Array
    eps: Array
    keys: Array
    goal: Goal

    @classmethod
    def of(
        cls, model: LogProbFn, images: Any, labels: Any, eps: Any, targeted: bool = False, key: Array | None = None
    ) -> "Problem":
        """Checks and converts a caller's arguments. `key` is one key, or one for each image."""
        images, labels = jnp.asarray(images), jnp.asarray(labels)
        if not jnp.issubdtype(images.dtype, jnp.floating) or (not is_traced(images) and _outside(images, 0, 1)):
            raise UserError("Attacks take float pixels in [0, 1], not standardised. Divide uint8 images by 255.")
        if labels.shape != images.shape[:1] or not jnp.issubdtype(labels.dtype, jnp.integer):
            raise UserError(
                f"labels must be one integer for each of {len(images)} images, not {labels.dtype} {labels.shape}."
            )
        eps = jnp.asarray(eps, images.dtype)
        if not is_traced(eps) and _outside(eps, 0, np.finfo(np.float32).max):
            raise UserError(f"eps must be finite and not negative, not {eps}.")
        try:
            eps = jnp.broadcast_to(eps, images.shape)
        except ValueError:
            raise UserError(
                f"eps of shape {eps.shape} is neither a number nor one a channel of {images.shape}."
            ) from None
        key = jax.random.key(0) if key is None else key
        key = key if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else jax.random.wrap_key_data(key)
        keys = key if key.ndim else keys_for(key, jnp.arange(len(images)))
        problem = cls(as_pytree(model), images, labels, eps, keys, Goal(targeted))
        if not is_traced(labels) and _outside(labels, 0, problem.classes - 1):
            raise UserError(f"labels must be from 0 to {problem.classes - 1}.")
        return problem

    @property
    def classes(self) -> int:
        """How many the model has."""
        return int(jax.eval_shape(predict, self.model, self.clean).shape[-1])

    def project(self, x: Array) -> Array:
        """The nearest point within ε of the clean image and within [0, 1]."""
        return jnp.clip(jnp.clip(x, self.clean - self.eps, self.clean + self.eps), 0, 1)

    def random_start(self) -> Array:
        """A uniform draw from the ball."""
        shape, dtype = self.clean.shape[1:], self.clean.dtype
        noise = jax.vmap(lambda key: jax.random.uniform(key, (math.prod(shape),), dtype, -1, 1))(self.keys)
        return self.project(self.clean + self.eps * noise.reshape(self.clean.shape))

    def reseeded(self, number: Array | int) -> "Problem":
        """The same problem with other random numbers."""
        return self._replace(keys=jax.vmap(jax.random.fold_in, (0, None))(self.keys, number))

    def reached(self, log_probs: Array) -> Array:
        """Whether each output is what the attack wants. NaN is not."""
        return ((log_probs.argmax(axis=1) == self.labels) == self.goal.targeted) & ~has_nan(log_probs)

    def untouched(self) -> Outcome:
        """The outcome before anything is tried."""
        nothing = jnp.zeros(len(self.labels), bool)
        return Outcome(self.clean, nothing, nothing)

    def visit(self, found: Outcome, x: Array, log_probs: Array, met_nan: Array | bool = False) -> Outcome:
        """Moves each image to `x`, unless it has succeeded already: an attack keeps its first success."""
        return merge(found, Outcome(x, self.reached(log_probs), has_nan(log_probs) | met_nan))


def merge(first: Outcome, second: Outcome) -> Outcome:
    """`first` where it succeeded, and `second` elsewhere."""
    met_nan = first.met_nan | (second.met_nan & ~first.succeeded)
    return Outcome(select(first.succeeded, first.images, second.images), first.succeeded | second.succeeded, met_nan)


def cross_entropy(log_probs: Array, problem: Problem) -> Array:
    """What an attack ascends: the cross-entropy of the label, or its negative when the label is a target."""
    return (-1 if problem.goal.targeted else 1) * losses.cross_entropy(log_probs, problem.labels)


class Probe(NamedTuple):
    """What one gradient evaluation gives. `direction` is the gradient's sign, and 0 where that is NaN."""

    value: Array
    direction: Array
    log_probs: Array
    met_nan: Array


def probe(model: LogProbFn, objective: Objective, x: Array, problem: Problem) -> Probe:
    """Each image's objective at `x`, and its gradient."""

    def total(x: Array) -> tuple[Array, tuple[Array, Array]]:
        log_probs = model(x)
        value = objective(log_probs, problem)
        return value.sum(), (value, log_probs)

    gradient, (value, log_probs) = jax.grad(total, has_aux=True)(x)
    return Probe(value, jnp.sign(jnp.nan_to_num(gradient)), log_probs, has_nan(gradient) | has_nan(log_probs))


def repeat(
    step: Callable[..., State], count: int, state: State, *shared: Any, done: Callable[[State], Array] | None = None
) -> State:
    """state = step(index, state, *shared), `count` times or until every image is `done`.

    Called directly, this is a Python loop over the jitted `step`, because on a CPU the gradient of most
    networks is many times slower inside a compiled loop. Under `jit` or `vmap` it is a compiled loop.
    """
    if is_traced((state, shared)) or is_traced(jnp.zeros(()) + 0):
        return lax.fori_loop(0, count, lambda index, state: step(index, state, *shared), state)
    for index in range(count):
        previous, state = state, step(index, state, *shared)
        if done and np.all(done(previous)):  # Asking about the last step but one keeps the device busy.
            break
    return state


def finished(outcome: Outcome) -> Array:
    """The images, unless an attack failed on some of them after meeting a NaN.

    Then it raises `NonFiniteGradient`; under `jit`, where it cannot, those images are all NaN.
    """
    spoiled = outcome.met_nan & ~outcome.succeeded
    if is_traced(spoiled):
        return select(spoiled, jnp.nan, outcome.images)
    if spoiled.any():
        rows = np.flatnonzero(spoiled)
        raise NonFiniteGradient(
            f"The model's output or gradient is NaN for {len(rows)} image(s), from row {rows[0]}. "
            "An attack that fails there is no sign of robustness."
        )
    return outcome.images


@jax.jit
def predict(model: LogProbFn, x: Array) -> Array:
    """`model(x)`, compiled, for a model that is a pytree."""
    return model(x)


def keys_for(key: Array, numbers: Array) -> Array:
    """One key for each of the images' `numbers`."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, numbers)


def as_pytree(model: LogProbFn) -> LogProbFn:
    """A function that can be an argument of a jitted one. The same function gives the same compiled code."""
    is_pytree = not jax.tree_util.all_leaves([model])
    has_only_arrays = all(isinstance(leaf, jax.Array | np.ndarray) for leaf in jax.tree.leaves(model))
    return model if is_pytree and has_only_arrays else jax.tree_util.Partial(model)


def select(rows: Array, chosen: Any, other: Array) -> Array:
    """`where`, with one condition for each row."""
    return jnp.where(rows.reshape(-1, *[1] * (other.ndim - 1)), chosen, other)


def has_nan(x: Array) -> Array:
    """For each row."""
    return jnp.isnan(x).reshape(len(x), -1).any(axis=1)


def is_traced(tree: Any) -> bool:
    """Whether any value in `tree` is abstract, as under `jit`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _outside(x: Array, low: Any, high: Any) -> bool:
    values = np.asarray(x)
    return not ((values >= low) & (values <= high)).all()
