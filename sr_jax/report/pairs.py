"""Compares two models under the same attack, on the images that both classify correctly.

A success rate on a model's own correct images favours the less accurate model, because its hard
images are never attacked. A pair shares its images, which also makes the interval of the difference
narrower.
"""

import itertools
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from sr_jax import config as configs
from sr_jax.config.parts import is_own
from sr_jax.errors import UserError
from sr_jax.evaluation.protocol import ImageOutcomes, Trial
from sr_jax.report.averages import SUMMARIES, Interval, Stat, interval_95, results_of
from sr_jax.report.collect import Variant, counts
from sr_jax.report.entry import Entry
from sr_jax.report.tables import Table, with_folds
from sr_jax.types import Json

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
"""The two models of a pair agree in every field whose name starts with one of these.

Runs are paired by fold.
"""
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


class _Attacked(NamedTuple):
    """One attack on one run.

    `across_seeds` is its trial without what may differ from seed to seed.
    """

    across_seeds: Trial
    images: ImageOutcomes


def interval(first: np.ndarray, second: np.ndarray) -> Interval:
    """A 95% interval for mean(first) − mean(second), of two boolean arrays over the same images.

    With n = #images + 2, b = (#only first + 1) / n and c likewise, it is b − c ± 1.96 sqrt((b + c −
    (b − c)²) / n). Without the added counts, the interval would shrink to a point when no image
    differs.
    """
    n = len(first) + 2
    b, c = (int((first & ~second).sum()) + 1) / n, (int((second & ~first).sum()) + 1) / n
    half = statistics.NormalDist().inv_cdf(0.975) * math.sqrt((b + c - (b - c) ** 2) / n)
    return max(b - c - half, -1.0), min(b - c + half, 1.0)


def pairs(variants: Sequence[Variant]) -> Table:
    """Compares self-routing, and the user's own routings, with each model that was trained alike
    and is no deeper.
    """
    attacks = {
        v: {entry.seed_and_fold: _attacks_on(entry) for entry in v.entries} for v in variants
    }
    rows = []
    for ours, theirs in _matched(variants):
        trials: dict[Trial, dict[Entry, tuple[ImageOutcomes, ImageOutcomes]]] = {}
        for entry in ours.entries:
            own, other = (
                attacks[variant].get(entry.seed_and_fold, {}) for variant in (ours, theirs)
            )
            for trial in sorted(own.keys() & other.keys()):
                if (own[trial].images.correct & other[trial].images.correct).any():
                    trials.setdefault(own[trial].across_seeds, {})[entry] = (
                        own[trial].images,
                        other[trial].images,
                    )
        rows += [_names(ours, theirs, trial) | _compare(trials[trial]) for trial in sorted(trials)]
    sections = ("data", "split", "attack", "aim", "protocol")
    return with_folds(Table("pairs", "Models in pairs", sections, _COLUMNS, rows, _FIGURES))


def at_smallest_eps(table: Table) -> Table:
    """Shortens the table for the page: an attack that has many sizes keeps only its smallest ε
    above 0.
    """
    least = min(
        (row["size"] for row in table.rows if row["size"] and row["has_many_sizes"]), default=0
    )
    return table._replace(
        rows=[row for row in table.rows if not row["has_many_sizes"] or row["size"] == least]
    )


def _attacks_on(entry: Entry) -> dict[Trial, _Attacked]:
    """The outcome for each image, from every evaluation that stores one."""
    found: dict[Trial, _Attacked] = {}
    for kind, outcomes in (
        (summary.kind, summary.outcomes) for summary in SUMMARIES.values() if summary.outcomes
    ):
        for source, name, result in results_of(entry, kind):
            file = source.run.result_file(name, ".npz")
            with source.reading(file):
                if (arrays := source.run.arrays(name)) is None:
                    raise UserError(f"{file} is missing.")
                trial, images = outcomes(result, arrays)
                if any(array.shape != (trial.images,) or array.dtype != bool for array in images):
                    raise ValueError(
                        f"it does not have an outcome for each of {trial.images} images"
                    )
                trial = trial._replace(measured_on=source.measured_on(result))
                # Each seed or fold may have its own test set, perhaps of another size.
                across_seeds = trial._replace(
                    fingerprint=trial.fingerprint if "other_data" in result else "",
                    images=source.shared_size(result) or trial.images,
                )
                found.setdefault(trial, _Attacked(across_seeds, images))
    return found


def _matched(variants: Sequence[Variant]) -> Iterator[tuple[Variant, Variant]]:
    def rank(variant: Variant) -> int:
        return 2 if is_own(variant.config.model.head) else int(variant.config.model.head == "self")

    training = [
        {
            name: value
            for name, value in configs.essentials(variant.config).items()
            if name.startswith(_SHARED_FIELDS)
        }
        | {"data": variant.data, "data.fold": None}
        for variant in variants
    ]
    for (at, ours), (other_at, theirs) in itertools.permutations(enumerate(variants), 2):
        is_first = (rank(ours), ours.depth, at) > (rank(theirs), theirs.depth, other_at)
        is_alike = training[at] == training[other_at] and theirs.capsules in (None, ours.capsules)
        if rank(ours) and is_first and is_alike and theirs.depth <= ours.depth:
            yield ours, theirs


def _names(ours: Variant, theirs: Variant, trial: Trial) -> Json:
    return {
        **trial._asdict(),
        "data": ours.data,
        "size": trial.eps,
        "eps": trial.eps_label or trial.eps,
        "model": ours.label,
        "optimiser": ours.optimiser,
        "against": theirs.label,
        "its_optimiser": theirs.optimiser,
    }


def _compare(by_run: Mapping[Entry, tuple[ImageOutcomes, ImageOutcomes]]) -> Json:
    entries, seeds = list(by_run), list(by_run.values())
    fooled = [(a.turned[a.correct & b.correct], b.turned[a.correct & b.correct]) for a, b in seeds]
    difference = Stat.of([float(a.mean() - b.mean()) for a, b in fooled], 100)
    over_images = [(100 * low, 100 * high) for low, high in itertools.starmap(interval, fooled)]
    low, high = interval_95(difference, over_images, (-100.0, 100.0), entries) or (-100.0, 100.0)
    return {
        "clean_percent": Stat.of([float(a.correct.mean()) for a, _ in seeds], 100),
        "its_clean_percent": Stat.of([float(b.correct.mean()) for _, b in seeds], 100),
        "images": round(statistics.fmean(len(a) for a, _ in fooled)),
        "success_percent": Stat.of([float(a.mean()) for a, _ in fooled], 100),
        "its_success_percent": Stat.of([float(b.mean()) for _, b in fooled], 100),
        "difference": Stat(difference.mean),
        "low": low,
        "high": high,
        "interval": f"{low:+.1f} to {high:+.1f}",
        **counts(entries),
    }
