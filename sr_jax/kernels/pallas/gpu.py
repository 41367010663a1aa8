"""The back end for NVIDIA GPUs.

It arranges the arrays for `gpu_kernels`, and arranges the results back.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import lax

from sr_jax.kernels.pallas import cards, gpu_kernels, gpu_pull_back
from sr_jax.kernels.pallas.gpu_tiles import GROUP, ROWS, SLAB, Sizes
from sr_jax.kernels.passes import skeleton
from sr_jax.kernels.passes.skeleton import (
    Backend,
    Child,
    Fold,
    Layer,
    Operands,
    Pull,
    Score,
    Tiles,
    padded,
    round_up,
)
from sr_jax.types import Array

# Parents in a tile. Narrow tiles leave registers for several children, which then share their
# loads.
_BLOCK = 16
_WIDEST = 32  # The most parents whose softmax is taken in registers.


@dataclasses.dataclass(frozen=True)
class MosaicGpu(Backend):
    """Runs the passes as Mosaic GPU kernels."""

    card: cards.Card = dataclasses.field(default_factory=cards.current)

    @property
    def holds_all_parents(self) -> bool:
        return self.parents <= _WIDEST

    @property
    def _sizes(self) -> Sizes:
        parents = round_up(self.parents, _BLOCK)
        parts = 3 if self.exact else 2
        routes = self.has_router and self.holds_all_parents
        width = parents if routes else _BLOCK
        return Sizes(
            card=self.card,
            tiles=-(-self.rows // ROWS),
            children=round_up(self.children, GROUP),
            parents=self.parents,
            blocks=parents // width,
            width=width,
            slabs=-(-self.entries * width // SLAB),
            depth=round_up(self.pose_size, 16),
            parts=parts if self.dtype is None else 1,
            router_parts=parts if routes else 0,
        )

    def pack(self, layer: Layer) -> Layer:
        s = self._sizes
        pose = padded(layer.pose, (s.tiles * ROWS, s.children, s.depth))
        pose = pose.reshape(s.tiles, ROWS, s.children, s.depth)
        packed = Layer(_split(pose.swapaxes(1, 2), s.pose_parts))
        if layer.weights is not None:
            weights = padded(
                layer.weights, (s.children, s.blocks * s.width, s.slabs * s.per_slab, s.depth)
            )
            weights = weights.reshape(s.children, s.blocks, s.width, s.slabs, s.per_slab, s.depth)
            weights = weights.transpose(1, 3, 0, 4, 2, 5).reshape(-1, SLAB, s.depth)
            packed = packed._replace(weights=_split(weights, s.parts))
        if layer.activation is not None:
            activation = padded(layer.activation.T, (s.children, s.tiles * ROWS))
            packed = packed._replace(activation=activation.reshape(s.children, s.tiles, ROWS))
        if layer.router is not None:
            router = padded(layer.router, (s.children, s.width, s.depth))
            router = _split(router, s.router_height // s.width)
            packed = packed._replace(router=router, bias=padded(layer.bias, (s.children, s.width)))
        return packed

    def pack_state(self, x: Array) -> Array:
        tiled = self._tiled(jnp.moveaxis(x, 2, 0))
        return tiled.reshape(x.shape[2], -1, ROWS, self._sizes.width).swapaxes(0, 1)

    def unpack_state(self, x: Array) -> Array:
        x = x.swapaxes(0, 1).reshape(x.shape[1], self._sizes.blocks, -1, *x.shape[2:])
        return jnp.moveaxis(self._untiled(x), 0, 2)

    def pack_pairs(self, x: Array) -> Array:
        return self._tiled(padded(x, (self._sizes.children, *x.shape[1:])))

    def unpack_pairs(self, x: Array) -> Array:
        return self._untiled(x)[: self.children]

    def gather(self, layer: Layer, fold: Fold, operands: Operands) -> tuple[Tiles, Tiles]:
        values, sums = gpu_kernels.gather(self._sizes, layer, fold, self._whole_slabs(operands))
        return values, tuple(x[:, :, : self.entries] for x in sums)

    def score(self, layer: Layer, score: Score, operands: Operands) -> tuple[Any, Any]:
        s = self._sizes
        operands = self._whole_slabs(operands)
        if self.holds_all_parents:
            pairs, d_activation = gpu_kernels.score(s, layer, score, operands, s.blocks)
        else:  # The kernel gives the totals, and XLA finishes them.
            unfinished = Score(score.name, score.term, lambda _, total: (total, None))
            total, _ = gpu_kernels.score(
                s, layer, unfinished, Operands(entries=operands.entries), 1
            )
            is_real = jnp.arange(s.blocks * s.width).reshape(1, s.blocks, 1, 1, -1) < self.parents
            axis = skeleton.array_axis((1, 4), is_real)
            activation = None if layer.activation is None else layer.activation[:, None, :, :, None]
            parents = tuple(x.reshape(1, *total.shape[1:]) for x in operands.parents)
            child = Child(axis, operands.pairs, parents, activation, None)
            pairs, terms = score.finish(child, total)
            d_activation = terms.sum((1, 4)) if score.gives_activation else None
        return pairs, None if d_activation is None else self._by_example(d_activation)

    def pull_back(
        self, layer: Layer, pull: Pull | None, operands: Operands, router: Score | None = None
    ) -> Layer:
        s = self._sizes
        n = self.children
        m = self.parents
        c = self.pose_size
        out = gpu_pull_back.pull_back(s, layer, pull, self._whole_slabs(operands), router)
        gradients = Layer(self._by_example(out.pose)[..., :c])
        if pull:
            weights = out.weights.sum(0).reshape(s.children, s.blocks, -1, s.width, s.depth)
            weights = weights.swapaxes(2, 3).reshape(s.children, s.blocks * s.width, -1, s.depth)
            gradients = gradients._replace(weights=weights[:n, :m, : self.entries, :c])
        if router:
            gradients = gradients._replace(
                activation=self._by_example(out.activation),
                router=out.router.sum(0)[:n, :m, :c],
                bias=out.bias.sum(0)[:n, :m],
            )
        return gradients

    def _whole_slabs(self, operands: Operands) -> Operands:
        entries = self._sizes.slabs * self._sizes.per_slab
        return operands._replace(
            entries=tuple(padded(x, (len(x), entries, *x.shape[2:])) for x in operands.entries)
        )

    def _tiled(self, x: Array) -> Array:
        """[..., B, M] -> [..., blocks, tiles, 64, width]."""
        s = self._sizes
        x = padded(x, (*x.shape[:-2], s.tiles * ROWS, s.blocks * s.width))
        return jnp.moveaxis(x.reshape(*x.shape[:-2], s.tiles, ROWS, s.blocks, s.width), -2, -4)

    def _untiled(self, x: Array) -> Array:
        """The inverse of `_tiled`."""
        x = jnp.moveaxis(x, -4, -2)
        return x.reshape(*x.shape[:-4], x.shape[-4] * ROWS, -1)[..., : self.rows, : self.parents]

    def _by_example(self, x: Array) -> Array:
        """[N, tiles, 64, ...] -> [B, N, ...]."""
        return x.reshape(len(x), -1, *x.shape[3:])[: self.children, : self.rows].swapaxes(0, 1)


def _split(x: Array, count: int) -> Array:
    """[..., rows, C] -> [... · count · rows, C]: bfloat16 parts that add up to each matrix."""
    parts = []
    for _ in range(count):
        # A cast would not do, because XLA may drop one that goes down and up again.
        parts.append(lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7))
        x -= parts[-1]
    return jnp.stack(parts, axis=-3).astype(jnp.bfloat16).reshape(-1, x.shape[-1])
