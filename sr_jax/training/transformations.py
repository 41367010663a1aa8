"""The Optax transformation that an optimiser's name stands for, and what its wrappers need in order
to work here.
"""

import difflib
import functools
import inspect
import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sr_jax.config import parts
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
    return optax.adamw(learning_rate, **{"b1": momentum, **arguments})


def sgd_muon(
    learning_rate: Array,
    momentum: float,
    weight_decay: float,
    mask: Any,
    muon_rate: float = 0.1,
    muon_decay: float = 0.05,
) -> Any:
    """Muon (Jordan et al., 2024) for the backbone's convolutions, and Nesterov's `sgd` for all
    other weights.

    Muon makes a kernel's momentum, as a matrix [9 C, F], nearly orthogonal:
    p −= muon_rate · learning_rate · (orthogonalised(m) + muon_decay · p).
    """

    def labels(params: PyTree) -> PyTree:
        return jax.tree.map_with_path(
            lambda at, x: "muon" if at[0].key == "backbone" and x.ndim == 4 else "sgd", params
        )

    as_matrix = optax.contrib.MuonDimensionNumbers(reduction_axis=(0, 1, 2), output_axis=3)
    muon = optax.chain(
        optax.contrib.scale_by_muon(
            weight_dimension_numbers=lambda tree: jax.tree.map(lambda _: as_matrix, tree)
        ),
        optax.add_decayed_weights(muon_decay),
        optax.scale_by_learning_rate(muon_rate * learning_rate),
    )
    return optax.partition(
        {"muon": muon, "sgd": sgd(learning_rate, momentum, weight_decay, mask, nesterov=True)},
        labels,
    )


BUILT_IN = tuple(parts.BUILT_IN["train.optimizer"])
"""The optimisers that take `train.momentum`, `train.weight_decay` and the mask of the weights that
decay.
"""
_STORED_NAMES = {"sgd": {"momentum": "trace"}, "adamw": {"momentum": "mu", "square": "nu"}}


@functools.cache
def in_optax() -> dict[str, Make]:
    """Optax's optimisers: its functions that start with a learning rate and are not a part of a
    chain.
    """
    return {
        prefix + name: function
        for prefix, module in (("", optax), ("contrib.", optax.contrib))
        for name, function in vars(module).items()
        if inspect.isfunction(function)
        and not name.startswith(("_", "scale_by"))
        and next(iter(inspect.signature(function).parameters), "").endswith("learning_rate")
    }


def find(name: str) -> Make:
    """The function, from a learning rate to a transformation, that `train.optimizer` calls `name`."""
    if name in BUILT_IN or parts.is_own(name):
        return parts.find("train.optimizer", name)
    if name not in (table := in_optax()):
        near = difflib.get_close_matches(
            f"contrib.{name}" if f"contrib.{name}" in table else name, table, n=1
        )
        raise UserError(
            f"train.optimizer={name}: Optax has no optimiser of that name that starts from a "
            "learning rate. "
            + (
                f"Did you mean {near[0]}?"
                if near
                else "Write a function of the learning rate, and give module:function."
            )
        )
    return table[name]


def takes_weight_decay(name: str) -> bool:
    """Whether `train.weight_decay` reaches the optimiser.

    The user's own function gets its arguments alone.
    """
    return name in BUILT_IN or (
        name in in_optax() and "weight_decay" in inspect.signature(find(name)).parameters
    )


class _WithSlowWeights(NamedTuple):
    """The state of a lookahead optimiser, and the slow weights, which Optax expects to find among
    the parameters.
    """

    inner: optax.OptState
    slow: PyTree


def adapted(made: Any, params: PyTree) -> optax.GradientTransformationExtraArgs:
    """What an optimiser function returned, as a transformation that takes plain `params` and any
    extra argument.
    """
    if not (hasattr(made, "init") and hasattr(made, "update")):
        raise TypeError(
            f"it must return an optax.GradientTransformation, not {type(made).__name__}"
        )
    # `optax.MultiSteps` is a class of its own.
    if not isinstance(made, optax.GradientTransformation):
        made = optax.GradientTransformationExtraArgs(made.init, made.update)
    made = optax.with_extra_args_support(made)
    logging.getLogger("absl").addFilter(_is_not_about_lookahead)
    shapes = jax.eval_shape(made.init, params)
    looks_ahead, is_sam = (
        states_in(shapes, optax.LookaheadState),
        states_in(shapes, optax.contrib.SAMState),
    )
    searches = states_in(
        shapes, (optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState)
    )

    def init(params: PyTree) -> optax.OptState:
        return _WithSlowWeights(made.init(params), params) if looks_ahead else made.init(params)

    def update(
        grads: PyTree, state: Any, params: PyTree = None, **objective: Any
    ) -> tuple[PyTree, Any]:
        if is_sam:  # It takes this argument and no other.
            objective = {
                "grad_fn": lambda params, _, loss=objective["value_fn"]: jax.grad(loss)(params)
            }
        if searches:  # A line search refuses any argument that it does not know.
            del objective["obj_fn"]
        if not looks_ahead:
            return made.update(grads, state, params, **objective)
        try:
            updates, inner = made.update(
                grads, state.inner, optax.LookaheadParams(params, state.slow), **objective
            )
        except (ValueError, AttributeError) as error:
            raise ValueError(
                f"optax.lookahead must wrap the whole optimiser, and not a part of it. {error}"
            ) from error
        return updates.fast, _WithSlowWeights(inner, optax.apply_updates(state.slow, updates.slow))

    return optax.GradientTransformationExtraArgs(init, update)


def _is_not_about_lookahead(record: logging.LogRecord) -> bool:
    """Optax warns whenever lookahead's state is made from plain parameters, which is intended here."""
    return "lookahead init" not in str(record.msg)


def states_in(state: optax.OptState, state_class: Any) -> list[Any]:
    """The states of a class within the state of a whole chain."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, state_class))
    return [node for node in nodes if isinstance(node, state_class)]


def weights_to_score(state: optax.OptState, params: PyTree) -> PyTree | None:
    """The weights that the optimiser's authors evaluate, or None if those are `params`.

    They are lookahead's slow weights, a schedule-free optimiser's average, and SAM's weights before
    its uphill step.
    """
    scored = None
    for found in states_in(
        state, (_WithSlowWeights, optax.contrib.ScheduleFreeState, optax.contrib.SAMState)
    ):
        own = (
            found.slow
            if isinstance(found, _WithSlowWeights)
            else found.z
            if hasattr(found, "z")
            else found.cache
        )

        def combine(kept: Any, current: Array, found: Any = found) -> Any:
            # Another branch of `optax.partition` trains this array.
            if isinstance(kept, optax.MaskedNode):
                return current
            if isinstance(found, optax.contrib.ScheduleFreeState):
                return optax.contrib.schedule_free_eval_params(found._replace(z=kept), current)
            return (
                kept
                if isinstance(found, _WithSlowWeights)
                else jnp.where(found.steps_since_sync, kept, current)
            )

        if own is not None:
            scored = jax.tree.map(
                combine, own, scored or params, is_leaf=lambda x: isinstance(x, optax.MaskedNode)
            )
    return scored


def to_stored(layout: str | None, state: optax.OptState) -> dict[str, PyTree]:
    """The optimiser's state as plain dicts of arrays, so that a checkpoint does not depend on
    Optax's classes.

    The `layout` `sgd` has `momentum`, and `adamw` also `square`. Any other numbers the state's
    arrays.
    """
    if layout in _STORED_NAMES:
        return {
            stored: optax.tree_utils.tree_get(state, field)
            for stored, field in _STORED_NAMES[layout].items()
        }
    arrays = (
        jax.random.key_data(x) if _is_key(x) else jnp.asarray(x) for x in jax.tree.leaves(state)
    )
    # Orbax refuses an empty array.
    return {f"array{index:05}": x for index, x in enumerate(arrays) if x.size}


def from_stored(
    layout: str | None, stored: Mapping[str, PyTree], fresh: optax.OptState, step: Any
) -> optax.OptState:
    """Undoes `to_stored`, given the `fresh` state of the transformation for this step's learning
    rate.
    """
    if layout in _STORED_NAMES:
        fields = {field: stored[name] for name, field in _STORED_NAMES[layout].items()}
        return optax.tree_utils.tree_set(
            fresh, **fields, **({"count": step} if layout == "adamw" else {})
        )
    leaves, structure = jax.tree.flatten_with_path(fresh)

    def restored(index: int, path: tuple[Any, ...], leaf: Array) -> Array:
        # `inject_hyperparams` would keep the first step's rate.
        if jax.tree_util.GetAttrKey("hyperparams") in path:
            return leaf
        value = stored.get(f"array{index:05}", leaf)
        return (
            jax.random.wrap_key_data(value, impl=jax.random.key_impl(leaf))
            if _is_key(leaf)
            else value
        )

    return jax.tree.unflatten(
        structure, [restored(index, *leaf) for index, leaf in enumerate(leaves)]
    )


def _is_key(x: Any) -> bool:
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
