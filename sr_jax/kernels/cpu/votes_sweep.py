"""One pass over the votes, which scores them and sums them. `votes.py` has the layouts."""

from collections.abc import Collection
from typing import Annotated, Any, NamedTuple

from sr_jax.kernels.cpu.elementwise import clear, dot, maximum, softmax, through_softmax
from sr_jax.kernels.cpu.kernel import In, Out, Scratch, kernel, share
from sr_jax.kernels.cpu.vectors import (
    Floats,
    Vector,
    Vectors,
    inlined,
    reshaped,
    splat,
)
from sr_jax.kernels.cpu.votes import GROUP, VoteInputs, make_group, visit
from sr_jax.kernels.passes.skeleton import add_up

_CACHED_WEIGHTS = 1 << 16
_LEAST_MASS = 1e-30


@inlined
def _score(
    votes: Vectors, linear: Vectors, quadratic: Vectors, centre: Vectors, t: Vectors
) -> None:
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
                    total += offset * (
                        linear[0, parent, entry] + quadratic[0, parent, entry] * offset
                    )
            t[child, parent] = total


@inlined
def _gather(w: Vectors, votes: Vectors, first: Vectors) -> None:
    """For one parent: first [D] += Σ_i w v, for w [children] and votes [children, D]."""
    for entry in range(len(first)):
        first[entry] += dot(w, votes[:, entry])


@inlined
def _gather_moments(
    w: Vectors, votes: Vectors, origin: Vectors, first: Vectors, second: Vectors
) -> None:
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
    w: Vectors,
    votes: Vectors,
    masses: tuple[Vector, Vector],
    mean: Vectors,
    first: Vectors,
    second: Vectors,
) -> None:
    """Moves a running mean to where it will be with these children.

    The sums so far are then about the new mean.
    """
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
    blocks = len(pose)
    parents = group_t.shape[1]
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
        make_group(weights, pose[block], offsets, slice(eldest, eldest + len(t)), votes)

        # Stage 1: score.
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

        # Stage 2: the softmax over the parents, or its derivative.
        for index in range(len(t)):
            child, row = eldest + index, t[index]
            a = activation[block, child] if activation.size else splat(1)
            if normalises:
                softmax(row)
            total = (
                through_softmax(coefficients[block, child], a, row)
                if coefficients.size
                else splat(0)
            )
            for parent in range(parents):
                if pairs.size:
                    pairs[block, child, parent] = row[parent]
                if not coefficients.size:
                    total += row[parent]
                    row[parent] *= a
            if d_activation.size:
                d_activation[block, child] = total

        # Stage 3: gather.
        for parent in range(parents if first.size else 0):
            w, v, place = t[:, parent], votes[:, parent], (part, block, parent)
            if mass.size:
                before = mass[place]
                for index in range(len(w)):
                    mass[place] += w[index]
                if mean.size:
                    _move_mean(
                        w, v, (before, mass[place]), mean[place], first[place], second[place]
                    )
            if second.size:
                about = mean[place] if mean.size else origin[block, parent]
                _gather_moments(w, v, about, first[place], second[place])
            else:
                _gather(w, v, first[place])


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


def sweep(
    layer: VoteInputs, gives: Collection[str], normalises: bool = False, **operands: Any
) -> Sums:
    """One pass over the votes v, in three stages.

    Every operand is optional, and `gives` names the wanted `Sums`.

    1. Score: t[i,j] = bias[j] + Σ_h linear v. With `quadratic`, the sum is
       Σ_h (v − centre) (linear + quadratic (v − centre)). Without either, t is `given`, or else 1.
    2. With `normalises`, t = softmax_j(t). Backward, t is the gradient of w = a · `coefficients`,
       and becomes that of their logits. `pairs` is t, and `d_activation` is the gradient of a.
       Without `coefficients`, that is Σ_j t.
    3. Gather, with w = a t, or backward with w = t: mass = Σ_i w and first = Σ_i w v. With an
       `origin`, first = Σ_i w (v − origin) and second = Σ_i w (v − origin)². With `mean`, the
       origin is each part's own mean.
    """
    optional = ("given", "bias", "linear", "quadratic", "centre", "coefficients", "origin")
    operands = dict.fromkeys(optional) | operands
    assert (operands["quadratic"] is None) == (operands["centre"] is None)
    assert (operands["origin"] is not None or "mean" in gives) == ("second" in gives)
    assert "first" in gives or not {"mass", "second"} & set(gives)
    assert "mass" in gives or "mean" not in gives
    without = [name for name in Sums._fields if name not in gives]
    outputs = _sweep(
        layer.parts,
        sizes=layer.sizes,
        without=without,
        normalises=normalises,
        **layer.operands,
        **operands,
    )
    pairs, d_activation, *shares = (
        x if name in gives else None for name, x in zip(Sums._fields, outputs, strict=True)
    )
    if "mean" not in gives:
        shares = [None if x is None else add_up(list(x)) for x in shares]
    return Sums(pairs, d_activation, *shares)
