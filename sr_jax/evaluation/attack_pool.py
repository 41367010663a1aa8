"""Attacks many images on all devices.

Every few steps, the images that are left are packed into full batches again. So an image that has
fooled the model costs no more work, and only two sizes of batch are ever compiled.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sr_jax.attacks import checks
from sr_jax.attacks.core import Goal, Outcome, Problem, Search, keys_for
from sr_jax.attacks.norms import Norm
from sr_jax.attacks.surrogate_attacks import checked_surrogate
from sr_jax.attacks.tracing import predict, with_present_weights
from sr_jax.data.disk_images import DiskImages, select
from sr_jax.kernels import platforms
from sr_jax.numerics import to_unit, widen
from sr_jax.runtime.batches import in_batches
from sr_jax.runtime.devices import Devices
from sr_jax.types import Array, LogProbFn, PyTree

_BATCHES_AT_ONCE = 16
"""This does not depend on the number of devices, so that they change no result."""


class Pending(NamedTuple):
    """A search under way.

    Attributes:
      numbers: the images that it has left.
      step: the number of steps that it has taken.
      state: the arrays of its state.
    """

    numbers: np.ndarray
    step: int
    state: list[np.ndarray]

    def as_arrays(self, prefix: str) -> dict[str, np.ndarray]:
        """The arrays to store."""
        state = {f"{prefix}state{index:02}": array for index, array in enumerate(self.state)}
        return {f"{prefix}numbers": self.numbers, f"{prefix}step": np.array(self.step), **state}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], prefix: str) -> "Pending | None":
        """What `as_arrays` stored, or None."""
        if f"{prefix}step" not in arrays:
            return None
        state = [arrays[key] for key in sorted(arrays) if key.startswith(f"{prefix}state")]
        return cls(arrays[f"{prefix}numbers"], int(arrays[f"{prefix}step"]), state)

    def is_part_of(self, numbers: np.ndarray, shapes: Sequence[Any]) -> bool:
        """Whether this belongs to a search on the images `numbers`.

        `shapes` are those of that search's state for one batch.
        """
        if not np.isin(self.numbers, numbers).all():
            return False
        expected = [(len(self.numbers), *leaf.shape[1:]) for leaf in shapes]
        return [array.shape for array in self.state] == expected


class Pool:
    """A model with its present weights, and the images to attack it with.

    The model and the labels are checked.

    Attributes:
      images: uint8, or float in [0, 1].
      labels: int32 [N].
      classes: the number of the model's classes.
      correct: bool [N], whether each clean image is classified correctly. An output with a NaN is
          not.
      size, small: the two sizes of batch.
    """

    def __init__(self, model: LogProbFn, images: Any, labels: Any, devices: Devices = None) -> None:
        if not isinstance(images, DiskImages):
            images = np.asarray(images if images.dtype == np.uint8 else widen(images))
        self.images = images
        self.devices = devices
        batch = getattr(model, "batch_size", None) or platforms.tuning().inference_batch
        self.size = max(1, batch // 2)
        self.small = max(1, batch // 8)

        first_rows = np.arange(self.size) % len(images)  # A small set is repeated to fill a batch.
        first = jnp.asarray(to_unit(self.images[first_rows]))
        self._batches = first, first[: self.small]
        self.model = with_present_weights(model, *self._batches)
        self.classes = checks.count_classes(self.model, first)
        labels = _as_integers(np.asarray(labels))
        checks.check_labels(labels, len(images), self.classes)
        checks.check_behaviour(model, self.model, first)
        self.labels = labels.astype(np.int32)

        scores = self._scores(self.images)
        self.correct = (scores.argmax(axis=1) == self.labels) & ~np.isnan(scores).any(axis=1)

    def surrogate(self, function: LogProbFn) -> LogProbFn:
        """A second model of these images, checked and with its present weights."""
        return checked_surrogate(function, self.classes, *self._batches)

    def problem(
        self, norm: Norm, eps: float, key: Array, surrogate: LogProbFn | None = None
    ) -> Problem:
        """What all batches of an attack share.

        `apply` fills in each batch's images, labels and keys.
        """
        nothing = jnp.zeros(0)
        return Problem(
            model=self.model,
            clean=nothing,
            labels=nothing,
            eps=jnp.asarray(eps),
            keys=key,
            goal=Goal(targeted=False, norm=norm),
            surrogate=surrogate,
        )

    def fools_in_8_bits(self, numbers: np.ndarray, adversarial: np.ndarray) -> np.ndarray:
        """Whether each adversarial image is still misclassified when rounded to 256 levels."""
        rounded = (np.rint(adversarial * 255) / 255).astype(adversarial.dtype)
        return np.asarray(self._scores(rounded).argmax(axis=1) != self.labels[numbers])

    def apply(
        self,
        function: Callable[..., PyTree],
        shared: Problem,
        numbers: np.ndarray,
        rows: Sequence[np.ndarray] = (),
        on_rows: Callable[[int], object] = lambda rows: None,
    ) -> PyTree:
        """Calls `function(problem, *rows)` in batches, for the images with these `numbers`."""

        def on_batch(
            shared: Problem, images: Array, labels: Array, numbers: Array, *rows: Array
        ) -> PyTree:
            return function(_for_batch(shared, images, labels, numbers), *rows)

        images = select(self.images, numbers)
        arrays = [images, self.labels[numbers], numbers.astype(np.int32), *rows]
        return in_batches(on_batch, shared, arrays, self.size, self.devices, on_rows, self.small)

    def search(
        self,
        search: Search,
        shared: Problem,
        numbers: np.ndarray,
        pending: Pending | None = None,
        on_steps: Callable[[int], object] = lambda steps: None,
    ) -> Iterator[tuple[np.ndarray, Outcome, Pending]]:
        """Runs a search on these images, and goes on from `pending` if that is a part of it.

        Every few steps it yields the images that it has finished, their outcome, and what is still
        pending. `on_steps` is told of the steps that are taken or skipped, which add up to
        `search.steps` for each image.
        """
        zeros = jnp.zeros(self.small, jnp.int32)
        _, small_batch = self._batches
        example = _for_batch(shared, small_batch, labels=zeros, numbers=zeros)
        shapes, structure = jax.tree.flatten(jax.eval_shape(search.start, example))
        if pending is not None and pending.is_part_of(numbers, shapes):
            numbers = np.setdiff1d(numbers, pending.numbers)
            on_steps(pending.step * len(pending.numbers))
            yield from self._finish(search, shared, structure, pending, on_steps)

        at_once = _BATCHES_AT_ONCE * self.size
        for start in range(0, len(numbers), at_once):
            chunk = numbers[start : start + at_once]
            state = self.apply(search.start, shared, chunk)
            started = Pending(chunk, step=0, state=jax.tree.leaves(state))
            yield from self._finish(search, shared, structure, started, on_steps)

    def _finish(
        self,
        search: Search,
        shared: Problem,
        structure: Any,
        pending: Pending,
        on_steps: Callable[[int], object],
    ) -> Iterator[tuple[np.ndarray, Outcome, Pending]]:
        """Takes the remaining steps in stretches, and drops the finished images after each."""
        longest_stretch = max(10, search.steps // 50)
        while len(pending.numbers):
            # Most successes come early, so the first stretches are short.
            stretch = min(max(pending.step, 2), longest_stretch)
            stop = min(pending.step + stretch, search.steps)
            advance = functools.partial(_advance, search, structure, range(pending.step, stop))
            state = self.apply(advance, shared, pending.numbers, pending.state)

            is_done = state.found.succeeded | (stop == search.steps)
            taken = (stop - pending.step) * len(is_done)
            skipped = (search.steps - stop) * int(is_done.sum())
            on_steps(taken + skipped)

            done = pending.numbers[is_done]
            outcome = Outcome(*(array[is_done] for array in state.found))
            remaining_state = [array[~is_done] for array in jax.tree.leaves(state)]
            pending = Pending(pending.numbers[~is_done], stop, remaining_state)
            yield done, outcome, pending

    def _scores(self, images: np.ndarray) -> np.ndarray:
        scores = in_batches(
            predict, self.model, [images], self.size, self.devices, small=self.small
        )
        return np.asarray(scores)


def _as_integers(labels: np.ndarray) -> np.ndarray:
    """Converts labels that are whole floats or booleans, as those from a table often are."""
    if labels.dtype.kind not in "bf":
        return labels
    are_whole = np.isfinite(labels).all() and np.array_equal(labels, np.rint(labels))
    return labels.astype(np.int64) if are_whole else labels


def _advance(
    search: Search, structure: Any, steps: range, problem: Problem, *arrays: Array
) -> PyTree:
    state = jax.tree.unflatten(structure, arrays)
    for index in steps:
        state = search.step(index, state, problem)
    return state


def _for_batch(shared: Problem, images: Array, labels: Array, numbers: Array) -> Problem:
    eps, keys = _eps_and_keys(shared.eps, shared.keys, images, numbers)
    return shared._replace(clean=images, labels=labels, eps=eps, keys=keys)


@jax.jit
def _eps_and_keys(eps: Array, key: Array, images: Array, numbers: Array) -> tuple[Array, Array]:
    return jnp.full_like(images, eps), keys_for(key, numbers)
