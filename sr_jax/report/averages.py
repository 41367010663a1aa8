"""Averages stored results over seeds and folds, as an evaluation's `Summary` describes them."""

import dataclasses
import functools
import json
import math
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sr_jax import intervals
from sr_jax.evaluation import EVALUATIONS
from sr_jax.evaluation.summary import Arrays, Curve, Summary
from sr_jax.intervals import Interval
from sr_jax.report.collect import Variant, counts, grouped
from sr_jax.report.entry import Entry
from sr_jax.runs import code_record
from sr_jax.runtime.phrases import SELECTED_ON_TEST
from sr_jax.sweep import Transfer
from sr_jax.types import Json

PERCENT = (0.0, 100.0)
SUMMARIES: dict[str, Summary] = {
    kind.summary.name: kind.summary for kind in (*EVALUATIONS, Transfer)
}
_MOST_STEPS = 400
_NOT_FIGURES = ("examples", "limit", "sample", "seen", "groups")


def _numbers(result: Json) -> Iterator[Json]:
    """A row for each number at the top level of a result."""
    for key, value in result.items():
        if key not in _NOT_FIGURES and type(value) in (int, float):
            name = re.sub(r"_other[0-9a-f]{8}$", "", result["result_name"])
            yield {"result": name, "figure": key, "value": value}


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
        deviation = scale * float(np.std(values, ddof=1)) if len(set(values)) > 1 else 0.0
        return cls(scale * statistics.fmean(values), deviation if len(values) > 1 else None)


@dataclasses.dataclass
class Row:
    """One variant's figures under one setting of an evaluation, averaged over seeds and folds.

    Attributes:
      settings: what the seeds share: the evaluation's own settings, `split`, `images` and
        `measured_on`.
      figures: a figure is None unless every seed has it.
      results, entries, arrays: the stored result of each run, that run, and a function that reads
          the result's arrays.
      interval: the 95% interval of the main figure.
    """

    variant: Variant
    settings: Json
    figures: dict[str, Stat | None]
    results: list[Json] = dataclasses.field(default_factory=list)
    entries: list[Entry] = dataclasses.field(default_factory=list)
    arrays: list[Callable[[], Arrays | None]] = dataclasses.field(default_factory=list)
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
    arrays: Callable[[], Arrays | None]


_Pooled = dict[tuple[int, ...], list[Json] | None]
"""The rows of several folds' results together, by the `id`s of those results."""


def interval_over_runs(stat: Stat, entries: Sequence[Entry]) -> Interval:
    """Student's interval over seeds or folds.

    With k of K folds it is over folds, since more seeds bring no new images. Folds share training
    images, so the variance of their mean is taken to be (1/k + 1/(K − 1)) times that of one run,
    and not 1/k times (Nadeau and Bengio, 2003).
    """
    folds = counts(entries)["folds"]
    if folds and folds > 1:
        size = folds
        overlap = 1 / (entries[0].config.data.folds - 1)
    else:
        size = len(entries)
        overlap = 0.0
    half = intervals.student(size - 1) * (stat.deviation or 0) * math.sqrt(1 / size + overlap)
    return stat.mean - half, stat.mean + half


def _interval(row: Row, stat: Stat, over_images: Sequence[Interval | None]) -> Interval | None:
    """The interval over runs.

    With one run, or with runs that agree exactly, it is the one over images.
    """
    lows = [interval[0] for interval in over_images if interval]
    highs = [interval[1] for interval in over_images if interval]
    if not stat.deviation:
        return (min(lows), max(highs)) if lows else None
    low, high = interval_over_runs(stat, row.entries)
    # A test set with few groups says little about new groups, however many seeds agree on it.
    if lows and any(result.get("groups") for result in row.results):
        of_runs = (high - low) / 2
        below = stat.mean - statistics.fmean(lows)
        above = statistics.fmean(highs) - stat.mean
        if row.variant.config.data.folds:  # The spread over folds includes that over their groups.
            return stat.mean - max(of_runs, below), stat.mean + max(of_runs, above)
        return stat.mean - math.hypot(of_runs, below), stat.mean + math.hypot(of_runs, above)
    return low, high


def bounds_of(summary: Summary, figure: str) -> Interval:
    """The smallest and the largest value that a figure can have."""
    default = PERCENT if figure.endswith("_percent") else (0.0, math.inf)
    return summary.bounds.get(figure, default)


def results_of(entry: Entry, kind: str) -> Iterator[tuple[Entry, str, Json]]:
    """(folder, name, result) for each result of a kind in a run or in a copy of it."""
    for source in (entry, *entry.copies):
        for name, result in source.results(kind).items():
            is_from_training = name == result.get("split")
            if is_from_training or _is_of_kind(name, kind):
                yield source, name, result


def _is_of_kind(name: str, kind: str) -> bool:
    """Whether a result's name is of this kind. The kind "" has the names that no other kind has."""
    built_in = [summary.kind for summary in SUMMARIES.values()]
    matching = [other for other in built_in if f"{name}_".startswith(f"{other}_")]
    return kind in matching if kind else not matching


def rows(summary: Summary, variants: Sequence[Variant]) -> list[Row]:
    """A row for each variant and each setting."""
    averaged = []
    for variant in variants:
        groups = []
        for by_seed in _by_setting_and_seed(summary, variant):
            # A run and its copy may both have a result. It counts once.
            groups.append([measurements[0] for measurements in by_seed])
        groups.sort(key=lambda runs: _sort_key(runs[0].settings))
        pooled: _Pooled = {}
        averaged += [_average(summary, variant, runs, pooled) for runs in groups]
    return averaged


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
        seeds = []
        for line in by_seed:
            seeds.append({point.values[curve.x]: point.values[curve.y] for point in line})
        grid = np.unique([x for steps in seeds for x in steps])
        evenly_spaced = np.linspace(0, len(grid) - 1, _MOST_STEPS).round().astype(int)
        grid = grid[np.unique(evenly_spaced)]
        heights_by_seed = [_heights(steps, grid) for steps in seeds]
        settings = by_seed[0][0].settings
        for x, *heights in zip(grid.tolist(), *heights_by_seed, strict=True):
            yield Row(variant, {**settings, curve.x: x}, {curve.y: Stat.of(heights)})


def _heights(steps: dict[float, float], grid: np.ndarray) -> list[float]:
    """A step function's values on `grid`. Before its first step, it has that step's value."""
    xs = sorted(steps)
    return [steps[xs[max(index - 1, 0)]] for index in np.searchsorted(xs, grid, side="right")]


def _by_setting_and_seed(
    summary: Summary, variant: Variant, ignoring: str = ""
) -> list[list[list[_Measurement]]]:
    """A variant's measurements, grouped by every setting except `ignoring`, and then by seed."""
    measurements = []
    for entry in variant.entries:
        measurements += _measurements(summary, entry, ignoring)
    groups = []
    for of_setting in grouped(measurements, lambda measurement: measurement.key).values():
        by_seed = grouped(of_setting, lambda measurement: measurement.entry)
        groups.append(list(by_seed.values()))
    return groups


def _measurements(summary: Summary, entry: Entry, ignoring: str) -> list[_Measurement]:
    """Every row of a run's stored results."""
    measurements = []
    for source, name, result in results_of(entry, summary.kind):
        with source.reading(source.run.result_file(name)):
            # A table that has a column for the source model averages over that model's runs too.
            basis = {**result, "transfer_weights": None} if "source" in summary.columns else result
            common = {"split": result.get("split", ""), "measured_on": source.measured_on(basis)}
            # Each seed or fold may have its own test set, so the key has no fingerprint of the
            # run's own data.
            shared_size = source.shared_size(result)
            arrays = functools.partial(source.arrays, name)
            for values in _checked_rows(summary, {**result, "result_name": name}):
                settings = common | _settings_in(summary, values)
                settings.setdefault("images", result.get("examples"))
                shared = {**settings, "images": shared_size or settings["images"]}
                shared.pop(ignoring, None)
                key = _key(shared, basis)
                measurements.append(_Measurement(key, entry, settings, values, result, arrays))
    return measurements


def _settings_in(summary: Summary, values: Json) -> Json:
    not_settings = (*summary.figures, "note", "interval")
    return {key: value for key, value in values.items() if key not in not_settings}


def _key(settings: Json, result: Json) -> str:
    rests_on = [result.get(key) for key in ("differences", "transfer_weights", "transfer_code")]
    return json.dumps([settings, rests_on], sort_keys=True, default=str)


def _checked_rows(summary: Summary, result: Json) -> list[Json]:
    """A result's rows. Raises `ValueError` if any of them has a figure that is out of bounds."""
    checked = []
    for values in summary.rows(result):
        for figure in summary.figures:
            value = values.get(figure)
            if value is None:
                continue
            low, high = bounds_of(summary, figure)
            if not (math.isfinite(value) and low - 1e-6 <= value <= high + 1e-6):
                raise ValueError(f"it gives {figure} as {value}")
        checked.append(values)
    return checked


def _sort_key(settings: Json) -> list[tuple[int, object]]:
    """Sorts numbers by their size, and everything else after them as text."""
    key: list[tuple[int, object]] = []
    for value in settings.values():
        key.append((0, value) if isinstance(value, int | float) else (1, str(value)))
    return key


def _average(
    summary: Summary, variant: Variant, runs: Sequence[_Measurement], pooled: _Pooled
) -> Row:
    """One row from the measurements of several runs.

    `pooled` keeps what `_over_all_folds` has computed.
    """
    row = Row(
        variant,
        settings=dict(runs[0].settings),
        figures={},
        results=[run.result for run in runs],
        entries=[run.entry for run in runs],
        arrays=[run.arrays for run in runs],
    )
    of_all_folds = None
    if summary.pool and variant.config.data.folds:
        of_all_folds = _over_all_folds(summary, runs, pooled)
    counted = of_all_folds or [run.values for run in runs]

    notes = [_folds_note(row.entries, is_pooled=bool(of_all_folds))]
    notes += [values.get("note") for values in counted]
    row.figures, missing_notes = _means(summary, variant, counted)
    notes += missing_notes

    main = summary.figures[0]
    stat = row.figures[main]
    if stat:
        # The deviation is over single runs, even where the mean is of all folds together.
        of_runs = [run.values[main] for run in runs if run.values.get(main) is not None]
        stat = stat._replace(deviation=Stat.of(of_runs).deviation)
        row.figures[main] = stat
        interval = _interval(row, stat, [values.get("interval") for values in counted])
        if interval:
            lowest, highest = bounds_of(summary, main)
            row.interval = max(interval[0], lowest), min(interval[1], highest)

    sizes = [run.settings["images"] for run in runs]
    if len(set(sizes)) > 1:
        row.settings["images"] = round(statistics.fmean(sizes))
        unit = _unit(variant)
        notes.append(f"The {unit}s were tested on {min(sizes):,} to {max(sizes):,} images.")
    notes.append(_left_out_note(row.results))
    notes += _training_notes(variant)
    row.notes = list(dict.fromkeys(note for note in notes if note))
    return row


def _means(
    summary: Summary, variant: Variant, counted: Sequence[Json]
) -> tuple[dict[str, Stat | None], list[str]]:
    """Each figure's statistics, and a note for each figure that only some of the runs have."""
    figures: dict[str, Stat | None] = {}
    notes = []
    for figure in summary.figures:
        known = [values[figure] for values in counted if values.get(figure) is not None]
        missing = len(counted) - len(known)
        figures[figure] = None if missing else Stat.of(known)
        if known and missing:
            name = figure.removesuffix("_percent").replace("_", " ")
            notes.append(f"“{name}” has no mean, because {missing} {_unit(variant)}(s) lack it.")
    return figures, notes


def _over_all_folds(
    summary: Summary, runs: Sequence[_Measurement], pooled: _Pooled
) -> list[Json] | None:
    """For each seed, this row's values on the images of all its folds together.

    It is None if a run lacks what that needs.
    """
    assert summary.pool
    of_seeds = []
    for folds in grouped(runs, lambda run: run.entry.config.seed).values():
        key = tuple(id(fold.result) for fold in folds)
        if key not in pooled:
            result = summary.pool([(fold.result, fold.arrays()) for fold in folds])
            pooled[key] = list(summary.rows(result)) if result else None
        pooled_rows = pooled[key]
        if not pooled_rows:
            return None
        index = 0
        if len(pooled_rows) > 1:
            # A result's rows are in the same order for each fold, and for all folds together.
            index = list(summary.rows(folds[0].result)).index(folds[0].values)
        of_seeds.append(pooled_rows[index])
    return of_seeds


def _unit(variant: Variant) -> str:
    return "run" if variant.config.data.folds else "seed"


def _folds_note(entries: Sequence[Entry], is_pooled: bool) -> str | None:
    all_folds = entries[0].config.data.folds
    if not all_folds:
        return None
    count = counts(entries)
    seeds, folds = count["seeds"], count["folds"]
    how = "the mean ± standard deviation"
    if is_pooled:
        how = (
            "the figures are of all folds' predictions together, and the first has the standard "
            "deviation"
        )
    note = (
        f"Cross-validation: {how} of {len(entries)} run(s), on {folds} of {all_folds} folds with "
        f"{seeds} seed(s). “Images” is the number for one run."
    )
    if len(entries) < seeds * all_folds:
        note += " Some runs are missing, so not all images count equally."
    return note


def _left_out_note(results: Sequence[Json]) -> str | None:
    seen = max(result.get("seen") or 0 for result in results)
    if not seen:
        return None
    return f"Up to {seen:,} image(s) were left out, because the model had trained on them."


def _training_notes(variant: Variant) -> Iterator[str]:
    first = variant.entries[0]
    for entry in variant.entries:
        yield from entry.search_notes
    if not all(code_record.are_comparable(first.code, entry.code) for entry in variant.entries):
        yield (
            "Its runs were trained with different versions of the libraries, so an edit to your "
            "code would not show."
        )
    unfinished = sum(not entry.is_done for entry in variant.entries)
    if unfinished:
        yield f"{unfinished} more {_unit(variant)}(s) did not finish."
    split_rules = {entry.info.split_rule for entry in variant.entries}
    if first.config.data.name == "custom" and len(split_rules) > 1:
        yield "Its seeds were not all split by the same rules. The changelog says how those differ."
    if first.config.train.select_on != "validation":
        yield SELECTED_ON_TEST
    elif first.metrics and first.metrics[-1].get("validation_accuracy") is None:
        yield "This is the last epoch, because no images were held out to pick an epoch."
