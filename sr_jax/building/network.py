"""Makes the network that a config describes."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import flax.linen as nn

from sr_jax import parts
from sr_jax.config import Config
from sr_jax.data.types import DataInfo
from sr_jax.errors import UserError
from sr_jax.models import Classifier, backbones
from sr_jax.models.classifier import feature_shape
from sr_jax.routing import Routing
from sr_jax.types import Array

_SET_BY_FLAX = ("parent", "name")


def network_of(config: Config, info: DataInfo) -> Classifier:
    """The network of a resolved config.

    If the data has not been read yet, the network does not standardise it.
    """
    fields = config.model.to_dict()
    fields["backbone"] = parts.without_folders(config.model.backbone)
    if fields["implementation"] == "auto":  # Only training measures the candidates.
        fields["implementation"] = "fast"
    network = Classifier(
        classes=len(info.classes),
        mean=info.mean or (0.0,),
        std=info.std or (1.0,),
        decoded_shape=info.shape if config.train.reconstruction else None,
        **fields,
    )

    if parts.is_own(config.model.backbone):
        _check_arguments("model.backbone", network.backbone, network.backbone_args, ())
    if config.model.backbone == "one_conv":
        _check_arguments(
            "model.backbone", backbones.OneConv, network.backbone_args, ("channels", "conv")
        )
    if parts.is_own(config.model.head):
        set_by_us = (
            [field.name for field in dataclasses.fields(Routing)] if network.plan else ["classes"]
        )
        _check_arguments("model.head", network.head, network.head_args, set_by_us)
    if network.layers and network.layers[-1].get("capsules", network.classes) != network.classes:
        raise UserError(
            f"model.layers ends with the class layer, and the data has {network.classes} classes, "
            f"not {network.layers[-1]['capsules']}. Leave its `capsules` out."
        )
    return network


def head_alone(
    network: Classifier, image_shape: tuple[int, ...]
) -> tuple[Classifier, tuple[int, ...]]:
    """The network without its backbone, and the shape (H', W', C') of the map that it takes."""
    head = network.clone(backbone=_NoBackbone, backbone_args={}, mean=(0.0,), std=(1.0,))
    return head, feature_shape(network, image_shape)


class _NoBackbone(nn.Module):
    def __call__(self, features: Array, train: bool) -> Array:
        return features


def _check_arguments(
    field: str, module: Any, arguments: Mapping[str, Any], set_by_us: Collection[str]
) -> None:
    """The user's module gets only attributes that it declares, and none that the model sets."""
    attributes = {
        attribute.name: attribute
        for attribute in dataclasses.fields(module)
        if attribute.name not in (*set_by_us, *_SET_BY_FLAX)
    }
    for name in arguments:
        if name not in attributes:
            raise UserError(
                f"{field}_args cannot set {name}. {module.__name__} takes: "
                f"{', '.join(attributes) or 'nothing'}."
            )
    for name, attribute in attributes.items():
        has_default = (
            attribute.default is not dataclasses.MISSING
            or attribute.default_factory is not dataclasses.MISSING
        )
        if name not in arguments and not has_default:
            raise UserError(f"{module.__name__} needs --config.{field}_args.{name}=VALUE.")
