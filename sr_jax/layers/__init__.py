"""Flax layers: convolution with batch norm, and the three capsule layers."""

from flax.linen import relu

from sr_jax.layers.capsules import POSE_SIZE, ClassCaps, ConvCaps, PrimaryCaps, windows
from sr_jax.layers.convolution import BatchNorm, ConvNorm

__all__ = [
    "POSE_SIZE",
    "BatchNorm",
    "ClassCaps",
    "ConvCaps",
    "ConvNorm",
    "PrimaryCaps",
    "relu",
    "windows",
]
