"""The networks under the heads: standardised images [B, H, W, C] -> a feature map."""

import functools
from collections.abc import Callable

import flax.linen as nn

from sr_jax import kernels, parts
from sr_jax.layers.convolution import ConvNorm
from sr_jax.numerics import widen
from sr_jax.types import Array

RESNET_BLOCKS = {"resnet20": 3, "resnet32": 5, "resnet44": 7, "resnet56": 9, "resnet110": 18}


class Block(nn.Module):
    """ReLU(shortcut(x) + BN(conv(ReLU(BN(conv(x)))))).

    The shortcut subsamples and adds zero channels.
    """

    features: int
    stride: int
    conv: Callable[..., nn.Module] = ConvNorm

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        y = self.conv(self.features, self.stride, relu=True, name="conv1")(x, train)
        last = self.conv(self.features, relu=True, name="conv2")
        shortcut = kernels.subsample_and_pad(x, self.stride, self.features, last.plain)
        return last(y, train, shortcut)


class ResNet(nn.Module):
    """He et al.'s CIFAR ResNet: -> [B, H/4, W/4, 4 · channels], sizes rounded up."""

    blocks: int = 3
    channels: int = 16
    conv: Callable[..., nn.Module] = ConvNorm

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        x = self.conv(self.channels, relu=True, name="stem")(x, train)
        for stage in range(3):
            for block in range(self.blocks):
                stride = 2 if stage > 0 and block == 0 else 1
                name = f"stage{stage + 1}_block{block}"
                x = Block(self.channels * 2**stage, stride, self.conv, name=name)(x, train)
        return x


class ConvNet(nn.Module):
    """The six convolutions of the paper's 7-layer CNN.

    It gives [B, H/8, W/8, 8 · channels], with sizes rounded up.
    """

    channels: int = 16
    conv: Callable[..., nn.Module] = ConvNorm

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        for index, (width, stride) in enumerate([(1, 1), (2, 2), (2, 1), (4, 2), (4, 1), (8, 2)]):
            x = self.conv(width * self.channels, stride, relu=True, name=f"conv{index}")(x, train)
        return x


class OneConv(nn.Module):
    """One convolution and a ReLU, as under most published capsule networks.

    It gives [B, H', W', channels].

    Attributes:
      batch_norm: the convolution has BN in place of a bias.
      standardise: first give each image a mean of 0 and a variance of 1.
    """

    channels: int = 256
    conv: Callable[..., nn.Module] = ConvNorm
    kernel: int = 5
    stride: int = 2
    padding: int = 0
    batch_norm: bool = False
    standardise: bool = False

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        x = nn.standardize(x, (1, 2, 3)) if self.standardise else x
        conv = self.conv(
            self.channels,
            self.stride,
            size=self.kernel,
            padding=self.padding,
            bias=not self.batch_norm,
            normalises=self.batch_norm,
            relu=True,
            name="conv0",
        )
        return conv(x, train)


class EfficientConvs(nn.Module):
    """Efficient-CapsNet's four convolutions, with leaky ReLU and instance norm.

    From images of 48×48, it gives [B, 8, 8, 4 · channels].
    """

    channels: int = 32
    conv: Callable[..., nn.Module] = ConvNorm

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        conv = functools.partial(self.conv, padding=0, bias=True, normalises=False)
        for index, (width, size, stride) in enumerate([(1, 7, 2), (2, 3, 1), (2, 3, 1), (4, 3, 2)]):
            x = conv(width * self.channels, stride, size=size, name=f"conv{index}")(x, train)
            x = nn.InstanceNorm(epsilon=1e-3, name=f"norm{index}")(nn.leaky_relu(widen(x), 0.3))
        return x


BUILT_IN: dict[str, Callable[..., nn.Module]] = {
    **{name: functools.partial(ResNet, blocks) for name, blocks in RESNET_BLOCKS.items()},
    "convnet": ConvNet,
    "one_conv": OneConv,
    "efficient": EfficientConvs,
}


def find(name: str) -> Callable[..., nn.Module]:
    """The backbone that `model.backbone` calls `name`."""
    return parts.find(name, BUILT_IN, "model.backbone", nn.Module, "flax.linen.Module")
