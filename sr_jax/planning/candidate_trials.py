"""Checks and times one candidate for `auto`: a form of the routings, or a compiler option.

A trial is a plain function that returns a `Verdict`. `trial_process` runs it in a separate process.
"""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from sr_jax.models.classifier import Classifier, variable_shapes
from sr_jax.routing import Routing
from sr_jax.routing.base import call
from sr_jax.types import Capsules, PyTree

_PLAIN_ROWS = 32
"""The plain form holds every vote, so it gets this many rows at a time."""
_ROUNDING_ERRORS = 8
"""How far a candidate may differ from the reference.

The unit is the effect of rounding the inputs once.
"""
_ROUTING_METHODS = ("__call__", "log_activation", "class_pose")
_MOST_ROUNDS = 15
_TIMING_SECONDS = 3.0
_RESULT_NAMES = ("its outputs", "the weights' gradients", "the children's gradients")


class Verdict(NamedTuple):
    """What a trial found.

    Attributes:
      failure: why the candidate must not be used, or None if its results are correct.
      seconds: the candidate's time.
      usual_seconds: the time of the `fast` form with the compiler's default options.
      is_final: False if the failure may say nothing about the candidate, as when another program
          holds the memory.
    """

    failure: str | None
    seconds: float = 0.0
    usual_seconds: float = 0.0
    is_final: bool = True


class RoutingCall(NamedTuple):
    """A routing as a network calls it. `shape` is that of the children's poses, [rows, N, C]."""

    routing: Routing
    method: str
    shape: tuple[int, ...]

    def apply(self, implementation: str, variables: PyTree, children: Capsules) -> PyTree:
        """The layer's outputs in that form."""
        return self.routing.clone(implementation=implementation).apply(
            variables, children, method=self._call
        )

    def input_shapes(self) -> tuple[PyTree, Capsules]:
        """The shapes of the variables and of the children."""
        children = jax.eval_shape(
            lambda: Capsules(
                jnp.zeros(self.shape, jnp.float32), jnp.zeros(self.shape[:2], jnp.float32)
            )
        )
        init = functools.partial(self.routing.init, method=self._call)
        return jax.eval_shape(init, jax.random.key(0), children), children

    def _call(self, routing: Routing, children: Capsules) -> PyTree:
        return call(getattr(routing, self.method), children, False)


def layers_with_kernels(network: Classifier, batch_shape: tuple[int, ...]) -> list[RoutingCall]:
    """The distinct routing layers whose `pallas` and `fast` forms differ on this platform."""
    found, is_inside_a_layer = [], False

    def note(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        nonlocal is_inside_a_layer
        module, name = context.module, context.method_name
        is_layer = isinstance(module, Routing) and name in _ROUTING_METHODS
        if is_inside_a_layer or not is_layer:
            return method(*args, **kwargs)
        found.append(RoutingCall(module.clone(parent=None, name=None), name, args[0].pose.shape))
        is_inside_a_layer = True
        result = method(*args, **kwargs)
        is_inside_a_layer = False
        return result

    network = network.clone(implementation="plain", axis_name=None)
    variables = variable_shapes(network, batch_shape[1:])
    images = jax.ShapeDtypeStruct(batch_shape, jnp.float32)
    method = "log_scores_and_poses" if network.decoded_shape else "log_scores"
    with nn.intercept_methods(note):
        jax.eval_shape(functools.partial(network.apply, method=method), variables, images)
    return [layer for layer in dict.fromkeys(found) if _has_kernel(layer)]


def _has_kernel(layer: RoutingCall) -> bool:
    def program(implementation: str) -> str:
        apply = functools.partial(layer.apply, implementation)
        return str(jax.make_jaxpr(apply)(*layer.input_shapes()))

    try:
        return program("pallas") != program("fast")
    except Exception:  # The trial meets the same error, and reports it.
        return True


def try_form(layers: Sequence[RoutingCall], implementation: str, precision: str) -> Verdict:
    """Compares the layers' values and gradients with the plain form's, on random inputs."""
    cases = [(layer, _random_inputs(layer)) for layer in layers]

    def run(implementation: str) -> list[PyTree]:
        return [
            _with_gradients(layer, implementation, precision, *inputs) for layer, inputs in cases
        ]

    for (layer, inputs), found in zip(cases, run(implementation), strict=True):
        variables, children, cotangents = inputs
        roundoff = _roundoff(precision, is_narrow=layer.routing.dtype is not None)
        expected = _plain_results(layer, variables, children, cotangents)
        rounded_variables, rounded_children = _rounded((variables, children), roundoff)
        rounded = _plain_results(layer, rounded_variables, rounded_children, cotangents)
        for index, name in enumerate(_RESULT_NAMES):
            error = _excess_error(found[index], expected[index], rounded[index], roundoff)
            if error:
                return Verdict(f"{name} differ from the plain form's by {error:.2g} of their size")
    return Verdict(None, *_seconds(lambda: run(implementation), lambda: run("fast")))


def try_options(
    network: Classifier, batch_shape: tuple[int, ...], options: Mapping[str, Any]
) -> Verdict:
    """Compares the network's gradients when it is compiled with `options` and without them."""
    random = np.random.default_rng(0)
    variables = _normal(random, variable_shapes(network, batch_shape[1:]), 0.1)
    inputs = jax.device_put((variables["params"], random.random(batch_shape, np.float32)))

    def loss(params: PyTree, images: jax.Array) -> jax.Array:
        log_probs, _ = network.apply(
            {**variables, "params": params},
            images,
            True,
            mutable=["batch_stats"],
            rngs={"dropout": jax.random.key(0)},
        )
        return -log_probs[:, 0].mean()

    # Adversarial training also needs that of the images.
    gradient = jax.value_and_grad(loss, (0, 1))
    candidate = jax.jit(gradient, compiler_options=dict(options))
    usual = jax.jit(gradient)
    seconds = _seconds(lambda: candidate(*inputs), lambda: usual(*inputs))

    # The check comes second, because XLA replays a CUDA graph only from a program's later calls on.
    roundoff = _roundoff(network.precision, is_narrow=network.dtype != "float32")
    rounded_inputs = jax.device_put(_rounded(inputs, roundoff))
    error = _excess_error(candidate(*inputs), usual(*inputs), usual(*rounded_inputs), roundoff)
    if error:
        return Verdict(f"it changes the gradients by {error:.2g} of their size")
    return Verdict(None, *seconds)


def _seconds(first: Callable[[], PyTree], second: Callable[[], PyTree]) -> tuple[float, float]:
    """The shortest time of each of two programs.

    They take turns, so a change in load affects both alike.
    """

    def timed(program: Callable[[], PyTree]) -> float:
        started = time.perf_counter()
        jax.block_until_ready(program())
        return time.perf_counter() - started

    jax.block_until_ready([first(), second()])  # This compiles them.
    rounds: list[tuple[float, float]] = []
    while len(rounds) < _MOST_ROUNDS and np.sum(rounds) < _TIMING_SECONDS:
        rounds.append((timed(first), timed(second)))
    of_first, of_second = zip(*rounds, strict=True)
    return min(of_first), min(of_second)


def _normal(random: np.random.Generator, shapes: PyTree, scale: float = 1.0) -> PyTree:
    return jax.tree.map(
        lambda x: (scale * random.standard_normal(x.shape, np.float32)).astype(x.dtype), shapes
    )


def _random_inputs(layer: RoutingCall) -> tuple[PyTree, Capsules, PyTree]:
    """The variables, the children, and a cotangent for each output."""
    random = np.random.default_rng(0)
    variables, children = layer.input_shapes()
    outputs = jax.eval_shape(functools.partial(layer.apply, "plain"), variables, children)
    pose = _normal(random, children.pose)
    if layer.routing.squashes:
        children = layer.routing.squashed_capsules(pose)
    else:
        children = Capsules(pose, jnp.asarray(random.random(pose.shape[:2], np.float32)))
    return jax.device_put((_normal(random, variables, 0.3), children, _normal(random, outputs)))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _with_gradients(
    layer: RoutingCall,
    implementation: str,
    precision: str,
    variables: PyTree,
    children: Capsules,
    cotangents: PyTree,
) -> tuple[PyTree, ...]:
    """(the outputs, the weights' gradients, the children's gradients)."""
    with jax.default_matmul_precision(_matmul_precision(precision)):
        outputs, backward = jax.vjp(
            functools.partial(layer.apply, implementation), variables, children
        )
        return outputs, *backward(cotangents)


def _plain_results(
    layer: RoutingCall, variables: PyTree, children: Capsules, cotangents: PyTree
) -> tuple[PyTree, ...]:
    """`_with_gradients` of the plain form in full float32, a few rows at a time."""
    layer = layer._replace(routing=layer.routing.clone(dtype=None))
    variables = jax.device_put(variables)
    by_row = jax.device_get((children, cotangents))
    blocks, d_variables = [], jax.tree.map(np.zeros_like, variables)
    for start in range(0, layer.shape[0], _PLAIN_ROWS):
        rows = jax.tree.map(lambda x, start=start: x[start : start + _PLAIN_ROWS], by_row)
        outputs, d_of_block, d_children = jax.device_get(
            _with_gradients(layer, "plain", "highest", variables, *rows)
        )
        blocks.append((outputs, d_children))
        d_variables = jax.tree.map(np.add, d_variables, d_of_block)
    outputs, d_children = jax.tree.map(lambda *arrays: np.concatenate(arrays), *blocks)
    return outputs, d_variables, d_children


def _matmul_precision(precision: str) -> str | None:
    """What JAX uses under this value of `model.precision`."""
    return jax.config.jax_default_matmul_precision if precision == "default" else precision


def _roundoff(precision: str, is_narrow: bool) -> float:
    """The relative error with which a matrix product reads its operands on this device."""
    used, platform = _matmul_precision(precision), jax.default_backend()
    if is_narrow or used == "bfloat16" or (platform == "tpu" and used in (None, "default")):
        return 2.0**-8
    if platform == "cpu" or used in ("highest", "float32"):
        return 2.0**-16  # A product may be split into a few narrower ones.
    return 2.0**-11  # TF32


def _rounded(tree: PyTree, roundoff: float) -> PyTree:
    """`tree` with a random relative error of `roundoff` in each entry."""
    random = np.random.default_rng(1)
    return jax.tree.map(lambda x: x * (1 + _normal(random, x, roundoff)), jax.device_get(tree))


def _excess_error(found: PyTree, expected: PyTree, rounded: PyTree, roundoff: float) -> float:
    """The relative error of the first array that differs by more than rounding, or else 0.

    `rounded` is what `expected` becomes when the inputs are rounded once.
    """

    def length(x: np.ndarray) -> float:
        return float(np.linalg.norm(np.ravel(x)))

    leaves = [jax.tree.leaves(jax.device_get(tree)) for tree in (found, expected, rounded)]
    for actual, exact, near in zip(*leaves, strict=True):
        error = length(actual - exact)
        explained = max(length(near - exact), roundoff * length(exact), 1e-9)
        if not error <= _ROUNDING_ERRORS * explained:  # A NaN fails too.
            return error / (length(exact) or 1)
    return 0.0
