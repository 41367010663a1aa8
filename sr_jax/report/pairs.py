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


_ByRun = Mapping[Entry, tuple[_Measured, _Measured]]


def pairs(variants: Sequence[Variant]) -> Table:
    """Compares the accuracy of all models of a data set.

    Under attacks, it compares only those that were trained alike.
    """
    measured = {
        variant: {entry.seed_and_fold: _measurements(entry) for entry in variant.entries}
        for variant in variants
    }
    ranked = sorted(variants, key=_precedence, reverse=True)
    rows = []
    for ours, theirs in itertools.combinations(ranked, 2):
        if ours.data != theirs.data:
            continue
        are_alike = _are_alike(ours, theirs)
        by_setting: dict[AttackSetting, dict[Entry, tuple[_Measured, _Measured]]] = {}
        for entry in ours.entries:
            own = measured[ours][entry.seed_and_fold]
            other = measured[theirs].get(entry.seed_and_fold, {})
            for setting in sorted(own.keys() & other.keys()):
                pair = own[setting], other[setting]
                if setting.attack == NO_ATTACK or (are_alike and _both_correct(*pair).any()):
                    by_setting.setdefault(own[setting].across_seeds, {})[entry] = pair
        rows += [
            _names(ours, theirs, setting) | _compare(by_run, setting)
            for setting, by_run in sorted(by_setting.items())
        ]
    rows.sort(key=lambda row: (row["data"], row["attack"] != NO_ATTACK))
    places = ("data", "split", "attack", "aim", "protocol")
    return with_folds(Table("pairs", "Models in pairs", places, _COLUMNS, rows, _FIGURES))


def for_page(table: Table) -> Table:
    """Shortens the table: an attack keeps only its smallest ε above 0, and many accuracies only the
    leading model's.
    """
    least = min(
        (row["size"] for row in table.rows if row["size"] and row["has_many_sizes"]), default=0
    )
    shown = []
    for rows in sections(table.rows, table.sections).values():
        if rows[0]["attack"] == NO_ATTACK and len(rows) > _MOST_PAIRS_ON_PAGE:
            rows = [row for row in rows if row["model"] == rows[0]["model"]]
        shown += [row for row in rows if not row["has_many_sizes"] or row["size"] == least]
    return table._replace(rows=shown)


def _precedence(variant: Variant) -> tuple[bool, bool, int]:
    """The user's own parts come first in a pair, then self-routing, then the deeper model."""
    return bool(own_parts(variant.config)), variant.config.model.head == "self", variant.depth


def _are_alike(ours: Variant, theirs: Variant) -> bool:
    """Whether the user's own model or self-routing meets one that was trained alike, and is no
    deeper or wider.
    """

    def training(variant: Variant) -> Json:
        fields = configs.essentials(variant.config)
        return {
            name: value
            for name, value in fields.items()
            if name.startswith(_SHARED_FIELDS) and name != "data.fold"
        }

    has_own_parts, is_self_routing, _ = _precedence(ours)
    has_same_size = theirs.capsules in (None, ours.capsules) and theirs.depth <= ours.depth
    is_of_interest = has_own_parts or is_self_routing or ours.given_name
    return bool(is_of_interest and has_same_size and training(ours) == training(theirs))


def _measurements(entry: Entry) -> dict[AttackSetting, _Measured]:
    found: dict[AttackSetting, _Measured] = {}
    for source, result, setting, outcomes, arrays in itertools.chain(
        _accuracies(entry), _attacks(entry)
    ):
        setting = setting._replace(measured_on=source.measured_on(result))
        # Each seed or fold may have its own test set, perhaps of another size.
        across_seeds = setting._replace(
            fingerprint=setting.fingerprint if "other_data" in result else "",
            images=source.shared_size(result) or setting.images,
        )
        clusters = arrays.get("clusters")
        if clusters is None and not (
            source.config.data.groups or source.config.data.name == "smallnorb"
        ):
            clusters = np.arange(setting.images) + zlib.crc32(setting.fingerprint.encode())
        accuracy = float(outcomes.correct.mean()) if outcomes else result["accuracy"]
        found.setdefault(setting, _Measured(across_seeds, accuracy, outcomes, clusters))
    return found


_Stored = tuple[Entry, Json, AttackSetting, ImageOutcomes | None, Arrays]


def _accuracies(entry: Entry) -> Iterator[_Stored]:
    for source, name, result in results_of(entry, "eval"):
        with source.reading(source.run.result_file(name)):
            if result["split"].startswith("test") or "other_data" in result:
                arrays, outcomes = source.arrays(name) or {}, None
                if len(arrays.get("labels", ())) == result["examples"]:
                    correct = arrays["predictions"] == arrays["labels"]
                    outcomes = ImageOutcomes(correct, np.zeros_like(correct))
                effort = "a sample" if result.get("sample") else ""
                setting = AttackSetting(
                    result["split"],
                    NO_ATTACK,
                    "",
                    "",
                    0.0,
                    result["examples"],
                    result["fingerprint"],
                    effort,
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
                if any(
                    array.shape != (setting.images,) or array.dtype != bool for array in outcomes
                ):
                    raise ValueError(
                        f"it does not have an outcome for each of {setting.images} images"
                    )
                yield source, result, setting, outcomes, arrays


def _both_correct(first: _Measured, second: _Measured) -> np.ndarray:
    assert first.outcomes and second.outcomes
    return np.asarray(first.outcomes.correct & second.outcomes.correct)


def _names(ours: Variant, theirs: Variant, setting: AttackSetting) -> Json:
    return {
        **setting._asdict(),
        "data": ours.data,
        "size": setting.eps,
        "eps": None if setting.attack == NO_ATTACK else setting.eps_label or setting.eps,
        "model": ours.label,
        "optimiser": ours.optimiser,
        "against": theirs.label,
        "its_optimiser": theirs.optimiser,
    }


def _compare(by_run: _ByRun, setting: AttackSetting) -> Json:
    entries = list(by_run)
    cells: Json = {
        "clean_percent": Stat.of([own.accuracy for own, _ in by_run.values()], 100),
        "its_clean_percent": Stat.of([other.accuracy for _, other in by_run.values()], 100),
        **counts(entries),
    }
    paired = [_paired(*by_run[entry], is_attack=setting.attack != NO_ATTACK) for entry in entries]
    whole = [images for images in paired if images]
    if len(whole) < len(paired):
        difference = Stat.of([own.accuracy - other.accuracy for own, other in by_run.values()], 100)
        cells["images"] = None
    else:
        difference = Stat.of([images.ours.mean() - images.theirs.mean() for images in whole], 100)
        cells["images"] = round(statistics.fmean(len(images.ours) for images in whole))
    if setting.attack != NO_ATTACK:
        cells["success_percent"] = Stat.of([float(images.ours.mean()) for images in whole], 100)
        cells["its_success_percent"] = Stat.of(
            [float(images.theirs.mean()) for images in whole], 100
        )

    candidates = []
    if len(whole) == len(paired) and all(images.clusters is not None for images in whole):
        differences = np.concatenate([images.ours.astype(int) - images.theirs for images in whole])
        seeds = np.concatenate(
            [
                np.full(len(images.ours), entry.config.seed)
                for entry, images in zip(entries, whole, strict=True)
            ]
        )
        low, high = intervals.of_difference(
            differences, np.concatenate([images.clusters for images in whole]), seeds
        )
        candidates.append((100 * low, 100 * high))
        if cells["folds"]:  # Every image counts once, although folds differ in size.
            difference = difference._replace(mean=100 * float(differences.mean()))
    # Folds also differ in what they trained on, which their images cannot show.
    if difference.deviation and (cells["folds"] or not candidates):
        candidates.append(interval_over_runs(difference, entries))
    cells["difference"] = Stat(float(difference.mean))
    if candidates:
        lows, highs = zip(*candidates, strict=True)
        low, high = max(min(lows), -100.0), min(max(highs), 100.0)
        cells |= {"low": low, "high": high, "interval": f"{low:+.1f} to {high:+.1f}"}
    return cells


class _Paired(NamedTuple):
    """What is compared for each image: whether it is correct, or under an attack whether it was
    turned.
    """

    ours: np.ndarray
    theirs: np.ndarray
    clusters: np.ndarray | None


def _paired(own: _Measured, other: _Measured, is_attack: bool) -> _Paired | None:
    if not (own.outcomes and other.outcomes):
        return None
    clusters = other.clusters if own.clusters is None else own.clusters
    if not is_attack:
        return _Paired(own.outcomes.correct, other.outcomes.correct, clusters)
    rows = _both_correct(own, other)
    return _Paired(
        own.outcomes.turned[rows],
        other.outcomes.turned[rows],
        None if clusters is None else clusters[rows],
    )
