"""The votes [N, M, D, b] that a routing's own equations get, and fast sums over them."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp

from sr_jax.kernels import xla_routing
from sr_jax.kernels.blocks import keep
from sr_jax.kernels.cpu_choice import cpu_kernels
from sr_jax.numerics import weighted_square
from sr_jax.types import Array

CHILD, PARENT, ENTRY = range(3)
"""The axes of the votes.

The examples come last, so that a sum over any of these three runs over whole vectors.
"""

Term = Callable[..., Array]


def _product(*factors: Array) -> Array:
    return functools.reduce(operator.mul, factors)


def plain_sum(axis: int, *operands: Array, term: Term = _product) -> Array:
    """Σ_axis term(*operands), with `axis` kept.

    `term` is an elementwise function of the operands alone.
    """
    return term(*operands).sum(axis, keepdims=True)


class Votes(NamedTuple):
    """The votes of a block of examples, and what they were made from."""

    array: Array
    weights: Array
    pose: Array
    offsets: Array | None
    as_matrices: bool
    dtype: Any

    @classmethod
    def of(
        cls, weights: Array, pose: Array, offsets: Array | None, as_matrices: bool, dtype: Any
    ) -> "Votes":
        """See `xla_routing.votes`."""
        array = xla_routing.votes(weights, pose, offsets, as_matrices, dtype)
        return cls(array, weights, pose, offsets, as_matrices, dtype)

    def fast_sum(self, axis: int, *operands: Array, term: Term = _product) -> Array:
        """`plain_sum`.

        On a CPU, the usual sums are kernels that make the votes again, and have only a reverse
        mode. If the equations use the votes in no other way, the compiler drops the array.
        """
        factor, centre = self._factor_and_centre(operands, term)
        cpu = cpu_kernels(self.weights, self.pose, self.offsets, factor, centre, dtype=self.dtype)
        children, parents, entries, examples = self.array.shape
        pairs = (children, parents, 1, examples)
        state = (1, parents, entries, examples)
        shape = pairs if axis == CHILD else state
        has_kernel = cpu and axis in (CHILD, ENTRY) and _fits(factor, shape)
        if not has_kernel or (centre is not None and not _fits(centre, state)):
            return plain_sum(axis, *operands, term=term)
        factor = jnp.broadcast_to(factor, shape)
        if centre is not None:
            centre = jnp.broadcast_to(centre, state)
        total = cpu.SumOfVotes(axis == CHILD, self.as_matrices)
        return keep(total(self.weights, self.pose, self.offsets, factor, centre))

    def _factor_and_centre(self, operands: tuple[Array, ...], term: Term) -> tuple[Any, Any]:
        """Reads the term as factor · v, or as factor · (v − centre)².

        If it is neither, the factor is None.
        """
        others = [x for x in operands if x is not self.array]
        if len(others) == len(operands) - 1:
            if term is _product:
                return _product(jnp.ones((), self.array.dtype), *others), None
            if term is weighted_square and operands[0] is not self.array:
                return jnp.asarray(others[0]), jnp.asarray(others[1])
        return None, None


def _fits(x: Array | None, shape: tuple[int, ...]) -> bool:
    return x is not None and jnp.broadcast_shapes(x.shape, shape) == shape
