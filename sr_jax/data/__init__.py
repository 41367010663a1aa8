"""Data sets, read whole into memory as uint8."""

from sr_jax.config import Config
from sr_jax.data.types import DataInfo, Dataset, Examples

__all__ = ["DataInfo", "Dataset", "Examples", "load"]


def load(config: Config) -> Dataset:
    """The splits that a run with this config uses."""
    from sr_jax.data import sources, splits  # noqa: PLC0415  Reading a run's folder needs only the types.

    return splits.load(sources.open_source(config), config)
