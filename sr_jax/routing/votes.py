"""Makes a routing's votes, v[i,j] = W[i,j] u[i], without holding those of the whole batch."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from sr_jax import kernels
from sr_jax.numerics import product, with_offsets
from sr_jax.routing.base import Routing
from sr_jax.types import Array, Capsules, PyTree

CHILD, PARENT, ENTRY = range(3)
"""The axes of the votes. The examples come last, so that a sum over any of these three runs over whole vectors."""
_LEAST_BLOCK = 16


def route_votes(
    layer: Routing, equations: Callable[[Array, Array], tuple[PyTree, Array]], weights: Array, children: Capsules
) -> PyTree:
    """Runs `equations` on the votes, and records their coefficients.

    Unless the layer is `plain`, this takes b examples at a time, and the backward pass makes their votes again. If the
    layer shares its weights, the votes include the coordinates.

    Args:
      layer: the routing that calls this.
      equations: (votes [N, M, D, b], activations [N, 1, 1, b]) -> (any arrays [1, M, X, b], coefficients [N, M, 1, b]).
        It must treat each example on its own.
      weights: W [N, M, D, C].
      children: pose [B, N, C] and activation [B, N].

    Returns:
      The arrays of `equations`, each as [B, M, X].
    """
    weights, pose = with_offsets(weights, children.pose, layer.coordinate_offsets(len(weights)))

    def route(pose: Array, activation: Array) -> tuple[PyTree, Array]:
        votes = product("nmdc,ncb->nmdb", weights, kernels.transposed(pose, (1, 2, 0)), layer.dtype)
        results, coefficients = equations(votes, activation.T[:, None, None])
        return jax.tree.map(lambda x: x[0].transpose(2, 0, 1), results), coefficients[:, :, 0].transpose(2, 0, 1)

    if not layer.plain:
        count = weights.size // weights.shape[-1]
        return kernels.map_blocks(lambda *block: route(*block)[0], (pose, children.activation), count, _LEAST_BLOCK)
    results, coefficients = route(pose, children.activation)
    layer.record(coefficients)
    return results


def mean_vote(weights: Array, children: Capsules) -> Array:
    """mean_i v[i,j], [B, M, D], for the vote attack. Coordinates would add nothing, because their mean is 0."""
    return jnp.einsum("nmdc,bnc->bmd", weights, children.pose) / len(weights)
