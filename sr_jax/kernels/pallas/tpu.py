"""The three passes as Pallas kernels for a TPU. On a CPU they run in Pallas's interpreter.

Examples lie along the lanes, so a tile is [parents, examples], and a child's votes are [D, parents,
examples]. A core runs the grid's last axis in order, so sums accumulate along it. The other axes
may be split between cores.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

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

# The most children, parents and examples that one program takes.
_CHILDREN = 16
_PARENTS = 32
_LANES = 128
# Every TPU gives a kernel at least 16 MiB. The rest is left to the compiler.
_VECTOR_MEMORY = 14 << 20

# An array's axes: "n" runs over groups of children, "m" over blocks of parents and "b" over tiles
# of examples. "k" has one element for each block of parents, "_" has one in all, and "." is taken
# whole.
_LAYER = Layer(pose="n.b", weights="kn..", activation="n.b", router="n..", bias="n..")
_PAIRS = "nmb"
_STATE = "_.mb"


@dataclasses.dataclass(frozen=True)
class Tpu(Backend):
    """Runs the passes as Pallas TPU kernels."""

    interpret: bool = False

    @property
    def fits(self) -> bool:
        """Whether the smallest blocks, of one child and eight parents, fit in vector memory."""
        return self._most_children(8) > 0

    @property
    def holds_all_parents(self) -> bool:
        return self.parents <= self._block["m"]

    def _most_children(self, width: int) -> int:
        """How many children fit in vector memory beside `width` parents.

        It counts for the pull-back, which needs the most. Every block is held twice, so that the
        next one can be copied in. Sizes are in rows of 128 float32 numbers.
        """
        # EM's pull-back holds 11 states twice, and computes about 10 more.
        states = 8 if self.has_router else 32
        # Pose, router and weights.
        matrices = round_up(self.pose_size, 8) * (2 + -(-self.entries * width // _LANES))
        # With activation and bias, their gradients, and 4 pairs.
        child = 4 * (matrices + 8 + width) + 2 * 4 * width
        room = _VECTOR_MEMORY // (4 * _LANES) - states * max(self.entries, 1) * width
        return min(room // child, _CHILDREN)

    @property
    def _block(self) -> dict[str, int]:
        """How much of each axis a program takes: as many parents as fit, and then children."""
        widest = min(round_up(self.parents, 8), _PARENTS)
        width = next(m for m in range(widest, 0, -8) if self._most_children(m) > 0)
        groups = -(-self.children // self._most_children(width))
        return {"n": -(-self.children // groups), "m": width, "b": min(self.rows, _LANES)}

    @property
    def _sizes(self) -> tuple[int, ...]:
        """N, M and B, padded."""
        return tuple(map(round_up, (self.children, self.parents, self.rows), self._block.values()))

    def pack(self, layer: Layer) -> Layer:
        n, m, b = self._sizes
        d = self.entries
        c = self.pose_size
        width = self._block["m"]
        packed = Layer(padded(layer.pose.transpose(1, 2, 0), (n, c, b)))
        if layer.weights is not None:
            weights = padded(layer.weights, (n, m, d, c)).reshape(n, -1, width, d, c)
            packed = packed._replace(
                weights=weights.transpose(1, 0, 4, 3, 2).reshape(-1, n, c, d * width)
            )
        if layer.activation is not None:
            packed = packed._replace(activation=padded(layer.activation.T[:, None], (n, 1, b)))
        if layer.router is not None:
            router = padded(layer.router.swapaxes(1, 2), (n, c, m))
            bias = padded(layer.bias[..., None], (n, m, 1))
            packed = packed._replace(router=router, bias=bias)
        return packed

    def pack_state(self, x: Array) -> Array:
        return padded(x.T, (x.shape[2], *self._sizes[1:]))[None]

    def unpack_state(self, x: Array) -> Array:
        return x[0, :, : self.parents, : self.rows].T

    def pack_pairs(self, x: Array) -> Array:
        return padded(x.swapaxes(1, 2), self._sizes)

    def unpack_pairs(self, x: Array) -> Array:
        return x[: self.children, : self.parents, : self.rows].swapaxes(1, 2)

    def gather(self, layer: Layer, fold: Fold, operands: Operands) -> tuple[Tiles, Tiles]:
        def kernel(layer: Layer, operands: Operands, out: tuple[Any, Any]) -> None:
            def add_child(i: Array, carry: tuple[Tiles, Tiles]) -> tuple[Tiles, Tiles]:
                values, sums = carry
                values, factors = fold.child(self._child(layer, operands, i), values)
                if fold.sums:
                    sums = fold.entry(factors, self._votes(layer, i), _read(operands.entries), sums)
                return values, sums

            _start((*out[0], *out[1]), (*fold.start, *[0] * fold.sums))
            results = lax.fori_loop(0, self._block["n"], add_child, _read(out))
            for ref, x in zip(jax.tree.leaves(out), jax.tree.leaves(results), strict=True):
                ref[...] = x

        def state(entries: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((1, entries, *self._sizes[1:]), layer.pose.dtype)

        out = (state(1),) * len(fold.start), (state(self.entries),) * fold.sums
        results = self._launch("gather", kernel, "mbn", layer, operands, out, _STATE)
        return jax.tree.map(lambda x: x[None], results)  # All the children are one share.

    def score(self, layer: Layer, score: Score, operands: Operands) -> tuple[Any, Any]:
        n, m, b = self._sizes
        if self.holds_all_parents:
            pairs, d_activation = self._score(layer, score, operands)
        else:  # The kernel gives the totals, and XLA finishes them.
            unfinished = Score(score.name, score.term, lambda _, total: (total, None))
            total, _ = self._score(layer, unfinished, Operands(entries=operands.entries))
            axis = skeleton.array_axis(1, jnp.arange(m).reshape(1, m, 1) < self.parents)
            parents = tuple(x[0] for x in operands.parents)
            child = Child(axis, operands.pairs, parents, layer.activation, None)
            pairs, terms = score.finish(child, total)
            d_activation = terms.sum(1).reshape(n, 1, b) if score.gives_activation else None
        if d_activation is not None:
            d_activation = d_activation[: self.children, 0, : self.rows].T
        return pairs, d_activation

    def _score(self, layer: Layer, score: Score, operands: Operands) -> tuple[Any, Any]:
        def kernel(layer: Layer, operands: Operands, out: tuple[Any, Any]) -> None:
            def score_child(i: Array, _: None) -> None:
                by_entry = score.term(self._votes(layer, i), _read(operands.entries))
                total = by_entry.sum(0, keepdims=True)
                pairs, terms = score.finish(self._child(layer, operands, i), total)
                if score.gives_pairs:
                    out[0][i] = pairs[0]
                if score.gives_activation:
                    out[1][i] = terms[0].sum(0, keepdims=True)

            lax.fori_loop(0, self._block["n"], score_child, None)

        pairs = jax.ShapeDtypeStruct(self._sizes, layer.pose.dtype) if score.gives_pairs else None
        out = pairs, layer.activation if score.gives_activation else None
        return self._launch(
            "score", kernel, "mbn", layer, operands, out, (_PAIRS, _LAYER.activation)
        )

    def pull_back(
        self, layer: Layer, pull: Pull | None, operands: Operands, router: Score | None = None
    ) -> Layer:
        def kernel(layer: Layer, operands: Operands, out: Layer) -> None:
            def pull_child(i: Array, _: None) -> None:
                child = self._child(layer, operands, i)
                u = layer.pose[i]
                entries = _read(operands.entries)
                d_pose = jnp.zeros_like(u)
                votes = None
                if pull:
                    votes = self._votes(layer, i) if pull.reads_votes or router else None
                    d_votes = pull.entry(pull.child(child), votes, entries).reshape(-1, u.shape[1])
                    d_pose += self._dot(layer.weights[i], d_votes, (1, 0), self.dtype)
                    out.weights[i] += self._dot(u, d_votes, (1, 1), self.dtype)
                if router:
                    total = None
                    if votes is not None:
                        total = router.term(votes, entries).sum(0, keepdims=True)
                    d_logits, terms = router.finish(child, total)
                    d_logits = d_logits[0]
                    d_pose += self._dot(layer.router[i], d_logits, (1, 0))
                    out.activation[i] = terms[0].sum(0, keepdims=True)
                    out.router[i] += self._dot(u, d_logits, (1, 1))
                    out.bias[i] += d_logits.sum(1, keepdims=True)
                out.pose[i] = d_pose

            sums = jax.tree.leaves((out.weights, out.router, out.bias))
            _start(sums, [0] * len(sums))
            lax.fori_loop(0, self._block["n"], pull_child, None)

        n = self.children
        m = self.parents
        c = self.pose_size
        width = self._block["m"]
        pose = jax.ShapeDtypeStruct((self._sizes[1] // width, *layer.pose.shape), layer.pose.dtype)
        shapes = layer._replace(pose=pose) if router else Layer(pose, layer.weights)
        out = self._launch(
            "pull_back", kernel, "mnb", layer, operands, shapes, _LAYER._replace(pose="kn.b")
        )
        gradients = Layer(out.pose.sum(0)[:n, :, : self.rows].transpose(2, 0, 1))
        if pull:
            weights = out.weights[:, :n].reshape(-1, n, c, self.entries, width)
            weights = weights.transpose(1, 0, 4, 3, 2)
            gradients = gradients._replace(weights=weights.reshape(n, -1, self.entries, c)[:, :m])
        if router:
            gradients = gradients._replace(
                router=out.router[:n, :, :m].swapaxes(1, 2),
                activation=out.activation[:n, 0, : self.rows].T,
                bias=out.bias[:n, :m, 0],
            )
        return gradients

    def _launch(
        self,
        name: str,
        kernel: Callable[..., None],
        order: str,
        layer: Layer,
        operands: Operands,
        out: Any,
        axes: Any,
    ) -> Any:
        """Runs `kernel(layer, operands, out)` on a grid whose axes are in `order`.

        `axes` are those of `out`.
        """

        def spec(axes: str, x: Any) -> pl.BlockSpec:
            shape = [
                None if axis in "k_" else self._block.get(axis, size)
                for axis, size in zip(axes, x.shape, strict=True)
            ]
            places = [order.find(axis) for axis in axes.replace("k", "m")]
            return pl.BlockSpec(
                shape, lambda *index: tuple(0 if place < 0 else index[place] for place in places)
            )

        def specs(axes: Any, arrays: Any) -> Any:
            return jax.tree.map(
                lambda axes, part: jax.tree.map(lambda x: spec(axes, x), part), axes, arrays
            )

        def flat_kernel(layer: Layer, operands: Operands, *refs: Any) -> None:
            kernel(layer, operands, jax.tree.unflatten(tree, refs))

        shapes, tree = jax.tree.flatten(out)
        sizes = dict(zip("nmb", self._sizes, strict=True))
        # A score sums nothing across programs.
        last = pltpu.PARALLEL if name == "score" else pltpu.ARBITRARY
        results = pl.pallas_call(
            flat_kernel,
            grid=tuple(sizes[axis] // self._block[axis] for axis in order),
            in_specs=[specs(_LAYER, layer), specs(Operands(_PAIRS, _STATE, _STATE), operands)],  # type: ignore[arg-type]
            out_specs=jax.tree.leaves(specs(axes, out)),
            out_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in shapes],
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=(pltpu.PARALLEL, pltpu.PARALLEL, last)
            ),
            interpret=self.interpret,
            name=name,
        )(layer, operands)
        return jax.tree.unflatten(tree, results)

    def _child(self, layer: Layer, operands: Operands, i: Array) -> Child:
        """Child `i` of the block, as tiles [1, parents, examples]."""
        shape = 1, self._block["m"], self._block["b"]
        logits = None
        if layer.router is not None:
            logits = self._dot(layer.router[i], layer.pose[i], (0, 0)) + layer.bias[i]
        return Child(
            skeleton.array_axis(1, lax.broadcasted_iota(jnp.int32, shape, 1) < self.parents),
            tuple(ref[i][None] for ref in operands.pairs),
            _read(operands.parents),
            None if layer.activation is None else jnp.broadcast_to(layer.activation[i], shape),
            None if logits is None else logits[None],
        )

    def _votes(self, layer: Layer, i: Array) -> Array:
        votes = self._dot(layer.weights[i], layer.pose[i], (0, 0), self.dtype)
        return votes.reshape(self.entries, self._block["m"], -1)

    def _dot(self, a: Array, b: Array, axes: tuple[int, int], dtype: Any = None) -> Array:
        """The matrix product that sums over `axes`, one of `a` and one of `b`."""
        operands = (a, b) if dtype is None else (a.astype(dtype), b.astype(dtype))
        precision = lax.Precision.HIGHEST if self.exact and dtype is None else lax.Precision.DEFAULT
        return lax.dot_general(*operands, ((axes[:1], axes[1:]), ((), ())), precision, a.dtype)


def _read(refs: Any) -> Any:
    return jax.tree.map(lambda ref: ref[...], refs)


def _start(refs: Any, values: Any) -> None:
    """Sets the running sums to their first values, at the first step of the grid's last axis."""

    @pl.when(pl.program_id(2) == 0)
    def _() -> None:
        for ref, value in zip(refs, values, strict=True):
            ref[...] = jnp.full(ref.shape, value, ref.dtype)
