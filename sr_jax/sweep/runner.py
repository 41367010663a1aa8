"""Trains and evaluates the missing runs of a sweep, in parallel on the local devices."""

import collections
import contextlib
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import jax

from sr_jax.config import Config
from sr_jax.errors import UserError
from sr_jax.evaluation import Evaluation
from sr_jax.runs import SweepFolder, presence
from sr_jax.runs.selection import balanced_figures, merit
from sr_jax.runtime import console, parallel, process, storage
from sr_jax.sweep.groups import Group, model_digest, sweep_folder, tagged
from sr_jax.sweep.one_run import ROBUST_FIGURES, RunResult, complete, edited_code
from sr_jax.sweep.transfer import FromSources, Transfer, family
from sr_jax.types import Json


def run_sweep(
    groups: Sequence[Group],
    workdir: storage.PathLike,
    shard: slice = slice(None),
    runs_per_device: int = 1,
) -> Json:
    """Trains and evaluates. A run that fails or diverges is recorded, and the rest go on.

    Args:
      groups: from `load_sweep`.
      workdir: the sweep's folder.
      shard: the groups that this process trains.
      runs_per_device: how many runs share each local device at once. Each computes what it would
        alone.

    Returns:
      `workdir`, `runs` with each one's state and figures, and `failed`: the names of the runs that
      failed or diverged. A trial whose learning rate diverged is not among those.
    """
    if runs_per_device < 1:
        raise UserError(f"runs_per_device must be a whole number from 1 up, not {runs_per_device}.")
    if any(group.config.train.deterministic for group in groups):
        process.make_deterministic()
    folder, places = sweep_folder(workdir), jax.local_devices() * runs_per_device
    is_alone = (
        len(places) == 1
        or sum(len(group.seeds) + len(group.trials()) for group in groups[shard]) == 1
    )
    if not is_alone and any(group.config.log.profile for group in groups):
        raise UserError(
            "log.profile traces one run at a time, and this sweep does several at once. Use --only."
        )
    storage.make_folder(folder.path)
    whole_sweep = tagged(groups, folder)
    groups = whole_sweep[shard]
    with contextlib.suppress(UserError):  # A finished sweep may lie in a read-only folder.
        folder.write_plan([run for group in whole_sweep for run in _plan(group)])
    for group in groups:
        if group.trials() and group.is_search_apart and not folder.search(group.search_name):
            # Recorded now, so that a report on an unfinished sweep does not take the short trials
            # for models.
            named = [
                {"name": group.name(c), "learning_rate": c.train.learning_rate}
                for c in group.trials()
            ]
            _record_search(folder, group, named, picked=None)
    turns = parallel.DeviceTurns(places)

    def work(group: Group, config: Config, evaluations: Sequence[Evaluation]) -> RunResult:
        run = folder.run(name := group.name(config))
        with turns.next_free() as device, console.speaking_for(name), presence.announced(run.path):
            return complete(run, config, group.pretrained, evaluations, device)

    def follow(
        group: Group, trials: list[Future[RunResult]]
    ) -> tuple[list[RunResult], list[RunResult]]:
        """Waits for a group's search, and then runs its seeds.

        Returns all its runs, and those that did not finish.
        """
        tried = [trial.result() for trial in trials]
        rate = _pick(folder, group, tried) if tried else None
        if tried and rate is None:
            return tried, tried
        seeds = [
            workers.submit(work, group, group.member(seed, rate), group.evaluations)
            for seed in group.seeds
        ]
        others = [trial for trial in tried if group.is_search_apart or trial.learning_rate != rate]
        ended = [seed.result() for seed in seeds]
        return others + ended, [run for run in ended if run.state != "finished"]

    def cross(targets: list[tuple[Group, Config]], settings: Transfer) -> list[RunResult]:
        """Tries the attacks on each of these runs on all of them."""
        runs = [folder.run(group.name(config)) for group, config in targets]
        is_edited = any(
            edited_code(run, config) for run, (_, config) in zip(runs, targets, strict=True)
        )
        evaluation = FromSources(settings, runs, is_edited)
        return [work(group, config, [evaluation]) for group, config in targets]

    # Each place has one worker. Each group has another thread that only waits, so that no device
    # waits for a search.
    workers, followers = ThreadPoolExecutor(len(places)), ThreadPoolExecutor(max(len(groups), 1))
    try:
        searches = [
            [workers.submit(work, group, trial, ()) for trial in group.trials()] for group in groups
        ]
        outcomes = list(followers.map(follow, groups, searches))
        crossings = [
            workers.submit(cross, runs, key[0])
            for key, runs in _families(whole_sweep, folder).items()
        ]
        broken = {
            run.name: run
            for crossing in crossings
            for run in crossing.result()
            if run.state != "finished"
        }
    finally:
        for pool in (workers, followers):
            pool.shutdown(wait=False, cancel_futures=True)
    listed = [run for runs, _ in outcomes for run in runs if run.name not in broken] + list(
        broken.values()
    )
    return {
        "workdir": str(folder.path),
        "runs": [run.to_json() for run in listed],
        "failed": [run.name for _, failed in outcomes for run in failed if run.name not in broken]
        + list(broken),
    }


def _plan(group: Group) -> list[Json]:
    """What `sr-jax status` must know of a group's runs before they start.

    See `SweepFolder.write_plan`.
    """

    def entry(name: str, config: Config) -> Json:
        return {
            "name": name,
            "epochs": 0 if group.pretrained else config.train.epochs,
            "model": model_digest(config),
        }

    runs = [entry(group.name(trial), trial) for trial in group.trials()]
    for seed in group.later_seeds:
        names = {str(rate): group.planned_name(seed, rate) for rate in group.learning_rates}
        search = {"search": group.search_name, "names": names} if names else {}
        runs.append(entry(group.planned_name(seed, None), group.config) | search)
    return runs


def _families(
    groups: Sequence[Group], folder: SweepFolder
) -> dict[tuple[Transfer, object], list[tuple[Group, Config]]]:
    """The finished runs that each `Transfer` compares.

    This includes other shards, so the last one completes it.
    """
    families = collections.defaultdict(list)
    for group in groups:
        for settings in (
            evaluation for evaluation in group.evaluations if isinstance(evaluation, Transfer)
        ):
            for seed in group.seeds:
                run = folder.run(group.planned_name(seed, picked := group.picked(folder)))
                with contextlib.suppress(UserError):  # A damaged run has been reported as failed.
                    if run.weights():
                        families[settings, family(run)].append((group, group.member(seed, picked)))
    return families


def _pick(folder: SweepFolder, group: Group, tried: Sequence[RunResult]) -> float | None:
    """Picks the first learning rate that is best on validation data, once every trial has finished
    or diverged.

    The figure of `train.select_by` decides. Under adversarial training it is the robust one, and
    then the robust loss.
    """
    finished = [trial for trial in tried if trial.state == "finished"]
    if not finished or any(trial.state == "failed" for trial in tried):
        return None
    best = max(finished, key=lambda trial: merit(trial.details))
    _record_search(folder, group, [trial.to_json() for trial in tried], best.learning_rate)
    return best.learning_rate


def _record_search(
    folder: SweepFolder, group: Group, tried: Sequence[Json], picked: float | None
) -> None:
    keys = (
        "name",
        "learning_rate",
        "validation_accuracy",
        *(ROBUST_FIGURES if group.search_config.adversary.eps else ()),
    )
    trials = [{key: trial.get(key) for key in keys} | balanced_figures(trial) for trial in tried]
    record: Json = {"picked": picked, "trials": trials, "apart": group.is_search_apart}
    before = folder.search(group.search_name)
    # Folds may pick different rates, and a report must still average them.
    if picked and group.config.data.folds:
        record["runs"] = sorted(
            {*before.get("runs", ()), *(group.planned_name(seed, picked) for seed in group.seeds)}
        )
    if before != record:
        folder.write_search(group.search_name, record)
