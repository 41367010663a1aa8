"""The heads: a feature map [B, H, W, C] -> the log of each class's score, [B, classes]."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax.numpy as jnp

from sr_jax.errors import UserError
from sr_jax.initializers import he_kernel
from sr_jax.layers import POSE_SIZE, ClassCaps, ConvCaps, PrimaryCaps
from sr_jax.layers.convolution import ConvNorm
from sr_jax.models.layer_plan import CLASS_LAYER, CapsuleLayer
from sr_jax.numerics import widen
from sr_jax.routing import Routing
from sr_jax.types import Array, Capsules

CNN_HEADS = ("avgpool", "maxpool", "conv")


def _max_pool(x: Array) -> Array:
    """[B, H, W, C] -> [B, C], by index.

    The gradient of `max` looks for entries that equal the maximum, and XLA may compute them again
    with other rounding.
    """
    x = x.reshape(x.shape[0], -1, x.shape[-1])
    return jnp.take_along_axis(x, x.argmax(axis=1, keepdims=True), axis=1)[:, 0]


class CNNHead(nn.Module):
    """A CNN's head, which ends in a dense layer and log-softmax.

    Before those, it pools over the whole map, or it applies conv, BN and ReLU, and flattens.
    """

    kind: str
    classes: int
    capsules: int = 32
    conv: Callable[..., nn.Module] = ConvNorm
    pose_size: int = POSE_SIZE

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        if self.kind == "conv":
            x = self.conv(self.capsules * self.pose_size, relu=True, name="conv")(x, train)
            x = x.reshape(x.shape[0], -1)
        elif self.kind == "avgpool":
            x = widen(x).mean(axis=(1, 2))
        else:
            x = _max_pool(x)
        dense = nn.Dense(self.classes, kernel_init=he_kernel, name=CLASS_LAYER)
        return nn.log_softmax(dense(widen(x)))


class CapsuleHead(nn.Module):
    """PrimaryCaps, any number of ConvCaps, and ClassCaps.

    Attributes:
      plan: those layers, in order.
      route: makes a routing module from its class and its sizes.
      learns_poses: the classes have poses of their own, as a decoder needs, even if the routing
        would do without.
    """

    plan: tuple[CapsuleLayer, ...]
    route: Callable[..., Routing]
    conv: Callable[..., nn.Module] = ConvNorm
    axis_name: str | None = None
    learns_poses: bool = False

    @nn.compact
    def __call__(self, x: Array, train: bool = False, votes_only: bool = False) -> Array:
        classes, children = self._layers(x, train)
        return classes(children, votes_only, train=train)

    @nn.compact
    def with_poses(self, x: Array, train: bool = False) -> tuple[Array, Array]:
        """The log of the class activations [B, classes], and the classes' poses [B, classes, D]."""
        classes, children = self._layers(x, train)
        return classes(children, train=train), classes.poses(children, train)

    @nn.nowrap
    def _layers(self, x: Array, train: bool) -> tuple[ClassCaps, Capsules]:
        """The class layer, and its children."""
        first, *hidden, last = self.plan
        capsules = self._primary(first, x.shape[-1])(x, train)
        for layer in hidden:
            window = layer.stride, layer.kernel, layer.padding
            conv_caps = ConvCaps(
                self._routing(layer), *window, self.axis_name, layer.norm, name=layer.name
            )
            capsules = conv_caps(capsules, train)
        if last.shared and not last.routing.can_share:
            raise UserError(
                f"model.layers: {last.routing.__name__} cannot share its weights between "
                "positions. Take them from `self.child_param`, add `self.coordinate_offsets` to "
                "the votes, and declare `can_share = True`."
            )
        sharing = {"shared_over": capsules.activation.shape[1:3]} if last.shared else {}
        is_class_layer = last.routing.class_layer_has_pose or not self.learns_poses
        routing = self._routing(last, is_class_layer=is_class_layer, **sharing)
        return ClassCaps(routing, name=last.name), capsules

    @nn.nowrap
    def _routing(self, layer: CapsuleLayer, **attributes: Any) -> Routing:
        if layer.pose_size:
            attributes["pose_size"] = layer.pose_size
        # With parent=None a routing's weights are filed under the layer that it is given to.
        return self.route(
            layer.routing,
            parents=layer.capsules,
            iterations=layer.iterations,
            parent=None,
            **attributes,
        )

    @nn.nowrap
    def _primary(self, layer: CapsuleLayer, channels: int) -> PrimaryCaps:
        routing, pose_size = layer.routing, layer.pose_size or POSE_SIZE
        convolves_activations = routing.has_activations and not routing.squashes
        fewest = layer.capsules if convolves_activations else layer.capsules * pose_size
        if layer.depthwise and fewest % channels:
            raise UserError(
                "model.layers: a depthwise PrimaryCaps needs a multiple of the backbone's "
                f"{channels} channels, and one of its convolutions has {fewest}."
            )
        conv = functools.partial(
            self.conv,
            stride=layer.stride,
            size=layer.kernel,
            padding=layer.padding,
            bias=layer.bias,
            groups=channels if layer.depthwise else 1,
        )
        return PrimaryCaps(
            layer.capsules,
            routing.squashes,
            pose_size,
            conv,
            routing.squashed_capsules,
            routing.has_activations,
            layer.norm or "batch",
            self.axis_name,
            name=layer.name,
        )
