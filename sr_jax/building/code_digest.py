"""Digests of what the user's own parts compute, so that an edit is noticed.

A digest is of the traced program with its constants. So it notices a changed global, file or helper
function, and it ignores comments, names and code that is never run. `sr_jax.runs.code_record`
compares digests.
"""

import functools
import hashlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.core import Literal

from sr_jax import __version__, parts
from sr_jax import config as configs
from sr_jax.building.network import head_alone, network_of
from sr_jax.building.part_checks import HEAD_FIELDS, blaming
from sr_jax.building.training_task import schedule_of
from sr_jax.config import Config
from sr_jax.config.own_parts import TRAINING_FIELDS, own_parts
from sr_jax.data import DataInfo
from sr_jax.kernels import platforms
from sr_jax.learning import Optimizer, Schedule, transformations
from sr_jax.losses import classification
from sr_jax.models.classifier import Classifier
from sr_jax.routing.base import LOSSES
from sr_jax.runs import Run, code_record
from sr_jax.runtime import digests
from sr_jax.types import Array, PyTree

_VERSIONS = [__version__, jax.__version__, flax.__version__, optax.__version__]
_LIBRARIES = digests.of_json(_VERSIONS)[:4]
_SAME_ARITHMETIC = {
    "model.implementation": "fast",
    "model.dtype": "float32",
    "model.precision": "default",
}
"""A run may be opened with other values of these, which is no edit of its code."""
_digest_when_compiled: dict[str, str] = {}


def of_network(config: Config, info: DataInfo) -> dict[str, str]:
    """A digest for each field that names a backbone, head or routing of the user's own."""
    of_backbone, of_head = own_parts(config, ["model.backbone"]), own_parts(config, HEAD_FIELDS)
    if not (of_backbone or of_head):
        return {}
    config = configs.with_values(config, _SAME_ARITHMETIC)
    network = network_of(config, info).clone(mean=(0.0,), std=(1.0,), decoded_shape=None)
    setting = [config.model.to_dict(), info.shape, len(info.classes)]

    found: dict[str, str] = {}
    if of_backbone:
        found |= _digests(
            of_backbone, setting, functools.partial(_use_network, network, "features", info.shape)
        )
    if of_head:
        with blaming(of_backbone | of_head):
            head, feature_shape = head_alone(network, info.shape)
        found |= _digests(
            of_head, setting, functools.partial(_use_network, head, "log_scores", feature_shape)
        )
    return found


def of_training(config: Config, info: DataInfo) -> dict[str, str]:
    """`of_network`, and the digests of the user's loss, optimiser and schedule.

    Never give it a stored config.
    """
    found = of_network(config, info)
    setting = [config.train.to_dict(), len(info.classes)]
    for field, name in own_parts(config, TRAINING_FIELDS).items():
        use = functools.partial(_USES[field], config.train, len(info.classes))
        found |= _digests({field: name}, setting, use)
    return found


def edited_parts(run: Run, config: Config, now: code_record.Code) -> str:
    """The parts, as `field=module:name`, whose code is no longer what the run was trained with.

    Empty if none.
    """
    names = own_parts(config)
    fields = code_record.edited_fields(run.trained_code(), now) if names else []
    return " or ".join(f"{field}={names[field]}" for field in fields)


def _use_network(network: Classifier, method: str, shape: tuple[int, ...], number: Array) -> PyTree:
    """Everything that training and loading do with a method of the network."""
    images, key = jnp.full((2, *shape), number), jax.random.key(0)
    variables = network.init(key, images, method=method)

    def in_training(params: PyTree, images: Array) -> tuple[Array, PyTree]:
        outputs, changed = network.apply(
            {**variables, "params": params},
            images,
            True,
            method=method,
            mutable=["batch_stats", LOSSES],
            rngs={"dropout": key},
        )
        return outputs.sum(), changed

    gradient = jax.grad(in_training, (0, 1), has_aux=True)
    return network.apply(variables, images, False, method=method), gradient(
        variables.get("params", {}), images
    )


def _use_loss(train: Config, classes: int, number: Array) -> PyTree:
    loss = classification.find(train.loss)
    labels = jnp.full(2, number, jnp.int32)
    return jax.grad(lambda log_scores: loss(log_scores, labels, 0.0).sum())(
        jnp.full((2, classes), number)
    )


def _use_schedule(train: Config, classes: int, number: Array) -> PyTree:
    return schedule_of(train, steps_per_epoch=1000)(number.astype(jnp.int32))


def _use_optimizer(train: Config, classes: int, number: Array) -> PyTree:
    """One update of a few stand-ins for weights."""

    def loss_of(params: PyTree) -> Array:
        return optax.tree_utils.tree_sum(params)

    layer = {"kernel": jnp.full((2, 2), number), "bias": jnp.full(2, number)}
    params = {"backbone": {"stem": layer}, "head": {"classes": layer}}
    optimizer = Optimizer(
        transformations.find(train.optimizer),
        Schedule(1.0),
        parts.hashable(train.optimizer_args.to_dict()),
    )
    extras = {"value": number, "grad": params, "value_fn": loss_of, "obj_fn": loss_of}
    return optimizer.update(
        params, params, optimizer.init(params), number.astype(jnp.int32), **extras
    )


_USES = {
    "train.loss": _use_loss,
    "train.optimizer": _use_optimizer,
    "train.schedule": _use_schedule,
}


def _digests(
    fields: dict[str, str], setting: object, use: Callable[[Array], PyTree]
) -> dict[str, str]:
    """The digest of `use`, a function of one number, for each of `fields`.

    `setting` has all that decides its shapes.
    """
    # Without `jit`, no helper's earlier trace is used again. One platform's form stands for all.
    with blaming(fields), jax.disable_jit(), platforms.tracing_for("gpu"):
        program = jax.make_jaxpr(use)(np.float32(0))
    content = hashlib.sha256()
    for piece in _pieces(program):
        content.update(piece)
    digest = f"{_LIBRARIES}:{content.hexdigest()[:12]}"

    # JAX knows a module by its class and attributes, so it would go on running the program from
    # before the edit.
    key = digests.of_json([fields, setting])
    if _digest_when_compiled.setdefault(key, digest) != digest:
        _digest_when_compiled[key] = digest
        jax.clear_caches()
    return dict.fromkeys(fields, digest)


def _pieces(value: Any) -> Iterator[bytes]:
    """What a program, or one of its parameters, consists of.

    JAX's own printout leaves out the constants.
    """
    if hasattr(value, "eqns"):
        yield from _pieces_of_program(value)
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _pieces(item)
    elif isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        yield np.asarray(jax.random.key_data(value)).tobytes()
    elif hasattr(value, "__array__") and not isinstance(value, type):
        yield np.asarray(value).tobytes()
    # A custom derivative is a function here, and is also traced in the gradient.
    elif not callable(value):
        yield re.sub(r"0x[0-9a-f]+", "", repr(value)).encode()


def _pieces_of_program(program: Any) -> Iterator[bytes]:
    yield from _pieces(list(getattr(program, "consts", ())))
    program = getattr(program, "jaxpr", program)
    numbers: dict[Any, int] = {}

    def of_variables(variables: Any) -> Iterator[bytes]:
        for variable in variables:
            if isinstance(variable, Literal):
                yield from _pieces(variable.val)
            else:
                number = numbers.setdefault(variable, len(numbers))
                yield f"{number} {variable.aval.str_short()};".encode()

    yield from of_variables([*program.constvars, *program.invars])
    for equation in program.eqns:
        yield equation.primitive.name.encode()
        yield from of_variables([*equation.invars, *equation.outvars])
        yield from _pieces(
            [value for name, value in sorted(equation.params.items()) if name != "name"]
        )
    yield from of_variables(program.outvars)
