"""Counts a network's parameters and arithmetic, from shapes."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal, jaxprs_in_params

from sr_jax.models.classifier import Classifier, count, variable_shapes
from sr_jax.types import Json

_ONLY_REARRANGE = ("reshape", "transpose", "squeeze", "convert_element_type", "neg")


def of_training(
    network_size: tuple[int, int], examples: int, batch_size: int, epochs: int, adversary_steps: int
) -> Json:
    """The arithmetic of training a network of this `size` on so many `examples`.

    Training counts as three forward passes for each image, and each step of an adversary as two
    more.
    """
    parameters, multiply_adds = network_size
    passes = 3 + 2 * adversary_steps
    steps = epochs * max(1, examples // batch_size)
    return {
        "parameters": parameters,
        "multiply_adds_per_image": multiply_adds,
        "flops_per_image": 2 * multiply_adds,
        "train_steps": steps,
        "train_flops": 2 * passes * multiply_adds * batch_size * steps,
    }


def size(network: Classifier, image_shape: tuple[int, ...]) -> tuple[int, int]:
    """The classifier's parameters, and its multiply-adds for one image, without its decoder."""
    network = network.clone(implementation="plain", axis_name=None, mean=(0.0,), std=(1.0,))
    variables = variable_shapes(network, image_shape)
    parameters = count({part: x for part, x in variables["params"].items() if part != "decoder"})
    # Tracing a jitted function lets JAX remember the program until the user's code changes.
    traced = _apply.trace(network, variables, jax.ShapeDtypeStruct((1, *image_shape), jnp.float32))
    return parameters, multiply_adds(traced.jaxpr)


@functools.partial(jax.jit, static_argnums=0)
def _apply(network: Classifier, variables: Any, images: Any) -> Any:
    return network.apply(variables, images)


def multiply_adds(jaxpr: Any) -> int:
    """Counts the products that are summed: in convolutions, matrix products or `(a * b).sum()`.

    Other elementwise work is not counted.
    """
    total, products = 0, set()
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        variables = [x for x in equation.invars if not isinstance(x, Literal)]
        takes_product = any(x in products for x in variables)
        if _is_product(equation, variables) or (name in _ONLY_REARRANGE and takes_product):
            products.add(equation.outvars[0])
        elif name == "reduce_sum" and takes_product:
            total += variables[0].aval.size
        elif name == "dot_general":
            (summed_axes, _), _ = params["dimension_numbers"]
            terms = math.prod(equation.invars[0].aval.shape[axis] for axis in summed_axes)
            total += equation.outvars[0].aval.size * terms
        elif name == "conv_general_dilated":
            kernel = equation.invars[1].aval
            features = kernel.shape[params["dimension_numbers"].rhs_spec[0]]
            total += equation.outvars[0].aval.size * (kernel.size // features)
        else:
            repeats = params.get("length", 1)  # Of a `scan`.
            total += repeats * sum(multiply_adds(inner) for inner in jaxprs_in_params(params))
    return total


def _is_product(equation: Any, variables: list[Any]) -> bool:
    """Whether an equation multiplies two arrays entry by entry.

    Scaling by a number is no product of arrays.
    """
    name = equation.primitive.name
    if name == "dot_general":
        (summed_axes, _), _ = equation.params["dimension_numbers"]
        return not summed_axes
    if name == "mul":
        return len(variables) == 2 and all(x.aval.size > 1 for x in variables)
    return name == "square" or (name == "integer_pow" and equation.params["y"] == 2)
