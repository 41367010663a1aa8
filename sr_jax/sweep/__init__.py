"""Sweeps: many runs, and the evaluations that follow each. A sweep file's `get_sweep()` returns a list of `Runs`."""

from sr_jax.sweep.definition import Attacks, Audit, Runs

__all__ = ["Attacks", "Audit", "Runs"]
