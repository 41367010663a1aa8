"""Configs: `ml_collections.ConfigDict`s with the fields of `sr_jax.config.fields`.

A config only describes a run. `sr_jax.building` turns it into objects.
"""

from sr_jax.config.files import load
from sr_jax.config.values import (
    Config,
    default,
    differences,
    digest,
    essentials,
    flatten,
    with_values,
)

__all__ = [
    "Config",
    "default",
    "differences",
    "digest",
    "essentials",
    "flatten",
    "load",
    "with_values",
]
