"""What is measured of a trained run.

Every evaluation follows one protocol, which sweeps and reports use. A new evaluation is a file in
this package, and its class in `EVALUATIONS`.
"""

import lazy_loader

from sr_jax.evaluation.accuracy import Accuracy
from sr_jax.evaluation.audit_run import Audit
from sr_jax.evaluation.minimum import Minimum
from sr_jax.evaluation.paper_attacks import Attacks
from sr_jax.evaluation.protocol import Evaluation
from sr_jax.evaluation.shifts import Shifts
from sr_jax.evaluation.summary import Curve, Summary

EVALUATIONS = (Accuracy, Attacks, Audit, Minimum, Shifts)
"""The built-in evaluations, in the order of a report's chapters."""

__all__ = [
    "EVALUATIONS",
    "Accuracy",
    "Attacks",
    "Audit",
    "Curve",
    "Evaluation",
    "Minimum",
    "Shifts",
    "Summary",
    "accuracy",
    "audit",
    "explain",
    "pictures",
    "shifts",
]
# Matplotlib is slow to import.
__getattr__, _, _ = lazy_loader.attach(__name__, ["explain", "pictures"])
