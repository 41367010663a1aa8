"""Tells whether a config is the one that a run was started with."""

from pathlib import PurePath

from sr_jax import config as configs
from sr_jax.config import Config
from sr_jax.config.model_names import PRETRAINED_MODELS
from sr_jax.errors import UserError
from sr_jax.runs import pretrained
from sr_jax.runs.folder import Run
from sr_jax.runtime import console, storage


def require_same_config(run: Run, config: Config) -> None:
    """Refuses a resolved config that would give other results than the run's own."""
    stored, source = run.config(), config.train.init_from
    if source and _started_from(run, source):
        stored = configs.with_values(stored, {"train.init_from": source})
    changed = configs.differences(stored, config)
    if changed:
        lines = "".join(f"  {line}\n" for line in changed)
        raise UserError(
            f"{run.path} was started with another config, says its config.json:\n{lines}"
            "Use the same values to resume it, or another --workdir for a new run."
        )
    if source and _has_other_weights(run, source):
        console.warn(
            f"{source} has been replaced since {run.path} started from it, so this run rests on "
            "the earlier weights. To start from the new ones, use another --workdir."
        )


def _started_from(run: Run, source: str) -> bool:
    """Whether this run started from `source`, even if that has moved or was deleted."""
    before = run.config().train.init_from
    if not before:
        return False
    is_same_folder = source not in PRETRAINED_MODELS and before == str(storage.locate(source))
    if before == source or is_same_folder:
        return True
    recorded, weights = run.initial_weights(), Run(source).weights()
    if recorded and weights:
        return recorded == weights
    return PurePath(before).name == PurePath(source).name


def _has_other_weights(run: Run, source: str) -> bool:
    recorded, weights = run.initial_weights(), pretrained.named(source).weights()
    return bool(recorded and weights and recorded != weights)
