"""The gather and the score as Mosaic GPU kernels.

A program is one warpgroup, and two or three share an SM.

No program adds to another's output, so every run gives the same bits. With P parts, the arrays in
global memory are:

    pose      [tiles, N, P, 64, C]             pairs     [N, blocks, tiles, 64, width]
    weights   [blocks, slabs, N, P, 64, C]     states    [blocks · tiles, entries, 64, width]
    router    [N, P, width, C]

The three on the left are flattened to two axes, so that each copy into shared memory is one run of
rows.
"""

import functools
import operator
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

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
from sr_jax.kernels.passes.skeleton import Fold, Layer, Operands, Score, Tiles


def gather(s: Sizes, layer: Layer, fold: Fold, operands: Operands) -> tuple[Tiles, Tiles]:
    """Each program sums a share of the children.

    It does so for one tile of examples, one block of parents, and one or two slabs.
    """
    slabs = min(s.slabs, 2 if fold.sums + len(operands.entries) == 1 and s.slabs % 2 == 0 else 1)
    routes = layer.router is not None
    groups = s.slabs // slabs if slabs else 1
    entries = slabs * s.per_slab
    # The registers allow this many programs on an SM.
    per_sm = 3 if not slabs or (slabs == 2 and not routes and s.card.has_wgmma) else 2
    wanted = max(per_sm * s.card.sms // (s.tiles * s.blocks * groups), 1)
    # A share writes sums as large as the poses of `width` children, so it should hold at least that
    # many children.
    size = min(max(-(-s.children // wanted), s.width if slabs else 8), s.children)
    shares = -(-s.children // size)

    def body(
        share: Any,
        tile: Any,
        block: Any,
        group: Any,
        layer: Layer,
        operands: Operands,
        out: Any,
        memory: Any,
    ) -> None:
        first = share * size
        steps = jnp.minimum(size, s.children - first)

        def sources(step: Any) -> list[Any]:
            i = first + step
            slab = block * s.slabs + group * slabs
            found = [rows_of(layer.pose, tile * s.children + i, s.pose_parts * ROWS)]
            for k in range(slabs):
                found.append(rows_of(layer.weights, (slab + k) * s.children + i, s.parts * SLAB))
            if routes:
                found.append(rows_of(layer.router, i, s.router_height))
            return found

        def load_child(step: Any) -> Any:
            # The loop loads one child ahead, so its last step asks for one too many.
            child = first + jnp.minimum(step, steps - 1)
            return tiles.load_child(s, layer, operands, child, [block], tile)

        def add_child(step: Any, carry: Any) -> Any:
            loaded, values, sums = carry
            upcoming = load_child(step + 1)
            pose, *matrices = stream.wait(step)
            u = parts_of(pose, 0, s.pose_parts)
            products = [(u, transposed(parts_of(w, 0, s.parts))) for w in matrices[:slabs]]
            if routes:
                products.append((u, transposed(tiles.router_of(s, matrices[-1], 0))))
            results = tiles.multiply(s, products)
            stream.release(step)
            child = tiles.make_child(s, s.width, loaded, *results[slabs:])
            values, factors = fold.child(child, values)
            votes = [v for slab in results[:slabs] for v in tiles.columns(slab, s.width)]
            sums = [fold.entry(factors, *x) for x in zip(votes, states, sums, strict=True)]
            return upcoming, values, sums

        stream = Stream(s.card, steps, sources, *memory)
        stream.start()
        states = [
            tiles.load_entries(s, operands.entries, group * entries + e, block, tile)
            for e in range(entries)
        ]
        start = (
            tuple(tiles.full(s.width, x) for x in fold.start),
            [(tiles.full(s.width),) * fold.sums] * entries,
        )
        _, values, sums = lax.fori_loop(0, steps, add_child, (load_child(0), *start))
        for e, results in enumerate(sums):
            for ref, x in zip(out[1], results, strict=True):
                tiles.store(ref.at[share, block * s.tiles + tile, group * entries + e], x)

        @pl.when(group == 0)
        def store_values() -> None:
            for ref, x in zip(out[0], values, strict=True):
                tiles.store(ref.at[share, block * s.tiles + tile, 0], x)

    value = floats(shares, s.blocks * s.tiles, 1, ROWS, s.width)
    total = floats(shares, s.blocks * s.tiles, s.slabs * s.per_slab, ROWS, s.width)
    outputs = (value,) * len(fold.start), (total,) * fold.sums
    heights = [s.pose_parts * ROWS, *[s.parts * SLAB] * slabs, *[s.router_height] * routes]
    _, memory = tiles.plan(s, 1, lambda _, stages: tiles.stream_memory(s, heights, stages))
    grid = (shares, s.tiles, s.blocks, groups)
    name = f"gather_{fold.name}_{s.children}"
    return tiles.launch(name, body, grid, outputs, memory, (layer, operands))


def score(s: Sizes, layer: Layer, score: Score, operands: Operands, blocks: int) -> tuple[Any, Any]:
    """Each program scores a few children of one tile against `blocks` blocks.

    `score.finish` sees those blocks side by side.
    """

    def shared_memory(count: int, stages: int) -> Any:
        """For the poses, which are copied once, and for the weights."""
        return [tiles.stream_memory(s, [count * s.parts * ROWS], n) for n in (1, stages)]

    most_children = tiles.GROUP if len(operands.entries) < 3 else tiles.GROUP // 2
    count, memory = tiles.plan(s, most_children, shared_memory)

    def body(
        group: Any, tile: Any, part: Any, layer: Layer, operands: Operands, out: Any, memory: Any
    ) -> None:
        first = group * count
        these = [part * blocks + k for k in range(blocks)]

        def add_slab(k: int, slab: Any, totals: list[Any]) -> list[Any]:
            states = [
                tiles.load_entries(s, operands.entries, slab * s.per_slab + e, these[k], tile)
                for e in range(s.per_slab)
            ]
            (matrices,) = weights.wait(k * s.slabs + slab)
            updated = []
            for i, total in enumerate(totals):
                u = parts_of(pose, i, s.parts)
                w = transposed(parts_of(matrices, i, s.parts))
                (votes,) = tiles.multiply(s, [(u, w)])
                terms = map(score.term, tiles.columns(votes, s.width), states)
                updated.append(functools.reduce(operator.add, terms, total))
            weights.release(k * s.slabs + slab)
            return updated

        def slabs(step: Any) -> list[Any]:
            index = (these[0] * s.slabs + step) * s.children + first
            return [rows_of(layer.weights, index, s.parts * SLAB, count)]

        source = rows_of(layer.pose, tile * s.children + first, s.parts * ROWS, count)
        poses = Stream(s.card, 1, lambda _: [source], *memory[0])
        weights = Stream(s.card, blocks * s.slabs, slabs, *memory[1])
        poses.start()
        weights.start()
        (pose,) = poses.wait(0)
        zeros = [tiles.full(s.width)] * count
        totals = [
            lax.fori_loop(0, s.slabs, functools.partial(add_slab, k), zeros) for k in range(blocks)
        ]
        for i, total in enumerate(zip(*totals, strict=True)):
            loaded = tiles.load_child(s, layer, operands, first + i, these, tile)
            child = tiles.make_child(s, blocks * s.width, loaded)
            pairs, terms = score.finish(child, jnp.concatenate(total, axis=1))
            if score.gives_pairs:
                for block, x in zip(these, tiles.columns(pairs, s.width), strict=True):
                    tiles.store(out[0].at[first + i, block, tile], x)
            if score.gives_activation:
                tiles.store(out[1].at[first + i, tile], terms.sum(1))

    outputs = (
        floats(s.children, s.blocks, s.tiles, ROWS, s.width) if score.gives_pairs else None,
        floats(s.children, s.tiles, ROWS) if score.gives_activation else None,
    )
    grid = (s.children // count, s.tiles, s.blocks // blocks)
    name = f"score_{score.name}_{s.children}"
    return tiles.launch(name, body, grid, outputs, memory, (layer, operands))
