"""Sweeps: many runs, and the evaluations that follow each.

A sweep file's `get_sweep()` returns a list of `Runs`.
"""

from sr_jax.evaluation import EVALUATIONS
from sr_jax.sweep.definition import Pretrained, Runs
from sr_jax.sweep.transfer import Transfer

# Every evaluation is exported from here too, so that a new one needs no line in this file.
globals().update({evaluation.__name__: evaluation for evaluation in EVALUATIONS})
__all__ = ["Pretrained", "Runs", "Transfer"]
__all__ += [evaluation.__name__ for evaluation in EVALUATIONS]
