"""Stores runs: their folders, checkpoints and results, and the pretrained ones.

Nothing here builds a network or reads images. Only `upgrade` knows of earlier releases.
"""

from sr_jax.runs.folder import Run
from sr_jax.runs.result_files import ResultFiles
from sr_jax.runs.sweep_folder import SweepFolder

__all__ = ["ResultFiles", "Run", "SweepFolder"]
