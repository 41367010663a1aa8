"""Trains and evaluates the missing runs of a sweep, in parallel on the local devices."""

import collections
import contextlib
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import jax

from sr_jax.config import Config
from sr_jax.errors import UserError
from sr_jax.evaluation import Evaluation
from sr_jax.runs import SweepFolder, searches
from sr_jax.runtime import console, process, storage
from sr_jax.runtime.batches import DeviceTurns
from sr_jax.sweep import picking
from sr_jax.sweep.one_run import RunResult, complete
from sr_jax.sweep.placing import placed, sweep_folder
from sr_jax.sweep.run_groups import Group, model_digest
from sr_jax.sweep.transfer_study import FromSources, Transfer, family
from sr_jax.types import Json

_Member = tuple[Group, Config]


class _Outcome(NamedTuple):
    """All the `runs` of a group, and those among them that should have finished but `failed`."""

    runs: list[RunResult]
    failed: list[RunResult]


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
      `workdir`, `runs` with each one's state and figures, `searches` with what each has picked, and
      `failed`: the names of the runs that failed or diverged. A trial that diverged is not among
      those.
    """
    if runs_per_device < 1:
        raise UserError(f"runs_per_device must be a whole number from 1 up, not {runs_per_device}.")
    if any(group.config.train.deterministic for group in groups):
        process.make_deterministic()
    folder = sweep_folder(workdir)
    places = jax.local_devices() * runs_per_device
    run_count = sum(len(group.seeds) + len(group.candidates) for group in groups[shard])
    is_parallel = len(places) > 1 and run_count > 1
    if is_parallel and any(group.config.log.profile for group in groups):
        raise UserError(
            "log.profile traces one run at a time, and this sweep does several at once. Use --only."
        )

    whole_sweep = placed(groups, folder)
    groups = whole_sweep[shard]
    storage.make_folder(folder.path)
    with contextlib.suppress(UserError):  # A finished sweep may lie in a read-only folder.
        folder.write_plan([run for group in whole_sweep for run in _plan(group)])
    for group in groups:
        picking.announce(folder, group)

    with contextlib.closing(_Workers(folder, places, len(groups))) as workers:
        outcomes = workers.complete_groups(groups)
        transferred = workers.transfer(_families(whole_sweep, folder))

    # A run whose transfer failed is listed once, with that failure.
    broken = {run.name: run for run in transferred if run.state != "finished"}
    runs: list[RunResult] = []
    failed: list[str] = []
    for outcome in outcomes:
        runs += [run for run in outcome.runs if run.name not in broken]
        failed += [run.name for run in outcome.failed if run.name not in broken]
    return {
        "workdir": str(folder.path),
        "runs": [run.to_json() for run in (*runs, *broken.values())],
        "searches": [_outcome_of_search(folder, group) for group in groups if group.picked(folder)],
        "failed": failed + list(broken),
    }


class _Workers:
    """One thread for each place on a device.

    Each group has another that only waits, so no device waits for a search.
    """

    def __init__(self, folder: SweepFolder, places: Sequence[object], groups: int) -> None:
        self._folder = folder
        self._turns = DeviceTurns(places)
        self._working = ThreadPoolExecutor(len(places))
        self._waiting = ThreadPoolExecutor(max(groups, 1))

    def close(self) -> None:
        """Drops the work that has not started, as after an interrupt."""
        for pool in (self._working, self._waiting):
            pool.shutdown(wait=False, cancel_futures=True)

    def complete_groups(self, groups: Sequence[Group]) -> list[_Outcome]:
        """Trains and evaluates each group's search, and then its seeds."""
        trials = [
            [self._working.submit(self._complete, group, trial, ()) for trial in group.trials()]
            for group in groups
        ]
        return list(self._waiting.map(self._after_search, groups, trials))

    def transfer(self, families: dict[tuple[Transfer, object], list[_Member]]) -> list[RunResult]:
        """Within each family, tries the attacks on each run on all of them."""

        def within(settings: Transfer, members: list[_Member]) -> list[RunResult]:
            sources = [self._folder.run(group.name(config)) for group, config in members]
            evaluation = FromSources(settings, sources)
            return [self._complete(group, config, [evaluation]) for group, config in members]

        started = [
            self._working.submit(within, settings, members)
            for (settings, _), members in families.items()
        ]
        return [run for future in started for run in future.result()]

    def _after_search(self, group: Group, trials: list[Future[RunResult]]) -> _Outcome:
        tried = [trial.result() for trial in trials]
        winner = picking.pick(self._folder, group, tried) if tried else None
        if tried and winner is None:
            return _Outcome(runs=tried, failed=tried)

        members = [group.member(seed, winner) for seed in group.seeds]
        started = [
            self._working.submit(self._complete, group, config, group.evaluations)
            for config in members
        ]
        seeds = [future.result() for future in started]
        # The winning trial may be the first seed's run, which is listed only once.
        other_trials = [trial for trial in tried if trial.name != seeds[0].name]
        failed = [run for run in seeds if run.state != "finished"]
        return _Outcome(other_trials + seeds, failed)

    def _complete(
        self, group: Group, config: Config, evaluations: Sequence[Evaluation]
    ) -> RunResult:
        name = group.name(config)
        speaker = f"{group.model_name}: {name}" if group.model_name else name
        with self._turns.next_free() as device, console.speaking_for(speaker):
            return complete(self._folder.run(name), config, group, evaluations, device)


def _outcome_of_search(folder: SweepFolder, group: Group) -> Json:
    record = folder.search(group.search_name)
    return {
        "name": group.search_name,
        "model_name": group.model_name,
        "picked": record["picked_values"],
        "edges": searches.edges(record),
    }


def _plan(group: Group) -> list[Json]:
    """What `sr-jax status` must know of a group's runs before they start.

    See `SweepFolder.write_plan`.
    """

    def entry(name: str, config: Config) -> Json:
        epochs = 0 if group.pretrained else config.train.epochs
        return {
            "name": name,
            "epochs": epochs,
            "model": model_digest(config),
            "model_name": group.model_name,
        }

    runs = [entry(group.name(trial), trial) for trial in group.trials()]
    for seed in group.later_seeds:
        run = entry(group.planned_name(seed, None), group.config)
        if group.candidates:
            # The run's name is not known until the search ends, so each possible one is listed.
            run["search"] = group.search_name
            run["names"] = {
                searches.key_of(winner.values): group.planned_name(seed, winner)
                for winner in group.candidates
            }
        runs.append(run)
    return runs


def _families(
    groups: Sequence[Group], folder: SweepFolder
) -> dict[tuple[Transfer, object], list[_Member]]:
    """The finished runs that each `Transfer` compares.

    This includes other shards, so the last one completes it.
    """
    families = collections.defaultdict(list)
    for group in groups:
        transfers = [
            evaluation for evaluation in group.evaluations if isinstance(evaluation, Transfer)
        ]
        winner = group.picked(folder)
        for settings in transfers:
            for seed in group.seeds:
                run = folder.run(group.planned_name(seed, winner))
                with contextlib.suppress(UserError):  # A damaged run has been reported as failed.
                    if run.weights():
                        families[settings, family(run)].append((group, group.member(seed, winner)))
    return families
