"""Cuts a batch into blocks of examples, so that a routing never holds the votes of all of them."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from sr_jax.kernels import platforms
from sr_jax.types import Array, PyTree

_KEPT = "kept for the backward pass"
_POLICY = jax.checkpoint_policies.save_only_these_names(_KEPT)


def split_rows(x: Array, most: int) -> Array:
    """[B, ...] -> [blocks, b, ...] with b <= `most`, as evenly as possible.

    Rows of zeros fill the last block.
    """
    rows = x.shape[0]
    most = max(most, 1)
    if jax.export.is_symbolic_dim(rows):  # JAX cannot prove that the padding below is not negative.
        starts = jnp.arange((rows + most - 1) // most)[:, None] * most
        places = starts + jnp.arange(jax.core.min_dim(rows, most))
        return jnp.take(x, places, axis=0, fill_value=0)
    blocks = -(-rows // most)
    size = -(-rows // blocks)
    padding = [(0, blocks * size - rows)] + [(0, 0)] * (x.ndim - 1)
    return jnp.pad(x, padding).reshape(blocks, size, *x.shape[1:])


def join_rows(x: Array, rows: int) -> Array:
    """Undoes `split_rows`."""
    if jax.export.is_symbolic_dim(rows):
        return x[*jnp.divmod(jnp.arange(rows), x.shape[1])]
    return x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])[:rows]


def map_blocks(
    route: Callable[..., PyTree], inputs: Sequence[Array], votes_per_example: int, least: int
) -> PyTree:
    """`route(*inputs)`, one block of examples at a time.

    The backward pass makes each block's votes again.

    Args:
      route: maps arrays [b, ...] to arrays [b, ...], and treats each example on its own.
      inputs: arrays [B, ...].
      votes_per_example: N · D · M.
      least: a block may hold this many examples, even if they exceed the platform's `block_bytes`,
        or a multiple of it.
    """
    most = max(platforms.tuning().block_bytes // (4 * votes_per_example * least), 1) * least
    route = jax.checkpoint(route, prevent_cse=False, policy=_POLICY)
    outputs = lax.map(lambda block: route(*block), [split_rows(x, most) for x in inputs])
    return jax.tree.map(lambda y: join_rows(y, inputs[0].shape[0]), outputs)


def keep(x: Array) -> Array:
    """Marks a value that the backward pass of `map_blocks` should store, and not compute again."""
    return checkpoint_name(x, _KEPT)
