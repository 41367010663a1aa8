"""Opens a stored run as objects: its best weights as a `Model`, and its data."""

from sr_jax.loading.loaded_run import LoadedRun
from sr_jax.loading.model import Model
from sr_jax.loading.opening import load, open_model, open_run

__all__ = ["LoadedRun", "Model", "load", "open_model", "open_run"]
