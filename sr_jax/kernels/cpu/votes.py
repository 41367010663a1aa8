"""The votes, which are made for one child and `LANES` examples at a time, and never stored.

The lanes of a vector are examples, so no sum crosses lanes, whatever the number of parents or
entries. With R blocks of examples, the arrays of vectors are

    pose    [R, N, X, C]     pairs   [R, N, M]     states of the parents  [R, M, D], or [R, M]

and the weights are floats [N, K, C]. A child's votes, weights @ poseᵀ, are [K, X], which is read as
[M, D]. For a pose that is a vector, X is 1. For a P×P matrix, X and C are P, and a vote's entries
are listed column by column.

A part of a kernel takes a range of the children. So it has its own sums over them, but no other
shares its weights.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp

from sr_jax.kernels.cpu import matrix_poses
from sr_jax.kernels.cpu.kernel import parts_for
from sr_jax.kernels.cpu.matmul import matmul
from sr_jax.kernels.cpu.vectors import (
    LANES,
    Floats,
    Vector,
    Vectors,
    inlined,
    reshaped,
    transpose_square,
)
from sr_jax.types import Array

GROUP = 8
"""So many children's votes are made at once, so that they share one read of a parent's state."""


@inlined
def visit(step: int, first: int, last: int, blocks: int, together: int) -> tuple[int, int]:
    """The child and the block of one of the (last − first) · blocks steps over some children.

    So many children go through all blocks `together`, before the next ones start. So their weights
    stay in the cache, and a block's states are fetched only once for all of them.
    """
    turn, place = divmod(step, together * blocks)
    start = first + turn * together
    block, child = divmod(place, min(together, last - start))
    return start + child, block


@inlined
def make_votes(weights: Floats, pose: Vectors, offsets: Floats, votes: Vectors) -> None:
    """One child's weights [K, C], pose [X, C] and offsets [1, D] or none -> votes [M, D]."""
    products = reshaped(votes, (len(weights), len(pose)))
    if pose.shape == (matrix_poses.SIDE, matrix_poses.SIDE):
        matrix_poses.make_votes(weights, pose, products)
    else:
        matmul(weights, pose.T, products, False)
    if offsets.size:
        for parent in range(len(weights) * len(pose) // votes.shape[1]):
            for entry in range(votes.shape[1]):
                votes[parent, entry] += offsets[0, entry]


@inlined
def add_weighted(weights: Vectors, scale: Vector, votes: Vectors, sums: Vectors) -> None:
    """sums[j, h] += scale · weights[j] · votes[j, h]."""
    for parent in range(votes.shape[0]):
        weight = scale * weights[parent]
        for entry in range(votes.shape[1]):
            sums[parent, entry] += weight * votes[parent, entry]


@inlined
def examples_to_rows(pose: Vectors, rows: Vectors) -> None:
    """[X, C] -> [X · LANES, ⌈C / LANES⌉], so that a sum over the examples is a matrix product."""
    for x in range(len(pose)):
        for column in range(rows.shape[1]):
            transpose_square(
                pose[x, column * LANES : (column + 1) * LANES],
                rows[x * LANES : (x + 1) * LANES, column],
            )


@inlined
def make_group(
    weights: Floats, pose: Vectors, offsets: Floats, children: slice, votes: Vectors
) -> None:
    """The votes [children, M, D] of one block's pose [N, X, C]."""
    for child in range(children.start, children.stop):
        make_votes(
            weights[child], pose[child], offsets[child : child + 1], votes[child - children.start]
        )


class VoteInputs(NamedTuple):
    """What makes the votes, in the layouts above.

    The offsets [N, D] and the activation [R, N] may be None.
    """

    pose: Array
    weights: Array
    parents: int
    offsets: Any = None
    activation: Any = None

    @property
    def sizes(self) -> dict[str, int]:
        """The sizes of the axes that a kernel cannot take from its inputs."""
        entries, rest = divmod(self.weights.shape[1] * self.pose.shape[2], self.parents)
        assert not rest
        # An odd number of parents keeps the children's votes from competing for one set of the
        # cache.
        return {"M": self.parents, "spaced_M": self.parents | 1, "D": entries, "group": GROUP}

    @property
    def parts(self) -> int:
        """How many threads a pass can keep busy."""
        blocks, children, columns, depth, _ = self.pose.shape
        votes = blocks * children * self.weights.shape[1] * columns
        return parts_for(votes * (depth + 8), children)

    @property
    def operands(self) -> dict[str, Any]:
        return {
            "pose": self.pose,
            "weights": self.weights,
            "offsets": self.offsets,
            "activation": self.activation,
        }


def as_rows(weights: Array, as_matrices: bool) -> Array:
    """W [N, M, D, C], or for matrices W [N, M, P, P] -> [N, K, C]."""
    rows = jnp.swapaxes(weights, 2, 3) if as_matrices else weights
    return rows.reshape(len(rows), -1, rows.shape[3])


def from_rows(rows: Any, parents: int, as_matrices: bool) -> Any:
    """Undoes `as_rows`. None stays None."""
    if rows is None:
        return None
    weights = rows.reshape(len(rows), parents, -1, rows.shape[2])
    return jnp.swapaxes(weights, 2, 3) if as_matrices else weights
