"""The path at which the manual shows `open_run` and `LoadedRun`.

They build a network, which `runs` does not, so they are written in `sr_jax.loading`.
"""

from sr_jax.loading.loaded_run import LoadedRun
from sr_jax.loading.opening import open_run

__all__ = ["LoadedRun", "open_run"]
