"""Runs: their folders and checkpoints, loading them as models, sharing them, and the pretrained
ones.
"""

from sr_jax.runs.folder import Run
from sr_jax.runs.result_files import ResultFiles
from sr_jax.runs.sweep_folder import SweepFolder

__all__ = ["ResultFiles", "Run", "SweepFolder"]
