"""Passes over the votes, which are made for one child and `LANES` examples at a time, and never stored.

The lanes of a vector are examples, so no sum crosses lanes, whatever the number of parents or entries. With R blocks of
examples, the arrays of vectors are

    pose    [R, N, X, C]     pairs   [R, N, M]     states of the parents  [R, M, D], or [R, M]

and the weights are floats [N, K, C]. A child's votes, weights @ poseᵀ, are [K, X], which is read as [M, D]. For a pose
that is a vector, X is 1. For a P×P matrix, X and C are P, and a vote's entries are listed column by column.

A part of a kernel takes a range of the children. So it has its own sums over them, but no other shares its weights.
"""

from collections.abc import Collection, Sequence
from typing import Annotated, Any, NamedTuple

import jax.numpy as jnp

from sr_jax.kernels.cpu import matrix_poses
from sr_jax.kernels.cpu.elementwise import clear, dot, maximum, softmax, through_softmax
from sr_jax.kernels.cpu.kernel import MOST_IN_A_LIST, In, InList, Out, Scratch, kernel, parts_for, share
from sr_jax.kernels.cpu.layout import from_vectors, vectors_in
from sr_jax.kernels.cpu.matmul import matmul
from sr_jax.kernels.cpu.vectors import (
    LANES,
    Floats,
    Vector,
    Vectors,
    floats,
    inlined,
    registers,
    reshaped,
    splat,
    transpose_square,
)
from sr_jax.kernels.passes.skeleton import add_up
from sr_jax.types import Array

GROUP = 8
"""The votes of so many children are made at once, so that a parent's state is read once for all of them."""
_CACHED_WEIGHTS = 1 << 16
_LEAST_MASS = 1e-30


@inlined
def visit(step: int, first: int, last: int, blocks: int, together: int) -> tuple[int, int]:
    """The child and the block of one of the (last − first) · blocks steps over some children.

    So many children go through all blocks `together`, before the next ones start. So their weights stay in the cache,
    and a block's states are fetched only once for all of them.
    """
    turn, place = divmod(step, together * blocks)
    start = first + turn * together
    block, child = divmod(place, min(together, last - start))
    return start + child, block


@inlined
def make_votes(weights: Floats, pose: Vectors, offsets: Floats, votes: Vectors) -> None:
    """One child's weights [K, C], pose [X, C] and offsets [1, D], which may be absent -> votes [M, D]."""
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
            transpose_square(pose[x, column * LANES : (column + 1) * LANES], rows[x * LANES : (x + 1) * LANES, column])


@inlined
def _make_group(weights: Floats, pose: Vectors, offsets: Floats, children: slice, votes: Vectors) -> None:
    """The votes [children, M, D] of one block's pose [N, X, C]."""
    for child in range(children.start, children.stop):
        make_votes(weights[child], pose[child], offsets[child : child + 1], votes[child - children.start])


@inlined
def _score(votes: Vectors, linear: Vectors, quadratic: Vectors, centre: Vectors, t: Vectors) -> None:
    """Adds to t [children, M]. Each state is [1, M, D], or absent."""
    for parent in range(t.shape[1]):
        for child in range(len(t)):
            v, total = votes[child, parent], t[child, parent]
            if not quadratic.size:
                total += dot(v, linear[0, parent])
            elif not linear.size:
                for entry in range(len(v)):
                    offset = v[entry] - centre[0, parent, entry]
                    total += offset * quadratic[0, parent, entry] * offset
            else:
                for entry in range(len(v)):
                    offset = v[entry] - centre[0, parent, entry]
                    total += offset * (linear[0, parent, entry] + quadratic[0, parent, entry] * offset)
            t[child, parent] = total


@inlined
def _gather(w: Vectors, votes: Vectors, first: Vectors) -> None:
    """For one parent: first [D] += Σ_i w v, for w [children] and votes [children, D]."""
    for entry in range(len(first)):
        first[entry] += dot(w, votes[:, entry])


@inlined
def _gather_moments(w: Vectors, votes: Vectors, origin: Vectors, first: Vectors, second: Vectors) -> None:
    for entry in range(len(first)):
        offsets = squares = splat(0)
        for child in range(len(w)):
            offset = votes[child, entry] - origin[entry]
            offsets += w[child] * offset
            squares += w[child] * offset * offset
        first[entry] += offsets
        second[entry] += squares


@inlined
def _move_mean(
    w: Vectors, votes: Vectors, masses: tuple[Vector, Vector], mean: Vectors, first: Vectors, second: Vectors
) -> None:
    """Moves a running mean to where it will be with these children. The sums so far are then about the new mean."""
    mass_before, mass_after = masses
    inverse_mass = 1 / maximum(mass_after, splat(_LEAST_MASS))
    for entry in range(len(first)):
        moved = (mass_before * mean[entry] + dot(w, votes[:, entry])) * inverse_mass
        shift = mean[entry] - moved
        second[entry] += shift * (2 * first[entry] + mass_before * shift)
        first[entry] += mass_before * shift
        mean[entry] = moved


@kernel
def _sweep(
    part: int,
    parts: int,
    pose: Annotated[Vectors, In("R N X C")],
    weights: Annotated[Floats, In("N K C", "floats")],
    offsets: Annotated[Floats, In("N D", "floats")],
    activation: Annotated[Vectors, In("R N")],
    given: Annotated[Vectors, In("R N M")],
    bias: Annotated[Vectors, In("R M")],
    linear: Annotated[Vectors, In("R M D")],
    quadratic: Annotated[Vectors, In("R M D")],
    centre: Annotated[Vectors, In("R M D")],
    coefficients: Annotated[Vectors, In("R N M")],
    origin: Annotated[Vectors, In("R M D")],
    normalises: int,
    pairs: Annotated[Vectors, Out("R N M")],
    d_activation: Annotated[Vectors, Out("R N")],
    mass: Annotated[Vectors, Out("parts R M")],
    mean: Annotated[Vectors, Out("parts R M D")],
    first: Annotated[Vectors, Out("parts R M D")],
    second: Annotated[Vectors, Out("parts R M D")],
    votes: Annotated[Vectors, Scratch("group spaced_M D")],
    group_t: Annotated[Vectors, Scratch("group M")],
) -> None:
    """See `sweep`."""
    blocks, parents = len(pose), group_t.shape[1]
    if mass.size:
        clear(mass[part])
    for sums in (mean, first, second):
        if sums.size:
            clear(reshaped(sums[part], (blocks * parents, votes.shape[2])))

    start, stop = share(pose.shape[1], part, parts)
    groups = (stop - start + GROUP - 1) // GROUP
    # As many groups go through the blocks together as have room for their weights in the cache.
    together = max(_CACHED_WEIGHTS // (GROUP * weights.shape[1] * weights.shape[2]), 1)
    for step in range(groups * blocks):
        group, block = visit(step, 0, groups, blocks, together)
        eldest = start + group * GROUP
        t = group_t[: stop - eldest]
        _make_group(weights, pose[block], offsets, slice(eldest, eldest + len(t)), votes)
        for index in range(len(t)):
            for parent in range(parents):
                if given.size:
                    t[index, parent] = given[block, eldest + index, parent]
                elif linear.size or quadratic.size:
                    t[index, parent] = bias[block, parent] if bias.size else splat(0)
                else:
                    t[index, parent] = splat(1)
        if linear.size or quadratic.size:
            own = slice(block, block + 1)
            _score(votes, linear[own], quadratic[own], centre[own], t)

        for index in range(len(t)):
            child, row = eldest + index, t[index]
            a = activation[block, child] if activation.size else splat(1)
            if normalises:
                softmax(row, row)
            total = through_softmax(coefficients[block, child], a, row) if coefficients.size else splat(0)
            for parent in range(parents):
                if pairs.size:
                    pairs[block, child, parent] = row[parent]
                if not coefficients.size:
                    total += row[parent]
                    row[parent] *= a
            if d_activation.size:
                d_activation[block, child] = total

        for parent in range(parents if first.size else 0):
            w, v, place = t[:, parent], votes[:, parent], (part, block, parent)
            if mass.size:
                before = mass[place]
                for index in range(len(w)):
                    mass[place] += w[index]
                if mean.size:
                    _move_mean(w, v, (before, mass[place]), mean[place], first[place], second[place])
            if second.size:
                about = mean[place] if mean.size else origin[block, parent]
                _gather_moments(w, v, about, first[place], second[place])
            else:
                _gather(w, v, first[place])


@inlined
def _votes_gradient(w: Vectors, linear: Vectors, slope: Vectors, centre: Vectors, votes: Vectors) -> None:
    """Replaces a group's votes by Σ_t w (linear + slope (v − centre)), for w [T, M, group] and states [1, M, D, T].

    It takes a whole group, because the sums then stay in registers. What it makes of missing children is never read.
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

    For 4×4 poses, the weights' gradient is `d_matrices`, with a child's in one row. Otherwise it is `d_weights`.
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
                        w[term, parent, index] = a * factors[block, eldest + index, parent] if factors.size else a
            if slope.size:
                _make_group(weights, pose[block], offsets, slice(eldest, eldest + count), votes)
            own = slice(block, block + 1)
            _votes_gradient(w, linear[own], slope[own], centre[own], votes)

            for index in range(count):
                child, d_matrix = eldest + index, reshaped(votes[index], (weights.shape[1], columns))
                matmul(weights[child].T, d_matrix, d_columns, False)
                for x in range(columns):
                    for column in range(pose.shape[3]):
                        d_pose[block, child, x, column] = d_columns[column, x]
                if d_weights.size:
                    examples_to_rows(pose[block, child], rows)
                    matmul(floats(d_matrix), rows, d_weights[child], block > 0)
                elif d_matrices.size:
                    matrix_poses.add_weights_gradient(d_matrix, pose[block, child], by_lane[index], block > 0)
                    if block == blocks - 1:
                        matrix_poses.add_lanes(by_lane[index], d_matrices[child])


class Layer(NamedTuple):
    """What makes the votes, in the layouts above. The offsets [N, D] and the activation [R, N] may be None."""

    pose: Array
    weights: Array
    parents: int
    offsets: Any = None
    activation: Any = None

    @property
    def sizes(self) -> dict[str, int]:
        """Of the axes that no input need have."""
        entries, rest = divmod(self.weights.shape[1] * self.pose.shape[2], self.parents)
        assert not rest
        # An odd number of parents keeps the children's votes from competing for one set of the cache.
        return {"M": self.parents, "spaced_M": self.parents | 1, "D": entries, "group": GROUP}

    @property
    def parts(self) -> int:
        """How many threads a pass can keep busy."""
        blocks, children, columns, depth, _ = self.pose.shape
        return parts_for(blocks * children * self.weights.shape[1] * columns * (depth + 8), children)

    @property
    def operands(self) -> dict[str, Any]:
        return {"pose": self.pose, "weights": self.weights, "offsets": self.offsets, "activation": self.activation}


class Sums(NamedTuple):
    """The results of `sweep`. Those that were not asked for are None.

    With a `mean`, each of the last four has a first axis, for the parts.
    """

    pairs: Any
    d_activation: Any
    mass: Any
    mean: Any
    first: Any
    second: Any


def sweep(layer: Layer, gives: Collection[str], normalises: bool = False, **operands: Any) -> Sums:
    """One pass over the votes v, in three stages. Every operand is optional, and `gives` names the wanted `Sums`.

    1. Score: t[i,j] = bias[j] + Σ_h linear v, or with `quadratic`, bias[j] + Σ_h (v − centre) (linear + quadratic
       (v − centre)). Without either, t is `given`, or else 1.
    2. With `normalises`, t = softmax_j(t). Backward, t is the gradient of w = a · `coefficients`, and becomes that of
       their logits. `pairs` is t, and `d_activation` is the gradient of a. Without `coefficients`, that is Σ_j t.
    3. Gather, with w = a t, or backward with w = t: mass = Σ_i w and first = Σ_i w v. With an `origin`,
       first = Σ_i w (v − origin) and second = Σ_i w (v − origin)². With `mean`, the origin is each part's own mean.
    """
    operands = dict.fromkeys(("given", "bias", "linear", "quadratic", "centre", "coefficients", "origin")) | operands
    assert (operands["quadratic"] is None) == (operands["centre"] is None)
    assert (operands["origin"] is not None or "mean" in gives) == ("second" in gives)
    assert "first" in gives or not {"mass", "second"} & set(gives)
    assert "mass" in gives or "mean" not in gives
    without = [name for name in Sums._fields if name not in gives]
    outputs = _sweep(
        layer.parts, sizes=layer.sizes, without=without, normalises=normalises, **layer.operands, **operands
    )
    pairs, d_activation, *shares = (x if name in gives else None for name, x in zip(Sums._fields, outputs, strict=True))
    if "mean" not in gives:
        shares = [None if x is None else add_up(list(x)) for x in shares]
    return Sums(pairs, d_activation, *shares)


class Term(NamedTuple):
    """One term of the votes' gradient: pairs[i,j] (linear + slope (v − centre)), and times a[i] if it `is_scaled`.

    Pairs that are None count as 1. Either all terms have a slope and a centre, or none has.
    """

    pairs: Any
    linear: Any
    slope: Any = None
    centre: Any = None
    is_scaled: bool = False


def pull_back(layer: Layer, terms: Sequence[Term], wants_weights: bool) -> tuple[Array, Any]:
    """The gradients of the pose and the weights, where the votes' gradient is the sum of `terms`."""
    _, _, columns, depth, _ = layer.pose.shape
    sizes = {**layer.sizes, "width": vectors_in(depth), "examples": columns * LANES}
    are_matrices = (columns, depth) == (matrix_poses.SIDE, matrix_poses.SIDE)
    sizes |= {"flat": vectors_in(layer.weights[0].size), "matrices": GROUP * are_matrices}
    without = {"d_weights": are_matrices or not wants_weights, "d_matrices": not (are_matrices and wants_weights)}
    terms = sorted(terms, key=lambda term: not term.is_scaled)
    assert layer.activation is not None or not terms[0].is_scaled
    shares = []
    for start in range(0, len(terms), MOST_IN_A_LIST):
        pairs, linear, slope, centre, is_scaled = zip(*terms[start : start + MOST_IN_A_LIST], strict=True)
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
