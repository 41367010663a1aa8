"""The optimiser of a run: an Optax transformation, its schedule, and its state."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from sr_jax import parts
from sr_jax.learning import optimizer_state, wrappers
from sr_jax.learning.schedules import Schedule
from sr_jax.models.layer_plan import CLASS_LAYER
from sr_jax.types import Array, PyTree


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """An Optax transformation that is made again for each step's learning rate.

    Attributes:
      make: (learning rate, **arguments) -> the transformation.
      class_rate: the class layer's updates are this many times larger.
      decoder_rate: if given, Adam trains the decoder at this multiple of the learning rate.
      layout: how the state is stored. See `optimizer_state.to_stored`.
      backbone_rate: the backbone's updates are multiplied by this.

    Example:
      >>> optimizer, params = Optimizer(optax.sgd, Schedule(0.5)), {"w": jnp.ones(1)}
      >>> grads = {"w": jnp.ones(1)}
      >>> params, _ = optimizer.update(params, grads, optimizer.init(params), step=0)
      >>> params["w"].tolist()
      [0.5]
    """

    make: Callable[..., Any]
    schedule: Schedule
    arguments: Mapping[str, Any] = parts.NO_ARGUMENTS
    class_rate: float = 1.0
    decoder_rate: float | None = None
    layout: str | None = None
    backbone_rate: float = 1.0

    def init(self, params: PyTree) -> dict[str, PyTree]:
        """The state before the first step.

        It is made with the peak rate, from which Rprop starts its step sizes.
        """
        transformation = self._transformation(jnp.asarray(self.schedule.peak, float), params)
        return optimizer_state.to_stored(self.layout, transformation.init(params))

    def update(
        self,
        params: PyTree,
        grads: PyTree,
        stored: dict[str, PyTree],
        step: Array | int,
        **objective: Any,
    ) -> tuple[PyTree, dict[str, PyTree]]:
        """The parameters and the state after `step`.

        `objective` has Optax's extra arguments, such as `value`.
        """
        transformation, state = self._restore(params, stored, step)
        updates, state = transformation.update(grads, state, params, **objective)
        after = optimizer_state.to_stored(self.layout, state)
        # A compiled loop needs the same types in every step.
        after = jax.tree.map(lambda new, old: new.astype(old.dtype), after, stored)
        return optax.apply_updates(params, updates), after

    def weights_to_score(self, params: PyTree, stored: dict[str, PyTree]) -> PyTree | None:
        """The optimiser's result, if that is not the `params` at which it takes gradients.

        An optimiser that averages its weights has such a result.
        """
        _, state = self._restore(params, stored, 0)
        return wrappers.weights_to_score(state, params)

    def uses(self, state_class: type, params: PyTree) -> bool:
        """Whether any part of the transformation has a state of this class."""

        def first_state(params: PyTree) -> optax.OptState:
            return self._transformation(self.schedule(0), params).init(params)

        return bool(wrappers.states_in(jax.eval_shape(first_state, params), state_class))

    def _restore(
        self, params: PyTree, stored: dict[str, PyTree], step: Array | int
    ) -> tuple[optax.GradientTransformationExtraArgs, optax.OptState]:
        transformation = self._transformation(self.schedule(step), params)
        fresh = transformation.init(params)
        return transformation, optimizer_state.from_stored(self.layout, stored, fresh, step)

    def _transformation(self, rate: Array, params: PyTree) -> optax.GradientTransformationExtraArgs:
        made = wrappers.adapted(self.make(rate, **self.arguments), params)
        if self.decoder_rate:
            labels = {part: "decoder" if part == "decoder" else "rest" for part in params}
            made = optax.partition(
                {"decoder": optax.adam(self.decoder_rate * rate), "rest": made}, labels
            )
        if self.backbone_rate != 1:
            is_backbone = {part: part == "backbone" for part in params}
            made = optax.chain(made, optax.masked(optax.scale(self.backbone_rate), is_backbone))
        return optax.chain(made, optax.masked(optax.scale(self.class_rate), _in_class_layer))


def _in_class_layer(params: PyTree) -> PyTree:
    def is_inside(path: tuple[Any, ...], _: Array) -> bool:
        return [key.key for key in path[:2]] == ["head", CLASS_LAYER]

    return jax.tree.map_with_path(is_inside, params)


def outside_class_layer(params: PyTree) -> PyTree:
    """A mask for Optax, which is true for every array but those of the class layer."""
    return jax.tree.map(lambda is_inside: not is_inside, _in_class_layer(params))
