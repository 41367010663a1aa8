"""The pull-back as a Mosaic GPU kernel. `gpu_kernels` says how the arrays lie in memory.

The votes' gradient is computed one tile at a time, and collected as a slab in shared memory. The
slab times the weights gives the poses' gradient, and the transposed slab times the poses gives the
weights' gradient.
"""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from sr_jax.kernels.pallas import gpu_tiles as tiles
from sr_jax.kernels.pallas.gpu_tiles import (
    ROWS,
    SLAB,
    Sizes,
    Stream,
    floats,
    parts_of,
    rows_of,
    transposed,
)
from sr_jax.kernels.passes.skeleton import Layer, Operands, Pull, Score, Tiles

# The number of states that are loaded before the votes are ready. More would not fit in the
# registers.
_EARLY = 6


def _tiles_per_share(s: Sizes, groups: int) -> int:
    """The size that should finish soonest, with two programs on each SM.

    Each share also writes a whole gradient.
    """

    def cost(size: int) -> float:
        shares = -(-s.tiles // size)
        return size * -(-groups * shares // (2 * s.card.sms)) + shares * groups / (2 * s.card.sms)

    return min(range(1, s.tiles + 1), key=cost)


def pull_back(
    s: Sizes, layer: Layer, pull: Pull | None, operands: Operands, router: Score | None
) -> Layer:
    """Each program takes a few children through a share of the tiles, and sums their gradients.

    Returns:
      pose [N, tiles, 64, C], weights [shares, N, blocks, slabs, 64, C], activation [N, tiles, 64],
      router [shares, N, width, C] and bias [shares, N, width].
    """

    def shared_memory(count: int, stages: int) -> Any:
        heights = [count * s.pose_parts * ROWS, *[count * s.router_height] * bool(router)]
        return (
            tiles.stream_memory(
                s, heights, min(stages, 2, _tiles_per_share(s, s.children // count))
            ),
            tiles.stream_memory(s, [count * s.parts * SLAB], min(stages, 2)) if pull else None,
            tiles.operand_memory(count * s.pose_parts, ROWS, SLAB),
            plgpu.SMEM((SLAB, 16), jnp.float32) if router else None,
        )

    count, memory = tiles.plan(s, 1 if router and pull else 2, shared_memory)
    groups = s.children // count
    per_tile = s.blocks * s.slabs
    size = _tiles_per_share(s, groups)
    shares = -(-s.tiles // size)
    children = range(count)

    def body(
        group: Any, share: Any, layer: Layer, operands: Operands, out: Layer, memory: Any
    ) -> None:
        first = group * count
        steps = jnp.minimum(size, s.tiles - share * size)
        pose_memory, weight_memory, staged, spare = memory

        def pose_sources(step: Any) -> list[Any]:
            index = (share * size + step) * s.children + first
            sources = [rows_of(layer.pose, index, s.pose_parts * ROWS, count)]
            if router:
                sources.append(rows_of(layer.router, first, s.router_height, count))
            return sources

        def weight_sources(step: Any) -> list[Any]:
            index = lax.rem(step, per_tile) * s.children + first
            return [rows_of(layer.weights, index, s.parts * SLAB, count)]

        def stage(i: Any, parts: int, entry: Any = None) -> list[Any]:
            """The shared memory for a child's slab of gradients, or for one tile of that slab."""
            where = slice(None) if entry is None else pl.ds(entry * s.width, s.width)
            return [staged.at[i * s.pose_parts + part, :, where] for part in range(parts)]

        def add_tile(step: Any, router_sums: Any) -> Any:
            tile = share * size + step
            pose, *routers = poses.wait(step)
            u = [parts_of(pose, i, s.pose_parts) for i in children]
            w2 = [tiles.router_of(s, ref, i) for ref in routers for i in children]

            def load_entries(refs: Any, slab: Any, e: Any, block: Any) -> Tiles:
                return tiles.load_entries(s, refs, slab * s.per_slab + e, block, tile)

            def make_children(block: Any) -> list[Any]:
                loaded = [
                    tiles.load_child(s, layer, operands, first + i, [block], tile) for i in children
                ]
                routed: list[Any] = [None] * count
                if router:
                    routed = tiles.multiply(s, [(u[i], transposed(w2[i])) for i in children])
                return [tiles.make_child(s, s.width, *x) for x in zip(loaded, routed, strict=True)]

            def add_slab(pull: Pull, factors: Any, block: Any, slab: Any, carry: Any) -> Any:
                d_poses, totals = carry
                index = step * per_tile + block * s.slabs + slab
                (matrices,) = weights.wait(index)
                # The compiler cannot see that this is 0. Without it, the compiler computes every
                # operand's address before the loops, and keeps the addresses in so many registers
                # that other values spill.
                zero = lax.div(index + group, weights.steps + groups)
                u = [parts_of(pose, i + zero, s.pose_parts) for i in children]
                w = [parts_of(matrices, i, s.parts) for i in children]

                def add_entry(e: Any, totals: list[Any]) -> list[Any]:
                    state = load_entries(operands.entries[:_EARLY], slab, e, block)
                    votes: list[Any] = [None] * count
                    if pull.reads_votes or router:
                        rights = [
                            transposed([rows_of(part, e, s.width) for part in w[i]])
                            for i in children
                        ]
                        votes = tiles.multiply(s, list(zip(u, rights, strict=True)))
                    state += load_entries(operands.entries[_EARLY:], slab, e, block)
                    gradients = [pull.entry(*x, state) for x in zip(factors, votes, strict=True)]
                    for i, d_votes in enumerate(gradients):
                        tiles.store_parts(stage(i, s.parts, e), d_votes)
                    if not router:
                        return []
                    return [x + router.term(v, state) for x, v in zip(totals, votes, strict=True)]

                totals = lax.fori_loop(0, s.per_slab, add_entry, totals)
                tiles.commit_parts(s)
                targets = [out.weights.at[share, first + i, block, slab] for i in children]
                earlier = []
                if size > 1:
                    earlier = [tiles.load_or_zeros(step > 0, ref) for ref in targets]
                d_votes = [stage(i + zero, s.parts) for i in children]
                products = [(transposed(d_votes[i]), u[i]) for i in children]
                results = tiles.multiply_lazily(s, [*products, *zip(d_votes, w, strict=True)])
                for i, ref in enumerate(targets):
                    tiles.store(ref, next(results) + earlier[i] if earlier else next(results))
                d_poses = list(map(operator.add, d_poses, results))
                weights.release(index)
                return d_poses, totals

            def add_block(block: Any, carry: Any) -> Any:
                assert pull is not None
                factors = list(map(pull.child, make_children(block)))
                add = functools.partial(add_slab, pull, factors, block)
                return lax.fori_loop(0, s.slabs, add, carry)

            carry = [tiles.full(s.depth)] * count, [tiles.full(s.width)] * count if router else []
            d_poses, totals = lax.fori_loop(0, s.blocks, add_block, carry) if pull else carry
            if router:
                d_biases = []
                for i, child in enumerate(make_children(0)):
                    d_logits, terms = router.finish(child, totals[i])
                    tiles.store(out.activation.at[first + i, tile], terms.sum(1))
                    tiles.store_parts(stage(i, s.router_parts, 0), d_logits)
                    d_biases.append(d_logits.sum(0))
                tiles.commit_parts(s)
                # A product has 64 rows. Those past `width` come from whatever else is in the slab,
                # and are dropped.
                products = [(stage(i, s.router_parts, 0), w2[i]) for i in children]
                products += [(transposed(stage(i, s.router_parts)), u[i]) for i in children]
                results = tiles.multiply(s, products)
                d_poses = list(map(operator.add, d_poses, results))
                router_sums = jax.tree.map(operator.add, router_sums, (results[count:], d_biases))
            poses.release(step)
            for i in children:
                tiles.store(out.pose.at[first + i, tile], d_poses[i])
            return router_sums

        poses = Stream(s.card, steps, pose_sources, *pose_memory)
        poses.start()
        if pull:
            weights = Stream(s.card, steps * per_tile, weight_sources, *weight_memory)
            weights.start()
        no_bias = plgpu.layout_cast(jnp.zeros(s.width, jnp.float32), plgpu.Layout.WGMMA.reduce(0))
        start = ([tiles.full(s.depth)] * count, [no_bias] * count) if router else ([], [])
        d_routers, d_biases = lax.fori_loop(0, steps, add_tile, start)
        for i, (d_router, d_bias) in enumerate(zip(d_routers, d_biases, strict=True)):
            # Only shared memory can drop the extra rows.
            for k, piece in enumerate(tiles.columns(d_router, 16)):
                tiles.store(spare, piece)
                out.router[share, first + i, :, pl.ds(16 * k, 16)] = spare[: s.width]
            tiles.store(out.bias.at[share, first + i], d_bias)

    outputs = Layer(floats(s.children, s.tiles, ROWS, s.depth))
    if pull:
        outputs = outputs._replace(
            weights=floats(shares, s.children, s.blocks, s.slabs, SLAB, s.depth)
        )
    if router:
        shape = (shares, s.children, s.width)
        outputs = outputs._replace(
            activation=floats(s.children, s.tiles, ROWS),
            router=floats(*shape, s.depth),
            bias=floats(*shape),
        )
    name = next(x.name for x in (pull, router) if x)
    return tiles.launch(
        f"pull_back_{name}_{s.children}", body, (groups, shares), outputs, memory, (layer, operands)
    )
