"""The passes as XLA's own operations on the whole batch.

An accelerator uses this form when it uses no kernels.

The votes are computed once and stored. Each pass then reads them once, and their gradient is
written once. Arrays have the axes [child, example, entry, parent], with size 1 where they do not
vary.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from sr_jax.kernels.passes.skeleton import (
    Backend,
    Child,
    Fold,
    Layer,
    Operands,
    Pull,
    Score,
    Tiles,
    array_axis,
)
from sr_jax.types import Array


class WholeBatch(Backend):
    """Runs the passes in XLA.

    A packed layer holds each matrix beside its product with the poses.
    """

    def pack(self, layer: Layer) -> Layer:
        pose = layer.pose.swapaxes(0, 1)
        packed = Layer(pose)
        if layer.weights is not None:
            matrices = layer.weights.swapaxes(1, 2).reshape(self.children, -1, self.pose_size)
            votes = self._product("nbc,nkc->nbk", pose, matrices, self.dtype)
            votes = votes.reshape(*pose.shape[:2], self.entries, self.parents)
            packed = packed._replace(weights=(matrices, votes))
        if layer.router is not None:
            # XLA would merge products that share the poses, and then copy the votes to take them
            # apart.
            apart = lax.optimization_barrier(pose)
            logits = self._product("nbc,nmc->nbm", apart, layer.router) + layer.bias[:, None]
            packed = packed._replace(router=(layer.router, self.pack_pairs(logits), apart))
        if layer.activation is not None:
            packed = packed._replace(activation=layer.activation.T[:, :, None, None])
        return packed

    def pack_state(self, x: Array) -> Array:
        return x.swapaxes(1, 2)

    def unpack_state(self, x: Array) -> Array:
        return x.swapaxes(1, 2)

    def pack_pairs(self, x: Array) -> Array:
        return x[:, :, None]

    def unpack_pairs(self, x: Array) -> Array:
        return x[:, :, 0]

    def gather(self, layer: Layer, fold: Fold, operands: Operands) -> tuple[Tiles, Tiles]:
        """Each child is a share of its own.

        The caller then sums the shares, and XLA fuses this work into that sum.
        """
        shape = self.children, self.rows, 1, self.parents
        start = tuple(jnp.full(shape, x, layer.pose.dtype) for x in fold.start)
        values, factors = fold.child(_child(layer, operands), start)
        sums: Tiles = ()
        if fold.sums:
            _, votes = layer.weights
            zeros = (jnp.zeros_like(votes),) * fold.sums
            sums = fold.entry(factors, votes, _entries(operands), zeros)
        return values, sums

    def score(self, layer: Layer, score: Score, operands: Operands) -> tuple[Any, Any]:
        total = None
        if layer.weights is not None:
            _, votes = layer.weights
            total = score.term(votes, _entries(operands)).sum(2, keepdims=True)
        pairs, terms = score.finish(_child(layer, operands), total)
        return pairs, terms.sum((2, 3)).T if score.gives_activation else None

    def pull_back(
        self, layer: Layer, pull: Pull | None, operands: Operands, router: Score | None = None
    ) -> Layer:
        gradients = Layer(None)
        d_pose = jnp.zeros_like(layer.pose)
        if pull is not None:
            matrices, votes = layer.weights
            d_votes = pull.entry(pull.child(_child(layer, operands)), votes, _entries(operands))
            d_votes = jnp.broadcast_to(d_votes, votes.shape).reshape(self.children, self.rows, -1)
            d_pose += self._product("nbk,nkc->nbc", d_votes, matrices, self.dtype)
            d_matrices = self._product("nbk,nbc->nkc", d_votes, layer.pose, self.dtype)
            d_matrices = d_matrices.reshape(
                self.children, self.entries, self.parents, self.pose_size
            )
            gradients = gradients._replace(weights=d_matrices.swapaxes(1, 2))
        if router is not None:
            pairs, d_activation = self.score(layer, router, operands)
            d_logits = self.unpack_pairs(pairs)
            matrices, _, apart = layer.router
            d_pose += self._product("nbm,nmc->nbc", d_logits, matrices)
            # Without this barrier XLA recomputes the sum for each position in a ConvCaps window.
            d_pose = lax.optimization_barrier(d_pose)
            d_router = self._product("nbm,nbc->nmc", d_logits, apart)
            gradients = gradients._replace(
                activation=d_activation, router=d_router, bias=d_logits.sum(1)
            )
        return gradients._replace(pose=d_pose.swapaxes(0, 1))

    def _product(self, subscripts: str, a: Array, b: Array, dtype: Any = None) -> Array:
        with jax.default_matmul_precision("highest" if self.exact else self.precision):
            if dtype is None:
                return jnp.einsum(subscripts, a, b)
            narrow_a = a.astype(dtype)
            narrow_b = b.astype(dtype)
            return jnp.einsum(subscripts, narrow_a, narrow_b, preferred_element_type=a.dtype)


def _child(layer: Layer, operands: Operands) -> Child:
    parents = tuple(x[None] for x in operands.parents)
    logits = None if layer.router is None else layer.router[1]
    return Child(array_axis(3), operands.pairs, parents, layer.activation, logits)


def _entries(operands: Operands) -> Tiles:
    return tuple(x[None] for x in operands.entries)
