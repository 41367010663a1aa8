"""The routings are built from three kinds of pass over the votes v[b,i,j,h] = (W[i,j] u[b,i])[h].

    gather      sums over the children i, for each parent
    score       sums over the entries h, for each pair of child and parent, and then takes a softmax
                or its derivative
    pull_back   computes the gradient of the votes, and from it the gradients of W and u

A routing supplies elementwise functions of tiles, and a `Backend` runs them. A kernel recomputes
the votes in each pass. The back end chooses the shape of a tile, pads the inputs with zeros, and
drops the results for the padding.

Between passes, arrays keep the back end's layout. A "state" holds values of the parents: its axis 1
runs over a parent's entries, or has size 1, and a routing may assume nothing else. "Pairs" hold a
value for each child and parent.
"""

import abc
import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sr_jax.types import Array

Tiles = tuple[Array, ...]
LEAST = -1e30  # It stands for a logit of −∞, but subtracting it from itself does not give NaN.


class Layer(NamedTuple):
    """A layer's inputs, or their gradients.

    `Backend.pack` returns them in the back end's layout.
    """

    pose: Any  # [B, N, C]
    weights: Any = None  # [N, M, D, C]
    activation: Any = None  # [B, N]
    router: Any = None  # Self-routing's W2 [N, M, C]
    bias: Any = None  # and b2 [N, M].


class Operands(NamedTuple):
    """What a pass reads beside the layer."""

    pairs: Tiles = ()  # As `Backend.score` returned them.
    parents: Tiles = ()  # States with one value for each parent.
    entries: Tiles = ()  # States with D values for each parent.


class ParentAxis(NamedTuple):
    """Operations across the parents of a tile. Their results broadcast against it."""

    sum: Callable[[Array], Array]
    max: Callable[[Array], Array]
    mask: Callable[[Array], Array]  # Sets the parents that are padding to `LEAST`.

    def softmax(self, logits: Array) -> Array:
        weights = jnp.exp(self._shifted(logits))
        return weights * (1 / jnp.maximum(self.sum(weights), 1))

    def log_softmax(self, logits: Array) -> Array:
        shifted = self._shifted(logits)
        return shifted - jnp.log(jnp.maximum(self.sum(jnp.exp(shifted)), 1))

    def _shifted(self, logits: Array) -> Array:
        # EM's logits reach 1e13, and a compiler may round a logit differently here and inside the
        # maximum. Resetting such a difference to 0, and keeping the sums above at 1 or more, keeps
        # the result finite.
        logits = self.mask(logits)
        shifted = logits - self.max(logits)
        return jnp.where(shifted > 1, 0, shifted)


class Child(NamedTuple):
    """The values of one child, as tiles of examples by parents."""

    axis: ParentAxis
    pairs: Tiles
    parents: Tiles
    activation: Any
    logits: Any  # W2 u + b2, if the layer has a router.


class Fold(NamedTuple):
    """A running result over the children: values for each parent, and sums for each entry."""

    name: str  # It names the kernel in a profile.
    start: tuple[float, ...]  # The first values for each parent.
    sums: int  # The number of sums for each entry. They start at 0.
    child: Callable[[Child, Tiles], tuple[Tiles, Tiles]]  # (child, values) -> values, factors
    entry: Callable[[Tiles, Array, Tiles, Tiles], Tiles]  # (factors, votes, entries, sums) -> sums


class Score(NamedTuple):
    """The total Σ_h `term` for each child and parent, and what turns it into the results."""

    name: str
    term: Callable[[Array, Tiles], Array]  # (votes, entries) -> a term
    # (child, total) -> pairs, terms of the activation's gradient
    finish: Callable[[Child, Any], tuple[Any, Any]]
    gives_pairs: bool = True
    gives_activation: bool = False


class Pull(NamedTuple):
    """The gradient of the votes."""

    name: str
    child: Callable[[Child], Any]  # child -> factors
    entry: Callable[[Any, Any, Tiles], Array]  # (factors, votes, entries) -> the gradient
    reads_votes: bool = False


@dataclasses.dataclass(frozen=True)
class Backend(abc.ABC):
    """Runs the passes of one layer.

    Attributes:
      rows, children, parents, entries, pose_size: B, N, M, D and C. Without votes, D is 0.
      dtype: the type that the operands of a vote are rounded to, if any.
      exact: whether the other products must have the full precision of float32.
      has_router: whether the layer is self-routing.
      precision: JAX's setting for matrix products when the layer was called.
    """

    rows: int
    children: int
    parents: int
    entries: int
    pose_size: int
    dtype: Any = None
    exact: bool = False
    has_router: bool = False
    precision: str | None = None

    @property
    def holds_all_parents(self) -> bool:
        """Whether a tile can span the parents, as it must in a layer with a router."""
        return True

    @abc.abstractmethod
    def pack(self, layer: Layer) -> Layer:
        """The inputs, in the back end's layout."""

    @abc.abstractmethod
    def pack_state(self, x: Array) -> Array:
        """[B, M, entries] -> a state."""

    @abc.abstractmethod
    def unpack_state(self, x: Array) -> Array:
        """A state -> [B, M, entries]."""

    @abc.abstractmethod
    def pack_pairs(self, x: Array) -> Array:
        """[N, B, M] -> pairs."""

    @abc.abstractmethod
    def unpack_pairs(self, x: Array) -> Array:
        """Pairs -> [N, B, M]."""

    @abc.abstractmethod
    def gather(self, layer: Layer, fold: Fold, operands: Operands) -> tuple[Tiles, Tiles]:
        """The values and sums, as states.

        An extra first axis runs over shares of the children, to be merged.
        """

    @abc.abstractmethod
    def score(self, layer: Layer, score: Score, operands: Operands) -> tuple[Any, Any]:
        """Pairs, and the activation's gradient [B, N]. Each is None unless `score` gives it."""

    @abc.abstractmethod
    def pull_back(
        self, layer: Layer, pull: Pull | None, operands: Operands, router: Score | None = None
    ) -> Layer:
        """The layer's gradients.

        In self-routing, `router` gives the gradients of the logits and the activation.
        """


def differentiable(
    forward: Callable[..., Any], backward: Callable[..., Any], static: int = 1
) -> Callable[..., Any]:
    """The `jax.custom_vjp` function with these two rules.

    Its first `static` arguments are not arrays.
    """
    function = jax.custom_vjp(
        lambda *arguments: forward(*arguments)[0], nondiff_argnums=tuple(range(static))
    )
    function.defvjp(forward, backward)
    return function


def add_up(trees: Sequence[Any]) -> Any:
    """The sum of arrays, or of trees of arrays. Unlike `sum`, it does not add a 0 first."""
    return jax.tree.map(lambda *arrays: functools.reduce(operator.add, arrays), *trees)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def padded(x: Array, shape: Sequence[int]) -> Array:
    """Pads `x` with zeros at the end of each axis."""
    return jnp.pad(x, [(0, new - old) for old, new in zip(x.shape, shape, strict=True)])


def array_axis(axes: int | tuple[int, ...], is_real: Array | None = None) -> ParentAxis:
    """The `ParentAxis` of an ordinary array whose parents lie along `axes`."""
    return ParentAxis(
        lambda x: x.sum(axes, keepdims=True),
        lambda x: x.max(axes, keepdims=True),
        lambda x: x if is_real is None else jnp.where(is_real, x, LEAST),
    )


def add_product(factors: Tiles, votes: Array, _: Tiles, sums: Tiles) -> Tiles:
    """The `Fold.entry` of Σ_i w v."""
    return (sums[0] + factors[0] * votes,)


def agreement(votes: Array, entries: Tiles) -> Array:
    """The `Score.term` of a dot product."""
    return votes * entries[0]


WEIGHTED_SUM = Fold("weighted_sum", (), 1, lambda child, _: ((), child.pairs), add_product)
"""Σ_i w v, for pairs w."""


def through_softmax(coefficients: Array, child: Child, d_weight: Array) -> tuple[Array, Array]:
    """The `Score.finish` that takes the gradient of w = a softmax(logits) to logits and to a."""
    terms = coefficients * d_weight
    return coefficients * child.activation * (d_weight - child.axis.sum(terms)), terms
