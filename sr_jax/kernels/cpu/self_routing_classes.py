"""Self-routing's class layer, which has no votes.

The layouts are those of `votes.py`, except for the poses. They are read only once, so they keep the
examples as rows, [B, N, ⌈C / LANES⌉], and are transposed on the way.

A class's Σ_i a c may be too small for float32. So it is summed under a common factor, exp(top),
where `top` is the largest of log a + logit − max_j logit over the children. The result is exact,
and `top` needs no gradient.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Annotated

import jax
import jax.numpy as jnp

from sr_jax.kernels import xla_routing
from sr_jax.kernels.cpu.elementwise import exp, exponentiate, maximum
from sr_jax.kernels.cpu.kernel import In, Out, Scratch, kernel, parts_for, share
from sr_jax.kernels.cpu.layout import as_vectors, from_vectors, lanes_to_rows, rows_to_lanes
from sr_jax.kernels.cpu.matmul import matmul
from sr_jax.kernels.cpu.operation import Arrays, Operation
from sr_jax.kernels.cpu.self_routing import add_router_gradients, make_logits
from sr_jax.kernels.cpu.vectors import (
    LANES,
    Floats,
    Vector,
    Vectors,
    exceeds,
    fetch,
    floats,
    inlined,
    reshaped,
    splat,
    transpose_square,
    where,
)
from sr_jax.kernels.cpu.votes import visit
from sr_jax.kernels.passes.skeleton import LEAST
from sr_jax.numerics import floor, safe_log
from sr_jax.types import Array, Capsules, PyTree

_STEPS_AHEAD = 4
_TOGETHER = 64  # The router's weights are few, and a row of so many poses fills a page of memory.
_LARGEST_EXPONENT = -math.log(floor(jax.ShapeDtypeStruct((), jnp.float32)))  # type: ignore[arg-type]


@inlined
def _capped_exp(x: Vector) -> Vector:
    """Only an inactive child can reach the cap, which keeps 0 · exp(x) finite."""
    return exp(where(exceeds(x, _LARGEST_EXPONENT), _LARGEST_EXPONENT, x))


@inlined
def _logits_of_rows(w2: Floats, b2: Floats, rows: Vectors, pose: Vectors, logits: Vectors) -> None:
    """`make_logits` for a block of poses with the examples as rows. `pose` is scratch memory."""
    for column in range(rows.shape[1]):
        transpose_square(rows[:, column], pose[column * LANES : (column + 1) * LANES])
    make_logits(w2, b2, pose, logits)


@inlined
def _fetch_ahead(pose: Vectors, step: int, start: int, stop: int) -> None:
    """The rows of a block lie far apart, so the processor would not guess which come next."""
    blocks = (len(pose) + LANES - 1) // LANES
    if step + _STEPS_AHEAD < (stop - start) * blocks:
        child, block = visit(step + _STEPS_AHEAD, start, stop, blocks, _TOGETHER)
        for row in range(block * LANES, min((block + 1) * LANES, len(pose))):
            for column in range(pose.shape[2]):
                fetch(pose[row, child], column)


@kernel
def _forward(
    part: int,
    parts: int,
    pose: Annotated[Vectors, In("B N width")],
    activation: Annotated[Vectors, In("R N")],
    log_activation: Annotated[Vectors, In("R N")],
    w2: Annotated[Floats, In("N M C", "floats")],
    b2: Annotated[Floats, In("N M", "floats")],
    tops: Annotated[Vectors, Out("parts R M")],
    masses: Annotated[Vectors, Out("parts R M")],
    u: Annotated[Vectors, Scratch("C")],
    logits: Annotated[Vectors, Scratch("M")],
    powers: Annotated[Vectors, Scratch("M")],
) -> None:
    blocks, children = activation.shape
    top = tops[part]
    mass = masses[part]
    for block in range(blocks):
        for parent in range(len(logits)):
            top[block, parent], mass[block, parent] = splat(LEAST), splat(0)
    start, stop = share(children, part, parts)
    for step in range((stop - start) * blocks):
        child, block = visit(step, start, stop, blocks, _TOGETHER)
        rows = slice(block * LANES, (block + 1) * LANES)
        _fetch_ahead(pose, step, start, stop)
        _logits_of_rows(w2[child], b2[child], pose[rows, child], u, logits)
        weight = activation[block, child] * exponentiate(logits, powers)
        for parent in range(len(logits)):
            before = top[block, parent]
            after = maximum(logits[parent] + log_activation[block, child], before)
            mass[block, parent] = mass[block, parent] * exp(before - after) + weight * _capped_exp(
                logits[parent] - after
            )
            top[block, parent] = after


@kernel
def _backward(
    part: int,
    parts: int,
    pose: Annotated[Vectors, In("B N width")],
    activation: Annotated[Vectors, In("R N")],
    w2: Annotated[Floats, In("N M C", "floats")],
    b2: Annotated[Floats, In("N M", "floats")],
    w2_vectors: Annotated[Vectors, In("N M width")],
    top: Annotated[Vectors, In("R M")],
    d_mass: Annotated[Vectors, In("R M")],
    d_pose: Annotated[Vectors, Out("B N width")],
    d_activation: Annotated[Vectors, Out("R N")],
    d_w2: Annotated[Vectors, Out("N M width")],
    d_b2: Annotated[Vectors, Out("N M")],
    u: Annotated[Vectors, Scratch("C")],
    logits: Annotated[Vectors, Scratch("M")],
    powers: Annotated[Vectors, Scratch("M")],
    d_logits: Annotated[Vectors, Scratch("M")],
) -> None:
    blocks, children = activation.shape
    start, stop = share(children, part, parts)
    for step in range((stop - start) * blocks):
        child, block = visit(step, start, stop, blocks, _TOGETHER)
        rows = slice(block * LANES, (block + 1) * LANES)
        _fetch_ahead(pose, step, start, stop)
        _logits_of_rows(w2[child], b2[child], pose[rows, child], u, logits)
        normaliser = exponentiate(logits, powers)
        total = splat(0)
        for parent in range(len(logits)):
            d_logits[parent] = (
                d_mass[block, parent]
                * normaliser
                * _capped_exp(logits[parent] - top[block, parent])
            )
            total += d_logits[parent]
        d_activation[block, child] = total
        for parent in range(len(logits)):
            d_logits[parent] = activation[block, child] * (
                d_logits[parent] - powers[parent] * normaliser * total
            )
        _fetch_ahead(d_pose, step, start, stop)
        matmul(
            floats(reshaped(d_logits, (len(logits), 1))).T,
            w2_vectors[child],
            d_pose[rows, child],
            False,
        )
        if d_w2.size:
            add_router_gradients(d_logits, pose[rows, child], d_w2[child], d_b2[child], block > 0)


def _log_mean(top: Array, mass: Array, active: Array) -> Array:
    """log a' from vectors top and mass [R, M], and Σ_i a [R, 1].

    With no active child, the classes are equal.
    """
    is_empty = top == LEAST
    log_mass = jnp.where(is_empty, 0, top) + safe_log(mass)
    return jnp.where(is_empty, -math.log(top.shape[1]), log_mass - safe_log(active))


@dataclasses.dataclass(frozen=True)
class SelfRoutingClasses(Operation):
    """W2 [N, M, C], b2 [N, M], pose [B, N, C] and activation [B, N] -> log a' [B, M]."""

    def in_xla(self, w2: Array, b2: Array, *children: Array) -> Array:
        return xla_routing.self_routing_classes("fast", w2, b2, Capsules(*children))

    def forward(
        self, has_backward: bool, w2: Array, b2: Array, pose: Array, activation: Array
    ) -> PyTree:
        a = rows_to_lanes(activation)
        log_a = jnp.where(a < floor(a), LEAST, safe_log(a))
        tops, masses = _forward(
            _parts(w2, a), pose=as_vectors(pose), activation=a, log_activation=log_a, w2=w2, b2=b2
        )
        top = tops.max(axis=0)
        mass = jnp.sum(masses * jnp.exp(tops - top[None]), axis=0)
        sums = top, mass, a.sum(axis=1, keepdims=True)
        return lanes_to_rows(_log_mean(*sums), len(pose)), (a, sums)

    def backward(
        self, wanted: Sequence[bool], inputs: Arrays, saved: PyTree, cotangent: Array
    ) -> Arrays:
        w2, b2, pose, _ = inputs
        a, sums = saved
        wants_weights = any(wanted[:2])
        _, through_log_mean = jax.vjp(_log_mean, *sums)
        _, d_mass, d_active = through_log_mean(rows_to_lanes(cotangent))
        d_pose, d_activation, d_w2, d_b2 = _backward(
            _parts(w2, a),
            without=() if wants_weights else ("d_w2", "d_b2"),
            pose=as_vectors(pose),
            activation=a,
            w2=w2,
            b2=b2,
            w2_vectors=as_vectors(w2),
            top=sums[0],
            d_mass=d_mass,
        )
        d_pose = from_vectors(d_pose, pose.shape[2])
        d_activation = lanes_to_rows(d_activation + d_active, len(pose))
        if not wants_weights:
            return None, None, d_pose, d_activation
        return from_vectors(d_w2, w2.shape[2]), d_b2.sum(axis=2), d_pose, d_activation


def _parts(w2: Array, activation: Array) -> int:
    children, parents, depth = w2.shape
    return parts_for(len(activation) * children * parents * (depth + 48), children)
