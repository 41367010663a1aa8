"""Capsule layers. They cut maps into windows and leave the rest to a routing module.

A map of capsules has pose [B, H, W, capsules, entries] and activation [B, H, W, capsules].
"""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from sr_jax.errors import UserError
from sr_jax.layers.convolution import BatchNorm, ConvNorm, require_window_fits
from sr_jax.numerics import widen
from sr_jax.routing.base import LOSSES, RECORDED, Routing, call
from sr_jax.types import Array, Capsules

POSE_SIZE = 16


class _WithLearnedActivations(Capsules):
    """What PrimaryCaps gives while it is initialised, if its activations have weights of their own.

    The next layer can then tell whether those weights would ever get a gradient.
    """


class PrimaryCaps(nn.Module):
    """Features [B, H, W, C] -> a map of capsules, with pose = BN(conv(x)).

    If `squashes`, the pose is squashed and the activation is its length. Otherwise activation =
    sigmoid(BN(a second conv(x))). Give `squashes` and `has_activations` the values that the next
    layer's routing has for them: dynamic routing needs `PrimaryCaps(8, squashes=True)`.

    Attributes:
      capsules: K, at each position.
      pose_size: D.
      conv: makes a convolution with batch norm from `features` and `name`.
      squash: from poses to squashed capsules.
      has_activations: if not, every activation is 1.
      norm: of the poses: `batch`, `capsule` (BN with one mean and scale for a whole capsule),
        `layer` or `none`. With the last two, the activations have no BN either.
      axis_name: the `pmap` axis over which `capsule` shares its statistics.

    Example:
      >>> capsules, _ = PrimaryCaps(8).init_with_output(jax.random.key(0), jnp.ones((1, 2, 2, 3)))
      >>> capsules.pose.shape, capsules.activation.shape
      ((1, 2, 2, 8, 16), (1, 2, 2, 8))
    """

    capsules: int
    squashes: bool = False
    pose_size: int = POSE_SIZE
    conv: Callable[..., nn.Module] = ConvNorm
    squash: Callable[[Array], Capsules] = Routing.squashed_capsules
    has_activations: bool = True
    norm: str = "batch"
    axis_name: str | None = None

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Capsules:
        def convolved(name: str, features: int, normalises: bool) -> Array:
            conv = self.conv if normalises else functools.partial(self.conv, normalises=False)
            return widen(conv(features, name=name)(x, train))

        pose = convolved("pose", self.capsules * self.pose_size, self.norm == "batch")
        pose = pose.reshape(*pose.shape[:3], self.capsules, self.pose_size)
        if self.norm != "batch":
            pose = _normalised(pose, self.norm, self.axis_name, train)
        if self.squashes:
            return _record(self, self.squash(pose))
        if not self.has_activations:
            return _record(self, Capsules(pose, jnp.ones_like(pose[..., 0])))
        logit = convolved("activation", self.capsules, self.norm in ("batch", "capsule"))
        kind = _WithLearnedActivations if self.is_initializing() else Capsules
        return _record(self, kind(pose, nn.sigmoid(logit)))


class ConvCaps(nn.Module):
    """Routes each window of a map with the same weights, and then normalises the poses.

    Children are ordered (row, column, capsule). Those in the padding have pose 0 and activation 0.

    Attributes:
      routing: from a window's kernel² · K children to the M capsules of one position.
      axis_name: the `pmap` axis over which BN shares its statistics.
      norm: as for `PrimaryCaps`. By default the routing's `wants_batch_norm` decides.

    Example:
      >>> from sr_jax.routing import SelfRouting
      >>> children = Capsules(jnp.ones((1, 4, 4, 2, 16)), jnp.ones((1, 4, 4, 2)))
      >>> layer = ConvCaps(SelfRouting(3), stride=2)
      >>> parents, _ = layer.init_with_output(jax.random.key(0), children)
      >>> parents.pose.shape
      (1, 2, 2, 3, 16)
    """

    routing: Routing
    stride: int = 1
    kernel: int = 3
    padding: int = 1
    axis_name: str | None = None
    norm: str | None = None

    @nn.compact
    def __call__(self, children: Capsules, train: bool = False) -> Capsules:
        require_window_fits(self, children.pose, self.kernel, self.padding)
        _require_activations_are_used(children, self.routing)
        cut = Capsules(*(windows(x, self.kernel, self.stride, self.padding) for x in children))
        grid = cut.activation.shape[:3]

        one_row_a_window = jax.tree.map(lambda x: x.reshape(-1, *x.shape[3:]), cut)
        parents = call(self.routing.__call__, one_row_a_window, train)
        pose, activation = (x.reshape(*grid, *x.shape[1:]) for x in parents)
        norm = self.norm or ("batch" if self.routing.wants_batch_norm else "none")
        return _record(self, Capsules(_normalised(pose, norm, self.axis_name, train), activation))


class ClassCaps(nn.Module):
    """One routing over the whole map -> the log of each class's activation, [B, classes].

    With `votes_only` it gives the routing's `vote_logits` instead.

    Example:
      >>> from sr_jax.routing import SelfRouting
      >>> layer = ClassCaps(SelfRouting(10, is_class_layer=True))
      >>> children = Capsules(jnp.ones((1, 2, 2, 3, 16)), jnp.ones((1, 2, 2, 3)))
      >>> layer.init_with_output(jax.random.key(0), children)[0].shape
      (1, 10)
    """

    routing: Routing

    def __call__(
        self, children: Capsules, votes_only: bool = False, *, train: bool = False
    ) -> Array:
        _require_activations_are_used(children, self.routing)
        flat = _flattened(children)
        if votes_only:
            return self.routing.vote_logits(flat)
        log_activation = call(self.routing.log_activation, flat, train)
        _put(self, "activation", jnp.exp(log_activation))
        return log_activation

    def poses(self, children: Capsules, train: bool = False) -> Array:
        """The classes' poses, [B, classes, D].

        This routes a second time, so the losses that it sows are ignored.
        """

        def class_pose(routing: Routing, children: Capsules) -> Array:
            return call(routing.class_pose, children, train)

        return nn.map_variables(class_pose, LOSSES)(self.routing, _flattened(children))


def windows(x: Array, kernel: int, stride: int, padding: int) -> Array:
    """Cuts a zero-padded map into windows: [B, H, W, K, ...] -> [B, H', W', kernel² · K, ...].

    A window's capsules are in the order (row, column, K).
    """
    x = jnp.pad(x, [(0, 0), (padding, padding), (padding, padding)] + [(0, 0)] * (x.ndim - 3))
    rows, columns = x.shape[1] - kernel + 1, x.shape[2] - kernel + 1
    taps = [
        x[:, r : r + rows : stride, c : c + columns : stride]
        for r in range(kernel)
        for c in range(kernel)
    ]
    return jnp.concatenate(taps, axis=3)


def _normalised(pose: Array, norm: str, axis_name: str | None, train: bool) -> Array:
    """Poses [B, H, W, K, D], after the `norm` that `PrimaryCaps` describes."""
    # These maps are small, so they take the plain form, which every implementation of the network
    # can use.
    batch_norm = functools.partial(BatchNorm, axis_name, plain=True, name="norm")
    if norm == "batch":
        return batch_norm()(pose.reshape(*pose.shape[:3], -1), train).reshape(pose.shape)
    if norm == "capsule":
        return batch_norm()(pose.swapaxes(3, 4), train).swapaxes(3, 4)
    if norm == "layer":
        return nn.LayerNorm(1e-5, use_fast_variance=False, name="norm")(pose)
    return pose


def _require_activations_are_used(children: Capsules, routing: Routing) -> None:
    ignores_activations = routing.squashes or not routing.has_activations
    if isinstance(children, _WithLearnedActivations) and ignores_activations:
        setting = "squashes=True" if routing.squashes else "has_activations=False"
        raise UserError(
            f"{type(routing).__name__} does not use its children's activations, so PrimaryCaps "
            f"would never learn them. Write PrimaryCaps(..., {setting})."
        )


def _flattened(capsules: Capsules) -> Capsules:
    return Capsules(*(x.reshape(x.shape[0], -1, *x.shape[4:]) for x in capsules))


def _record(layer: nn.Module, capsules: Capsules) -> Capsules:
    _put(layer, "activation", capsules.activation)
    _put(layer, "pose", capsules.pose)
    return capsules


def _put(layer: nn.Module, name: str, value: Any) -> None:
    if layer.is_mutable_collection(RECORDED) and not layer.is_initializing():
        layer.put_variable(RECORDED, name, value)
