"""Makes lookahead, SAM, schedule-free optimisers and line searches work as the others do."""

import logging
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from optax.contrib import SAMState, ScheduleFreeState

from sr_jax.types import Array, PyTree

_LINE_SEARCHES = (optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState)


class _WithSlowWeights(NamedTuple):
    """The state of a lookahead optimiser, with its slow weights.

    Optax expects to find those among the parameters.
    """

    inner: optax.OptState
    slow: PyTree


def adapted(made: Any, params: PyTree) -> optax.GradientTransformationExtraArgs:
    """An optimiser function's result, made to take plain `params` and any extra argument."""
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
    looks_ahead = states_in(shapes, optax.LookaheadState)
    is_sam = states_in(shapes, SAMState)
    searches_a_line = states_in(shapes, _LINE_SEARCHES)

    def init(params: PyTree) -> optax.OptState:
        return _WithSlowWeights(made.init(params), params) if looks_ahead else made.init(params)

    def update(
        grads: PyTree, state: Any, params: PyTree = None, **objective: Any
    ) -> tuple[PyTree, Any]:
        if is_sam:  # It takes this argument and no other.
            gradient = jax.grad(objective["value_fn"])
            objective = {"grad_fn": lambda params, _: gradient(params)}
        if searches_a_line:  # It refuses any argument that it does not know.
            del objective["obj_fn"]
        if not looks_ahead:
            return made.update(grads, state, params, **objective)

        both = optax.LookaheadParams(params, state.slow)
        try:
            updates, inner = made.update(grads, state.inner, both, **objective)
        except (ValueError, AttributeError) as error:
            raise ValueError(
                f"optax.lookahead must wrap the whole optimiser, and not a part of it. {error}"
            ) from error
        return updates.fast, _WithSlowWeights(inner, optax.apply_updates(state.slow, updates.slow))

    return optax.GradientTransformationExtraArgs(init, update)


def _is_not_about_lookahead(record: logging.LogRecord) -> bool:
    """Optax warns when lookahead's state is made from plain parameters, as is intended here."""
    return "lookahead init" not in str(record.msg)


def states_in(state: optax.OptState, state_class: Any) -> list[Any]:
    """The states of a class within the state of a whole chain."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, state_class))
    return [node for node in nodes if isinstance(node, state_class)]


def weights_to_score(state: optax.OptState, params: PyTree) -> PyTree | None:
    """The weights that the optimiser's authors evaluate, or None if those are `params`."""
    scored = None
    for found in states_in(state, (_WithSlowWeights, ScheduleFreeState, SAMState)):
        if _kept_weights(found) is not None:
            scored = _scored_by(found, scored or params)
    return scored


def _kept_weights(state: Any) -> PyTree | None:
    if isinstance(state, _WithSlowWeights):
        return state.slow
    return state.z if isinstance(state, ScheduleFreeState) else state.cache


def _scored_by(state: Any, params: PyTree) -> PyTree:
    """Lookahead's slow weights, a schedule-free average, or SAM's weights before its step up."""

    def is_masked(kept: Any) -> bool:
        return isinstance(kept, optax.MaskedNode)

    def scored(kept: Any, current: Array) -> Any:
        if is_masked(kept):  # Another branch of `optax.partition` trains this array.
            return current
        if isinstance(state, ScheduleFreeState):
            return optax.contrib.schedule_free_eval_params(state._replace(z=kept), current)
        if isinstance(state, SAMState):
            return jnp.where(state.steps_since_sync, kept, current)
        return kept

    return jax.tree.map(scored, _kept_weights(state), params, is_leaf=is_masked)
