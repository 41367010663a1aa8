"""The capsule layers of a network, from `model.layers` and the other `model` fields."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from sr_jax.routing import Routing

CLASS_LAYER = "classes"
"""The name of every built-in head's last layer."""


@dataclasses.dataclass(frozen=True)
class CapsuleLayer:
    """One capsule layer, with every gap filled.

    The attributes are the keys of `model.layers`, and these:

    Attributes:
      name: `primary`, `conv_caps0`, `conv_caps1`, ... or `classes`.
      routing: the class. PrimaryCaps has that of the next layer, whose traits decide its form.
      pose_size: with None, the routing keeps its own default.
      norm: with None, the routing decides.
    """

    name: str
    routing: type[Routing]
    capsules: int
    pose_size: int | None
    iterations: int
    kernel: int
    stride: int
    padding: int
    norm: str | None = None
    bias: bool = False
    depthwise: bool = False
    shared: bool = False

    def side(self, before: int) -> int:
        """The side of the layer's map, from that of the map before it."""
        return (before + 2 * self.padding - self.kernel) // self.stride + 1


def filled(
    given: Sequence[Mapping[str, Any]], classes: int, first_stride: int, **defaults: Any
) -> tuple[CapsuleLayer, ...]:
    """The layers from PrimaryCaps to the class layer.

    `defaults` has the attributes that other fields give.
    """
    names = ["primary", *(f"conv_caps{index}" for index in range(len(given) - 2)), CLASS_LAYER]
    layers = []
    for name, keys in zip(names, given, strict=True):
        stride = first_stride if name == "conv_caps0" else 1
        values = {**defaults, "kernel": 3, "stride": stride, **keys}
        values.setdefault("padding", values["kernel"] // 2)
        layers.append(CapsuleLayer(name, **values))
    layers[0] = dataclasses.replace(layers[0], routing=layers[1].routing)
    layers[-1] = dataclasses.replace(layers[-1], capsules=classes)
    return tuple(layers)
