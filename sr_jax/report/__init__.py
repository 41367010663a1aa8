"""Makes a report from run folders alone: one page, its tables and its plots.

It imports none of the user's code.
"""

from sr_jax.report.chapters import write_report

__all__ = ["write_report"]
