"""Sweeps: many runs, and the evaluations that follow each.

A sweep file's `get_sweep()` returns a list of `Runs`.
"""

from sr_jax.evaluation import Accuracy, Attacks, Audit, Minimum, Shifts
from sr_jax.sweep.definition import Pretrained, Runs
from sr_jax.sweep.transfer_study import Transfer

__all__ = ["Accuracy", "Attacks", "Audit", "Minimum", "Pretrained", "Runs", "Shifts", "Transfer"]
