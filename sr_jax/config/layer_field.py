"""The field `model.layers`: a list with a mapping for each capsule layer."""

import json
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from sr_jax.config.field_types import FLAG, FieldType, one_of, part, require, whole
from sr_jax.config.model_names import ROUTINGS
from sr_jax.errors import UserError

KEYS = {
    "capsules": whole(1, 4096),
    "pose_size": whole(1, 1024),
    "kernel": whole(1, 64),
    "stride": whole(1, 64),
    "padding": whole(0, 64),
    "routing": part(*ROUTINGS, also="package.module:Class"),
    "iterations": whole(1, 100),
    "norm": one_of("batch", "capsule", "layer", "none"),
    "bias": FLAG,
    "depthwise": FLAG,
    "shared": FLAG,
}
_WINDOW_KEYS = ("capsules", "pose_size", "kernel", "stride", "padding", "norm")
_KEYS_BY_KIND = {
    "PrimaryCaps": (*_WINDOW_KEYS, "bias", "depthwise"),
    "a ConvCaps layer": (*_WINDOW_KEYS, "routing", "iterations"),
    "the class layer": ("capsules", "pose_size", "routing", "iterations", "shared"),
}
_MOST_LAYERS = 65


def _layers(value: Any) -> tuple[dict[str, Any], ...]:
    layers = json.loads(value) if isinstance(value, str) else value
    require(isinstance(layers, list | tuple))
    if not layers:
        return ()
    require(2 <= len(layers) <= _MOST_LAYERS)
    require(all(isinstance(layer, Mapping | ConfigDict) for layer in layers))
    kinds = ["PrimaryCaps", *["a ConvCaps layer"] * (len(layers) - 2), "the class layer"]
    return tuple(
        _layer(f"model.layers[{index}]", kinds[index], layer) for index, layer in enumerate(layers)
    )


def _layer(name: str, kind: str, given: Mapping[str, Any]) -> dict[str, Any]:
    layer = {}
    for key, value in sorted(given.items()):
        if key not in _KEYS_BY_KIND[kind]:
            raise UserError(
                f"{name} is {kind}, which has no {key}. It has: {', '.join(_KEYS_BY_KIND[kind])}."
            )
        layer[key] = KEYS[key].read(f"{name}.{key}", value)
    return layer


LAYERS = FieldType("a list with a mapping for each capsule layer, at least two", _layers)
