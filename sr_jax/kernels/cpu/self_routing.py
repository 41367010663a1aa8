"""Self-routing: one kernel forward and one backward, which computes the coefficients again.

The layouts are those of `votes.py`.
"""

import dataclasses
from collections.abc import Sequence
from typing import Annotated

from sr_jax.kernels import xla_routing
from sr_jax.kernels.cpu.elementwise import clear, dot, softmax, through_softmax
from sr_jax.kernels.cpu.kernel import In, Out, Scratch, kernel, parts_for, share
from sr_jax.kernels.cpu.layout import from_vectors, lanes_to_rows, rows_to_lanes, vectors_in
from sr_jax.kernels.cpu.matmul import matmul
from sr_jax.kernels.cpu.operation import Arrays, Operation
from sr_jax.kernels.cpu.vectors import LANES, Floats, Vectors, floats, inlined, reshaped, splat
from sr_jax.kernels.cpu.votes import GROUP, add_weighted, examples_to_rows, visit
from sr_jax.types import Array, Capsules, PyTree


@inlined
def make_logits(w2: Floats, b2: Floats, pose: Vectors, logits: Vectors) -> None:
    """One child's W2 [M, C], b2 [M] and pose [C] -> logits [M]."""
    for parent in range(len(logits)):
        logits[parent] = splat(b2[parent])
    matmul(w2, reshaped(pose, (len(pose), 1)), reshaped(logits, (len(logits), 1)), True)


@inlined
def add_router_gradients(
    d_logits: Vectors, rows: Vectors, d_w2: Vectors, d_b2: Vectors, adds: bool
) -> None:
    """Adds one block to the gradients of a child's W2 and b2.

    `rows` are its poses, with the examples as rows.
    """
    matmul(floats(reshaped(d_logits, (len(d_logits), 1))), rows, d_w2, adds)
    for parent in range(len(d_logits)):
        d_b2[parent] = d_b2[parent] + d_logits[parent] if adds else d_logits[parent]


@kernel
def _forward(
    part: int,
    parts: int,
    pose: Annotated[Vectors, In("R N C")],
    activation: Annotated[Vectors, In("R N")],
    w1: Annotated[Floats, In("N M D C", "floats")],
    w2: Annotated[Floats, In("N M C", "floats")],
    b2: Annotated[Floats, In("N M", "floats")],
    total: Annotated[Vectors, Out("parts R M D")],
    mass: Annotated[Vectors, Out("parts R M")],
    votes: Annotated[Vectors, Scratch("M D")],
    c: Annotated[Vectors, Scratch("M")],
) -> None:
    blocks, children, depth = pose.shape
    parents, entries = votes.shape
    clear(mass[part])
    clear(reshaped(total[part], (blocks * parents, entries)))
    start, stop = share(children, part, parts)
    for step in range((stop - start) * blocks):
        child, block = visit(step, start, stop, blocks, GROUP)
        u, a = pose[block, child], activation[block, child]
        make_logits(w2[child], b2[child], u, c)
        softmax(c)
        weights = reshaped(w1[child], (parents * entries, depth))
        matmul(weights, reshaped(u, (depth, 1)), reshaped(votes, (parents * entries, 1)), False)
        add_weighted(c, a, votes, total[part, block])
        for parent in range(parents):
            mass[part, block, parent] += a * c[parent]


@kernel
def _backward(
    part: int,
    parts: int,
    pose: Annotated[Vectors, In("R N C")],
    activation: Annotated[Vectors, In("R N")],
    w1: Annotated[Floats, In("N M D C", "floats")],
    w2: Annotated[Floats, In("N M C", "floats")],
    b2: Annotated[Floats, In("N M", "floats")],
    d_total: Annotated[Vectors, In("R M D")],
    d_mass: Annotated[Vectors, In("R M")],
    d_pose: Annotated[Vectors, Out("R N C")],
    d_activation: Annotated[Vectors, Out("R N")],
    d_w1: Annotated[Vectors, Out("N M D width")],
    d_w2: Annotated[Vectors, Out("N M width")],
    d_b2: Annotated[Vectors, Out("N M")],
    c: Annotated[Vectors, Scratch("M")],
    d_w: Annotated[Vectors, Scratch("M")],
    pulled: Annotated[Vectors, Scratch("M C")],
    d_votes: Annotated[Vectors, Scratch("M D")],
    rows: Annotated[Vectors, Scratch("examples width")],
) -> None:
    """The backward pass needs no votes.

    With pulled[j] = W1[j]ᵀ d_total[j], the gradient of w[j] is pulled[j] · u, and that of u is
    Σ_j w[j] pulled[j].
    """
    blocks, children, depth = pose.shape
    parents, entries = d_votes.shape
    start, stop = share(children, part, parts)
    for step in range((stop - start) * blocks):
        child, block = visit(step, start, stop, blocks, GROUP)
        u, a = pose[block, child], activation[block, child]
        make_logits(w2[child], b2[child], u, c)
        softmax(c)
        for parent in range(parents):
            cotangent = reshaped(d_total[block, parent], (entries, 1))
            matmul(w1[child, parent].T, cotangent, reshaped(pulled[parent], (depth, 1)), False)
            d_w[parent] = dot(pulled[parent], u) + d_mass[block, parent]
        d_activation[block, child] = through_softmax(c, a, d_w)
        matmul(
            w2[child].T,
            reshaped(d_w, (parents, 1)),
            reshaped(d_pose[block, child], (depth, 1)),
            False,
        )
        for entry in range(depth):
            d_pose[block, child, entry] += a * dot(c, pulled[:, entry])
        if d_w1.size:
            examples_to_rows(pose[block, child : child + 1], rows)
            add_router_gradients(d_w, rows, d_w2[child], d_b2[child], block > 0)
            for parent in range(parents):
                w = a * c[parent]
                for entry in range(entries):
                    d_votes[parent, entry] = w * d_total[block, parent, entry]
            d_matrix = floats(reshaped(d_votes, (parents * entries, 1)))
            matmul(
                d_matrix, rows, reshaped(d_w1[child], (parents * entries, rows.shape[1])), block > 0
            )


@dataclasses.dataclass(frozen=True)
class SelfRouting(Operation):
    """Σ_i w W1 u [B, M, D] and Σ_i w [B, M], for W1 [N, M, D, C], W2 [N, M, C] and b2 [N, M]."""

    def in_xla(self, w1: Array, w2: Array, b2: Array, *children: Array) -> PyTree:
        return xla_routing.self_routing("fast", w1, w2, b2, None, Capsules(*children))

    def forward(
        self, has_backward: bool, w1: Array, w2: Array, b2: Array, pose: Array, activation: Array
    ) -> PyTree:
        lanes: PyTree = {"pose": rows_to_lanes(pose), "activation": rows_to_lanes(activation)}
        shares = _forward(_parts(w1, lanes["pose"]), w1=w1, w2=w2, b2=b2, **lanes)
        return tuple(lanes_to_rows(x.sum(axis=0), len(pose)) for x in shares), lanes

    def backward(
        self, wanted: Sequence[bool], inputs: Arrays, lanes: PyTree, cotangents: PyTree
    ) -> Arrays:
        w1, w2, b2, pose, _ = inputs
        wants_weights = any(wanted[:3])
        d_pose, d_activation, d_w1, d_w2, d_b2 = _backward(
            _parts(w1, lanes["pose"]),
            sizes={"examples": LANES, "width": vectors_in(w2.shape[2])},
            without=() if wants_weights else ("d_w1", "d_w2", "d_b2"),
            w1=w1,
            w2=w2,
            b2=b2,
            d_total=rows_to_lanes(cotangents[0]),
            d_mass=rows_to_lanes(cotangents[1]),
            **lanes,
        )
        d_children = lanes_to_rows(d_pose, len(pose)), lanes_to_rows(d_activation, len(pose))
        if not wants_weights:
            return None, None, None, *d_children
        return (
            from_vectors(d_w1, w1.shape[3]),
            from_vectors(d_w2, w2.shape[2]),
            d_b2.sum(axis=2),
            *d_children,
        )


def _parts(w1: Array, pose: Array) -> int:
    return parts_for(len(pose) * w1.size, len(w1))
