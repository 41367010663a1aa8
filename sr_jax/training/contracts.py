"""Refuses a part that breaks its contract, and a field that would have no effect.

Only shapes are traced.
"""

import contextlib
import dataclasses
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from sr_jax import config as configs
from sr_jax.config import Config, parts
from sr_jax.config.fields import FIELDS, POOLING_HEADS
from sr_jax.data import DataInfo
from sr_jax.errors import UserError
from sr_jax.models.classifier import Classifier, class_layer_children, variable_shapes
from sr_jax.routing import Routing, conformance
from sr_jax.routing.base import LOSSES
from sr_jax.runs.resolve import network_of
from sr_jax.runtime import console
from sr_jax.training import fine_tuning, freezing, transformations
from sr_jax.training.optimizer import Optimizer, Schedule, steps
from sr_jax.training.step import Task, on_one_device
from sr_jax.types import Capsules, PyTree

_BATCH = 7
"""Other axes rarely have this size, so a part that confuses its axes is noticed."""


def checked_task(config: Config, info: DataInfo, is_new: bool = True) -> Task:
    """The task of a resolved config, or a `UserError` that names the field at fault.

    Fields without effect are refused only if the run `is_new`, so that existing runs can always
    resume.
    """
    model, train, network = config.model, config.train, network_of(config, info)
    if parts.is_own(model.backbone) or model.backbone == "one_conv":
        with _blaming("model.backbone", model.backbone):
            rule = f"for images {[_BATCH, *info.shape]} it must give a map [B, H, W, C]"
            _check_both_modes(network, "features", info.shape, (_BATCH, "H", "W", "C"), rule)
    if own := parts.own_parts(config, ("model.head", "model.layers")):
        with (
            _blaming(" or ".join(own), " or ".join(dict.fromkeys(own.values()))),
            nn.intercept_methods(_check_routing),
        ):
            _check_both_modes(
                network,
                "log_scores",
                info.shape,
                (_BATCH, network.classes),
                "it must score each class",
            )
            _check_sharing(network, info.shape)
    params = variable_shapes(network, info.shape)["params"]
    if train.freeze:
        freezing.require_parts(params, train.freeze)
    task = Task.of(config, info)
    if is_new:
        _refuse_idle_fields(config, task.optimizer.schedule)
        holds_out = (
            config.data.validation_fraction
            or "validation" in info.examples
            or train.select_on != "validation"
        )
        if train.select_by == "balanced_accuracy" and not (holds_out or train.class_weights):
            raise UserError(
                "train.select_by would have no effect: it needs data.validation_fraction above 0."
            )
        if train.init_from:
            fine_tuning.require_source(train.init_from)
    if parts.is_own(train.loss):
        with _blaming("train.loss", train.loss):
            scores, labels = (
                _zeros(_BATCH, network.classes),
                jax.ShapeDtypeStruct((_BATCH,), jnp.int32),
            )
            found = jax.eval_shape(task.loss, scores, labels, 0.0)
            _require_floats(
                found,
                (_BATCH,),
                f"for log_scores {list(scores.shape)} it must give one loss an image",
            )
    if parts.is_own(train.schedule):
        with _blaming("train.schedule", train.schedule):
            found = jax.eval_shape(lambda step: 1.0 * task.optimizer.schedule(step), jnp.int32(0))
            _require_floats(found, (), "its schedule must give one number for a step")
    if train.optimizer not in transformations.BUILT_IN or train.optimizer_args:
        with _blaming("train.optimizer", train.optimizer):
            if is_new:
                _refuse_misused_optimizer(task.optimizer, freezing.without(params, task.frozen))
            _check_optimizer(dataclasses.replace(task, adversary=None))
    return task


def _refuse_idle_fields(config: Config, schedule: Schedule) -> None:
    """Refuses training fields without effect, except for values that came from a built-in config."""
    model, train, own_backbone = config.model, config.train, parts.is_own(config.model.backbone)
    by_arguments = (
        f"train.optimizer={train.optimizer} takes such settings from train.optimizer_args"
    )
    reasons = {
        "model.dtype": own_backbone
        and (model.head in POOLING_HEADS or not model.depth)
        and "it does not reach your backbone",
        "train.lr_drops": schedule.shape is not steps and "it needs train.schedule=steps",
        "train.momentum": (
            train.optimizer not in transformations.BUILT_IN or "momentum" in train.optimizer_args
        )
        and by_arguments,
        "train.weight_decay": (
            "weight_decay" in train.optimizer_args
            or (train.weight_decay and not transformations.takes_weight_decay(train.optimizer))
        )
        and by_arguments,
    }
    for name, reason in reasons.items():
        if reason and _is_users_value(config, name):
            raise UserError(f"{name} would have no effect: {reason}.")
    if train.freeze and not (train.init_from or parts.is_timm(model.backbone)):
        raise UserError(
            "train.freeze would keep random weights. Give train.init_from, a run to take them "
            "from, or a pretrained backbone such as model.backbone=timm:resnet18.a1_in1k."
        )
    # A study may share it between backbones.
    if own_backbone and model.channels != FIELDS["model.channels"].default:
        console.warn(
            "model.channels has no effect, since your backbone takes only model.backbone_args."
        )
    _warn_of_fields_that_no_layer_takes(config)


def _warn_of_fields_that_no_layer_takes(config: Config) -> None:
    """They are not refused, because a study may share them between networks."""
    layers = config.model.layers
    takers = {
        "model.capsules": ("capsules", layers[:-1]),
        "model.pose_size": ("pose_size", layers),
        "model.iterations": ("iterations", layers[1:]),
        "model.first_stride": ("stride", layers[1:-1][:1]),
    }
    for name, (key, some) in takers.items():
        if layers and all(key in layer for layer in some) and _is_users_value(config, name):
            console.warn(
                f"{name} has no effect, since no layer takes it. Set `{key}` in model.layers "
                "instead."
            )


def _is_users_value(config: Config, name: str) -> bool:
    """Whether a field has neither its default nor the value of a built-in config for the same data."""
    built_in = map(configs.load, configs.shipped_folder("configs").glob("*.py"))
    return config[name] != FIELDS[name].default and not any(
        (other.data.name, other[name]) == (config.data.name, config[name]) for other in built_in
    )


def _refuse_misused_optimizer(optimizer: Optimizer, params: PyTree) -> None:
    _require(
        not optimizer.uses(optax.contrib.DifferentiallyPrivateAggregateState, params),
        "dpsgd and differentially_private_aggregate need each image's own gradient, and they "
        "would get the batch's.",
    )
    # If the first state depends on the weights' values, it holds a copy of them.
    if optimizer.class_rate != 1:
        init = jax.jit(
            lambda value: optimizer.init(
                jax.tree.map(lambda x: jnp.full(x.shape, value, x.dtype), params)
            )
        )
        _require(
            jax.tree.all(jax.tree.map(np.array_equal, init(1), init(2))),
            "it keeps its own copy of the weights, which train.class_rate would put out of step. "
            "Leave that at 1.",
        )


@contextlib.contextmanager
def _blaming(field: str, name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # The user's code may raise anything.
        module = name.partition(":")[0]
        own = [
            (f, line)
            for f, line in traceback.walk_tb(error.__traceback__)
            if f.f_globals.get("__name__") == module
        ]
        where = f" ({own[-1][0].f_code.co_filename}, line {own[-1][1]})" if own else ""
        cause = str(error).strip().partition("\n")[0]
        cause = cause if isinstance(error, AssertionError) else f"{type(error).__name__}: {cause}"
        raise UserError(f"{field}={name} cannot be used{where}: {cause}") from error


def _zeros(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _describe(value: Any) -> str:
    return (
        f"{value.dtype} {list(value.shape)}"
        if hasattr(value, "shape")
        else f"a {type(value).__name__}"
    )


def _require(holds: Any, rule: str) -> None:
    if not holds:
        raise AssertionError(rule)


def _require_floats(found: Any, shape: tuple[int | str, ...], rule: str) -> None:
    """A name in `shape` stands for any size above 0."""
    fits = (
        hasattr(found, "shape")
        and jnp.issubdtype(found.dtype, jnp.floating)
        and found.ndim == len(shape)
    )
    fits = fits and all(
        n > 0 if isinstance(size, str) else n == size
        for n, size in zip(found.shape, shape, strict=True)
    )
    _require(
        fits, f"{rule}, floats [{', '.join(map(str, shape))}], and it gave {_describe(found)}."
    )


def _check_both_modes(
    network: Classifier,
    method: str,
    image_shape: tuple[int, ...],
    shape: tuple[int | str, ...],
    rule: str,
) -> None:
    """Traces a method of the network for inference and for training.

    Both must give floats of `shape`.
    """
    images, key = _zeros(_BATCH, *image_shape), jax.random.key(0)
    found, variables = jax.eval_shape(
        lambda x: network.init_with_output(key, x, method=method), images
    )
    _require_floats(found, shape, rule)
    other = sorted(set(variables) - {"params", "batch_stats", LOSSES})
    _require(not other, f"it may keep params and batch_stats, but it also has {', '.join(other)}.")
    try:
        jax.eval_shape(
            lambda *inputs: network.apply(*inputs, False, method=method), variables, images
        )
    except (flax.errors.InvalidRngError, flax.errors.ModifyScopeVariableError) as error:
        raise AssertionError(
            "with train=False it must draw no random numbers and change no statistics."
        ) from error
    options: dict[str, Any] = {
        "method": method,
        "mutable": ["batch_stats", LOSSES],
        "rngs": {"dropout": key},
    }
    training, _ = jax.eval_shape(
        lambda *inputs: network.apply(*inputs, True, **options), variables, images
    )
    _require_floats(training, found.shape, "with train=True it must give the same shape")


def _check_sharing(network: Classifier, image_shape: tuple[int, ...]) -> None:
    """A subclass of a built-in routing inherits `can_share`, even if it makes its weights in
    another way.
    """
    if network.layers and network.plan[-1].shared:
        both = (
            network,
            network.clone(layers=[*network.layers[:-1], {**network.layers[-1], "shared": False}]),
        )
        if class_layer_children(both[0], image_shape) < class_layer_children(both[1], image_shape):
            shared, unshared = (variable_shapes(one, image_shape)["params"] for one in both)
            _require(
                shared != unshared,
                "to share its weights, it must take them from `self.child_param`.",
            )


def _check_routing(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    found, layer = method(*args, **kwargs), context.module
    if isinstance(layer, Routing) and context.method_name in ("__call__", "log_activation"):
        conformance.require_train_is_passed_on(type(layer))
        children = args[0] if args else kwargs["children"]
        parents, given = (
            (children.pose.shape[0], layer.parents),
            f"for poses {list(children.pose.shape)} it must give",
        )
        if context.method_name == "log_activation":
            _require_floats(found, parents, f"{given} log_activation [B, M]")
        else:
            _require(
                isinstance(found, Capsules), f"{given} Capsules, and it gave {_describe(found)}."
            )
            _require_floats(found.activation, parents, f"{given} activations [B, M]")
            if not layer.is_class_layer:
                _require_floats(
                    found.pose, (*parents, layer.pose_size), f"{given} poses [B, M, pose_size]"
                )
    return found


def _check_optimizer(task: Task) -> None:
    inputs = task.input_shapes(_BATCH)
    after = jax.eval_shape(on_one_device(task.step, jax.local_devices()[0]), *inputs)[0]
    jax.eval_shape(task.weights_to_score, inputs[0])
    for before, found in zip(
        *(jax.tree.leaves(state) for state in (inputs[0], after)), strict=True
    ):
        _require(
            found.shape == before.shape,
            f"an update must keep shapes, and {list(before.shape)} became {list(found.shape)}.",
        )
