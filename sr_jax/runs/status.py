"""How far a run or a sweep has come. This only reads files, and takes no lock."""

import contextlib
import statistics

from sr_jax.errors import UserError
from sr_jax.runs import presence
from sr_jax.runs.folder import Run
from sr_jax.runs.sweep_folder import SweepFolder
from sr_jax.runtime import storage
from sr_jax.types import Json

STATES = ("finished", "running", "stopped", "diverged", "failed", "unreadable", "not started")
_TO_DO = ("running", "stopped", "not started")


def status(path: storage.PathLike) -> Json:
    """The state of each run in a folder, and the time that their training still needs.

    Returns:
      `runs`, each with its `name`, `state`, `epoch`, `epochs`, `latest` record, test `accuracy`,
      `message` and `seconds_left`; the `counts` of each state; and `seconds_left` in all, which is
      None until an epoch has been timed. A run's time `is_guessed` if it comes from other models,
      because its own has not finished an epoch.
    """
    folder = SweepFolder(path)
    planned, found = folder.planned(), folder.named_runs()
    names = list(dict.fromkeys([*planned, *found]))
    if not names:
        raise UserError(
            f"There are no runs in {folder.path}. Give the --workdir of a sweep or of one run."
        )
    runs = [
        _look_at(folder.run(name), name or folder.path.name, planned.get(name, {}))
        for name in names
    ]
    _add_seconds_left(runs, [planned.get(name, {}).get("model", name) for name in names])
    counts = {state: sum(run["state"] == state for run in runs) for state in STATES}
    left = [run["seconds_left"] for run in runs if run["state"] in _TO_DO]
    # Parallel runs share the remaining work, but the total is at least that of the longest run.
    seconds = None if None in left else max([sum(left) / max(counts["running"], 1), *left])
    return {"workdir": str(folder.path), "runs": runs, "counts": counts, "seconds_left": seconds}


def _look_at(run: Run, name: str, planned: Json) -> Json:
    # This comes first, or a run that is just ending could seem stopped.
    is_live = presence.is_live(run.path)
    stored, epochs, history = run.status(), planned.get("epochs"), []
    try:
        if run.exists() and stored["state"] != "imported":
            epochs, history = run.config().train.epochs, run.metrics()
    except UserError as error:
        run.note_damage(error)
        stored = {"state": "unreadable", "message": str(error)}
    words = {"unfinished": "stopped" if run.exists() else "not started", "imported": "finished"}
    # The first epoch also compiles, so it counts only if there is no other.
    timed = [
        row["seconds"]
        for row in history[1:] or history
        if isinstance(row.get("seconds"), int | float)
    ]
    return {
        "name": name,
        "state": "running" if is_live else words.get(stored["state"], stored["state"]),
        "epoch": len(history),
        "epochs": epochs,
        "latest": history[-1] if history else None,
        "accuracy": stored.get("result", {}).get("accuracy"),
        "message": None if is_live else stored.get("message"),
        "epoch_seconds": statistics.median(timed) if timed else None,
    }


def _add_seconds_left(runs: list[Json], models: list[str]) -> None:
    """Takes the time of an epoch from the run itself, or else from the same model, or else from all
    runs.
    """
    timed = [
        (model, run["epoch_seconds"])
        for run, model in zip(runs, models, strict=True)
        if run["epoch_seconds"]
    ]
    for run, model in zip(runs, models, strict=True):
        run |= {"seconds_left": None, "is_guessed": False}
        if run["state"] in _TO_DO:
            own = (
                [run["epoch_seconds"]]
                if run["epoch_seconds"]
                else [s for other, s in timed if other == model]
            )
            epochs_left = max((run["epochs"] or 0) - run["epoch"], 0)
            with contextlib.suppress(statistics.StatisticsError):  # No epoch has been timed yet.
                seconds = epochs_left * statistics.fmean(own or [seconds for _, seconds in timed])
                run |= {"seconds_left": seconds, "is_guessed": bool(epochs_left and not own)}
