"""Refuses a part of the user's own that breaks its contract, by tracing it on shapes."""

import contextlib
import dataclasses
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from sr_jax import parts
from sr_jax.config import Config
from sr_jax.config.own_parts import own_parts
from sr_jax.errors import UserError
from sr_jax.learning import Optimizer, Task, freezing, transformations
from sr_jax.models.classifier import Classifier, class_layer_children, variable_shapes
from sr_jax.routing import Routing, conformance
from sr_jax.routing.base import LOSSES
from sr_jax.runtime import phrases
from sr_jax.runtime.devices import on_one_device
from sr_jax.types import Capsules, PyTree

_BATCH = 7
"""Other axes rarely have this size, so a part that confuses its axes is noticed."""
HEAD_FIELDS = ("model.head", "model.layers")


def check_network(config: Config, network: Classifier, image_shape: tuple[int, ...]) -> None:
    """Checks the backbone, the head and the routings."""
    backbone = config.model.backbone
    if parts.is_own(backbone) or backbone == "one_conv":  # That one takes the user's arguments.
        with blaming({"model.backbone": backbone}):
            rule = f"for images {[_BATCH, *image_shape]} it must give a map [B, H, W, C]"
            _check_both_modes(network, "features", image_shape, (_BATCH, "H", "W", "C"), rule)
    of_head = own_parts(config, HEAD_FIELDS)
    if of_head:
        with blaming(of_head), nn.intercept_methods(_check_routing):
            _check_both_modes(
                network,
                "log_scores",
                image_shape,
                (_BATCH, network.classes),
                "it must score each class",
            )
            _check_sharing(network, image_shape)


def check_training_parts(config: Config, task: Task, is_new: bool) -> None:
    """Checks the loss, the schedule and the optimiser."""
    train = config.train
    if parts.is_own(train.loss):
        with blaming({"train.loss": train.loss}):
            scores = jax.ShapeDtypeStruct((_BATCH, task.network.classes), jnp.float32)
            labels = jax.ShapeDtypeStruct((_BATCH,), jnp.int32)
            found = jax.eval_shape(task.loss, scores, labels, 0.0)
            _require_floats(
                found,
                (_BATCH,),
                f"for log_scores {list(scores.shape)} it must give one loss an image",
            )
    if parts.is_own(train.schedule):
        with blaming({"train.schedule": train.schedule}):
            found = jax.eval_shape(lambda step: 1.0 * task.optimizer.schedule(step), jnp.int32(0))
            _require_floats(found, (), "its schedule must give one number for a step")
    if train.optimizer not in transformations.BUILT_IN or train.optimizer_args:
        with blaming({"train.optimizer": train.optimizer}):
            if is_new:
                params = variable_shapes(task.network, task.image_shape)["params"]
                _refuse_misused_optimizer(task.optimizer, freezing.without(params, task.frozen))
            _check_optimizer(dataclasses.replace(task, adversary=None))


@contextlib.contextmanager
def blaming(suspects: Mapping[str, str]) -> Iterator[None]:
    """Turns any error into a `UserError` that names the parts and the line in the user's file.

    `suspects` has each part's name, by its field.
    """
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # The user's code may raise anything.
        modules = {name.partition(":")[0] for name in suspects.values()}
        place = ""
        for frame, line in traceback.walk_tb(error.__traceback__):
            if frame.f_globals.get("__name__") in modules:
                place = f" ({frame.f_code.co_filename}, line {line})"
        cause = phrases.first_line(error)
        if not isinstance(error, AssertionError):
            cause = f"{type(error).__name__}: {cause}"
        names = " or ".join(dict.fromkeys(suspects.values()))
        raise UserError(
            f"{' or '.join(suspects)}={names} cannot be used{place}: {cause}"
        ) from error


def require(holds: Any, rule: str) -> None:
    """Within `blaming`, refuses the part unless a rule holds."""
    if not holds:
        raise AssertionError(rule)


def _describe(value: Any) -> str:
    return (
        f"{value.dtype} {list(value.shape)}"
        if hasattr(value, "shape")
        else f"a {type(value).__name__}"
    )


def _require_floats(found: Any, shape: tuple[int | str, ...], rule: str) -> None:
    """A name in `shape` stands for any size above 0."""
    message = f"{rule}, floats [{', '.join(map(str, shape))}], and it gave {_describe(found)}."
    require(hasattr(found, "shape") and jnp.issubdtype(found.dtype, jnp.floating), message)
    require(found.ndim == len(shape), message)
    for size, wanted in zip(found.shape, shape, strict=True):
        require(size > 0 if isinstance(wanted, str) else size == wanted, message)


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
    images = jax.ShapeDtypeStruct((_BATCH, *image_shape), jnp.float32)
    key = jax.random.key(0)

    def infer(variables: PyTree, images: Any) -> Any:
        return network.apply(variables, images, False, method=method)

    def train(variables: PyTree, images: Any) -> Any:
        return network.apply(
            variables,
            images,
            True,
            method=method,
            mutable=["batch_stats", LOSSES],
            rngs={"dropout": key},
        )[0]

    found, variables = jax.eval_shape(
        lambda x: network.init_with_output(key, x, method=method), images
    )
    _require_floats(found, shape, rule)
    other_state = sorted(set(variables) - {"params", "batch_stats", LOSSES})
    require(
        not other_state,
        f"it may keep params and batch_stats, but it also has {', '.join(other_state)}.",
    )
    try:
        jax.eval_shape(infer, variables, images)
    except (flax.errors.InvalidRngError, flax.errors.ModifyScopeVariableError) as error:
        raise AssertionError(
            "with train=False it must draw no random numbers and change no statistics."
        ) from error
    _require_floats(
        jax.eval_shape(train, variables, images),
        found.shape,
        "with train=True it must give the same shape",
    )


def _check_sharing(network: Classifier, image_shape: tuple[int, ...]) -> None:
    """Refuses a routing that says it `can_share` its weights, and does not.

    A subclass of a built-in routing inherits that trait, even if it makes its weights in another
    way.
    """
    if not (network.layers and network.plan[-1].shared):
        return
    *others, class_layer = network.layers
    unshared = network.clone(layers=[*others, {**class_layer, "shared": False}])
    children = class_layer_children(network, image_shape)
    has_several_positions = children < class_layer_children(unshared, image_shape)
    if has_several_positions:
        shapes = variable_shapes(network, image_shape)
        has_fewer_weights = shapes != variable_shapes(unshared, image_shape)
        require(
            has_fewer_weights, "to share its weights, it must take them from `self.child_param`."
        )


def _check_routing(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    """For `nn.intercept_methods`: checks what each routing returns."""
    found, layer = method(*args, **kwargs), context.module
    if not isinstance(layer, Routing) or context.method_name not in ("__call__", "log_activation"):
        return found
    conformance.require_train_is_passed_on(type(layer))
    children = args[0] if args else kwargs["children"]
    parents = (children.pose.shape[0], layer.parents)
    must_give = f"for poses {list(children.pose.shape)} it must give"
    if context.method_name == "log_activation":
        _require_floats(found, parents, f"{must_give} log_activation [B, M]")
        return found
    require(isinstance(found, Capsules), f"{must_give} Capsules, and it gave {_describe(found)}.")
    _require_floats(found.activation, parents, f"{must_give} activations [B, M]")
    if not layer.is_class_layer:
        _require_floats(
            found.pose, (*parents, layer.pose_size), f"{must_give} poses [B, M, pose_size]"
        )
    return found


def _refuse_misused_optimizer(optimizer: Optimizer, params: PyTree) -> None:
    require(
        not optimizer.uses(optax.contrib.DifferentiallyPrivateAggregateState, params),
        "dpsgd and differentially_private_aggregate need each image's own gradient, and they "
        "would get the batch's.",
    )
    if optimizer.class_rate == 1:
        return

    @jax.jit
    def first_state(weight: int) -> PyTree:
        return optimizer.init(jax.tree.map(lambda x: jnp.full(x.shape, weight, x.dtype), params))

    # If the first state depends on the weights' values, it holds a copy of them.
    require(
        jax.tree.all(jax.tree.map(np.array_equal, first_state(1), first_state(2))),
        "it keeps its own copy of the weights, which train.class_rate would put out of step. "
        "Leave that at 1.",
    )


def _check_optimizer(task: Task) -> None:
    before, *other_inputs = task.input_shapes(_BATCH)
    after, _ = jax.eval_shape(
        on_one_device(task.step, jax.local_devices()[0]), before, *other_inputs
    )
    jax.eval_shape(task.weights_to_score, before)
    for old, new in zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True):
        require(
            new.shape == old.shape,
            f"an update must keep shapes, and {list(old.shape)} became {list(new.shape)}.",
        )
