"""Self-routing: one pass forward and one backward. Each computes the coefficients afresh."""

import math

import jax
import jax.numpy as jnp

from sr_jax.kernels.passes import skeleton
from sr_jax.kernels.passes.skeleton import (
    LEAST,
    Backend,
    Child,
    Fold,
    Layer,
    Operands,
    Pull,
    Score,
    Tiles,
)
from sr_jax.numerics import floor, safe_log
from sr_jax.types import Array


def sums(backend: Backend, layer: Layer) -> tuple[Array, Array]:
    """Σ_i w W1 u [B, M, D] and Σ_i w [B, M]."""
    if backend.holds_all_parents:
        total, mass = map(backend.unpack_state, _routed_sums(backend, layer))
        return total, mass[..., 0]
    # No tile spans the parents, so XLA takes the softmax.
    logits = jnp.einsum("nmc,bnc->nbm", layer.router, layer.pose) + layer.bias[:, None]
    w = jax.nn.softmax(logits) * layer.activation.T[..., None]
    total = _weighted_sum(backend, Layer(layer.pose, layer.weights), w)
    return backend.unpack_state(total), w.sum(0)


def log_activation(backend: Backend, layer: Layer) -> Array:
    """log a' [B, M].

    A common factor is taken out of the sum, so that it is exact even where a' underflows.
    """
    top, mass = (backend.unpack_state(x)[..., 0] for x in _scaled_mass(backend, layer))
    none_active = top == LEAST
    log_mass = jnp.where(none_active, 0, top) + safe_log(mass)
    active = layer.activation.sum(axis=1, keepdims=True)
    return jnp.where(none_active, -math.log(backend.parents), log_mass - safe_log(active))


def _weight(child: Child) -> Array:
    return child.axis.softmax(child.logits) * child.activation


def _times_cotangent(weight: Array, _: Array, entries: Tiles) -> Array:
    return weight * entries[0]


def _routed_forward(backend: Backend, layer: Layer) -> tuple[tuple[Array, Array], Layer]:
    def add_child(child: Child, mass: Tiles) -> tuple[Tiles, Tiles]:
        w = _weight(child)
        return (mass[0] + w,), (w,)

    packed = backend.pack(layer)
    fold = Fold("sr", (0,), 1, add_child, skeleton.add_product)
    (mass,), (total,) = backend.gather(packed, fold, Operands())
    return (total.sum(0), mass.sum(0)), packed


def _routed_backward(
    backend: Backend, packed: Layer, cotangents: tuple[Array, Array]
) -> tuple[Layer]:
    def finish(child: Child, agreement: Array) -> tuple[Array, Array]:
        coefficients = child.axis.softmax(child.logits)
        (d_mass,) = child.parents
        return skeleton.through_softmax(coefficients, child, agreement + d_mass)

    operands = Operands(entries=cotangents[:1], parents=cotangents[1:])
    router = Score("sr", skeleton.agreement, finish, gives_activation=True)
    return (backend.pull_back(packed, Pull("sr", _weight, _times_cotangent), operands, router),)


def _weighted_forward(
    backend: Backend, layer: Layer, w: Array
) -> tuple[Array, tuple[Layer, Array]]:
    """Σ_i w W1 u as a state, for given w [N, B, M].

    It serves layers with too many parents for one tile.
    """
    packed = backend.pack(layer)
    pairs = backend.pack_pairs(w)
    _, (total,) = backend.gather(packed, skeleton.WEIGHTED_SUM, Operands((pairs,)))
    return total.sum(0), (packed, pairs)


def _weighted_backward(
    backend: Backend, saved: tuple[Layer, Array], cotangent: Array
) -> tuple[Layer, Array]:
    packed, pairs = saved
    operands = Operands(entries=(cotangent,))
    score = Score("sr", skeleton.agreement, lambda _, total: (total, None))
    d_pairs, _ = backend.score(packed, score, operands)
    pull = Pull("sr", lambda child: child.pairs[0], _times_cotangent)
    d_layer = backend.pull_back(packed, pull, operands._replace(pairs=(pairs,)))
    return d_layer, backend.unpack_pairs(d_pairs)


def _share(log_coefficient: Array, top: Array) -> Array:
    """c / exp(top). Only an inactive child can reach the cap, which keeps 0 · exp(...) finite."""
    return jnp.exp(jnp.minimum(log_coefficient - top, -math.log(floor(top))))


def _mass_forward(
    backend: Backend, layer: Layer
) -> tuple[tuple[Array, Array], tuple[Layer, Array]]:
    """top = max_i log w, which counts as a constant, and Σ_i w / exp(top)."""

    def add_child(child: Child, values: Tiles) -> tuple[Tiles, Tiles]:
        top, mass = values
        a = child.activation
        log_c = child.axis.log_softmax(child.logits)
        new_top = jnp.maximum(top, jnp.where(a < floor(a), LEAST, log_c + safe_log(a)))
        return (new_top, mass * jnp.exp(top - new_top) + a * _share(log_c, new_top)), ()

    packed = backend.pack(layer)
    fold = Fold("sr_classes", (LEAST, 0), 0, add_child, lambda *_: ())
    (tops, masses), _ = backend.gather(packed, fold, Operands())
    top = tops.max(0)
    return (top, jnp.sum(masses * jnp.exp(tops - top[None]), 0)), (packed, top)


def _mass_backward(
    backend: Backend, saved: tuple[Layer, Array], cotangents: tuple[Array, Array]
) -> tuple[Layer]:
    def finish(child: Child, _: None) -> tuple[Array, Array]:
        top, d_mass = child.parents
        log_c = child.axis.log_softmax(child.logits)
        terms = d_mass * _share(log_c, top)
        return child.activation * (terms - jnp.exp(log_c) * child.axis.sum(terms)), terms

    packed, top = saved
    router = Score("sr_classes", skeleton.agreement, finish, gives_activation=True)
    return (backend.pull_back(packed, None, Operands(parents=(top, cotangents[1])), router),)


_routed_sums = skeleton.differentiable(_routed_forward, _routed_backward)
_weighted_sum = skeleton.differentiable(_weighted_forward, _weighted_backward)
_scaled_mass = skeleton.differentiable(_mass_forward, _mass_backward)
