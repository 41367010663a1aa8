"""Finds a run's best weights, and checks them against the digest that it recorded."""

import hashlib

import jax
import numpy as np

from sr_jax.errors import UserError
from sr_jax.models.classifier import variables_of
from sr_jax.runs import checkpoints
from sr_jax.runs.folder import Run
from sr_jax.runtime import console
from sr_jax.types import PyTree


def fingerprint(variables: PyTree) -> str:
    """A digest of a model's variables."""
    weights = b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(variables))
    return hashlib.sha256(weights).hexdigest()[:16]


def best_variables(run: Run) -> tuple[int, PyTree]:
    """The best epoch and its variables.

    If those are damaged, an unfinished run gives its latest other ones.
    """
    epoch, recorded = run.best_checkpoint(), run.weights()
    if epoch is None and recorded:
        best_epoch = run.status().get("result", {}).get("best_epoch", 0)
        raise UserError(
            f"{run.path} has results but no weights: {run.checkpoints / str(best_epoch)} is "
            "missing, as after `export --no-weights`. Use the original run, or restore it from a "
            "copy."
        )
    if epoch is None:
        raise UserError(f"{run.path} has no checkpoint yet. Train it for at least one epoch.")

    try:
        state = checkpoints.restore(run.checkpoints, epoch)
    except UserError as error:
        others = [other for other in checkpoints.epochs(run.checkpoints) if other != epoch]
        if recorded or not others:
            raise
        run.note_damage(error)
        epoch = others[-1]
        console.warn(f"using the checkpoint of epoch {epoch} instead.")
        state = checkpoints.restore(run.checkpoints, epoch)

    variables = variables_of(state)
    if recorded and fingerprint(variables) != recorded:
        raise UserError(
            f"The weights in {run.checkpoints / str(epoch)} ({fingerprint(variables)}) are not "
            f"those that {run.path / 'status.json'} records ({recorded}). One of them is damaged "
            "or is another run's. Restore it from a copy."
        )
    return epoch, variables
