"""Averages stored results over seeds and folds, as an evaluation's `Summary` describes them."""

import dataclasses
import json
import math
import re
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy.special

from sr_jax.evaluation import EVALUATIONS
from sr_jax.evaluation.protocol import Curve, Summary
from sr_jax.report.collect import Variant, counts, grouped
from sr_jax.report.entry import Entry
from sr_jax.runtime.wording import SELECTED_ON_TEST
from sr_jax.sweep import Transfer
from sr_jax.types import Json

Interval = tuple[float, float]

PERCENT = (0.0, 100.0)
SUMMARIES: dict[str, Summary] = {
    kind.summary.name: kind.summary for kind in (*EVALUATIONS, Transfer)
}
_MOST_STEPS = 400


def _numbers(result: Json) -> Iterator[Json]:
    for key, value in result.items():
        if key not in ("examples", "limit", "sample", "seen") and type(value) in (int, float):
            yield {
                "result": re.sub(r"_other[0-9a-f]{8}$", "", result["result_name"]),
                "figure": key,
                "value": value,
            }


OTHER_RESULTS = Summary(
    kind="",
    name="other_results",
    title="Other results",
    introduction=(
        "These are the numbers at the top level of the results that your own evaluations stored."
    ),
    rows=_numbers,
    figures=("value",),
    columns=("figure", "images", "value"),
    sections=("result",),
    bounds={"value": (-math.inf, math.inf)},
)
"""The results of the user's own evaluations.

They have no `Summary`, because a report imports no user code.
"""


class Stat(NamedTuple):
    """A mean, and the sample standard deviation if there were several values."""

    mean: float
    deviation: float | None = None

    @classmethod
    def of(cls, values: Sequence[float], scale: float = 1) -> "Stat":
        """The statistics of one value for each seed, times `scale`."""
        return cls(
            scale * statistics.fmean(values),
            scale * statistics.stdev(values) if len(values) > 1 else None,
        )


@dataclasses.dataclass
class Row:
    """One variant's figures under one setting of an evaluation, averaged over seeds and folds.

    Attributes:
      settings: what the seeds share: the evaluation's own settings, `split`, `images` and
        `measured_on`.
      figures: a figure is None unless every seed has it.
      results, entries: the stored result of each run, and that run.
      interval: the 95% interval of the main figure.
    """

    variant: Variant
    settings: Json
    figures: dict[str, Stat | None]
    results: list[Json] = dataclasses.field(default_factory=list)
    entries: list[Entry] = dataclasses.field(default_factory=list)
    interval: Interval | None = None
    notes: list[str] = dataclasses.field(default_factory=list)


class _Measurement(NamedTuple):
    """One row of one seed's stored result.

    Those of several seeds are averaged if their `key` is the same.
    """

    key: str
    entry: Entry
    settings: Json
    values: Json
    result: Json


def interval_95(
    stat: Stat, over_images: Sequence[Interval | None], bounds: Interval, entries: Sequence[Entry]
) -> Interval | None:
    """Student's interval over seeds, cut to `bounds`.

    `over_images` has the interval of each of `entries`, or None.

    With one run, or with runs that agree exactly, it is the interval over images instead. With k of
    K folds, it is over folds, since more seeds bring no new images. Folds share training images, so
    the variance of their mean is taken to be (1/k + 1/(K − 1)) times that of one run, and not 1/k
    times.
    """
    if stat.deviation:
        size, overlap = len(entries), 0.0
        if (folds := counts(entries)["folds"] or 0) > 1:
            size, overlap = folds, 1 / (entries[0].config.data.folds - 1)
        half = (
            float(scipy.special.stdtrit(size - 1, 0.975))
            * stat.deviation
            * math.sqrt(1 / size + overlap)
        )
        low, high = stat.mean - half, stat.mean + half
    elif known := [ends for ends in over_images if ends]:
        low, high = min(ends[0] for ends in known), max(ends[1] for ends in known)
    else:
        return None
    return max(low, bounds[0]), min(high, bounds[1])


def bounds_of(summary: Summary, figure: str) -> Interval:
    """The smallest and the largest value that a figure can have."""
    return summary.bounds.get(figure, PERCENT if figure.endswith("_percent") else (0.0, math.inf))


def results_of(entry: Entry, kind: str) -> Iterator[tuple[Entry, str, Json]]:
    """(folder, name, result) for each result of a kind in a run or in a copy of it."""
    for source in (entry, *entry.copies):
        for name, result in source.results(kind).items():
            known = [
                summary.kind
                for summary in SUMMARIES.values()
                if f"{name}_".startswith(f"{summary.kind}_")
            ]
            if name == result.get("split") or (kind in known if kind else not known):
                yield source, name, result


def rows(summary: Summary, variants: Sequence[Variant]) -> list[Row]:
    """A row for each variant and each setting."""
    found = []
    for variant in variants:
        # A run and its copy may both have a result. It counts once.
        groups = [
            [same[0] for same in by_seed] for by_seed in _by_setting_and_seed(summary, variant)
        ]
        groups.sort(key=lambda seeds: _place(seeds[0].settings))
        found += [_average(summary, variant, seeds) for seeds in groups]
    return found


def points(summary: Summary, curve: Curve, variants: Sequence[Variant]) -> list[Row]:
    """The points of a curve: rows that have its `x` as a setting and its `y` as a figure."""
    figures = tuple(dict.fromkeys((curve.y, *summary.figures)))
    summary = summary._replace(rows=curve.points or summary.rows, figures=figures)
    if curve.steps:
        return [row for variant in variants for row in _steps(summary, curve, variant)]
    return [row for row in rows(summary, variants) if row.figures[curve.y]]


def _steps(summary: Summary, curve: Curve, variant: Variant) -> Iterator[Row]:
    """Averages step functions.

    Each seed has its own steps, so all are read at the steps of every seed.
    """
    for by_seed in _by_setting_and_seed(summary, variant, ignoring=curve.x):
        seeds = [
            {point.values[curve.x]: point.values[curve.y] for point in line} for line in by_seed
        ]
        grid = np.unique([x for steps in seeds for x in steps])
        grid = grid[np.unique(np.linspace(0, len(grid) - 1, _MOST_STEPS).round().astype(int))]
        for x, *heights in zip(
            grid.tolist(), *(_heights(steps, grid) for steps in seeds), strict=True
        ):
            yield Row(variant, {**by_seed[0][0].settings, curve.x: x}, {curve.y: Stat.of(heights)})


def _heights(steps: dict[float, float], grid: np.ndarray) -> list[float]:
    xs = sorted(steps)
    return [steps[xs[max(index - 1, 0)]] for index in np.searchsorted(xs, grid, side="right")]


def _by_setting_and_seed(
    summary: Summary, variant: Variant, ignoring: str = ""
) -> list[list[list[_Measurement]]]:
    """A variant's measurements, grouped by every setting except `ignoring`, and then by seed."""
    measurements = [m for entry in variant.entries for m in _measurements(summary, entry, ignoring)]
    return [
        list(grouped(same, lambda m: m.entry).values())
        for same in grouped(measurements, lambda m: m.key).values()
    ]


def _measurements(summary: Summary, entry: Entry, ignoring: str) -> list[_Measurement]:
    found, not_settings = [], (*summary.figures, "note", "interval")
    for source, name, result in results_of(entry, summary.kind):
        with source.reading(source.run.result_file(name)):
            # A table that has a column for the source model averages over that model's runs too.
            basis = {**result, "transfer_weights": None} if "source" in summary.columns else result
            common = {"split": result.get("split", ""), "measured_on": source.measured_on(basis)}
            # Each seed or fold may have its own test set, so the key has no fingerprint of the
            # run's own data.
            size = {"images": count} if (count := source.shared_size(result)) else {}
            for values in [
                _checked(summary, values)
                for values in summary.rows({**result, "result_name": name})
            ]:
                settings = common | {
                    key: value for key, value in values.items() if key not in not_settings
                }
                settings.setdefault("images", result.get("examples"))
                shared = {key: value for key, value in (settings | size).items() if key != ignoring}
                found.append(_Measurement(_key(shared, basis), entry, settings, values, result))
    return found


def _key(settings: Json, result: Json) -> str:
    rests_on = [result.get(key) for key in ("differences", "transfer_weights", "transfer_code")]
    return json.dumps([settings, rests_on], sort_keys=True, default=str)


def _checked(summary: Summary, values: Json) -> Json:
    for figure in summary.figures:
        value, (low, high) = values.get(figure), bounds_of(summary, figure)
        if value is not None and not (math.isfinite(value) and low - 1e-6 <= value <= high + 1e-6):
            raise ValueError(f"it gives {figure} as {value}")
    return values


def _place(settings: Json) -> list[tuple[int, object]]:
    return [
        (0, value) if isinstance(value, int | float) else (1, str(value))
        for value in settings.values()
    ]


def _average(summary: Summary, variant: Variant, seeds: Sequence[_Measurement]) -> Row:
    row = Row(
        variant,
        dict(seeds[0].settings),
        {},
        [seed.result for seed in seeds],
        [seed.entry for seed in seeds],
    )
    notes = [_folds_note(row.entries), *(seed.values.get("note") for seed in seeds)]
    for figure in summary.figures:
        values = [value for seed in seeds if (value := seed.values.get(figure)) is not None]
        row.figures[figure] = Stat.of(values) if len(values) == len(seeds) else None
        if 0 < len(values) < len(seeds):
            name = figure.removesuffix("_percent").replace("_", " ")
            notes.append(
                f"“{name}” has no mean, because {len(seeds) - len(values)} {_unit(variant)}(s) "
                "lack it."
            )
    if main := row.figures[summary.figures[0]]:
        over_images = [seed.values.get("interval") for seed in seeds]
        row.interval = interval_95(
            main, over_images, bounds_of(summary, summary.figures[0]), row.entries
        )
    sizes = [seed.settings["images"] for seed in seeds]
    if any(size != sizes[0] for size in sizes):
        row.settings["images"] = round(statistics.fmean(sizes))
        notes.append(
            f"The {_unit(variant)}s were tested on {min(sizes):,} to {max(sizes):,} images."
        )
    if seen := max(result.get("seen", 0) for result in row.results):
        notes.append(
            f"Up to {seen:,} image(s) were left out, because the model had trained on them."
        )
    row.notes = list(dict.fromkeys(filter(None, [*notes, *_training_notes(variant)])))
    return row


def _unit(variant: Variant) -> str:
    return "run" if variant.config.data.folds else "seed"


def _folds_note(entries: Sequence[Entry]) -> str | None:
    if not (whole := entries[0].config.data.folds):
        return None
    seeds, folds = counts(entries).values()
    note = (
        "Cross-validation: the mean ± standard deviation of "
        f"{len(entries)} run(s), on {folds} of {whole} folds"
    )
    gap = (
        " Some runs are missing, so not all images count equally."
        if len(entries) < seeds * whole
        else ""
    )
    return f"{note} with {seeds} seed(s). “Images” is the number for one run.{gap}"


def _training_notes(variant: Variant) -> Iterator[str]:
    first = variant.entries[0]
    if unfinished := sum(not entry.is_done for entry in variant.entries):
        yield f"{unfinished} more {_unit(variant)}(s) did not finish."
    if (
        first.config.data.name == "custom"
        and len({entry.info.split_rule for entry in variant.entries}) > 1
    ):
        yield (
            "Some seeds were split by an earlier release, which "
            "did not keep copies of an image in one split."
        )
    if first.config.train.select_on != "validation":
        yield SELECTED_ON_TEST
    elif first.metrics and first.metrics[-1].get("validation_accuracy") is None:
        yield "This is the last epoch, because no images were held out to pick an epoch."
