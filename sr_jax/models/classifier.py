"""A whole network: standardising, a backbone, a head and perhaps a decoder."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp

from sr_jax import parts, routing
from sr_jax.errors import UserError
from sr_jax.layers import POSE_SIZE, ConvNorm
from sr_jax.models import backbones, heads, imagenet, layer_plan
from sr_jax.models.decoder import Decoder
from sr_jax.numerics import widen
from sr_jax.routing import Routing
from sr_jax.types import Array, PyTree


class Classifier(nn.Module):
    """Images [B, H, W, C] in [0, 1] -> log-probabilities [B, classes].

    Attributes:
      mean, std: one entry a channel.
      axis_name: the `pmap` axis over which BN shares its statistics.
      decoded_shape: (H, W, C) of the decoder's images. With None there is no decoder.
      backbone, head: a built-in name, or the user's class. A `package.module:Class` is replaced by
        the class, so a network whose class was defined again in a notebook is a different network,
        and is compiled again. `timm:NAME` gives only the architecture here; training puts the
        pretrained weights in. The user's head is a `Routing`, or a module with the attribute
        `classes` that maps (features, train) to `log_scores`.
      logit_scale: the log-probabilities are log_softmax(`logit_scale` · `log_scores`). It changes
          no prediction.

    The other attributes are the config's `model` fields.

    Example:
      >>> network = Classifier(classes=3, backbone="convnet", head="em", depth=2)
      >>> variables = variable_shapes(network, (8, 8, 1))
      >>> jax.eval_shape(network.apply, variables, jnp.zeros((5, 8, 8, 1))).shape
      (5, 3)
    """

    classes: int
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    backbone: str | Callable[..., nn.Module] = "resnet20"
    channels: int = 16
    head: str | type[nn.Module] = "self"
    depth: int = 1
    capsules: int = 32
    iterations: int = 3
    first_stride: int = 2
    init_scheme: str = "he"
    implementation: str = "fast"
    dtype: str = "float32"
    precision: str = "default"
    axis_name: str | None = None
    pose_size: int = POSE_SIZE
    backbone_args: Mapping[str, Any] = parts.NO_ARGUMENTS
    head_args: Mapping[str, Any] = parts.NO_ARGUMENTS
    decoded_shape: tuple[int, ...] | None = None
    logit_scale: float | None = None
    layers: Sequence[Mapping[str, Any]] = ()

    def __post_init__(self) -> None:
        if parts.is_own(self.backbone):
            self.backbone = backbones.find(str(self.backbone))
        self.head = find_head(self.head)
        layers = [_with_own_routing(index, layer) for index, layer in enumerate(self.layers)]
        self.layers = parts.hashable(layers)
        self.backbone_args = parts.hashable(self.backbone_args)
        self.head_args = parts.hashable(self.head_args)
        super().__post_init__()

    def __call__(self, images: Array, train: bool = False) -> Array:
        log_scores = self.log_scores(images, train)
        return nn.log_softmax(self.logit_scale * log_scores if self.logit_scale else log_scores)

    @nn.compact
    def features(self, images: Array, train: bool = False) -> Array:
        """The backbone's map, [B, H', W', C']."""
        chex.assert_rank(images, 4)
        x = widen(images)
        mean = jnp.asarray(self.mean, x.dtype).reshape(1, 1, 1, -1)
        std = jnp.asarray(self.std, x.dtype).reshape(1, 1, 1, -1)
        with self._at_precision():
            return self._backbone()((x - mean) / std, train)

    @nn.compact
    def log_scores(self, images: Array, train: bool = False, votes_only: bool = False) -> Array:
        """The log of the class activations, [B, classes], which are not normalised.

        A CNN head gives its log-probabilities.

        With `votes_only`, the logits of the vote attack's surrogate, which only a capsule head has.
        """
        x = self.features(images, train)
        head = self._head()
        with self._at_precision():
            if isinstance(head, heads.CapsuleHead):
                return head(x, train, votes_only)
            if votes_only:
                raise NotImplementedError(f"the {parts.name_of(self.head)} head has no votes")
            return head(x if isinstance(head, heads.CNNHead) else widen(x), train)

    @nn.compact
    def log_scores_and_poses(self, images: Array, train: bool = False) -> tuple[Array, Array]:
        """`log_scores`, and the class capsules' poses [B, classes, D]."""
        x = self.features(images, train)
        head = self._head()
        if not isinstance(head, heads.CapsuleHead):
            raise UserError(
                f"The {parts.name_of(self.head)} head has no capsules, and so no poses."
            )
        with self._at_precision():
            log_scores, poses = head.with_poses(x, train)
        if not poses.shape[-1]:
            raise UserError(
                f"{parts.name_of(self.plan[-1].routing)} gives its classes no pose. Give it a "
                "`class_pose` method. For a decoder, give it the trait `class_layer_has_pose = "
                "False`."
            )
        return log_scores, poses

    @nn.compact
    def decode(self, poses: Array, labels: Array) -> Array:
        """The images [B, H, W, C] that the decoder draws for the classes `labels`.

        The poses are [B, classes, D].
        """
        if self.decoded_shape is None:
            raise UserError(
                "This model has no decoder. Train one with train.reconstruction=0.0005."
            )
        with self._at_precision():
            return Decoder(self.decoded_shape, name="decoder")(poses, labels)

    @property
    def plan(self) -> tuple[layer_plan.CapsuleLayer, ...]:
        """The capsule layers, from PrimaryCaps to the class layer.

        There are none if the head does not route.
        """
        of_head = routing_of(self.head)
        if of_head is None:
            return ()
        given = self.layers or [{}] * (self.depth + 1)
        return layer_plan.filled(
            [{**layer, "routing": routing_of(layer.get("routing", of_head))} for layer in given],
            self.classes,
            self.first_stride,
            capsules=self.capsules,
            # The usual size leaves the choice to a routing that has a default of its own.
            pose_size=None if self.pose_size == POSE_SIZE else self.pose_size,
            iterations=self.iterations,
        )

    @nn.nowrap
    def _backbone(self) -> nn.Module:
        if parts.is_timm(self.backbone):
            attributes = imagenet.attributes(str(self.backbone), self.backbone_args)
            return imagenet.ResNet(**attributes, conv=self._conv(), name="backbone")
        if isinstance(self.backbone, str):
            built_in = backbones.find(self.backbone)
            return built_in(
                channels=self.channels, conv=self._conv(), **self.backbone_args, name="backbone"
            )
        return self.backbone(**self.backbone_args, name="backbone")

    @nn.nowrap
    def _head(self) -> nn.Module:
        if self.plan:
            learns_poses = self.decoded_shape is not None
            return heads.CapsuleHead(
                self.plan, self._routing, self._conv(), self.axis_name, learns_poses, name="head"
            )
        if isinstance(self.head, str):
            return heads.CNNHead(
                self.head, self.classes, self.capsules, self._conv(), self.pose_size, name="head"
            )
        own: Callable[..., nn.Module] = self.head
        return own(classes=self.classes, **self.head_args, name="head")

    @nn.nowrap
    def _routing(self, algorithm: type[Routing], **attributes: Any) -> Routing:
        if algorithm is routing_of(self.head):  # A layer may have another routing.
            attributes |= self.head_args
        return algorithm(
            implementation=self.implementation,
            init_scheme=self.init_scheme,
            dtype=self._narrow_dtype(),
            **attributes,
        )

    @nn.nowrap
    def _conv(self) -> Callable[..., nn.Module]:
        is_plain = self.implementation == "plain"
        return functools.partial(
            ConvNorm, dtype=self._narrow_dtype(), plain=is_plain, axis_name=self.axis_name
        )

    @nn.nowrap
    def _narrow_dtype(self) -> Any:
        return None if self.dtype == "float32" else jnp.dtype(self.dtype)

    @nn.nowrap
    def _at_precision(self) -> contextlib.AbstractContextManager[Any]:
        if self.precision == "default":
            return contextlib.nullcontext()
        return jax.default_matmul_precision(self.precision)


def find_head(head: str | type[nn.Module]) -> str | type[nn.Module]:
    """The user's class for a `package.module:Class`. Anything else stays as it is."""
    if not parts.is_own(head):
        return head
    return parts.find(
        str(head), {}, "model.head", nn.Module, "sr_jax.routing.Routing or flax.linen.Module"
    )


def routing_of(head: str | type[nn.Module]) -> type[Routing] | None:
    """The routing class of a head, or None for a head that does not route."""
    found = find_head(head)
    if isinstance(found, str):
        return None if found in heads.CNN_HEADS else routing.find(found)
    return found if issubclass(found, Routing) else None


def _with_own_routing(index: int, layer: Mapping[str, Any]) -> Mapping[str, Any]:
    if not parts.is_own(layer.get("routing")):
        return layer
    return {**layer, "routing": routing.find(layer["routing"], f"model.layers[{index}].routing")}


def initialise(network: Classifier, key: Array, image_shape: tuple[int, ...]) -> PyTree:
    """Fresh `params` and `batch_stats` for images of `image_shape`, (H, W, C).

    Without BN the second is empty.
    """

    def use_every_layer(network: Classifier, images: Array) -> Array:
        if getattr(network, "decoded_shape", None) is None:
            return network(images)
        _, poses = network.log_scores_and_poses(images)
        return network.decode(poses, jnp.zeros(1, jnp.int32))

    variables = network.init(key, jnp.zeros((1, *image_shape), jnp.float32), method=use_every_layer)
    # Partitioning annotations are dropped, since every device holds all the weights.
    return {name: nn.unbox(variables.get(name, {})) for name in ("params", "batch_stats")}


def variable_shapes(network: Classifier, image_shape: tuple[int, ...]) -> PyTree:
    """The shapes of `initialise`'s result. Allocates nothing."""
    return jax.eval_shape(lambda: initialise(network, jax.random.key(0), image_shape))


def variables_of(state: PyTree) -> PyTree:
    """The `params` and `batch_stats` of a training state, without the optimiser's part."""
    return {name: state[name] for name in ("params", "batch_stats")}


def count(tree: PyTree) -> int:
    """The number of entries in all of a tree's arrays."""
    return sum(math.prod(x.shape) for x in jax.tree.leaves(tree))


def feature_shape(network: Classifier, image_shape: tuple[int, ...]) -> tuple[int, ...]:
    """(H', W', C') of the backbone's map, for images of `image_shape`, (H, W, C)."""
    images = jax.ShapeDtypeStruct((1, *image_shape), jnp.float32)
    features = functools.partial(network.init_with_output, method="features")
    found, _ = jax.eval_shape(features, jax.random.key(0), images)
    return tuple(found.shape[1:])


def class_layer_children(network: Classifier, image_shape: tuple[int, ...]) -> int:
    """The number of children with weights of their own in the class layer.

    The `conv` head counts as capsules.
    """
    height, width, _ = feature_shape(network, image_shape)
    capsules = network.capsules
    for layer in network.plan[:-1]:
        height, width = layer.side(height), layer.side(width)
        capsules = layer.capsules
    is_shared = network.plan and network.plan[-1].shared
    return capsules if is_shared else capsules * height * width
