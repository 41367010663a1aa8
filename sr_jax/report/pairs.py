"""Compares two models on the same images: their accuracy, and how often an attack succeeds on each.

A pair shares its images, which makes the interval of the difference narrower. Under an attack it
has only the images that both classify correctly: a model's own correct images would favour the less
accurate one, whose hard images are never attacked.
"""

import itertools
import statistics
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from sr_jax import config as configs
from sr_jax import intervals
from sr_jax.config.own_parts import own_parts
from sr_jax.errors import UserError
from sr_jax.evaluation.summary import Arrays, AttackSetting, ImageOutcomes
from sr_jax.intervals import Interval
from sr_jax.report.averages import SUMMARIES, Stat, interval_over_runs, results_of
from sr_jax.report.collect import Variant, counts
from sr_jax.report.entry import Entry
from sr_jax.report.tables import Table, sections, with_folds
from sr_jax.types import Json

NO_ATTACK = "no attack"
_SHARED_FIELDS = (
    "train.recipe",
    "train.epochs",
    "train.init_from",
    "train.freeze",
    "model.backbone",
    "model.channels",
    "data.",
    "adversary.",
)
"""Under an attack, the two models agree in every field whose name starts with one of these."""
_FIGURES = ("clean_percent", "its_clean_percent", "success_percent", "its_success_percent")
_COLUMNS = (
    "model",
    "optimiser",
    "clean_percent",
    "against",
    "its_optimiser",
    "its_clean_percent",
    "measured_on",
    "eps",
    "images",
    "success_percent",
    "its_success_percent",
    "difference",
    "interval",
    "seeds",
)
_MOST_PAIRS_ON_PAGE = 15


class _Measured(NamedTuple):
    """One run's result in one setting.

    Attributes:
      across_seeds: the setting, without what may differ from seed to seed.
      outcomes: for each image. None if the run stored only its accuracy.
      clusters: None if the images have groups, but the run did not store them.
    """

    across_seeds: AttackSetting
    accuracy: float
    outcomes: ImageOutcomes | None
    clusters: np.ndarray | None


class _Paired(NamedTuple):
    """What is compared for each image, for the first and the second model of a pair.

    That is whether the image is correct, or under an attack whether it was turned.
    """

    first: np.ndarray
    second: np.ndarray
    clusters: np.ndarray | None


_ByRun = dict[Entry, tuple[_Measured, _Measured]]
"""For each run of the first model, its result and that of the second model's matching run."""
_BySeed = Mapping[tuple[int, int], Mapping[AttackSetting, _Measured]]
"""One model's results, by seed and fold and then by setting."""
_Stored = tuple[Entry, Json, AttackSetting, ImageOutcomes | None, Arrays]
"""A stored result: the run or copy that has it, itself, its setting, its outcomes, its arrays."""


def pairs(variants: Sequence[Variant]) -> Table:
    """Compares the accuracy of all models of a data set.

    Under attacks, it compares only those that were trained alike.
    """
    measured: dict[Variant, _BySeed] = {}
    for variant in variants:
        measured[variant] = {entry.seed_and_fold: _measurements(entry) for entry in variant.entries}
    ranked = sorted(variants, key=_precedence, reverse=True)
    rows = []
    for first, second in itertools.combinations(ranked, 2):
        if first.data != second.data:
            continue
        for setting, by_run in sorted(_shared_results(first, second, measured).items()):
            rows.append(_names(first, second, setting) | _compare(by_run, setting))
    rows.sort(key=lambda row: (row["data"], row["attack"] != NO_ATTACK))
    places = ("data", "split", "attack", "aim", "protocol")
    return with_folds(Table("pairs", "Models in pairs", places, _COLUMNS, rows, _FIGURES))


def for_page(table: Table) -> Table:
    """Shortens the table for the page.

    An attack with many sizes keeps only the smallest ε above 0. A long section of accuracies keeps
    only the pairs of its leading model.
    """
    sizes = [row["size"] for row in table.rows if row["size"] and row["has_many_sizes"]]
    smallest = min(sizes, default=0)
    shown = []
    for rows in sections(table.rows, table.sections).values():
        if rows[0]["attack"] == NO_ATTACK and len(rows) > _MOST_PAIRS_ON_PAGE:
            rows = [row for row in rows if row["model"] == rows[0]["model"]]
        shown += [row for row in rows if not row["has_many_sizes"] or row["size"] == smallest]
    return table._replace(rows=shown)


def _precedence(variant: Variant) -> tuple[bool, bool, int]:
    """The user's own parts come first in a pair, then self-routing, then the deeper model."""
    return bool(own_parts(variant.config)), variant.config.model.head == "self", variant.depth


def _shared_results(
    first: Variant, second: Variant, measured: Mapping[Variant, _BySeed]
) -> dict[AttackSetting, _ByRun]:
    """The results that two models have for the same seed, fold and setting."""
    are_alike = _are_alike(first, second)
    by_setting: dict[AttackSetting, _ByRun] = {}
    for entry in first.entries:
        own = measured[first][entry.seed_and_fold]
        other = measured[second].get(entry.seed_and_fold, {})
        for setting in sorted(own.keys() & other.keys()):
            pair = own[setting], other[setting]
            if setting.attack == NO_ATTACK or (are_alike and _both_correct(*pair).any()):
                by_run = by_setting.setdefault(own[setting].across_seeds, {})
                by_run[entry] = pair
    return by_setting


def _are_alike(first: Variant, second: Variant) -> bool:
    """Whether two models are compared under attacks.

    The first must have the user's own parts, self-routing, or a name from the user. The second must
    be trained alike, be no deeper, and have the same number of capsules or none.
    """
    has_own_parts, is_self_routing, _ = _precedence(first)
    if not (has_own_parts or is_self_routing or first.given_name):
        return False
    has_same_size = second.capsules in (None, first.capsules) and second.depth <= first.depth
    return has_same_size and _shared_fields(first) == _shared_fields(second)


def _shared_fields(variant: Variant) -> Json:
    fields = configs.essentials(variant.config)
    del fields["data.fold"]
    return {name: value for name, value in fields.items() if name.startswith(_SHARED_FIELDS)}


def _measurements(entry: Entry) -> dict[AttackSetting, _Measured]:
    """A run's result in each setting. Of several in one setting, the first counts."""
    measured: dict[AttackSetting, _Measured] = {}
    stored = itertools.chain(_accuracies(entry), _attacks(entry))
    for source, result, setting, outcomes, arrays in stored:
        setting = setting._replace(measured_on=source.measured_on(result))
        # Each seed or fold may have its own test set, perhaps of another size.
        across_seeds = setting._replace(
            fingerprint=setting.fingerprint if "other_data" in result else "",
            images=source.shared_size(result) or setting.images,
        )
        clusters = arrays.get("clusters")
        has_groups = source.config.data.groups or source.config.data.name == "smallnorb"
        if clusters is None and not has_groups:
            # Each image is a cluster. The offset tells it from the images of another test set.
            clusters = np.arange(setting.images) + zlib.crc32(setting.fingerprint.encode())
        accuracy = float(outcomes.correct.mean()) if outcomes else result["accuracy"]
        measured.setdefault(setting, _Measured(across_seeds, accuracy, outcomes, clusters))
    return measured


def _accuracies(entry: Entry) -> Iterator[_Stored]:
    for source, name, result in results_of(entry, "eval"):
        with source.reading(source.run.result_file(name)):
            if not (result["split"].startswith("test") or "other_data" in result):
                continue
            arrays = source.arrays(name) or {}
            outcomes = None
            if len(arrays.get("labels", ())) == result["examples"]:
                correct = arrays["predictions"] == arrays["labels"]
                outcomes = ImageOutcomes(correct, turned=np.zeros_like(correct))
            setting = AttackSetting(
                split=result["split"],
                attack=NO_ATTACK,
                aim="",
                protocol="",
                eps=0.0,
                images=result["examples"],
                fingerprint=result["fingerprint"],
                effort="a sample" if result.get("sample") else "",
            )
            yield source, result, setting, outcomes, arrays


def _attacks(entry: Entry) -> Iterator[_Stored]:
    for summary in SUMMARIES.values():
        if not summary.outcomes:
            continue
        for source, name, result in results_of(entry, summary.kind):
            file = source.run.result_file(name, ".npz")
            with source.reading(file):
                arrays = source.run.arrays(name)
                if arrays is None:
                    raise UserError(f"{file} is missing.")
                setting, outcomes = summary.outcomes(result, arrays)
                _check_outcomes(outcomes, setting.images)
                yield source, result, setting, outcomes, arrays


def _check_outcomes(outcomes: ImageOutcomes, images: int) -> None:
    if any(array.shape != (images,) or array.dtype != bool for array in outcomes):
        raise ValueError(f"it does not have an outcome for each of {images} images")


def _both_correct(first: _Measured, second: _Measured) -> np.ndarray:
    assert first.outcomes and second.outcomes
    return np.asarray(first.outcomes.correct & second.outcomes.correct)


def _names(first: Variant, second: Variant, setting: AttackSetting) -> Json:
    """The cells that say what a row compares."""
    shown_eps = setting.eps_label or setting.eps
    return {
        **setting._asdict(),
        "data": first.data,
        "size": setting.eps,
        "eps": None if setting.attack == NO_ATTACK else shown_eps,
        "model": first.label,
        "optimiser": first.optimiser,
        "against": second.label,
        "its_optimiser": second.optimiser,
    }


def _compare(by_run: _ByRun, setting: AttackSetting) -> Json:
    """The cells that hold a row's figures."""
    entries = list(by_run)
    is_attack = setting.attack != NO_ATTACK
    cells: Json = {
        "clean_percent": Stat.of([own.accuracy for own, _ in by_run.values()], 100),
        "its_clean_percent": Stat.of([other.accuracy for _, other in by_run.values()], 100),
        **counts(entries),
    }
    paired = [_paired(own, other, is_attack) for own, other in by_run.values()]
    runs = [run for run in paired if run]
    all_have_outcomes = len(runs) == len(paired)
    if all_have_outcomes:
        difference = Stat.of([run.first.mean() - run.second.mean() for run in runs], 100)
        cells["images"] = round(statistics.fmean(len(run.first) for run in runs))
    else:
        difference = Stat.of([own.accuracy - other.accuracy for own, other in by_run.values()], 100)
        cells["images"] = None
    if is_attack:
        cells["success_percent"] = Stat.of([float(run.first.mean()) for run in runs], 100)
        cells["its_success_percent"] = Stat.of([float(run.second.mean()) for run in runs], 100)

    candidates = []
    if all_have_outcomes and all(run.clusters is not None for run in runs):
        mean, interval = _difference_over_images(entries, runs)
        candidates.append(interval)
        if cells["folds"]:  # Every image counts once, although folds differ in size.
            difference = difference._replace(mean=mean)
    # Folds also differ in what they trained on, which their images cannot show.
    if difference.deviation and (cells["folds"] or not candidates):
        candidates.append(interval_over_runs(difference, entries))
    cells["difference"] = Stat(float(difference.mean))
    return cells | _interval_cells(candidates)


def _difference_over_images(
    entries: Sequence[Entry], runs: Sequence[_Paired]
) -> tuple[float, Interval]:
    """The mean difference over the images of all runs, and its interval, both in percent."""
    differences = np.concatenate([run.first.astype(int) - run.second for run in runs])
    clusters = np.concatenate([run.clusters for run in runs])
    sizes = [len(run.first) for run in runs]
    seeds = np.repeat([entry.config.seed for entry in entries], sizes)
    low, high = intervals.of_difference(differences, clusters, seeds)
    return 100 * float(differences.mean()), (100 * low, 100 * high)


def _interval_cells(candidates: Sequence[Interval]) -> Json:
    """The cells of the interval that covers all `candidates`, cut to ±100 percent."""
    if not candidates:
        return {}
    lows, highs = zip(*candidates, strict=True)
    low = max(min(lows), -100.0)
    high = min(max(highs), 100.0)
    return {"low": low, "high": high, "interval": f"{low:+.1f} to {high:+.1f}"}


def _paired(own: _Measured, other: _Measured, is_attack: bool) -> _Paired | None:
    if not (own.outcomes and other.outcomes):
        return None
    clusters = other.clusters if own.clusters is None else own.clusters
    if not is_attack:
        return _Paired(own.outcomes.correct, other.outcomes.correct, clusters)
    both_correct = _both_correct(own, other)
    if clusters is not None:
        clusters = clusters[both_correct]
    return _Paired(own.outcomes.turned[both_correct], other.outcomes.turned[both_correct], clusters)
