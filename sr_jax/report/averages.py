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


def _numbers(result: Json) -> Iterator[Json]:
    for key, value in result.items():
        if key not in ("examples", "limit", "sample", "seen", "groups") and type(value) in (
            int,
            float,
        ):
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


def interval_over_runs(stat: Stat, entries: Sequence[Entry]) -> Interval:
    """Student's interval over seeds. With k of K folds it is over folds, since more seeds bring no
    new images.

    Folds share training images, so the variance of their mean is taken to be (1/k + 1/(K − 1))
    times that of one run, and not 1/k times (Nadeau and Bengio, 2003).
    """
    size, overlap, folds = len(entries), 0.0, counts(entries)["folds"]
    if folds and folds > 1:
        size, overlap = folds, 1 / (entries[0].config.data.folds - 1)
    half = intervals.student(size - 1) * (stat.deviation or 0) * math.sqrt(1 / size + overlap)
    return stat.mean - half, stat.mean + half


def _interval(row: Row, stat: Stat, over_images: Sequence[Interval | None]) -> Interval | None:
    """The interval over runs.

    With one run, or with runs that agree exactly, it is the one over images.
    """
    known = [ends for ends in over_images if ends]
    if not stat.deviation:
        return (min(low for low, _ in known), max(high for _, high in known)) if known else None
    low, high = interval_over_runs(stat, row.entries)
    # A test set with few groups says little about new groups, however many seeds agree on it.
    if known and any(result.get("groups") for result in row.results):
        of_runs = (high - low) / 2
        below = stat.mean - statistics.fmean(low for low, _ in known)
        above = statistics.fmean(high for _, high in known) - stat.mean
        if row.variant.config.data.folds:  # The spread over folds includes that over their groups.
            return stat.mean - max(of_runs, below), stat.mean + max(of_runs, above)
        return stat.mean - math.hypot(of_runs, below), stat.mean + math.hypot(of_runs, above)
    return low, high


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
        pooled: dict[object, list[Json] | None] = {}
        found += [_average(summary, variant, seeds, pooled) for seeds in groups]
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
    by_setting = grouped(measurements, lambda measurement: measurement.key)
    return [
        list(grouped(same, lambda measurement: measurement.entry).values())
        for same in by_setting.values()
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
            size = {"images": source.shared_size(result)} if source.shared_size(result) else {}
            arrays = functools.partial(source.arrays, name)
            for values in [
                _checked(summary, values)
                for values in summary.rows({**result, "result_name": name})
            ]:
                settings = common | {
                    key: value for key, value in values.items() if key not in not_settings
                }
                settings.setdefault("images", result.get("examples"))
                shared = {key: value for key, value in (settings | size).items() if key != ignoring}
                found.append(
                    _Measurement(_key(shared, basis), entry, settings, values, result, arrays)
                )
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


def _average(
    summary: Summary,
    variant: Variant,
    runs: Sequence[_Measurement],
    pooled: dict[object, list[Json] | None],
) -> Row:
    """One row from the measurements of several runs.

    `pooled` keeps what `_over_all_folds` has computed.
    """
    row = Row(
        variant,
        dict(runs[0].settings),
        {},
        [run.result for run in runs],
        [run.entry for run in runs],
        [run.arrays for run in runs],
    )
    of_seeds = (
        _over_all_folds(summary, runs, pooled)
        if summary.pool and variant.config.data.folds
        else None
    )
    counted = of_seeds or [run.values for run in runs]
    notes = [
        _folds_note(row.entries, is_pooled=bool(of_seeds)),
        *(values.get("note") for values in counted),
    ]
    for figure in summary.figures:
        known = [values[figure] for values in counted if values.get(figure) is not None]
        row.figures[figure] = Stat.of(known) if len(known) == len(counted) else None
        if 0 < len(known) < len(counted):
            name = figure.removesuffix("_percent").replace("_", " ")
            notes.append(
                f"“{name}” has no mean, because {len(counted) - len(known)} {_unit(variant)}(s) "
                "lack it."
            )

    main = summary.figures[0]
    stat = row.figures[main]
    if stat:
        of_runs = [run.values[main] for run in runs if run.values.get(main) is not None]
        stat = row.figures[main] = stat._replace(deviation=Stat.of(of_runs).deviation)
        interval = _interval(row, stat, [values.get("interval") for values in counted])
        least, most = bounds_of(summary, main)
        row.interval = interval and (max(interval[0], least), min(interval[1], most))

    sizes = [run.settings["images"] for run in runs]
    if len(set(sizes)) > 1:
        row.settings["images"] = round(statistics.fmean(sizes))
        notes.append(
            f"The {_unit(variant)}s were tested on {min(sizes):,} to {max(sizes):,} images."
        )
    seen = max(result.get("seen") or 0 for result in row.results)
    if seen:
        notes.append(
            f"Up to {seen:,} image(s) were left out, because the model had trained on them."
        )
    row.notes = list(dict.fromkeys(filter(None, [*notes, *_training_notes(variant)])))
    return row


def _over_all_folds(
    summary: Summary, runs: Sequence[_Measurement], pooled: dict[object, list[Json] | None]
) -> list[Json] | None:
    """For each seed, this row's values on the images of all its folds together.

    None if a run lacks what that needs.
    """
    assert summary.pool
    found = []
    for folds in grouped(runs, lambda run: run.entry.config.seed).values():
        key = tuple(id(fold.result) for fold in folds)
        if key not in pooled:
            result = summary.pool([(fold.result, fold.arrays()) for fold in folds])
            pooled[key] = list(summary.rows(result)) if result else None
        if not pooled[key]:
            return None
        # A result's rows are in the same order for each fold, and for all folds together.
        own_rows = (
            list(summary.rows(folds[0].result)) if len(pooled[key] or ()) > 1 else [folds[0].values]
        )
        found.append((pooled[key] or [])[own_rows.index(folds[0].values)])
    return found


def _unit(variant: Variant) -> str:
    return "run" if variant.config.data.folds else "seed"


def _folds_note(entries: Sequence[Entry], is_pooled: bool) -> str | None:
    all_folds = entries[0].config.data.folds
    if not all_folds:
        return None
    seeds, folds = counts(entries).values()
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
    if (
        first.config.data.name == "custom"
        and len({entry.info.split_rule for entry in variant.entries}) > 1
    ):
        yield "Its seeds were not all split by the same rules. The changelog says how those differ."
    if first.config.train.select_on != "validation":
        yield SELECTED_ON_TEST
    elif first.metrics and first.metrics[-1].get("validation_accuracy") is None:
        yield "This is the last epoch, because no images were held out to pick an epoch."
