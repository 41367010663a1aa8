"""The building blocks of the GPU kernels.

All the code that differs between cards is here, in `multiply` and `Stream`.

A tile holds 64 examples by 16 or 32 parents in registers. A slab is several tiles side by side, one
for each entry of the pose, 64 columns in all.

The tensor cores get bfloat16 operands: Hopper cannot transpose float32 ones, and `plgpu.mma` does
not take them. So a float32 number is split into parts. Two parts keep 16 of its bits, where TF32
keeps 11, and three keep all 24.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from sr_jax.kernels.pallas.cards import RESERVED_BYTES, Card
from sr_jax.kernels.passes.skeleton import (
    LEAST,
    Child,
    Layer,
    Operands,
    ParentAxis,
    Tiles,
    round_up,
)
from sr_jax.types import Array

ROWS = SLAB = 64
# The most children that a program holds at once. It reads the parents' entries once for all of
# them.
GROUP = 4
# The parts of a left and of a right operand, in shared memory.
Product = tuple[Sequence[Any], Sequence[Any]]


@dataclasses.dataclass(frozen=True)
class Sizes:
    """The padded sizes of a layer, and the card that it runs on."""

    card: Card
    tiles: int  # The examples fill this many tiles.
    children: int
    parents: int  # This one is not padded.
    blocks: int  # The parents are cut into this many blocks,
    width: int  # and each block has this many.
    slabs: int  # For one child and one block.
    depth: int  # The entries of a child's pose.
    parts: int  # The bfloat16 parts of each operand of a vote,
    router_parts: int  # and of a logit of self-routing.

    @property
    def per_slab(self) -> int:
        """The number of entries in a slab."""
        return SLAB // self.width

    @property
    def pose_parts(self) -> int:
        return max(self.parts, self.router_parts)

    @property
    def router_height(self) -> int:
        """The rows that hold the parts of one child's router.

        Ampere copies them only in multiples of 32.
        """
        return round_up(self.router_parts * self.width, 32)


def plan(s: Sizes, most: int, memory: Callable[[int, int], Any]) -> tuple[int, Any]:
    """How many children a program takes, at most `most`, and the shared memory for them.

    `memory(children, stages)` describes that memory. The children are halved, and then the streams
    lose stages, until two programs fit on an SM. Long poses and small layers also get fewer
    children, to save registers and fill the card.
    """
    while most > 1 and (
        most * s.depth > 16 * GROUP or s.children // most * s.tiles < 2 * s.card.sms
    ):
        most //= 2
    for count, stages in ((most, 3), (max(most // 2, 1), 3), (1, 3), (1, 2)):
        buffers = [
            x for x in jax.tree.leaves(memory(count, stages)) if not isinstance(x, plgpu.Barrier)
        ]
        used = sum(math.prod(x.shape) * jnp.dtype(x.dtype).itemsize for x in buffers)
        if used + RESERVED_BYTES <= s.card.shared / 2:
            return count, memory(count, stages)
    return 1, memory(1, 1)


def launch(
    name: str,
    body: Callable[..., None],
    grid: tuple[int, ...],
    outputs: Any,
    scratch: Any,
    inputs: Any,
) -> Any:
    """Runs `body(*position in the grid, *inputs, outputs, scratch)`.

    The last three may be trees.
    """
    axes = tuple(f"grid{axis}" for axis in range(len(grid)))

    def kernel(*refs: Any) -> None:
        body(*map(lax.axis_index, axes), *refs)

    kernel.__name__ = name
    run = plgpu.kernel(
        kernel, out_type=[outputs], scratch_types=[scratch], grid=grid, grid_names=axes
    )
    return run(*inputs)[0]


class Stream(NamedTuple):
    """Copies matrices into shared memory a few steps before they are used.

    Call `start` once, and then `wait` and `release` for each step in order.
    """

    card: Card
    steps: Any
    sources: Callable[[Any], Sequence[Any]]  # step -> one matrix for each buffer
    buffers: Sequence[Any]  # Each is [stages, rows, C].
    barrier: Any  # It signals that a stage has arrived. It is None on cards without TMA.

    @property
    def stages(self) -> int:
        return self.buffers[0].shape[0]

    def start(self) -> None:
        lax.fori_loop(0, self.stages, lambda step, _: self._fetch(step), None)

    def wait(self, step: Any) -> list[Any]:
        stage = lax.rem(step, self.stages)
        if self.card.has_tma:
            plgpu.barrier_wait(self.barrier.at[stage])
        else:
            # These cards wait for all but the n newest copies. Near the end fewer follow, so they
            # wait for all.
            plgpu.wait_gmem_to_smem((self.stages - 1) * len(self.buffers))
            pl.when(step + self.stages > self.steps)(lambda: plgpu.wait_gmem_to_smem(0))
        return [buffer.at[stage] for buffer in self.buffers]

    def release(self, step: Any) -> None:
        if self.card.has_tma and not self.card.has_wgmma:
            # Loads into registers must finish before TMA overwrites what they read.
            plgpu.commit_smem()
        self._fetch(step + self.stages)

    def _fetch(self, step: Any) -> None:
        @pl.when(step < self.steps)
        def _() -> None:
            stage = lax.rem(step, self.stages)
            for source, buffer in zip(self.sources(step), self.buffers, strict=True):
                if self.card.has_tma:
                    plgpu.copy_gmem_to_smem(source, buffer.at[stage], self.barrier.at[stage])
                else:
                    plgpu.copy_gmem_to_smem(
                        source, buffer.at[stage], oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS
                    )


def stream_memory(s: Sizes, heights: Sequence[int], stages: int) -> tuple[list[Any], Any]:
    """The buffers and the barrier of a `Stream` of matrices [height, C]."""
    barrier = (
        plgpu.Barrier(num_arrivals=len(heights), num_barriers=stages) if s.card.has_tma else None
    )
    return [operand_memory(stages, height, s.depth) for height in heights], barrier


def operand_memory(*shape: int) -> Any:
    """Shared memory that the tensor cores can read."""
    transforms = plgpu.TilingTransform((8, 16)), plgpu.SwizzleTransform(32)  # type: ignore[abstract]
    return plgpu.SMEM(shape, jnp.bfloat16, transforms=transforms)


def rows_of(ref: Any, index: Any, height: int, count: int = 1) -> Any:
    """`count` of the matrices that are stacked in `ref`, starting with number `index`."""
    return ref.at[pl.ds(index * height, count * height)]


def parts_of(ref: Any, index: Any, parts: int) -> list[Any]:
    """The parts of pose or slab number `index`."""
    return [rows_of(ref, index * parts + part, ROWS) for part in range(parts)]


def router_of(s: Sizes, ref: Any, index: int) -> list[Any]:
    """The parts of router number `index`."""
    return [
        ref.at[pl.ds(index * s.router_height + part * s.width, s.width)]
        for part in range(s.router_parts)
    ]


def transposed(parts: Sequence[Any]) -> list[Any]:
    return [part.T for part in parts]


def multiply(s: Sizes, products: Sequence[Product]) -> list[Array]:
    """left @ right for each product."""
    return list(multiply_lazily(s, products))


def multiply_lazily(s: Sizes, products: Sequence[Product]) -> Iterator[Array]:
    """Hopper computes all the products at once.

    Other cards compute each when it is taken, which saves registers.
    """

    def terms(left: Sequence[Any], right: Sequence[Any]) -> list[tuple[Any, Any]]:
        """The pairs of parts, smallest first.

        Those below the precision of the shorter operand are left out.
        """
        orders = reversed(range(min(len(left), len(right))))
        return [(left[part], right[order - part]) for order in orders for part in range(order + 1)]

    def from_shared_memory(*accumulators: Any) -> list[Array]:
        for accumulator, product in zip(accumulators, products, strict=True):
            for a, b in terms(*product):
                plgpu.wgmma(accumulator, a, b)
        # All were started before the first one is awaited.
        return [accumulator[...] for accumulator in accumulators]

    def from_registers(left: Sequence[Any], right: Sequence[Any]) -> Array:
        left = [plgpu.load(part, layout=plgpu.Layout.MMA_LHS(jnp.bfloat16)) for part in left]
        right = [plgpu.load(part, layout=plgpu.Layout.MMA_RHS(jnp.bfloat16)) for part in right]
        total = full(right[0].shape[1])
        for a, b in terms(left, right):
            total = plgpu.mma(total, a, b)
        return total

    if not s.card.has_wgmma:
        return (from_registers(*product) for product in products)
    shapes = [plgpu.ACC((ROWS, right[0].shape[1]), jnp.float32) for _, right in products]
    return iter(pl.run_scoped(from_shared_memory, *shapes))


def store_parts(refs: Sequence[Any], x: Array) -> None:
    """Splits a tile into parts in shared memory. Call `commit_parts` before they are multiplied."""
    for ref in refs[:-1]:
        # A bfloat16 is the upper half of a float32.
        upper_bits = lax.bitcast_convert_type(x, jnp.int32) & -0x10000
        high = lax.bitcast_convert_type(upper_bits, jnp.float32)
        ref[...] = high.astype(jnp.bfloat16)
        x -= high
    refs[-1][...] = x.astype(jnp.bfloat16)


def commit_parts(s: Sizes) -> None:
    """`wgmma` reads shared memory in the background, and sees a store only after this fence."""
    if s.card.has_wgmma:
        plgpu.commit_smem()


def full(width: int, value: float = 0) -> Array:
    """A constant tile.

    The accumulator of `plgpu.mma` has this layout too, so it serves every card.
    """
    return plgpu.layout_cast(jnp.full((ROWS, width), value, jnp.float32), plgpu.Layout.WGMMA)


def columns(x: Array, width: int) -> list[Array]:
    """Cuts `x` into tiles. No data moves."""
    return [
        lax.slice(x, (0, first), (ROWS, first + width)) for first in range(0, x.shape[1], width)
    ]


def load(ref: Any, along: int | None = None) -> Array:
    """Loads a tile, or a vector that lies `along` one axis of a tile."""
    layout = plgpu.Layout.WGMMA if along is None else plgpu.Layout.WGMMA.reduce(1 - along)
    return plgpu.load(ref, layout=layout, optimized=False)


def load_or_zeros(condition: Any, ref: Any) -> Array:
    return lax.cond(condition, lambda: load(ref), lambda: full(ref.shape[1]))


def store(ref: Any, x: Array) -> None:
    if hasattr(plgpu, "store"):
        plgpu.store(ref, x, optimized=False)
    else:  # JAX 0.11.2 has no such function, and there an assignment means the same.
        ref[...] = x


def spread(x: Array, axis: int, width: int) -> Array:
    """Broadcasts a vector along `axis` to a tile."""
    return plgpu.layout_cast(lax.broadcast_in_dim(x, (ROWS, width), (axis,)), plgpu.Layout.WGMMA)


def load_entries(s: Sizes, refs: Sequence[Any], entry: Any, block: Any, tile: Any) -> Tiles:
    return tuple(load(ref.at[block * s.tiles + tile, entry]) for ref in refs)


def load_child(
    s: Sizes, layer: Layer, operands: Operands, child: Any, blocks: Sequence[Any], tile: Any
) -> Any:
    """Loads what `make_child` needs from global memory.

    Other work can go on while the loads are under way.
    """
    pairs = tuple(
        jnp.concatenate([load(ref.at[child, k, tile]) for k in blocks], 1) for ref in operands.pairs
    )
    parents = tuple(
        jnp.concatenate([load(ref.at[k * s.tiles + tile, 0]) for k in blocks], 1)
        for ref in operands.parents
    )
    activation = None
    if layer.activation is not None:
        activation = load(layer.activation.at[child, tile], along=0)
    bias = None if layer.bias is None else load(layer.bias.at[child], along=1)
    return pairs, parents, activation, bias


def make_child(sizes: Sizes, width: int, loaded: Any, routed: Array | None = None) -> Child:
    """A `Child` from the result of `load_child`. In self-routing, `routed` is W2 u."""
    pairs, parents, activation, bias = loaded

    def mask(x: Array) -> Array:
        if width == sizes.parents:
            return x
        index = plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, x.shape, 1), plgpu.Layout.WGMMA)
        return jnp.where(index < sizes.parents, x, LEAST)

    along_rows = functools.partial(spread, axis=0, width=width)
    axis = ParentAxis(lambda x: along_rows(x.sum(1)), lambda x: along_rows(x.max(1)), mask)
    logits = None if routed is None else routed + spread(bias, 1, width)
    if activation is not None:
        activation = along_rows(activation)
    return Child(axis, pairs, parents, activation, logits)


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)
