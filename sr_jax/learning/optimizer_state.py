"""An optimiser's state as plain dicts of arrays, so that checkpoints need no class of Optax's."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from sr_jax.types import PyTree

_OPTAX_NAMES = {"sgd": {"momentum": "trace"}, "adamw": {"momentum": "mu", "square": "nu"}}


def to_stored(layout: str | None, state: optax.OptState) -> dict[str, PyTree]:
    """The `layout` `sgd` has `momentum`, and `adamw` also has `square`.

    Any other numbers the state's arrays.
    """
    if layout in _OPTAX_NAMES:
        return {
            ours: optax.tree_utils.tree_get(state, theirs)
            for ours, theirs in _OPTAX_NAMES[layout].items()
        }
    stored = {}
    for index, leaf in enumerate(jax.tree.leaves(state)):
        array = jax.random.key_data(leaf) if _is_key(leaf) else jnp.asarray(leaf)
        if array.size:  # Orbax refuses an empty array.
            stored[_numbered(index)] = array
    return stored


def from_stored(
    layout: str | None, stored: Mapping[str, PyTree], fresh: optax.OptState, step: Any
) -> optax.OptState:
    """Undoes `to_stored`, given the transformation's `fresh` state at this step's rate."""
    if layout in _OPTAX_NAMES:
        fields = {theirs: stored[ours] for ours, theirs in _OPTAX_NAMES[layout].items()}
        if layout == "adamw":
            fields["count"] = step
        return optax.tree_utils.tree_set(fresh, **fields)

    fresh_leaves, structure = jax.tree.flatten_with_path(fresh)
    leaves = []
    for index, (path, leaf) in enumerate(fresh_leaves):
        # `inject_hyperparams` keeps the learning rate in its state, where it would stay the first
        # step's.
        is_hyperparameter = jax.tree_util.GetAttrKey("hyperparams") in path
        if is_hyperparameter or _numbered(index) not in stored:
            leaves.append(leaf)
        elif _is_key(leaf):
            leaves.append(
                jax.random.wrap_key_data(stored[_numbered(index)], impl=jax.random.key_impl(leaf))
            )
        else:
            leaves.append(stored[_numbered(index)])
    return jax.tree.unflatten(structure, leaves)


def _numbered(index: int) -> str:
    return f"array{index:05}"


def _is_key(x: Any) -> bool:
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
