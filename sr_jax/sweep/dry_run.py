"""Lists the runs of a sweep and their cost, and can time them on this machine."""

from collections.abc import Iterator, Sequence

import jax

from sr_jax.building import dataset
from sr_jax.building.network import network_of
from sr_jax.config import Config
from sr_jax.data import DataInfo
from sr_jax.errors import UserError
from sr_jax.planning import cost
from sr_jax.runs import Run, SweepFolder, checkpoints
from sr_jax.runs.conventions import CURRENT
from sr_jax.runs.damage import if_readable
from sr_jax.runtime import console, process, storage
from sr_jax.sweep.placing import placed, sweep_folder
from sr_jax.sweep.run_groups import Group, label, model_digest
from sr_jax.training import plan, start
from sr_jax.types import Json

LEFT_OUT = "reading the data, compiling, validation, checkpoints and all evaluations"


def dry_run(
    groups: Sequence[Group],
    workdir: storage.PathLike,
    shard: slice = slice(None),
    measure: bool = False,
) -> Json:
    """Lists the runs and their cost.

    Until a search has a winner, later seeds are listed with `lr?`.

    With `measure`, it times a few train steps of each distinct model that has training left. Each
    run then gets its `seconds_left`, which is None if it could not be timed. The result gets the
    `hours` that all of them need, side by side on this machine's devices, and says what that
    `leaves_out`.
    """
    if measure and any(group.config.train.deterministic for group in groups):
        process.make_deterministic()
    folder = sweep_folder(workdir)
    runs = []
    timings: dict[str, Json] = {}
    sizes: dict[str, tuple[int, int]] = {}
    for group in placed(groups, folder)[shard]:
        info = _data_info(group, folder)
        for name, config, evaluations in _planned_runs(group, folder):
            run = folder.run(name)
            listed = {
                "name": name,
                "model_name": group.model_name,
                **_state(run, config),
                "evaluations": evaluations,
            }
            listed |= _cost(config, info, sizes, trains=not group.pretrained)
            if measure:
                listed |= _time_left(run, config, listed, timings)
            runs.append(listed)

    result = {"runs": runs, "train_flops": sum(run["train_flops"] for run in runs)}
    if not measure:
        return result
    seconds = [run["seconds_left"] or 0 for run in runs]
    devices = jax.local_device_count()
    # The devices share the runs, but no run is quicker for that.
    hours = max([sum(seconds) / devices, *seconds]) / 3600
    return result | {"hours": hours, "device_count": devices, "leaves_out": LEFT_OUT}


def _planned_runs(group: Group, folder: SweepFolder) -> Iterator[tuple[str, Config, int]]:
    """The name, the config and the number of results of each of a group's runs."""
    results = sum(len(evaluation.result_names()) for evaluation in group.evaluations)
    for trial in group.trials():
        yield group.name(trial), trial, 0 if group.is_search_apart else results
    winner = group.picked(folder)
    for seed in group.later_seeds:
        yield group.planned_name(seed, winner), group.member(seed, winner), results


def _cost(config: Config, info: DataInfo, sizes: dict[str, tuple[int, int]], trains: bool) -> Json:
    """A run's parameters, FLOPs and steps. `sizes` keeps what has been counted."""
    key = f"{model_digest(config)} {info.shape} {len(info.classes)}"
    if key not in sizes:
        sizes[key] = cost.size(network_of(config, info), info.shape)
    examples = dataset.splitter_of(config).training_examples(info)
    adversary_steps = config.adversary.steps if config.adversary.eps else 0
    epochs = config.train.epochs if trains else 0
    return cost.of_training(sizes[key], examples, config.train.batch_size, epochs, adversary_steps)


def _time_left(run: Run, config: Config, listed: Json, timings: dict[str, Json]) -> Json:
    """A run's `seconds_left`, or a `warning` that says why it has none.

    `timings` keeps what has been measured.
    """
    if listed["state"] in ("finished", "diverged") or not listed["train_steps"]:
        return {"seconds_left": 0.0}
    model = model_digest(config)
    if model not in timings:
        console.say(f"Timing {label(config)}")
        try:
            timings[model] = plan.plan(config, measure=True, devices=jax.local_devices()[:1])
        except UserError as error:
            timings[model] = {"warning": f"not timed: {error}"}
    if "step_seconds" not in timings[model]:
        return {"seconds_left": None, **timings[model]}
    share_left = 1 - max(checkpoints.epochs(run.checkpoints), default=0) / config.train.epochs
    return {"seconds_left": timings[model]["step_seconds"] * listed["train_steps"] * share_left}


def _data_info(group: Group, folder: SweepFolder) -> DataInfo:
    """Looks at a group's data.

    Once one of its runs has begun, the files are read as that run read them.
    """
    begun = [run for run in map(folder.run, group.possible_runs()) if run.exists()]
    conventions = if_readable(begun[0].conventions) if begun else None
    is_new = not (begun or group.pretrained)
    rules = (conventions or CURRENT).data_rules
    return dataset.open_source(group.config, strict=is_new, rules=rules).info


def _state(run: Run, config: Config) -> Json:
    """The run's `state`, and any `warning`."""
    if not run.exists():
        return {"state": "to do"}
    with run.skipping_damage():
        run.config()
        state = {"state": run.status()["state"]}
        edited = start.edited_parts(run, config)
        if edited:
            state["warning"] = (
                f"trained before the code of {edited} changed; move the run away to train it again"
            )
        return state
    return {"state": "unreadable"}
