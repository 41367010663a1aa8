"""Sweeps: many runs, and the evaluations that follow each. A sweep file's `get_sweep()` returns a list of `Runs`."""

from sr_jax.sweep.definition import Runs, Shipped
from sr_jax.sweep.evaluations import Attacks, Audit

__all__ = ["Attacks", "Audit", "Runs", "Shipped"]
