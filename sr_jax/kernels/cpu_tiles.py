"""Routing on a CPU works on one tile at a time: a group of children and a block of examples, whose votes fit the cache.

The examples are the last axis, so that every sum runs over whole vectors, whatever the number of parents. With G groups
of n children and R blocks of b examples, weights are [G, n, ...], children [G, R, n, ..., b] and parents [R, ..., b].
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from sr_jax.kernels import platforms
from sr_jax.kernels.blocks import join_rows, split_rows
from sr_jax.kernels.platforms import materialise, transposed
from sr_jax.types import Array, PyTree

_MOST_EXAMPLES, _MOST_CHILDREN = 64, 32
_MOST_TERMS = 18  # Of a long sum's first pass. With more, the CPU cannot prefetch them all.


@dataclasses.dataclass(frozen=True)
class Tiling:
    """How N children and B examples are cut into tiles. Zeros fill the last group and the last block.

    Attributes:
      examples: B.
      group: n.
      block: the most that b may be.
    """

    examples: int
    group: int
    block: int

    @classmethod
    def of(cls, pose: Array, votes_per_child: int) -> "Tiling":
        """For pose [B, N, C], where one child of one example has `votes_per_child` numbers to hold."""
        examples, children = pose.shape[:2]
        pairs = max(platforms.tuning().block_bytes // (8 * votes_per_child), 1)  # Their gradient needs as much room.
        block = min(_MOST_EXAMPLES, pairs, _MOST_EXAMPLES if jax.export.is_symbolic_dim(examples) else examples)
        most = min(pairs // block, _MOST_CHILDREN)
        if children <= most:
            return cls(examples, children, block)
        return cls(examples, min(range(most, most // 2, -1), key=lambda size: -children % size), block)

    def cut_weights(self, x: Array) -> Array:
        """[N, ...] -> [G, n, ...]."""
        x = jnp.pad(x, [(0, -len(x) % self.group)] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(len(x) // self.group, self.group, *x.shape[1:])

    def cut_children(self, x: Array) -> Array:
        """[B, N, ...] -> [G, R, n, ..., b]."""
        x = self.cut_weights(jnp.moveaxis(split_rows(x, self.block), 2, 0))  # [G, n, R, b, ...]
        return examples_last(x.swapaxes(1, 2), 3)

    def join_parents(self, x: Array) -> Array:
        """[R, ..., b] -> [B, ...]."""
        return join_rows(jnp.moveaxis(x, -1, 1), self.examples)


def examples_last(x: Array, axis: int) -> Array:
    """Moves the examples from `axis` to the end.

    It first stores `x` in its present order, which moves whole poses. In one step, each number would miss the cache.
    """
    return transposed(transposed(x, range(x.ndim)), [*range(axis), *range(axis + 1, x.ndim), axis])


def over_tiles(
    step: Callable[[PyTree, PyTree, PyTree], tuple[PyTree, PyTree, PyTree]],
    weights: PyTree,
    children: PyTree,
    parents: PyTree,
) -> tuple[PyTree, PyTree, PyTree]:
    """Calls `step(weights[g], children[g, r], parents[r])` on every tile.

    Its three results belong to the weights, the children and the parents, and come back in their layouts: the first
    summed over the blocks, the second stacked, and the third summed over the groups.
    """
    step, first = jax.jit(step), jax.tree.leaves(children)[0]  # With `jit` it is traced once for both uses.

    def one(tree: PyTree, axes: int) -> PyTree:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[axes:], x.dtype), tree)

    shapes = jax.eval_shape(step, one(weights, 1), one(children, 2), one(parents, 1))

    def zeros(shapes: PyTree, *leading: int) -> PyTree:
        # They are made from an input, so that under `shard_map` they vary between devices as it does.
        return jax.tree.map(lambda s: jnp.zeros_like(first, s.dtype, (*leading, *s.shape)), shapes)

    def group(for_parents: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
        def block(for_weights: PyTree, tile: PyTree) -> tuple[PyTree, PyTree]:
            more, *rest = step(inputs[0], *tile)
            return jax.tree.map(jnp.add, for_weights, more), rest

        for_weights, (for_children, more) = lax.scan(block, zeros(shapes[0]), (inputs[1], parents))
        return jax.tree.map(jnp.add, for_parents, more), (for_weights, for_children)

    for_parents, (for_weights, for_children) = lax.scan(group, zeros(shapes[2], first.shape[1]), (weights, children))
    return for_weights, for_children, for_parents


def multiply(*factors: Array) -> Array:
    """The elementwise product of arrays of one rank."""
    return functools.reduce(lax.mul, factors)


def fold(axis: int, *operands: Array, term: Callable[..., Array] = multiply, maximum: bool = False) -> Array:
    """Σ_axis term(*operands), or the `maximum`, with `axis` kept. `term` is elementwise, by default the product.

    It adds slices, which XLA does in one vectorised pass. XLA's own sum would first store all the terms.
    """
    size = max(x.shape[axis] for x in operands)
    count = size if size <= _MOST_CHILDREN else max(k for k in range(1, _MOST_TERMS + 1) if size % k == 0)
    slices = [lax.split(x, [size // count] * count, axis) if x.shape[axis] > 1 else [x] * count for x in operands]
    partial = materialise(functools.reduce(lax.max if maximum else lax.add, map(term, *slices)))
    return (jnp.max if maximum else jnp.sum)(partial, axis, keepdims=True)


def softmax(logits: Array) -> Array:
    """Over axis 1, the parents."""
    weights = materialise(jnp.exp(logits - lax.stop_gradient(fold(1, logits, maximum=True))))
    return materialise(weights * materialise(1 / fold(1, weights)))
