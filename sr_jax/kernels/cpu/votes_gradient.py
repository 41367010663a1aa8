"""The gradients of the poses and the weights, from the factors of the votes' gradient.

`votes.py` has the layouts.
"""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import jax.numpy as jnp

from sr_jax.kernels.cpu import matrix_poses
from sr_jax.kernels.cpu.kernel import MOST_IN_A_LIST, In, InList, Out, Scratch, kernel, share
from sr_jax.kernels.cpu.layout import from_vectors, vectors_in
from sr_jax.kernels.cpu.matmul import matmul
from sr_jax.kernels.cpu.vectors import (
    LANES,
    Floats,
    Vectors,
    floats,
    inlined,
    registers,
    reshaped,
    splat,
)
from sr_jax.kernels.cpu.votes import GROUP, VoteInputs, examples_to_rows, make_group
from sr_jax.kernels.passes.skeleton import add_up
from sr_jax.types import Array


@inlined
def _votes_gradient(
    w: Vectors, linear: Vectors, slope: Vectors, centre: Vectors, votes: Vectors
) -> None:
    """Replaces a group's votes by Σ_t w (linear + slope (v − centre)).

    w is [T, M, group], and the states are [1, M, D, T]. It takes a whole group, because the sums
    then stay in registers. What it makes of missing children is never read.
    """
    for parent in range(w.shape[1]):
        for entry in range(votes.shape[2]):
            sums = registers(GROUP)
            for term in range(len(w)):
                constant = linear[0, parent, entry, term]
                if slope.size:
                    factor, middle = slope[0, parent, entry, term], centre[0, parent, entry, term]
                    for child in range(GROUP):
                        sums[child] += w[term, parent, child] * (
                            constant + factor * (votes[child, parent, entry] - middle)
                        )
                else:
                    for child in range(GROUP):
                        sums[child] += w[term, parent, child] * constant
            for child in range(GROUP):
                votes[child, parent, entry] = sums[child]


@kernel
def _pull_back(
    part: int,
    parts: int,
    pose: Annotated[Vectors, In("R N X C")],
    weights: Annotated[Floats, In("N K C", "floats")],
    offsets: Annotated[Floats, In("N D", "floats")],
    activation: Annotated[Vectors, In("R N")],
    pairs: Annotated[Vectors, InList("R N M")],
    linear: Annotated[Vectors, In("R M D T")],
    slope: Annotated[Vectors, In("R M D T")],
    centre: Annotated[Vectors, In("R M D T")],
    scaled_terms: int,
    d_pose: Annotated[Vectors, Out("R N X C")],
    d_weights: Annotated[Vectors, Out("N K width")],
    d_matrices: Annotated[Vectors, Out("N flat")],
    votes: Annotated[Vectors, Scratch("group spaced_M D")],
    w: Annotated[Vectors, Scratch("T M group")],
    d_columns: Annotated[Vectors, Scratch("C X")],
    rows: Annotated[Vectors, Scratch("examples width")],
    by_lane: Annotated[Vectors, Scratch("matrices K C")],
) -> None:
    """See `pull_back`. The first `scaled_terms` terms are multiplied by the activation.

    For 4×4 poses, the weights' gradient is `d_matrices`, with a child's in one row. Otherwise it is
    `d_weights`.
    """
    blocks, children, columns, _ = pose.shape
    start, stop = share(children, part, parts)
    for eldest in range(start, stop, GROUP):
        count = min(GROUP, stop - eldest)
        for block in range(blocks):
            for term in range(len(w)):
                factors = pairs[term]
                for index in range(count):
                    a = activation[block, eldest + index] if term < scaled_terms else splat(1)
                    for parent in range(w.shape[1]):
                        w[term, parent, index] = (
                            a * factors[block, eldest + index, parent] if factors.size else a
                        )
            if slope.size:
                make_group(weights, pose[block], offsets, slice(eldest, eldest + count), votes)
            own = slice(block, block + 1)
            _votes_gradient(w, linear[own], slope[own], centre[own], votes)

            for index in range(count):
                child, d_matrix = (
                    eldest + index,
                    reshaped(votes[index], (weights.shape[1], columns)),
                )
                matmul(weights[child].T, d_matrix, d_columns, False)
                for x in range(columns):
                    for column in range(pose.shape[3]):
                        d_pose[block, child, x, column] = d_columns[column, x]
                if d_weights.size:
                    examples_to_rows(pose[block, child], rows)
                    matmul(floats(d_matrix), rows, d_weights[child], block > 0)
                elif d_matrices.size:
                    matrix_poses.add_weights_gradient(
                        d_matrix, pose[block, child], by_lane[index], block > 0
                    )
                    if block == blocks - 1:
                        matrix_poses.add_lanes(by_lane[index], d_matrices[child])


class Term(NamedTuple):
    """One term of the votes' gradient: pairs[i,j] (linear + slope (v − centre)).

    If it `is_scaled`, it is multiplied by a[i]. Pairs that are None count as 1. Either all terms
    have a slope and a centre, or none has.
    """

    pairs: Any
    linear: Any
    slope: Any = None
    centre: Any = None
    is_scaled: bool = False


def pull_back(layer: VoteInputs, terms: Sequence[Term], wants_weights: bool) -> tuple[Array, Any]:
    """The gradients of the pose and the weights, where that of the votes is the sum of `terms`."""
    _, _, columns, depth, _ = layer.pose.shape
    sizes = {**layer.sizes, "width": vectors_in(depth), "examples": columns * LANES}
    are_matrices = (columns, depth) == (matrix_poses.SIDE, matrix_poses.SIDE)
    sizes |= {"flat": vectors_in(layer.weights[0].size), "matrices": GROUP * are_matrices}
    without = {
        "d_weights": are_matrices or not wants_weights,
        "d_matrices": not (are_matrices and wants_weights),
    }
    # The kernel takes the scaled terms first.
    terms = sorted(terms, key=lambda term: not term.is_scaled)
    assert layer.activation is not None or not terms[0].is_scaled
    shares = []
    for start in range(0, len(terms), MOST_IN_A_LIST):
        these = terms[start : start + MOST_IN_A_LIST]
        pairs, linear, slope, centre, is_scaled = zip(*these, strict=True)
        gradients = _pull_back(
            layer.parts,
            sizes={**sizes, "T": len(pairs)},
            without=[name for name, is_left_out in without.items() if is_left_out],
            pairs=pairs,
            linear=jnp.stack(linear, axis=3),
            slope=None if slope[0] is None else jnp.stack(slope, axis=3),
            centre=None if slope[0] is None else jnp.stack(centre, axis=3),
            scaled_terms=sum(is_scaled),
            **layer.operands,
        )
        shares.append(gradients)
    d_pose, d_weights, d_matrices = add_up(shares)
    if not wants_weights:
        return d_pose, None
    if are_matrices:
        return d_pose, from_vectors(d_matrices, layer.weights[0].size).reshape(layer.weights.shape)
    return d_pose, from_vectors(d_weights, depth)
