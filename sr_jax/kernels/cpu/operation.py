"""Joins kernels to JAX, so that they can be used wherever XLA's form of them can.

A kernel is opaque to JAX: it has no derivative, no rule for `vmap`, and cannot leave this process.
So every `Operation` also has XLA's form, and one primitive chooses between the two:

    its value and its gradient, on a CPU    the kernels
    under vmap                              the kernels, on one slice after another
    a derivative of its gradient            that of XLA's form
    exported, or on another device          XLA's form
"""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from sr_jax.kernels.blocks import keep
from sr_jax.kernels.cpu.kernel import Kernel
from sr_jax.types import Array, PyTree

Arrays = Sequence[Any]
"""Arrays, of which some may be None."""


class Operation(abc.ABC):
    """A function of float32 arrays in two forms.

    A subclass is a frozen dataclass, whose fields are its settings.
    """

    in_xla: Callable[..., PyTree]
    """(*inputs) -> the outputs, by XLA's own operations."""
    forward: Callable[..., tuple[PyTree, PyTree]]
    """(has_backward, *inputs) -> the same outputs by kernels, and what a backward pass needs."""

    @abc.abstractmethod
    def backward(
        self, wanted: Sequence[bool], inputs: Arrays, saved: PyTree, cotangents: PyTree
    ) -> Arrays:
        """The gradient of each input, by kernels.

        Any may be None, but if that one is `wanted`, XLA's form runs.
        """

    def __call__(self, *inputs: Any) -> PyTree:
        return _differentiable(self, *inputs)


class _Forward(NamedTuple):
    operation: Operation
    has_backward: bool

    def by_kernels(self, *inputs: Any) -> PyTree:
        outputs, saved = self.operation.forward(self.has_backward, *inputs)
        return outputs, saved if self.has_backward else None

    def in_xla(self, *inputs: Any) -> PyTree:
        # XLA's form of the backward pass starts from the inputs, so it saves only placeholders.
        saved = jax.eval_shape(self.by_kernels, *inputs)[1]
        # This has a forward mode, even with a `custom_vjp` in it.
        outputs = jax.vjp(self.operation.in_xla, *inputs)[0]
        return outputs, jax.tree.map(jnp.zeros_like, saved)


class _Backward(NamedTuple):
    operation: Operation
    wanted: tuple[bool, ...]

    def by_kernels(self, inputs: Arrays, saved: PyTree, cotangents: PyTree) -> PyTree:
        gradients = self.operation.backward(self.wanted, inputs, saved, cotangents)
        answers = zip(gradients, self.wanted, strict=True)
        if any(is_wanted and x is None for x, is_wanted in answers):
            return self.in_xla(inputs, saved, cotangents)
        return self._only_wanted(gradients)

    def in_xla(self, inputs: Arrays, saved: PyTree, cotangents: PyTree) -> PyTree:
        _, pull_back = jax.vjp(self.operation.in_xla, *inputs)
        return self._only_wanted(pull_back(cotangents))

    def _only_wanted(self, gradients: Arrays) -> PyTree:
        return tuple(
            x if is_wanted else None for x, is_wanted in zip(gradients, self.wanted, strict=True)
        )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(operation: Operation, *inputs: Any) -> PyTree:
    return _bind(_Forward(operation, False), *inputs)[0]


@jax.tree_util.register_static
class _Wanted(tuple[bool, ...]):
    """Which inputs need a gradient. An attack needs none for the weights."""


def _forward_rule(operation: Operation, *primals: Any) -> tuple[PyTree, PyTree]:
    inputs = [None if x is None else x.value for x in primals]
    wanted = _Wanted(x is not None and x.perturbed for x in primals)
    outputs, saved = _bind(_Forward(operation, True), *inputs)
    return outputs, (wanted, inputs, jax.tree.map(keep, saved))


def _backward_rule(operation: Operation, residuals: PyTree, cotangents: PyTree) -> PyTree:
    wanted, inputs, saved = residuals
    cotangents = jax.tree.map(
        lambda x: jnp.zeros(x.shape, x.dtype) if isinstance(x, SymbolicZero) else x, cotangents
    )
    return _bind(_Backward(operation, tuple(wanted)), inputs, saved, cotangents)


_differentiable.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)

_primitive = Primitive("cpu_kernels")
_primitive.multiple_results = True


def _bind(step: _Forward | _Backward, *arguments: PyTree) -> PyTree:
    leaves, tree = jax.tree.flatten(arguments)
    results = _traced(step, tree, *map(jax.typeof, leaves)).out_info
    outputs = _primitive.bind(*leaves, step=step, tree=tree)
    return jax.tree.unflatten(jax.tree.structure(results), outputs)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _by_kernels(step: _Forward | _Backward, tree: Any, *leaves: Array) -> PyTree:
    return step.by_kernels(*jax.tree.unflatten(tree, leaves))


def _traced(step: _Forward | _Backward, tree: Any, *arrays: Any) -> Any:
    """The program that calls the kernels.

    `jit` remembers it, so that layers of one shape are traced once.
    """
    return _by_kernels.trace(step, tree, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays))


def _in_xla(*leaves: Array, step: _Forward | _Backward, tree: Any) -> list[Array]:
    return jax.tree.leaves(step.in_xla(*jax.tree.unflatten(tree, leaves)))


@_primitive.def_abstract_eval
def _result_types(*arrays: Any, step: _Forward | _Backward, tree: Any) -> list[Any]:
    return list(_traced(step, tree, *arrays).jaxpr.out_avals)


@_primitive.def_impl
def _run_at_once(*leaves: Array, step: _Forward | _Backward, tree: Any) -> list[Array]:
    with jax.disable_jit(False):
        return _compiled(step, tree, *leaves)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compiled(step: _Forward | _Backward, tree: Any, *leaves: Array) -> list[Array]:
    return _primitive.bind(*leaves, step=step, tree=tree)


def _derivative(primals: Arrays, tangents: Arrays, **parameters: Any) -> tuple[Arrays, Arrays]:
    tangents = [ad.instantiate_zeros(x) for x in tangents]
    _, result_tangents = jax.jvp(functools.partial(_in_xla, **parameters), list(primals), tangents)
    return _primitive.bind(*primals, **parameters), result_tangents


def _mapped(
    arrays: Arrays, axes: Sequence[int | None], **parameters: Any
) -> tuple[Arrays, list[int]]:
    def one_slice(slices: Arrays) -> Arrays:
        leaves = [
            whole if part is None else part for whole, part in zip(arrays, slices, strict=True)
        ]
        return _primitive.bind(*leaves, **parameters)

    stacked = [
        None if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(arrays, axes, strict=True)
    ]
    results = lax.map(one_slice, stacked)
    return results, [0] * len(results)


_lower_in_xla = mlir.lower_fun(_in_xla, multiple_results=True)


def _lower_for_a_cpu(context: Any, *operands: Any, step: _Forward | _Backward, tree: Any) -> Any:
    if context.module_context.lowering_parameters.for_export:
        return _lower_in_xla(context, *operands, step=step, tree=tree)
    # Only now are the kernels compiled, so tracing a network for its shapes costs nothing.
    for equation in _traced(step, tree, *context.avals_in).jaxpr.eqns:
        called = Kernel.by_name.get(equation.params.get("target_name"))
        if called:
            called.register()

    def by_kernels(*leaves: Array) -> list[Array]:
        return jax.tree.leaves(_by_kernels(step, tree, *leaves))

    return mlir.lower_fun(by_kernels, multiple_results=True)(context, *operands)


ad.primitive_jvps[_primitive] = _derivative
batching.primitive_batchers[_primitive] = _mapped
mlir.register_lowering(_primitive, _lower_in_xla)
mlir.register_lowering(_primitive, _lower_for_a_cpu, platform="cpu")
