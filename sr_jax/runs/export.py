"""Copies of runs for other people.

They have no optimiser state, no image of the data, and no path of this machine.
"""

import os
from pathlib import Path, PurePath
from typing import Any

from sr_jax import config as configs
from sr_jax.config import Config, input_paths
from sr_jax.errors import UserError
from sr_jax.runs import checkpoints
from sr_jax.runs.best_weights import best_variables
from sr_jax.runs.damage import if_readable
from sr_jax.runs.folder import Run
from sr_jax.runs.sweep_folder import SweepFolder
from sr_jax.runtime import console, storage
from sr_jax.types import Json, PyTree

_IMAGE_ARRAYS = ("images", "shown_clean", "shown_adversarial")
_ENDED = ("finished", "imported", "diverged")
_UNKNOWN_DEVICES = {"versions": {}, "device_kind": "unknown", "device_count": 1}

_Best = tuple[int, PyTree]
"""The best epoch, and its variables."""


def export(source: storage.PathLike, target: storage.PathLike, weights: bool = True) -> Json:
    """Copies a run, or each run of a sweep that has ended. Exporting again adds the new results.

    Args:
      source: the folder of a run or a sweep.
      target: a folder outside it.
      weights: whether to copy each run's best weights.

    Returns:
      `workdir`, the number of `runs` copied, the names of those `left_out`, the names of those that
      came `without_weights` although these were wanted, and a message for each `damaged` file that
      was skipped.
    """
    old, new = SweepFolder(source), SweepFolder(target)
    found = old.named_runs()
    ended = {name: run for name, run in found.items() if run.status()["state"] in _ENDED}
    _require_exportable(old, new, found, ended)
    unfinished = [
        name or old.path.name for name, run in found.items() if name not in ended and not run.damage
    ]

    # One run alone must be whole. In a sweep, a damaged run does not cost the others.
    is_sweep = "" not in ended
    copied, without_weights = [], []
    for name, run in ended.items():
        if is_sweep and not _is_readable(run):
            continue
        best = _best(run, is_required=not is_sweep) if weights else None
        _copy(run, new.run(name), best)
        copied.append(name)
        if weights and run.weights() and not best:
            without_weights.append(name)
    if is_sweep:
        for folder in {PurePath(name).parent for name in ended}:
            for name, record in SweepFolder(old.path / folder).searches().items():
                SweepFolder(new.path / folder).write_search(name, record)

    if unfinished:
        console.say(f"Leaving out what has not finished: {', '.join(unfinished)}")
    return {
        "workdir": str(new.path),
        "runs": len(copied),
        "left_out": [name or old.path.name for name in found if name not in copied],
        "without_weights": without_weights,
        "damaged": [message for run in found.values() for message in run.damage],
    }


def copy_run(source: Run, target: Run, weights: bool = True) -> None:
    """Gives `target` the config, metrics and results of `source`, and if wanted its weights."""
    _copy(source, target, _best(source, is_required=True) if weights else None)


def _require_exportable(
    old: SweepFolder, new: SweepFolder, found: dict[str, Run], ended: dict[str, Run]
) -> None:
    if _real_path(new).is_relative_to(_real_path(old)):
        raise UserError(
            f"{new.path} lies in {old.path}, where each run would then count twice. Choose a "
            "folder outside."
        )
    if not ended:
        damage = "".join(f" {message}" for run in found.values() for message in run.damage)
        raise UserError(
            f"No run in {old.path} has finished.{damage} Give the --workdir of a sweep or of one "
            "run that has."
        )
    if "" in ended:
        is_of_other_kind = any(new.named_runs().keys() - {""})
    else:
        is_of_other_kind = "" in new.named_runs() and new.run("").exists()
    if is_of_other_kind:
        raise UserError(
            f"Of {old.path} and {new.path}, one is a run and the other a folder of runs. Choose a "
            "new folder."
        )


def _real_path(folder: SweepFolder) -> PurePath:
    return PurePath(folder.path) if storage.is_remote(folder.path) else Path(folder.path).resolve()


def _is_readable(run: Run) -> bool:
    with run.skipping_damage():
        run.config()
        run.data_info()
        return True
    return False


def _best(run: Run, is_required: bool) -> _Best | None:
    """None if the run diverged, or if its weights are lost and not required."""
    try:
        return best_variables(run) if run.weights() else None
    except UserError as error:
        if is_required:
            raise type(error)(f"{error} `export --no-weights` copies the rest.") from error
        run.note_damage(error)
        return None


def _copy(source: Run, target: Run, best: _Best | None) -> None:
    source.check_description()
    status = _without_paths(source.status())
    environment = _without_paths(source.readable_environment() or _UNKNOWN_DEVICES)
    # The last part of a path is all that tells one of the user's data sets from another.
    paths = dict.fromkeys(("data.path", "data.cache", "data.mirror")) | input_paths.last_parts(
        source.config()
    )
    config = configs.with_values(source.config(), paths)

    with target.lock():
        _require_same_run(target, status, config)
        # Written first, so that an interrupted copy is recognised and completed.
        target.set_status(**status)
        target.create(
            config,
            source.data_info(),
            environment,
            absolute_paths=False,
            conventions=source.conventions(),
        )
        name, history = source.model_name(), _history(source)
        if name:
            target.write_model_name(name)
        if history:
            target.write_metrics(history)
        _copy_results(source, target)
        if not best:
            return
        trained = if_readable(source.trained_images)
        if trained:
            target.write_trained_images(trained)
        if not if_readable(best_variables, target):
            checkpoints.save(target.checkpoints, *best)


def _require_same_run(target: Run, status: Json, config: Config) -> None:
    if not target.exists() or target.status() == status:
        return
    has_lost_status = target.status()["state"] == "unreadable"
    if not has_lost_status or configs.differences(target.config(), config):
        raise UserError(
            f"{target.path} already holds another run. Move it, or choose another folder."
        )


def _history(run: Run) -> list[Json]:
    last = max(checkpoints.epochs(run.checkpoints), default=0)
    with run.skipping_damage():
        up_to_checkpoint = run.history(last) if last else []
        # An export has the metrics of all epochs, but only its best checkpoint.
        return max(up_to_checkpoint, if_readable(run.metrics) or [], key=len)
    return []


def _copy_results(source: Run, target: Run) -> None:
    for name, result in source.results("").items():
        arrays = None
        with source.skipping_damage():
            arrays = source.arrays(name)
        if arrays:
            target.write_arrays(
                name,
                {key: x for key, x in arrays.items() if key not in _IMAGE_ARRAYS and x.ndim < 4},
            )
        if "has_images" in result:
            result["has_images"] = False
        target.write_result(name, _without_paths(result))


def _without_paths(value: Any) -> Any:
    """A JSON value with each absolute path cut down to its last part."""
    if isinstance(value, dict):  # A class may have any name.
        return {
            key: item if key.endswith("classes") else _without_paths(item)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_without_paths(item) for item in value]
    is_path = isinstance(value, str) and (os.path.isabs(value) or value.startswith(("~/", "gs://")))
    return PurePath(value).name if is_path else value
