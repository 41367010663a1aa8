"""Does what a sweep still lacks, one run on each local device."""

import concurrent.futures
import contextlib
import queue
import time
import traceback
from collections.abc import Sequence

import jax

from sr_jax import config as configs
from sr_jax import console, evaluate, parallel, plan, storage
from sr_jax.config import Config
from sr_jax.config.fields import FIELDS
from sr_jax.data import sources
from sr_jax.errors import Diverged, RunBusy, UserError
from sr_jax.runs import Run, SweepFolder
from sr_jax.sweep.definition import Evaluation, Group, digest, label, run_name
from sr_jax.training import loop
from sr_jax.types import Json

_BUSY_PAUSE_SECONDS = 5


def dry_run(groups: Sequence[Group], workdir: storage.PathLike) -> Json:
    """The runs and their cost. Until a search has picked its rate, later seeds are listed with `lr?`."""
    folder, runs = SweepFolder(workdir), []
    for group in groups:
        cost = plan.cost(group.config, sources.open_source(group.config).info)
        picked = folder.search(_search_name(group)).get("picked") if group.learning_rates else None
        trials = [(group.seeds[0], rate) for rate in group.learning_rates]
        for seed, rate in trials + [(seed, picked) for seed in group.seeds[bool(trials) :]]:
            config, is_known = group.member(seed, rate), bool(rate or not trials)
            name = run_name(config) if is_known else f"{label(config)}_lr?_seed{seed}"
            run = folder.run(name)
            runs.append({
                "name": name,
                "state": run.status()["state"] if is_known and run.exists() else "to do",
                "evaluations": sum(len(evaluation.result_names()) for evaluation in group.evaluations),
                **cost,
            })  # fmt: skip
    return {"runs": runs, "train_flops": sum(run["train_flops"] for run in runs)}


def run_sweep(groups: Sequence[Group], workdir: storage.PathLike) -> Json:
    """Trains and evaluates. A run that fails or diverges is recorded, and the rest go on.

    `failed` in the result names the runs that need the user. A rate that diverged in a search is not one of them.
    """
    folder, devices = SweepFolder(workdir), jax.local_devices()
    storage.make_folder(folder.path)
    free: queue.SimpleQueue[parallel.Device] = queue.SimpleQueue()
    for device in devices:
        free.put(device)

    def work(config: Config, evaluations: Sequence[Evaluation]) -> Json:
        device = free.get()
        try:
            with jax.default_device(device), console.speaking_for(run_name(config)):
                return _complete(folder.run(run_name(config)), config, evaluations, device)
        finally:
            free.put(device)

    def follow(group: Group, trials: list["concurrent.futures.Future[Json]"]) -> list[Json]:
        """Waits for a group's search, if it has one, and then has its seeds run."""
        tried = [trial.result() for trial in trials]
        rate = _pick(folder, group, tried) if tried else None
        if tried and rate is None:
            return [{**outcome, "needs_attention": True} for outcome in tried]
        seeds = [workers.submit(work, group.member(seed, rate), group.evaluations) for seed in group.seeds]
        losers = [{**o, "needs_attention": False} for o in tried if o["learning_rate"] != rate]
        return losers + [seed.result() for seed in seeds]

    # One thread a device does the work. A group's own thread only waits, so that no device waits with it.
    workers = concurrent.futures.ThreadPoolExecutor(len(devices))
    followers = concurrent.futures.ThreadPoolExecutor(max(len(groups), 1))
    try:
        searches = [[workers.submit(work, g.member(g.seeds[0], rate), ()) for rate in g.learning_rates] for g in groups]
        outcomes = [outcome for some in followers.map(follow, groups, searches) for outcome in some]
    finally:
        for pool in (workers, followers):
            pool.shutdown(wait=False, cancel_futures=True)
    failed = [outcome["name"] for outcome in outcomes if outcome.pop("needs_attention")]
    return {"workdir": str(folder.path), "runs": outcomes, "failed": failed}


def _complete(run: Run, config: Config, evaluations: Sequence[Evaluation], device: parallel.Device) -> Json:
    """Trains a run if it is not finished, then does its missing evaluations."""
    outcome = {"name": run.path.name, "learning_rate": config.train.learning_rate, "needs_attention": True}
    try:
        if (status := run.status())["state"] == "diverged":  # The same seed would diverge again.
            return {**outcome, **status}
        result = _train_in_turn(run, config, device)
        if missing := [e for e in evaluations if not _has_results(run, e, result["weights"])]:
            here = {name: value for name, value in configs.flatten(config).items() if FIELDS[name].neutral}
            opened = evaluate.open_run(run.path, here)
            for evaluation in missing:
                evaluation.run(opened, [device])
        figures = {key: result[key] for key in ("split", "accuracy", "validation_accuracy")}
        return {**outcome, "state": "finished", "needs_attention": False, **figures}
    except Diverged as error:
        console.warn(str(error))
        return {**outcome, "state": "diverged", "message": str(error)}
    except Exception as error:  # Whatever one run raises, the others must go on.
        message = (
            str(error) if isinstance(error, UserError) else "".join(traceback.format_exception_only(error)).strip()
        )
        console.warn(f"failed: {message}")
        with contextlib.suppress(UserError):  # The disk may be what failed.
            if run.status()["state"] != "finished":
                run.set_status("failed", message=message, traceback=traceback.format_exc())
        return {**outcome, "state": "failed", "message": message}


def _has_results(run: Run, evaluation: Evaluation, weights: str) -> bool:
    return all((run.result(name) or {}).get("weights") == weights for name in evaluation.result_names())


def _train_in_turn(run: Run, config: Config, device: parallel.Device) -> Json:
    """Waits for another sweep that is training the same run, or for a dead one's lease to end."""
    has_said = False
    while True:
        try:
            return loop.train(config, run.path, [device])
        except RunBusy:
            if not has_said:
                console.say("Waiting for another process that has this run.")
            has_said = True
            time.sleep(_BUSY_PAUSE_SECONDS)
            storage.refresh(run.path)


def _pick(folder: SweepFolder, group: Group, tried: list[Json]) -> float | None:
    """The first rate with the best validation accuracy. None until every rate has finished or diverged."""
    finished = [outcome for outcome in tried if outcome["state"] == "finished"]
    if not finished or any(outcome["state"] == "failed" for outcome in tried):
        return None
    best = max(finished, key=lambda outcome: outcome["validation_accuracy"])
    trials = [{key: outcome.get(key) for key in ("name", "learning_rate", "validation_accuracy")} for outcome in tried]
    folder.write_search(_search_name(group), {"picked": best["learning_rate"], "trials": trials})
    return float(best["learning_rate"])


def _search_name(group: Group) -> str:
    return f"{label(group.config)}_{digest(group.config)}_lr" + "-".join(f"{rate:g}" for rate in group.learning_rates)
