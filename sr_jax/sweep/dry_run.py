"""Lists the runs of a sweep and their cost, and can time them on this machine."""

import contextlib
from collections.abc import Sequence

import jax

from sr_jax import data
from sr_jax.config import Config
from sr_jax.data import splits
from sr_jax.errors import UserError
from sr_jax.runs import Run, SweepFolder, checkpoints
from sr_jax.runtime import console, process, storage
from sr_jax.sweep.groups import Group, label, model_digest, sweep_folder, tagged
from sr_jax.sweep.one_run import edited_code
from sr_jax.training import plan
from sr_jax.types import Json

LEFT_OUT = "reading the data, compiling, validation, checkpoints and all evaluations"


def dry_run(
    groups: Sequence[Group],
    workdir: storage.PathLike,
    shard: slice = slice(None),
    measure: bool = False,
) -> Json:
    """Lists the runs and their cost.

    Until a search has picked its learning rate, later seeds are listed with `lr?`.

    With `measure`, it times a few train steps of each distinct model that has training left. Each
    run then gets its `seconds_left`, which is None if it could not be timed. The result gets the
    `hours` that all of them need, side by side on this machine's devices, and says what that
    `leaves_out`.
    """
    if measure and any(group.config.train.deterministic for group in groups):
        process.make_deterministic()
    folder, runs = sweep_folder(workdir), []
    timings: dict[str, Json] = {}
    for group in tagged(groups, folder)[shard]:
        info, trials, picked = _data_info(group, folder), group.trials(), group.picked(folder)
        evaluations = sum(len(evaluation.result_names()) for evaluation in group.evaluations)
        named = [(group.name(trial), trial) for trial in trials]
        named += [
            (group.planned_name(seed, picked), group.member(seed, picked))
            for seed in group.later_seeds
        ]
        for place, (name, config) in enumerate(named):
            run = folder.run(name)
            listed = {
                "name": name,
                **(_state(run, config) if run.exists() else {"state": "to do"}),
                "evaluations": 0 if place < len(trials) and group.is_search_apart else evaluations,
                **plan.cost(config, info),
                **({"train_steps": 0, "train_flops": 0} if group.pretrained else {}),
            }
            runs.append(listed | (_time_left(run, config, listed, timings) if measure else {}))
    result = {"runs": runs, "train_flops": sum(run["train_flops"] for run in runs)}
    if not measure:
        return result
    seconds, devices = [run["seconds_left"] or 0 for run in runs], jax.local_device_count()
    hours = max([sum(seconds) / devices, *seconds]) / 3600
    return result | {"hours": hours, "device_count": devices, "leaves_out": LEFT_OUT}


def _time_left(run: Run, config: Config, listed: Json, timings: dict[str, Json]) -> Json:
    """A run's `seconds_left`, or a `warning` that says why it has none.

    `timings` keeps what has been measured.
    """
    if listed["state"] in ("finished", "diverged") or not listed["train_steps"]:
        return {"seconds_left": 0.0}
    if (model := model_digest(config)) not in timings:
        console.say(f"Timing {label(config)}")
        try:
            timings[model] = plan.plan(config, measure=True, devices=jax.local_devices()[:1])
        except UserError as error:
            timings[model] = {"warning": f"not timed: {error}"}
    if "step_seconds" not in timings[model]:
        return {"seconds_left": None, **timings[model]}
    share_left = 1 - max(checkpoints.epochs(run.checkpoints), default=0) / config.train.epochs
    return {"seconds_left": timings[model]["step_seconds"] * listed["train_steps"] * share_left}


def _data_info(group: Group, folder: SweepFolder) -> data.DataInfo:
    """Looks at a group's data.

    Once one of its runs has begun, the files are read as that run read them.
    """
    begun = [run for run in map(folder.run, group.possible_runs()) if run.exists()]
    rule = splits.RULE
    with contextlib.suppress(UserError):  # The sweep itself reports a damaged data.json.
        rule = begun[0].data_info().split_rule if begun else rule
    return data.open_source(group.config, strict=not begun, rule=rule).info


def _state(run: Run, config: Config) -> Json:
    """The `state` of a run that exists, and any `warning`."""
    try:
        run.config()
        return {"state": run.status()["state"], **edited_code(run, config)}
    except UserError as error:
        run.note_damage(error)
        return {"state": "unreadable"}
