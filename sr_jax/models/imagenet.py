"""The ResNets for ImageNet, laid out as in timm and torchvision, so that their weights fit."""

from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn

from sr_jax import kernels
from sr_jax.errors import UserError
from sr_jax.layers import ConvNorm
from sr_jax.types import Array

_BOTTLENECKS = {"50": (3, 4, 6, 3), "101": (3, 4, 23, 3), "152": (3, 8, 36, 3)}
ARCHITECTURES: dict[str, dict[str, Any]] = {
    "resnet18": {"layers": (2, 2, 2, 2)},
    "resnet34": {"layers": (3, 4, 6, 3)},
    **{f"resnet{n}": {"layers": layers, "bottleneck": True} for n, layers in _BOTTLENECKS.items()},
    **{
        f"wide_resnet{n}_2": {"layers": _BOTTLENECKS[n], "bottleneck": True, "base_width": 128}
        for n in ("50", "101")
    },
    "resnext50_32x4d": {
        "layers": _BOTTLENECKS["50"],
        "bottleneck": True,
        "cardinality": 32,
        "base_width": 4,
    },
    "resnext101_32x8d": {
        "layers": _BOTTLENECKS["101"],
        "bottleneck": True,
        "cardinality": 32,
        "base_width": 8,
    },
}
"""For each of timm's names, the attributes of `ResNet`."""
SIZES = ("layers", "channels", "cardinality", "base_width")
"""The attributes of `ResNet` that the `model_args` of timm's config.json may change."""


class ImageNetBlock(nn.Module):
    """ReLU(shortcut(x) + convolutions(x)).

    If the shape changes, the shortcut is a 1×1 convolution with BN.

    Attributes:
      convolutions: the arguments of each `conv`. There is a ReLU between one and the next.
      stride: of the whole block.
    """

    convolutions: tuple[Mapping[str, int], ...]
    stride: int
    conv: Callable[..., nn.Module]

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        *earlier, last = self.convolutions
        y = shortcut = x
        for number, arguments in enumerate(earlier, 1):
            y = self.conv(**arguments, relu=True, name=f"conv{number}")(y, train)
        if self.stride > 1 or x.shape[-1] != last["features"]:
            shortcut = self.conv(last["features"], self.stride, size=1, name="downsample")(x, train)
        closing = self.conv(**last, relu=True, name=f"conv{len(self.convolutions)}")
        return closing(y, train, shortcut)


class ResNet(nn.Module):
    """Standardised images [B, H, W, C] -> [B, H/32, W/32, F], sizes rounded up.

    By default it is ResNet-18. F is the last of `channels`, or four times that with `bottleneck`.

    Attributes:
      layers, channels: the number of blocks and the width of each stage.
      bottleneck: a block has a 1×1, a 3×3 and a 1×1 convolution, in place of two 3×3 ones.
      cardinality, base_width: a bottleneck's 3×3 convolution has `cardinality` groups. In a stage
        of 64 channels, each group has `base_width`.

    Reference:
      He et al., Deep Residual Learning for Image Recognition, 2016.
    """

    layers: tuple[int, ...] = (2, 2, 2, 2)
    channels: tuple[int, ...] = (64, 128, 256, 512)
    bottleneck: bool = False
    cardinality: int = 1
    base_width: int = 64
    conv: Callable[..., nn.Module] = ConvNorm

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        stem = self.conv(64, 2, size=7, relu=True, name="conv1")
        x = kernels.max_pool(stem(x, train), size=3, stride=2, padding=1, plain=stem.plain)
        for stage, (blocks, channels) in enumerate(zip(self.layers, self.channels, strict=True), 1):
            for block in range(blocks):
                stride = 2 if stage > 1 and block == 0 else 1
                convolutions = self._convolutions(channels, stride)
                name = f"layer{stage}_{block}"
                x = ImageNetBlock(convolutions, stride, self.conv, name=name)(x, train)
        return x

    @nn.nowrap
    def _convolutions(self, channels: int, stride: int) -> tuple[dict[str, int], ...]:
        if not self.bottleneck:
            return {"features": channels, "stride": stride}, {"features": channels}
        width = channels * self.base_width // 64 * self.cardinality
        return (
            {"features": width, "size": 1},
            {"features": width, "stride": stride, "groups": self.cardinality},
            {"features": 4 * channels, "size": 1},
        )


def attributes(name: str, described: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes of `ResNet` for `model.backbone=name`.

    Args:
      name: such as `timm:resnet18.a1_in1k`.
      described: may have an `architecture`, which then counts in place of the name's, and any of
        `SIZES`.
    """
    architecture = described.get("architecture", name.removeprefix("timm:").partition(".")[0])
    if not isinstance(architecture, str) or architecture not in ARCHITECTURES:
        raise UserError(
            f"model.backbone={name}: sr_jax cannot run the architecture {architecture!r}. "
            f"It runs: {', '.join(ARCHITECTURES)}."
        )
    return {
        **ARCHITECTURES[architecture],
        **{key: described[key] for key in SIZES if key in described},
    }
