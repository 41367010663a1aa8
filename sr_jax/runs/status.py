"""How far a run or a sweep has come. This changes no file."""

import statistics

from sr_jax.errors import UserError
from sr_jax.runs.folder import Run
from sr_jax.runs.sweep_folder import SweepFolder
from sr_jax.runtime import locks, storage
from sr_jax.types import Json

STATES = ("finished", "running", "stopped", "diverged", "failed", "unreadable", "not started")
_TO_DO = ("running", "stopped", "not started")


def status(path: storage.PathLike) -> Json:
    """The state of each run in a folder, and the time that their training still needs.

    Returns:
      `runs`, each with its `name`, `model_name`, `state`, `epoch`, `epochs`, `latest` record, test
      `accuracy`, `message` and `seconds_left`; the `counts` of each state; and `seconds_left` in
      all, which is None until an epoch has been timed. A run's time `is_guessed` if it comes from
      other models, because its own has not finished an epoch.
    """
    folder = SweepFolder(path)
    planned = folder.planned()
    names = list(dict.fromkeys([*planned, *folder.named_runs()]))
    if not names:
        raise UserError(
            f"There are no runs in {folder.path}. Give the --workdir of a sweep or of one run."
        )

    runs = [
        _look_at(folder.run(name), name or folder.path.name, planned.get(name, {}))
        for name in names
    ]
    models = [planned.get(name, {}).get("model", name) for name in names]
    _add_seconds_left(runs, models)
    counts = {state: sum(run["state"] == state for run in runs) for state in STATES}

    left = [run["seconds_left"] for run in runs if run["state"] in _TO_DO]
    seconds = None
    if None not in left:
        # Parallel runs share the remaining work, but the total is at least that of the longest run.
        seconds = max([sum(left) / max(counts["running"], 1), *left])
    return {"workdir": str(folder.path), "runs": runs, "counts": counts, "seconds_left": seconds}


def _look_at(run: Run, name: str, planned: Json) -> Json:
    # This comes first, or a run that is just ending could seem stopped.
    is_running = locks.is_held(run.path)
    stored = run.status()
    epochs, history = planned.get("epochs"), []
    try:
        if run.exists() and stored["state"] != "imported":
            epochs, history = run.config().train.epochs, run.metrics()
    except UserError as error:
        run.note_damage(error)
        stored = {"state": "unreadable", "message": str(error)}

    shown_states = {
        "unfinished": "stopped" if run.exists() else "not started",
        "imported": "finished",
    }
    # The first epoch also compiles, so it counts only if there is no other.
    timed = history[1:] or history
    seconds = [
        record["seconds"] for record in timed if isinstance(record.get("seconds"), int | float)
    ]
    return {
        "name": name,
        "model_name": planned.get("model_name") or run.model_name(),
        "state": "running" if is_running else shown_states.get(stored["state"], stored["state"]),
        "epoch": len(history),
        "epochs": epochs,
        "latest": history[-1] if history else None,
        "accuracy": stored.get("result", {}).get("accuracy"),
        "message": None if is_running else stored.get("message"),
        "epoch_seconds": statistics.median(seconds) if seconds else None,
    }


def _add_seconds_left(runs: list[Json], models: list[str]) -> None:
    """Estimates each run's time left from its own epochs, or its model's, or those of all runs."""
    timed = [
        (model, run["epoch_seconds"])
        for run, model in zip(runs, models, strict=True)
        if run["epoch_seconds"]
    ]
    of_all = [seconds for _, seconds in timed]
    for run, model in zip(runs, models, strict=True):
        run.update(seconds_left=None, is_guessed=False)
        if run["state"] not in _TO_DO or not timed:
            continue
        of_model = [seconds for other, seconds in timed if other == model]
        epoch_seconds = run["epoch_seconds"] or statistics.fmean(of_model or of_all)
        epochs_left = max((run["epochs"] or 0) - run["epoch"], 0)
        run.update(
            seconds_left=epochs_left * epoch_seconds, is_guessed=bool(epochs_left and not of_model)
        )
