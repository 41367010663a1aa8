"""Picks the winner of a search on validation data, and records the search."""

from collections.abc import Sequence

from sr_jax.runs import SweepFolder
from sr_jax.runs.selection import balanced_figures, merit
from sr_jax.sweep.one_run import ROBUST_FIGURES, RunResult
from sr_jax.sweep.run_groups import Candidate, Group
from sr_jax.types import Json


def announce(folder: SweepFolder, group: Group) -> None:
    """Records a search before it starts.

    Otherwise a report on an unfinished sweep would take its trials for models.
    """
    if group.candidates and group.is_search_apart and not folder.search(group.search_name):
        trials = [
            {"name": group.name(trial), "learning_rate": trial.train.learning_rate}
            for trial in group.trials()
        ]
        _record(folder, group, trials, winner=None)


def pick(folder: SweepFolder, group: Group, tried: Sequence[RunResult]) -> Candidate | None:
    """The first candidate that is best on validation data.

    There is none until every trial has finished or diverged. The figure of `train.select_by`
    decides. Under adversarial training it is the robust one, and then the robust loss.
    """
    finished = [index for index, trial in enumerate(tried) if trial.state == "finished"]
    if not finished or any(trial.state == "failed" for trial in tried):
        return None
    best = max(finished, key=lambda index: merit(tried[index].details))
    winner = group.candidates[best]
    _record(folder, group, [trial.to_json() for trial in tried], winner)
    return winner


def _record(
    folder: SweepFolder, group: Group, tried: Sequence[Json], winner: Candidate | None
) -> None:
    keys = ["name", "learning_rate", "validation_accuracy"]
    if group.search_config.adversary.eps:
        keys += ROBUST_FIGURES
    trials = []
    for trial, candidate in zip(tried, group.candidates, strict=True):
        figures = {key: trial.get(key) for key in keys} | balanced_figures(trial)
        trials.append(figures | {"values": candidate.values})
    record: Json = {
        "picked": winner.config.train.learning_rate if winner else None,
        "picked_values": winner.values if winner else None,
        "trials": trials,
        "apart": group.is_search_apart,
    }
    before = folder.search(group.search_name)
    # Folds may pick different values, and a report must still average them.
    if winner and group.config.data.folds:
        names = {group.planned_name(seed, winner) for seed in group.seeds}
        record["runs"] = sorted(names.union(before.get("runs", ())))
    if before != record:
        folder.write_search(group.search_name, record)
