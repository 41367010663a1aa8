"""Losses. Each gives one value an example."""

from sr_jax.losses.classification import (
    NAMES,
    by_name,
    cross_entropy,
    margin,
    smoothed_cross_entropy,
    spread,
)
from sr_jax.losses.decoder import reconstruction

__all__ = [
    "NAMES",
    "by_name",
    "cross_entropy",
    "margin",
    "reconstruction",
    "smoothed_cross_entropy",
    "spread",
]
