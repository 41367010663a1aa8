"""The optimiser of a run: an Optax transformation, its schedule, and a state that a checkpoint can
hold.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from sr_jax.config import Config, parts
from sr_jax.models import Classifier
from sr_jax.models.classifier import class_layer_children
from sr_jax.models.layer_plan import CLASS_LAYER
from sr_jax.training import transformations
from sr_jax.types import Array, PyTree

_POOLED_INPUTS = 64
"""The inputs of AvgPool's dense layer on a ResNet.

That layer learns well at the learning rate of the others.
"""
_DECODER_RATE = 0.003
"""Adam's rate for the decoder.

Under SGD, the tiny weight of the decoder's loss would leave it almost untrained.
"""
_PRETRAINED_RATE = 0.1
"""A pretrained backbone's share of the learning rate.

The rate that suits a new head would undo what it has learned.
"""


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


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The learning rate of each step, counted from 0.

    Unlike Optax's schedules, two with equal settings are equal.
    """

    peak: float
    shape: Callable[[float, int, Sequence[int]], optax.Schedule] = steps
    total: int = 1
    drops: tuple[int, ...] = ()

    @classmethod
    def of(cls, train: Config, steps_per_epoch: int) -> "Schedule":
        """The schedule of a resolved config's `train` section."""
        found = parts.find(
            "train.schedule", train.schedule or ("steps" if train.recipe == "paper" else "linear")
        )
        shape = (
            (lambda peak, total, drops: found(peak, total))
            if parts.is_own(train.schedule)
            else found
        )
        drops = tuple(
            steps_per_epoch * max(1, math.floor(share * train.epochs + 0.5))
            for share in train.lr_drops
        )
        return cls(train.learning_rate, shape, train.epochs * steps_per_epoch, drops)

    def __call__(self, step: Array | int) -> Array:
        return jnp.asarray(self.shape(self.peak, self.total, self.drops)(step))


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """An Optax transformation that is made again for each step's learning rate.

    Attributes:
      make: (learning rate, **arguments) -> the transformation.
      class_rate: the class layer's updates are this many times larger.
      decoder_rate: if given, Adam trains the decoder at this multiple of the learning rate.
      layout: how the state is stored. See `transformations.to_stored`.
      backbone_rate: the backbone's updates are multiplied by this.

    Example:
      >>> optimizer, params = Optimizer(optax.sgd, Schedule(0.5)), {"w": jnp.ones(1)}
      >>> optimizer.update(params, {"w": jnp.ones(1)}, optimizer.init(params), step=0)[0]["w"].tolist()
      [0.5]
    """

    make: Callable[..., Any]
    schedule: Schedule
    arguments: Mapping[str, Any] = parts.NO_ARGUMENTS
    class_rate: float = 1.0
    decoder_rate: float | None = None
    layout: str | None = None
    backbone_rate: float = 1.0

    @classmethod
    def of(
        cls, train: Config, network: Classifier, image_shape: tuple[int, ...], steps_per_epoch: int
    ) -> "Optimizer":
        """The optimiser of a resolved config's `train` section."""
        name, arguments = train.optimizer, train.optimizer_args.to_dict()
        make, family = transformations.find(name), "sgd" if name == "sgd_muon" else name
        settings = (
            {"weight_decay": train.weight_decay} if transformations.takes_weight_decay(name) else {}
        )
        if name in transformations.BUILT_IN:
            settings |= {
                "momentum": train.momentum,
                "mask": None if train.recipe == "paper" else _outside_class_layer,
            }
        class_rate = train.class_rate or (
            1.0 if train.recipe == "paper" else _class_rate(network, image_shape, family)
        )
        decoder_rate = (
            _DECODER_RATE / train.learning_rate
            if train.reconstruction and family == "sgd"
            else None
        )
        return cls(
            # A partial equals only itself, so the user's function is traced for each run, and an
            # edit takes effect.
            functools.partial(make) if parts.is_own(name) else make,
            Schedule.of(train, steps_per_epoch),
            parts.hashable(settings | arguments),
            class_rate,
            decoder_rate,
            layout=None if arguments or decoder_rate else name,
            # Some other optimisers keep their own copy of the weights, which scaled updates would
            # put out of step.
            backbone_rate=_PRETRAINED_RATE
            if parts.is_timm(network.backbone) and name in transformations.BUILT_IN
            else 1,
        )

    def init(self, params: PyTree) -> dict[str, PyTree]:
        """The state before the first step.

        It is made with the peak rate, from which Rprop starts its step sizes.
        """
        transformation = self._transformation(jnp.asarray(self.schedule.peak, float), params)
        return transformations.to_stored(self.layout, transformation.init(params))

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
        after = transformations.to_stored(self.layout, state)
        return optax.apply_updates(params, updates), jax.tree.map(
            lambda new, old: new.astype(old.dtype), after, stored
        )

    def weights_to_score(self, params: PyTree, stored: dict[str, PyTree]) -> PyTree | None:
        """The optimiser's result, if that is not the `params` at which it takes gradients, as with
        an average.
        """
        return transformations.weights_to_score(self._restore(params, stored, 0)[1], params)

    def uses(self, state_class: type, params: PyTree) -> bool:
        """Whether any part of the transformation has a state of this class."""
        state = jax.eval_shape(
            lambda params: self._transformation(self.schedule(0), params).init(params), params
        )
        return bool(transformations.states_in(state, state_class))

    def _restore(
        self, params: PyTree, stored: dict[str, PyTree], step: Array | int
    ) -> tuple[optax.GradientTransformationExtraArgs, optax.OptState]:
        transformation = self._transformation(self.schedule(step), params)
        return transformation, transformations.from_stored(
            self.layout, stored, transformation.init(params), step
        )

    def _transformation(self, rate: Array, params: PyTree) -> optax.GradientTransformationExtraArgs:
        made = transformations.adapted(self.make(rate, **self.arguments), params)
        if self.decoder_rate:
            made = optax.partition(
                {"decoder": optax.adam(self.decoder_rate * rate), "rest": made}, _decoder_or_rest
            )
        if self.backbone_rate != 1:
            is_backbone = {part: part == "backbone" for part in params}
            made = optax.chain(made, optax.masked(optax.scale(self.backbone_rate), is_backbone))
        return optax.chain(made, optax.masked(optax.scale(self.class_rate), _in_class_layer))


def _in_class_layer(params: PyTree) -> PyTree:
    return jax.tree.map_with_path(
        lambda path, _: [key.key for key in path[:2]] == ["head", CLASS_LAYER], params
    )


def _outside_class_layer(params: PyTree) -> PyTree:
    return jax.tree.map(lambda is_inside: not is_inside, _in_class_layer(params))


def _decoder_or_rest(params: PyTree) -> PyTree:
    return {part: "decoder" if part == "decoder" else "rest" for part in params}


def _class_rate(network: Classifier, image_shape: tuple[int, ...], optimizer: str) -> float:
    """The default `train.class_rate` outside the paper's recipe.

    Each rule holds only for one optimiser.
    """
    routing = network.plan[-1].routing if network.plan else None
    if routing and optimizer == routing.quick.optimizer:
        children = class_layer_children(network, image_shape)
        return max(1.0, routing.quick.class_rate + routing.quick.class_rate_per_child * children)
    if network.head == "conv" and optimizer == "sgd":
        # A step moves a logit in proportion to the layer's inputs. With tens of thousands of them,
        # it overshoots.
        inputs = class_layer_children(network, image_shape) * network.pose_size
        return min(1.0, _POOLED_INPUTS / inputs)
    return 1.0
