"""Makes a routing's votes without holding those of the whole batch."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp

from sr_jax import kernels
from sr_jax.kernels import CHILD, ENTRY, PARENT
from sr_jax.numerics import as_linear_maps, transpose_poses
from sr_jax.routing.base import Routing
from sr_jax.types import Array, Capsules

__all__ = ["CHILD", "ENTRY", "PARENT", "Sum", "mean_vote", "route_votes"]

Sum = Callable[..., Array]
"""`total(axis, x, y)` is Σ_axis x y, with the axis kept.

With `term=f` it is Σ_axis f(x, y), for an elementwise f.
"""
_LEAST_BLOCK = 64


def route_votes(
    layer: Routing,
    equations: Callable[[Array, Array, Sum], Sequence[Array]],
    weights: Array,
    children: Capsules,
) -> list[Array]:
    """Runs `equations` on the votes, and records their coefficients.

    Unless the layer is `plain`, this takes b examples at a time, and the backward pass makes their
    votes again. If the layer shares its weights, the votes include the coordinates.

    Args:
      layer: the routing that calls this.
      equations: (votes [N, M, D, b], activations [N, 1, 1, b], a `Sum`) -> (coefficients [N, M, 1,
        b], poses [1, M, D, b], and any more arrays [1, M, X, b]). It must treat each example on its
        own.
      weights: W [N, M, D, C], for v[i,j] = W[i,j] u[i]. Or W [N, M, P, P], for poses that are P×P
        matrices and v[i,j] = u[i] @ W[i,j]. Inside `equations`, a matrix's entries are then listed
        column by column.
      children: pose [B, N, C] and activation [B, N].

    Returns:
      The poses [B, M, D], and each further array as [B, M, X].
    """
    as_matrices = _are_matrices(weights, children)
    offsets = layer.coordinate_offsets(len(weights))

    def route(pose: Array, activation: Array) -> list[Array]:
        votes = kernels.Votes.of(weights, pose, offsets, as_matrices, layer.dtype)
        total = kernels.plain_sum if layer.plain else votes.fast_sum
        coefficients, *results = equations(votes.array, activation.T[:, None, None], total)
        layer.record(coefficients[:, :, 0].transpose(2, 0, 1))
        return [x[0].transpose(2, 0, 1) for x in results]

    if layer.plain:
        pose, *more = route(*children)
    else:
        pose, *more = kernels.map_blocks(
            route, children, len(weights) * layer.parents * layer.pose_size, _LEAST_BLOCK
        )
    return [transpose_poses(pose) if as_matrices else pose, *more]


def mean_vote(weights: Array, children: Capsules) -> Array:
    """mean_i v[i,j], [B, M, D], for the vote attack.

    Coordinates would add nothing, because their mean is 0.
    """
    maps = as_linear_maps(weights) if _are_matrices(weights, children) else weights
    return jnp.einsum("nmdc,bnc->bmd", maps, children.pose) / len(weights)


def _are_matrices(weights: Array, children: Capsules) -> bool:
    rows, columns = weights.shape[2:]
    return rows == columns and rows * columns == children.pose.shape[2]
