"""What all attacks share: their problem, the losses that they raise, and the loop of steps."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from sr_jax.attacks import checks, norms
from sr_jax.attacks.tracing import (
    compiled,
    is_traced,
    is_trained_model,
    predict,
    with_present_weights,
)
from sr_jax.errors import NonFiniteGradient, UserError
from sr_jax.numerics import widen
from sr_jax.runtime import console
from sr_jax.types import Array, LogProbFn

State = TypeVar("State")
Objective = Callable[[Array, "Problem"], Array]
"""(scores [B, classes], the problem) -> the value [B] that an attack raises."""

# An ε a little larger than black to white is allowed, as a way to ask for no bound.
_MOST_DIAMETERS = 1.5


def log_odds(scores: Array, problem: "Problem") -> Array:
    """log Σ_{j≠y} exp z[j] − z[y], or its negative when y is a target.

    Attacks raise this for the cross-entropy.

    The cross-entropy is the softplus of this value, so both rank points alike and their gradients
    have one direction. But the gradient of the cross-entropy underflows to 0 where the model is
    confident, and this one does not.
    """
    own, others = _own_and_others(scores, problem.labels)
    return problem.goal.sign * (jax.nn.logsumexp(others, axis=1) - own)


def margin(scores: Array, problem: "Problem") -> Array:
    """z[y] − the largest other z, or its negative when y is a target.

    It is below 0 once the attack has succeeded.
    """
    own, others = _own_and_others(scores, problem.labels)
    return problem.goal.sign * (own - others.max(axis=1))


def gap(scores: Array, problem: "Problem", rivals: Array) -> Array:
    """z[rival] − z[y], or its negative when y is a target."""
    own = jnp.take_along_axis(scores, problem.labels[:, None], axis=1)[:, 0]
    rival = jnp.take_along_axis(scores, rivals[:, None], axis=1)[:, 0]
    return problem.goal.sign * (rival - own)


def _own_and_others(scores: Array, labels: Array) -> tuple[Array, Array]:
    is_label = labels[:, None] == jnp.arange(scores.shape[1])[None]
    return jnp.where(is_label, scores, 0).sum(axis=1), jnp.where(is_label, -jnp.inf, scores)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Goal:
    """The part of a problem that is fixed in the compiled program.

    Attributes:
      targeted: whether the labels are the classes to reach.
      norm: how a perturbation is measured.
      loss: what FGSM, BIM and PGD raise.
    """

    targeted: bool
    norm: norms.Norm
    loss: Objective = log_odds

    @property
    def sign(self) -> int:
        """−1 for a targeted attack, which lowers what an untargeted one raises."""
        return -1 if self.targeted else 1


class Outcome(NamedTuple):
    """An attack's images, which of them reached the goal, and for which of them it met a NaN."""

    images: Array
    succeeded: Array
    met_nan: Array


class Problem(NamedTuple):
    """One batch to attack. It is a pytree, so another ε or other weights compile nothing.

    Attributes:
      model: judges success. It is a pytree.
      clean: float [B, H, W, C].
      labels: [B], the true classes or the targets.
      eps: broadcast to the shape of the images.
      keys: [B]. Each image has its own, so that its result does not depend on its batch.
      surrogate: a pytree whose gradients PGD follows in place of the model's.
    """

    model: LogProbFn
    clean: Array
    labels: Array
    eps: Array
    keys: Array
    goal: Goal
    surrogate: LogProbFn | None = None

    @classmethod
    def of(
        cls,
        model: LogProbFn,
        images: Any,
        labels: Any,
        eps: Any,
        targeted: bool = False,
        key: Array | None = None,
        norm: str = "linf",
    ) -> "Problem":
        """Checks and converts the arguments that every attack takes."""
        images = jnp.asarray(images)
        goal = Goal(bool(targeted), norms.named(norm))
        labels = jnp.asarray(labels) if is_traced(labels) else np.asarray(labels)
        checks.check_images(images, model)
        checks.check_eps(eps, goal.norm, images.shape, _MOST_DIAMETERS)
        images = widen(images)  # In half precision, rounding would move a pixel by more than ε.
        keys = _one_key_each(key, len(images))
        present = with_present_weights(model, images)
        checks.check_labels(labels, len(images), checks.count_classes(present, images))
        # A trained model is in inference mode, and returns log-probabilities.
        if not is_trained_model(model):
            images = jnp.where(checks.check_behaviour(model, present, images), images, jnp.nan)
        eps = jnp.broadcast_to(jnp.asarray(eps, images.dtype), images.shape)
        return cls(present, images, jnp.asarray(labels, jnp.int32), eps, keys, goal)

    @property
    def classes(self) -> int:
        """The number of the model's classes."""
        return checks.count_classes(self.model, self.clean)

    def project(self, x: Array) -> Array:
        """The nearest point to `x` that is within ε of the clean image and within [0, 1]."""
        return self.goal.norm.project(x, self.clean, self.eps)

    def random_start(self) -> Array:
        """A uniform draw from the ball."""
        return self.goal.norm.random_start(self.keys, self.clean, self.eps)

    def reseeded(self, number: Array | int) -> "Problem":
        """The same problem with other random numbers."""
        return self._replace(keys=jax.vmap(jax.random.fold_in, (0, None))(self.keys, number))

    def rivals(self, rank: int) -> Array:
        """For each clean image, the likeliest class other than its label.

        With rank 1 the next likeliest, and so on.
        """
        return _ranked(predict(self.model, self.clean), self.labels, rank)

    def reached(self, scores: Array) -> Array:
        """Whether each row of scores is what the attack wants. A row with a NaN never is."""
        return ((scores.argmax(axis=1) == self.labels) == self.goal.targeted) & ~has_nan(scores)

    def untouched(self) -> Outcome:
        """The outcome before anything is tried."""
        nothing = jnp.zeros(len(self.labels), bool)
        return Outcome(self.clean, nothing, nothing)

    def visit(
        self, found: Outcome, x: Array, scores: Array, met_nan: Array | bool = False
    ) -> Outcome:
        """Moves each image to `x`, unless it has succeeded already.

        So an attack keeps its first success.
        """
        return merge(found, Outcome(x, self.reached(scores), has_nan(scores) | met_nan))


def _one_key_each(key: Array | None, count: int) -> Array:
    if key is None:
        key = jax.random.key(0)
    if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):  # It is from `jax.random.PRNGKey`.
        key = jax.random.wrap_key_data(key)
    if key.shape not in ((), (count,)):
        raise UserError(f"key must be one key, or one for each of {count} images, not {key.shape}.")
    return key if key.ndim else keys_for(key, jnp.arange(count))


@jax.jit
def _ranked(scores: Array, labels: Array, rank: Array | int) -> Array:
    is_label = labels[:, None] == jnp.arange(scores.shape[1])[None]
    return jnp.lexsort((-scores, is_label), axis=1)[:, rank]


class Probe(NamedTuple):
    """What one evaluation of the gradient gives.

    `direction` is the norm's step of length 1. A NaN becomes 0.
    """

    value: Array
    gradient: Array
    direction: Array
    scores: Array
    met_nan: Array

    @property
    def is_flat(self) -> Array:
        """bool [B]: whether the gradient is exactly 0, and not because it was NaN."""
        is_zero = self.gradient == 0
        return is_zero.reshape(len(is_zero), -1).all(axis=1) & ~self.met_nan


def probe(model: LogProbFn, objective: Objective, x: Array, problem: Problem) -> Probe:
    """Each image's objective at `x`, and its gradient."""

    def total(x: Array) -> tuple[Array, tuple[Array, Array]]:
        scores = widen(model(x))
        value = objective(scores, problem)
        return value.sum(), (value, scores)

    gradient, (value, scores) = jax.grad(total, has_aux=True)(x)
    met_nan = has_nan(gradient) | has_nan(scores)
    direction = problem.goal.norm.direction(gradient)
    return Probe(value, jnp.nan_to_num(gradient), direction, scores, met_nan)


class Search(NamedTuple):
    """One run of an attack, such as one restart or one target.

    Its state is a named tuple of arrays with one row for each image. The field `found` holds the
    `Outcome` so far.

    Attributes:
      start: problem -> state.
      step: (index, state, problem) -> state. It is compiled.
      steps: their number. An image needs no more steps after its first success.
    """

    start: Callable[[Problem], Any]
    step: Callable[[Any, Any, Problem], Any]
    steps: int


def solve(problem: Problem, searches: Iterable[Search], follows_gradient: bool = True) -> Array:
    """Runs the searches in turn until every image has a success. Returns the `finished` images."""
    found = problem.untouched()
    for search in searches:
        state = search.start(problem)
        state = state._replace(found=merge(found, state.found))
        state = repeat(
            search.step, search.steps, state, problem, done=lambda state: state.found.succeeded
        )
        found = state.found
    images = finished(found)
    failed = ~found.succeeded
    # The check costs a gradient, so it is made only where there is a failure to explain.
    if follows_gradient and not is_traced((images, failed)) and np.any(failed):
        require_gradient(failed & has_no_gradient(problem, images))
    return images


def require_gradient(is_stuck: Array) -> None:
    """Refuses to count a failure as robustness, where the gradient was 0.

    `is_stuck` is bool [B], and marks those images. A few may lie where a sound model is flat, and
    for those it warns.
    """
    if is_traced(is_stuck):
        return
    count = int(np.sum(is_stuck))
    total = len(is_stuck)
    cause = (
        f"gradient is exactly 0 for {count} of {total} images, so the attack could not move them."
    )
    if 2 * count > total:
        raise UserError(
            f"The model's {cause} That does not show that the model is robust. Look for a layer "
            "that blocks gradients, such as a rounding, or use `square` or `transfer`, which "
            "need none of this model."
        )
    if count:
        console.warn(f"the model's {cause}")


@compiled
def has_no_gradient(problem: Problem, x: Array) -> Array:
    """bool [B]: whether the gradient that attacks follow is exactly 0 at `x`."""
    model = problem.model if problem.surrogate is None else problem.surrogate
    return probe(model, problem.goal.loss, x, problem).is_flat


def repeat(
    step: Callable[..., State],
    count: int,
    state: State,
    *shared: Any,
    done: Callable[[State], Array] | None = None,
) -> State:
    """Repeats state = step(index, state, *shared), `count` times or until every image is `done`.

    This is a Python loop, because on a CPU the gradient of most networks is many times slower
    inside a compiled loop. Under `jit` or `vmap` it is a compiled loop.
    """
    is_under_jit = is_traced(jnp.zeros(()) + 0)  # There, even a sum of constants is traced.
    if is_under_jit or is_traced((state, shared)):
        return jax.lax.fori_loop(0, count, lambda index, state: step(index, state, *shared), state)
    for index in range(count):
        previous = state
        state = step(index, state, *shared)
        # The previous step is checked, so that the device stays busy.
        if done and np.all(done(previous)):
            break
    return state


def finished(outcome: Outcome) -> Array:
    """The images. Raises `NonFiniteGradient` if the attack failed on one after it met a NaN."""
    spoiled = outcome.met_nan & ~outcome.succeeded
    if is_traced(spoiled):
        return select(spoiled, jnp.nan, outcome.images)
    rows = np.flatnonzero(spoiled)
    if len(rows):
        raise NonFiniteGradient(
            f"The model's output or gradient is NaN for {len(rows)} image(s), the first in row "
            f"{rows[0]}. The attack failed there, but that does not show that the model is robust."
        )
    return outcome.images


def merge(first: Outcome, second: Outcome) -> Outcome:
    """`first` where it succeeded, and `second` elsewhere."""
    met_nan = first.met_nan | (second.met_nan & ~first.succeeded)
    return Outcome(
        select(first.succeeded, first.images, second.images),
        first.succeeded | second.succeeded,
        met_nan,
    )


def keys_for(key: Array, numbers: Array) -> Array:
    """One key for each of the images' `numbers`."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, numbers)


def select(rows: Array, chosen: Any, other: Array) -> Array:
    """`jnp.where`, with one condition for each row."""
    return jnp.where(norms.per_image(rows, other), chosen, other)


def has_nan(x: Array) -> Array:
    """Whether each row has a NaN."""
    return jnp.isnan(x).reshape(len(x), -1).any(axis=1)
