"""Turns a model into an argument of a compiled attack, with the weights that the model has now.

`jit` knows a function by its identity, so it would go on attacking the weights that a closure held
when it was first seen. Therefore every attack traces the function anew, and the arrays that the
function reads become arguments.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from sr_jax.numerics import widen
from sr_jax.types import Array, LogProbFn, PyTree

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(function: Function) -> Function:
    """`jax.jit`, with products of float32 in full float32.

    Accelerators would otherwise use TF32 or bfloat16.
    """

    @functools.wraps(function)
    def precise(*arguments: Any, **options: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*arguments, **options)

    return cast(Function, jax.jit(precise))


@compiled
def predict(model: LogProbFn, images: Array) -> Array:
    """The scores [B, classes] of a model that is a pytree, in float32 or wider."""
    return widen(model(images))


def is_traced(tree: Any) -> bool:
    """Whether any value in `tree` is abstract, as it is under `jit`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_trained_model(model: Any) -> bool:
    """Whether `model` is an `sr_jax.Model`, a pytree that has all its weights among its leaves."""
    return type(model).__module__.startswith("sr_jax.") and not jax.tree_util.all_leaves([model])


def with_present_weights(model: LogProbFn, *batches: Any) -> LogProbFn:
    """`model` as a pytree whose leaves are its weights.

    It takes images of the shape and type of any of `batches`.
    """
    if is_trained_model(model):
        return model
    programs = {}
    weights = {}
    with jax.default_matmul_precision("highest"):
        for batch in batches:
            # JAX remembers its trace of a function, but it has never seen this lambda.
            trace, outputs = jax.make_jaxpr(lambda x: model(x), return_shape=True)(batch)
            programs[batch.shape] = trace.jaxpr, jax.tree.structure(outputs)
            weights[batch.shape] = [_frozen(constant) for constant in trace.consts]
        traced = _Traced(programs, identity=object(), weights=weights)
        if is_traced(weights):
            return traced
        identity = tuple(_identity(traced, batch) for batch in batches)
        return dataclasses.replace(traced, identity=identity)


def _frozen(constant: Any) -> Array:
    """The constant as a JAX array. A NumPy array is copied, since it can be changed in place."""
    if isinstance(constant, jax.Array):
        return constant
    return jnp.asarray(np.array(constant))


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class _Traced:
    """A function's trace for each shape of batch.

    Two that have the same `identity` share their compiled attacks.
    """

    programs: dict[tuple[int, ...], Any] = dataclasses.field(compare=False, repr=False)
    identity: object
    weights: PyTree = dataclasses.field(compare=False, repr=False)

    def __call__(self, images: Array) -> Any:
        jaxpr, structure = self.programs[images.shape]
        leaves = jax.core.eval_jaxpr(jaxpr, self.weights[images.shape], images)
        return jax.tree.unflatten(structure, leaves)

    def tree_flatten(self) -> tuple[tuple[PyTree], "_Traced"]:
        return (self.weights,), dataclasses.replace(self, weights=None)

    @classmethod
    def tree_unflatten(cls, empty: "_Traced", children: tuple[PyTree]) -> "_Traced":
        return dataclasses.replace(empty, weights=children[0])


def _identity(model: _Traced, batch: Any) -> object:
    """A digest of the lowered program.

    It includes the gradient, since a custom rule may read weights of its own.
    """

    def with_gradient(model: _Traced, images: Array) -> Any:
        outputs, backward = jax.vjp(model, images)
        return outputs, backward(outputs)

    batch = jax.ShapeDtypeStruct(batch.shape, batch.dtype)
    try:
        text = jax.jit(with_gradient).lower(model, batch).as_text()
    except (TypeError, ValueError, NotImplementedError):
        # The model has no gradient, and Square needs none.
        text = jax.jit(lambda model, images: model(images)).lower(model, batch).as_text()
    if "callback" in text:
        # The text does not say which Python function a callback calls, so such a model is
        # compiled every time.
        return object()
    return hashlib.sha256(text.encode()).digest()
