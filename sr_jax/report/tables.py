"""Makes the report's tables.

An evaluation's table follows from its `Summary`; two also get the paper's figures.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sr_jax.evaluation.summary import Summary
from sr_jax.parts import without_folders
from sr_jax.report import averages, paper
from sr_jax.report.averages import SUMMARIES, Row, Stat
from sr_jax.report.collect import SIZES, Variant, counts, grouped, optimiser
from sr_jax.report.entry import Entry
from sr_jax.runtime.phrases import targeting
from sr_jax.types import Json

_MODEL = ("model", "capsules", "detail", "optimiser")


class Table(NamedTuple):
    """A table that is ready to be written.

    Attributes:
      name: the name of its files.
      sections: the page starts a new section for each set of values in these columns.
      columns: the other columns.
      rows: column -> cell. A cell is text, a number, a `Stat`, or None if it was not measured.
      figures: the columns that have a standard deviation.
      is_narrow: it must fit one column of a page. Its notes then hold for the whole table.
    """

    name: str
    title: str
    sections: tuple[str, ...]
    columns: tuple[str, ...]
    rows: list[Json]
    figures: tuple[str, ...] = ()
    is_narrow: bool = False


def sections(rows: Sequence[Json], columns: Sequence[str]) -> dict[tuple[Any, ...], list[Json]]:
    """Groups a table's rows by their values in `columns`."""
    return grouped(rows, lambda row: tuple(row[column] for column in columns))


def with_folds(table: Table) -> Table:
    """Adds the column `folds` after `seeds`, if any row is of a cross-validation."""
    if not any(row["folds"] for row in table.rows):
        return table
    at = table.columns.index("seeds") + 1
    return table._replace(columns=(*table.columns[:at], "folds", *table.columns[at:]))


def decimals(column: str, value: float) -> int:
    """A percentage has two decimals. Any other figure has enough for three significant digits."""
    if column.endswith("_percent") or column in ("paper", "difference") or not value:
        return 2
    return min(max(2, 2 - math.floor(math.log10(abs(value)))), 12)


def of_summary(summary: Summary, variants: Sequence[Variant]) -> Table:
    """The table of an evaluation, with a row for each variant and setting."""
    rows = distinct_rows(summary, variants)
    return _table(
        summary, [row for row in rows if any(row.figures.values())] if summary.pool else rows
    )


def summary(variants: Sequence[Variant]) -> Table:
    """One row for each model, with only the columns that a paper prints."""
    rows: dict[Variant, Json] = {}
    for row in averages.rows(SUMMARIES["errors"], variants):
        if not _is_usual(row) or row.settings["departure"]:
            continue
        variant, error = row.variant, row.figures["error_percent"]
        cells = rows.setdefault(variant, {"data": variant.data, "model": variant.label})
        cells["parameters"] = variant.size.get("parameters")
        views = row.settings["split"].removeprefix("test").lstrip("_")
        cells[f"{views or 'accuracy'}_percent"] = error and Stat(100 - error.mean, error.deviation)

    by_data = grouped(rows, lambda variant: variant.data)
    for data, of_data in by_data.items():
        for audit in _strongest_shared_audit(of_data):
            eps, images, attacks = (audit.settings[key] for key in ("eps", "images", "attacks"))
            place = f" on {data}" if len(by_data) > 1 else ""
            is_partial = any(
                result.get("limit") or result.get("sample") for result in audit.results
            )
            count = f", on {images:,} images" if is_partial else ""
            rows[audit.variant] |= {
                "robust_percent": audit.figures["robust_percent"],
                "note": f"Robust{place}: under {attacks} at ε = {eps}{count}.",
            }

    candidates = ("accuracy_percent", "familiar_percent", "novel_percent", "robust_percent")
    figures = tuple(name for name in candidates if any(name in cells for cells in rows.values()))
    places = ("data",) if len(by_data) > 1 else ()
    columns = ("model", "parameters", *figures)
    return Table(
        "summary", "Summary", places, columns, list(rows.values()), figures, is_narrow=True
    )


def _strongest_shared_audit(variants: Sequence[Variant]) -> list[Row]:
    """Each variant's row at the largest ε in L∞, or else in L2, at which all were audited alike."""

    def setting(row: Row) -> tuple[Any, ...]:
        return tuple(row.settings[key] for key in ("norm", "eps_levels", "images", "attacks"))

    audits = [row for row in averages.rows(SUMMARIES["audits"], variants) if _is_usual(row)]
    shared = {
        key: rows
        for key, rows in grouped(audits, setting).items()
        if {row.variant for row in rows} == set(variants)
    }
    return shared[max(shared)] if shared else []


def _is_usual(row: Row) -> bool:
    return not row.settings["measured_on"] and row.settings["split"].startswith("test")


def errors(variants: Sequence[Variant]) -> Table:
    """Test errors and the size of each model, beside the paper's errors on the same data sets."""
    rows = distinct_rows(SUMMARIES["errors"], variants)
    data_sets = {variant.data for variant in variants}
    table = _table(SUMMARIES["errors"], rows)
    for cells, row in zip(table.rows, rows, strict=True):
        cells |= row.variant.size
    table = table._replace(columns=(*_MODEL, *SIZES, *table.columns[len(_MODEL) :]))
    return _beside_paper(
        table, rows, [their for their in paper.errors() if their.identity["data"] in data_sets]
    )


def attacks(variants: Sequence[Variant]) -> Table:
    """The success rates of the paper's attacks, beside the paper's rates."""
    rows = distinct_rows(SUMMARIES["attacks"], variants)
    rows.sort(
        key=lambda r: (
            r.settings["attack"],
            r.settings["aim"] == targeting(True),
            r.settings["protocol"],
        )
    )
    table = _table(SUMMARIES["attacks"], rows)
    shown = sections(table.rows, table.sections)
    published = [
        their
        for their in paper.attacks()
        if tuple(their.identity[key] for key in table.sections) in shown
    ]
    return _beside_paper(table, rows, published)


def models(variants: Sequence[Variant]) -> Table:
    """The size and the training of each model."""
    rows = []
    for variant in variants:
        train, is_imported = variant.config.train, variant.entries[0].is_imported
        rows.append(
            {
                **_model_cells(variant),
                **variant.size,
                **({} if is_imported else {"recipe": train.recipe, "epochs": train.epochs}),
                "backbone": without_folders(variant.config.model.backbone),
                **counts([entry for entry in variant.entries if entry.is_done]),
                "note": ""
                if variant.size
                else "The run did not store its size. `sr-jax plan` counts it.",
            }
        )
    columns = (*_MODEL, "backbone", "recipe", "epochs", *SIZES, "seeds", "note")
    return with_folds(Table("models", "Models", ("data",), columns, rows))


def runs(entries: Sequence[Entry]) -> Table:
    """Every run, including those that failed, lost a search or are copies."""
    rows = []
    for entry in entries:
        note = entry.status.get("message") or entry.not_counted
        row: Json = {"run": entry.name, "state": entry.status["state"], "note": note}
        if entry.is_readable:
            train = entry.config.train
            validation = entry.status.get("result", {}).get("validation_accuracy")
            row |= {
                "seed": entry.config.seed,
                "fold": entry.config.data.fold,
                "optimiser": f"{train.recipe}, {optimiser(entry.config)}"
                if entry.metrics
                else None,
                "epochs": f"{len(entry.metrics)} of {train.epochs}" if entry.metrics else None,
                "validation_percent": Stat(100 * validation)
                if isinstance(validation, int | float)
                else None,
                "hardware": entry.hardware,
            }
        rows.append(row)
    columns = (
        "run",
        "state",
        "seed",
        "fold",
        "optimiser",
        "epochs",
        "validation_percent",
        "hardware",
        "note",
    )
    return Table("runs", "Runs", (), columns, rows)


def distinct_rows(summary: Summary, variants: Sequence[Variant]) -> list[Row]:
    """The averaged rows.

    Where two would look the same, `measured_on` names the hidden settings that differ.
    """
    rows = averages.rows(summary, variants)
    shown = ("split", "measured_on", *summary.sections, *summary.columns)

    def appearance(row: Row) -> tuple[Variant, str]:
        return row.variant, repr([row.settings.get(key) for key in shown])

    for alike in grouped(rows, appearance).values():
        if len(alike) == 1:
            continue
        keys = dict.fromkeys(key for row in alike for key in row.settings)
        differing = [
            key
            for key in keys
            if any(row.settings.get(key) != alike[0].settings.get(key) for row in alike)
        ]
        for row in alike:
            said = [f"{key}={row.settings.get(key)}" for key in differing]
            parts = [
                row.settings["measured_on"],
                *(said or [f"images {row.results[0].get('fingerprint')}"]),
            ]
            row.settings["measured_on"] = ", ".join(filter(None, parts))
    return rows


def _table(summary: Summary, rows: Sequence[Row]) -> Table:
    main = summary.figures[0]
    at = summary.columns.index(main) + 1
    columns = (
        *_MODEL,
        "measured_on",
        *summary.columns[:at],
        "interval",
        *summary.columns[at:],
        "seeds",
        "note",
    )
    cells = [_cells(row, main) for row in rows]
    places = ("data", "split", *summary.sections)
    return with_folds(Table(summary.name, summary.title, places, columns, cells, summary.figures))


def _cells(row: Row, main: str) -> Json:
    cells = {**_model_cells(row.variant), **row.settings, **row.figures}
    cells |= {**counts(row.entries), "note": " ".join(row.notes), "interval": None}
    if row.interval:
        low, high = row.interval
        digits = 1 if main.endswith("_percent") else decimals(main, cells[main].mean)
        cells |= {"low": low, "high": high, "interval": f"{low:.{digits}f} to {high:.{digits}f}"}
    return cells


def _model_cells(variant: Variant) -> Json:
    return {key: getattr(variant, key) for key in ("data", "label", "head", *_MODEL)}


def _beside_paper(table: Table, rows: Sequence[Row], published: Sequence[paper.Published]) -> Table:
    """Adds the paper's figure and the difference to our rows.

    The paper's other figures get rows of their own.
    """
    of_paper = {row.variant for row in rows if row.variant.config.data.name in paper.DATA_SETS}
    if not of_paper:
        return table
    departures = {variant: paper.departures(variant.config) for variant in of_paper}
    same_task = []
    for cells, row in zip(table.rows, rows, strict=True):
        if row.variant not in of_paper:
            continue
        reasons = "; ".join([*departures[row.variant], *_other_departures(row)])
        if reasons:
            cells["note"] = f"not comparable with the paper: {reasons}. {cells['note']}".strip()
        # A score on the user's own images or on folds is of another task, so no figure of the paper
        # stands beside it.
        is_standard = all(
            result.get("official_data") or "other_data" not in result for result in row.results
        )
        if is_standard and not row.variant.config.data.folds:
            same_task.append(cells)
    theirs_only = []
    for identity, figure, note in published:
        matches = [
            cells
            for cells in same_task
            if identity.items() <= (cells | {"model": cells["head"]}).items()
        ]
        for cells in matches:
            difference = figure and Stat(cells[table.figures[0]].mean - figure.mean)
            cells |= {
                "paper": figure,
                "difference": difference,
                "note": f"{cells['note']} {note}".strip(),
            }
        if not matches:
            theirs_only.append({**identity, "paper": figure, "note": note})
    at = table.columns.index("interval") + 1
    columns = (*table.columns[:at], "paper", "difference", *table.columns[at:])
    return table._replace(
        columns=columns, rows=table.rows + theirs_only, figures=(*table.figures, "paper")
    )


def _other_departures(row: Row) -> Iterator[str]:
    """What makes a row differ from the paper's, apart from the run's config."""
    if row.variant.entries[0].is_imported:
        yield "imported, so its training is unknown"
    if any(result.get("official_data") is False for result in row.results):
        yield "these are not the official files"
    # Other arithmetic, or edited code.
    if row.results[0].get("differences", {}).keys() - {"fingerprint"}:
        yield row.results[0]["label"]
    if row.settings.get("departure"):
        yield row.settings["departure"]
