"""Copies of runs for other people: with no optimiser state, no image of the data, and no path of
this machine.
"""

import os
from pathlib import Path, PurePath
from typing import Any

from sr_jax import config as configs
from sr_jax.data import seen
from sr_jax.errors import UserError
from sr_jax.runs import best_weights, checkpoints, formats, input_paths
from sr_jax.runs.folder import Run
from sr_jax.runs.sweep_folder import SweepFolder
from sr_jax.runtime import console, storage
from sr_jax.types import Json

_IMAGE_ARRAYS = ("images", "shown_clean", "shown_adversarial")
_FINAL = ("finished", "imported", "diverged")
_UNKNOWN_DEVICES = {"versions": {}, "device_kind": "unknown", "device_count": 1}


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
    if _real(new).is_relative_to(_real(old)):
        raise UserError(
            f"{target} lies in {source}, where each run would then count twice. Choose a folder "
            "outside."
        )
    found = old.named_runs()
    runs = {name: run for name, run in found.items() if run.status()["state"] in _FINAL}
    unfinished = [
        name or old.path.name for name, run in found.items() if name not in runs and not run.damage
    ]
    if not runs:
        damage = "".join(f" {message}" for run in found.values() for message in run.damage)
        raise UserError(
            f"No run in {old.path} has finished.{damage} Give the --workdir of a sweep or of one "
            "run that has."
        )
    there = new.named_runs()
    if there and ("" in runs) != ("" in there) and ("" in runs or there[""].exists()):
        raise UserError(
            f"Of {source} and {target}, one is a run and the other a folder of runs. Choose a new "
            "folder."
        )
    copied, without_weights = [], []
    for name, run in runs.items():
        if name and not _is_readable(run):
            continue
        state = _best_weights(run, required=not name) if weights else None
        _copy(run, new.run(name), state)
        copied.append(name)
        without_weights += [name] * bool(weights and run.weights() and not state)
    for folder in {str(PurePath(name).parent) for name in runs if name}:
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
    """Makes `target` a run with the config, metrics and results of `source`, and its best weights
    if wanted.
    """
    _copy(source, target, _best_weights(source, required=True) if weights else None)


def _real(folder: SweepFolder) -> PurePath:
    return PurePath(folder.path) if storage.is_remote(folder.path) else Path(folder.path).resolve()


def _is_readable(run: Run) -> bool:
    try:
        run.config(), run.data_info()
    except UserError as error:
        run.note_damage(error)
        return False
    return True


def _best_weights(run: Run, required: bool) -> tuple[int, Json] | None:
    """The best epoch and its checkpoint.

    None if the run diverged, or if its weights are lost and not `required`.
    """
    try:
        return best_weights.best_state(run) if run.weights() else None
    except UserError as error:
        if required:
            raise type(error)(f"{error} `export --no-weights` copies the rest.") from error
        run.note_damage(error)
        return None


def _copy(source: Run, target: Run, best: tuple[int, Json] | None) -> None:
    source.check_description()
    status, config, info = _without_paths(source.status()), source.config(), source.data_info()
    # The last part of a path is all that tells one of the user's data sets from another.
    local = dict.fromkeys(("data.path", "data.cache", "data.mirror"))
    config = configs.with_values(config, {**local, **input_paths.last_parts(config)})
    with target.lock():
        if target.exists() and target.status() != status:
            has_lost_status = target.status()["state"] == "unreadable"
            if not has_lost_status or configs.differences(target.config(), config):
                raise UserError(
                    f"{target.path} already holds another run. Move it, or choose another folder."
                )
        # Written first, so that an interrupted copy is recognised and completed.
        target.set_status(**status)
        environment = _without_paths(source.readable_environment() or _UNKNOWN_DEVICES)
        target.create(config, info, environment, absolute_paths=False)
        if best and (record := formats.if_readable(seen.read, source.path)):
            seen.write(target.path, record)
        if history := _history(source):
            target.write_metrics(history)
        for name, result in source.results("").items():
            try:
                arrays = source.arrays(name)
            except UserError as error:
                source.note_damage(error)
                arrays = None
            if arrays:
                target.write_arrays(
                    name,
                    {key: value for key, value in arrays.items() if not _has_pixels(key, value)},
                )
            target.write_result(
                name,
                _without_paths(
                    {**result, "has_images": False} if "has_images" in result else result
                ),
            )
        if best and not formats.if_readable(best_weights.best_state, target):
            checkpoints.save(target.checkpoints, best[0], best_weights.variables_of(best[1]))


def _history(run: Run) -> list[Json]:
    last = max(checkpoints.epochs(run.checkpoints), default=0)
    try:
        return max(
            run.history(last) if last else [], formats.if_readable(run.metrics) or [], key=len
        )
    except UserError as error:
        run.note_damage(error)
        return []


def _has_pixels(name: str, array: Any) -> bool:
    return name in _IMAGE_ARRAYS or array.ndim >= 4


def _without_paths(value: Any) -> Any:
    """A JSON value with each absolute path cut down to its last part."""
    if isinstance(value, dict):  # A class may have any name.
        return {
            key: item if key == "classes" else _without_paths(item) for key, item in value.items()
        }
    if isinstance(value, list):
        return [_without_paths(item) for item in value]
    is_path = isinstance(value, str) and (os.path.isabs(value) or value.startswith(("~/", "gs://")))
    return PurePath(value).name if is_path else value
