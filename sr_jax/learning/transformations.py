"""The Optax transformation that an optimiser's name stands for."""

import difflib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import optax

from sr_jax import parts
from sr_jax.errors import UserError
from sr_jax.types import Array, PyTree

Make = Callable[..., optax.GradientTransformation]


def sgd(
    learning_rate: Array, momentum: float, weight_decay: float, mask: Any, **arguments: Any
) -> Any:
    """m = momentum · m + g + decay · p;   p −= learning_rate · m"""
    return optax.chain(
        optax.add_decayed_weights(weight_decay, mask),
        optax.sgd(learning_rate, momentum, **arguments),
    )


def adamw(learning_rate: Array, momentum: float, **arguments: Any) -> Any:
    """p −= learning_rate · (Adam(g) + decay · p), where Adam's b1 is the momentum."""
    arguments.setdefault("b1", momentum)
    return optax.adamw(learning_rate, **arguments)


def sgd_muon(
    learning_rate: Array,
    momentum: float,
    weight_decay: float,
    mask: Any,
    muon_rate: float = 0.1,
    muon_decay: float = 0.05,
) -> Any:
    """Muon (Jordan et al., 2024) for the backbone's convolutions, and Nesterov's SGD elsewhere.

    Muon makes a kernel's momentum, as a matrix [9 C, F], nearly orthogonal:
    p −= muon_rate · learning_rate · (orthogonalised(m) + muon_decay · p).
    """

    def label(path: tuple[Any, ...], weights: Array) -> str:
        return "muon" if path[0].key == "backbone" and weights.ndim == 4 else "sgd"

    def as_matrices(kernels: PyTree) -> PyTree:
        axes = optax.contrib.MuonDimensionNumbers(reduction_axis=(0, 1, 2), output_axis=3)
        return jax.tree.map(lambda _: axes, kernels)

    muon = optax.chain(
        optax.contrib.scale_by_muon(weight_dimension_numbers=as_matrices),
        optax.add_decayed_weights(muon_decay),
        optax.scale_by_learning_rate(muon_rate * learning_rate),
    )
    nesterov = sgd(learning_rate, momentum, weight_decay, mask, nesterov=True)
    return optax.partition(
        {"muon": muon, "sgd": nesterov}, functools.partial(jax.tree.map_with_path, label)
    )


BUILT_IN: dict[str, Make] = {"sgd": sgd, "adamw": adamw, "sgd_muon": sgd_muon}
"""These take `momentum`, `weight_decay`, and the `mask` of the weights that decay."""


@functools.cache
def in_optax() -> dict[str, Make]:
    """Optax's optimisers: its functions that take a learning rate first and are complete."""
    found: dict[str, Make] = {}
    for prefix, module in (("", optax), ("contrib.", optax.contrib)):
        for name, function in vars(module).items():
            if not inspect.isfunction(function) or name.startswith(("_", "scale_by")):
                continue
            first_argument = next(iter(inspect.signature(function).parameters), "")
            if first_argument.endswith("learning_rate"):
                found[prefix + name] = function
    return found


def find(name: str) -> Make:
    """The function, from a learning rate to a transformation, that is called `name`."""
    if name in BUILT_IN or parts.is_own(name):
        return parts.find(name, BUILT_IN, "train.optimizer")
    table = in_optax()
    if name in table:
        return table[name]

    near = (
        [f"contrib.{name}"]
        if f"contrib.{name}" in table
        else difflib.get_close_matches(name, table, n=1)
    )
    advice = (
        f"Did you mean {near[0]}?"
        if near
        else "Write a function of the learning rate, and give module:function."
    )
    raise UserError(
        f"train.optimizer={name}: Optax has no optimiser of that name that starts from a learning "
        f"rate. {advice}"
    )


def takes_weight_decay(name: str) -> bool:
    """Whether the optimiser is given a `weight_decay`.

    The user's own function gets only its own arguments.
    """
    if name in BUILT_IN:
        return True
    return name in in_optax() and "weight_decay" in inspect.signature(find(name)).parameters
