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
from sr_jax.report.collect import SIZES, Variant, counts, differing_keys, grouped, optimiser
from sr_jax.report.entry import Entry
from sr_jax.runtime.phrases import targeting
from sr_jax.types import Json

_MODEL = ("model", "capsules", "detail", "optimiser")
_RUN_COLUMNS = (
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
    return table._replace(columns=_inserted(table.columns, ["folds"], after="seeds"))


def _inserted(columns: tuple[str, ...], new: Sequence[str], after: str) -> tuple[str, ...]:
    index = columns.index(after) + 1
    return (*columns[:index], *new, *columns[index:])


def decimals(column: str, value: float) -> int:
    """A percentage has two decimals. Any other figure has enough for three significant digits."""
    if column.endswith("_percent") or column in ("paper", "difference") or not value:
        return 2
    return min(max(2, 2 - math.floor(math.log10(abs(value)))), 12)


def of_summary(summary: Summary, variants: Sequence[Variant]) -> Table:
    """The table of an evaluation, with a row for each variant and setting."""
    rows = distinct_rows(summary, variants)
    if summary.pool:
        rows = [row for row in rows if any(row.figures.values())]
    return _table(summary, rows)


def summary(variants: Sequence[Variant]) -> Table:
    """One row for each model, with only the columns that a paper prints."""
    by_variant = _accuracy_cells(variants)
    by_data = grouped(by_variant, lambda variant: variant.data)
    has_several_data_sets = len(by_data) > 1
    for of_data in by_data.values():
        for audit in _strongest_shared_audit(of_data):
            cells = by_variant[audit.variant]
            cells["robust_percent"] = audit.figures["robust_percent"]
            cells["note"] = _audit_note(audit, names_data=has_several_data_sets)

    rows = list(by_variant.values())
    candidates = ("accuracy_percent", "familiar_percent", "novel_percent", "robust_percent")
    figures = tuple(name for name in candidates if any(name in cells for cells in rows))
    places = ("data",) if has_several_data_sets else ()
    columns = ("model", "parameters", *figures)
    return Table("summary", "Summary", places, columns, rows, figures, is_narrow=True)


def _accuracy_cells(variants: Sequence[Variant]) -> dict[Variant, Json]:
    """Each variant's name, its size, and its accuracy on each test set."""
    by_variant: dict[Variant, Json] = {}
    for row in averages.rows(SUMMARIES["errors"], variants):
        if not _is_usual(row) or row.settings["departure"]:
            continue
        variant = row.variant
        cells = by_variant.setdefault(variant, {"data": variant.data, "model": variant.label})
        cells["parameters"] = variant.size.get("parameters")
        views = row.settings["split"].removeprefix("test").lstrip("_")
        column = f"{views}_percent" if views else "accuracy_percent"
        error = row.figures["error_percent"]
        cells[column] = Stat(100 - error.mean, error.deviation) if error else None
    return by_variant


def _audit_note(audit: Row, names_data: bool) -> str:
    settings = audit.settings
    place = f" on {audit.variant.data}" if names_data else ""
    is_partial = any(result.get("limit") or result.get("sample") for result in audit.results)
    count = f", on {settings['images']:,} images" if is_partial else ""
    return f"Robust{place}: under {settings['attacks']} at ε = {settings['eps']}{count}."


def _strongest_shared_audit(variants: Sequence[Variant]) -> list[Row]:
    """Each variant's row at the largest ε in L∞, or else in L2, at which all were audited alike."""

    def setting(row: Row) -> tuple[Any, ...]:
        return tuple(row.settings[key] for key in ("norm", "eps_levels", "images", "attacks"))

    audits = [row for row in averages.rows(SUMMARIES["audits"], variants) if _is_usual(row)]
    shared = {}
    for key, rows in grouped(audits, setting).items():
        if {row.variant for row in rows} == set(variants):
            shared[key] = rows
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
    table = table._replace(columns=_inserted(table.columns, SIZES, after=_MODEL[-1]))
    published = [error for error in paper.errors() if error.identity["data"] in data_sets]
    return _beside_paper(table, rows, published)


def attacks(variants: Sequence[Variant]) -> Table:
    """The success rates of the paper's attacks, beside the paper's rates."""

    def sort_key(row: Row) -> tuple[str, bool, str]:
        is_targeted = row.settings["aim"] == targeting(True)
        return row.settings["attack"], is_targeted, row.settings["protocol"]

    rows = sorted(distinct_rows(SUMMARIES["attacks"], variants), key=sort_key)
    table = _table(SUMMARIES["attacks"], rows)
    shown = sections(table.rows, table.sections)
    published = []
    for rate in paper.attacks():
        section = tuple(rate.identity[key] for key in table.sections)
        if section in shown:
            published.append(rate)
    return _beside_paper(table, rows, published)


def models(variants: Sequence[Variant]) -> Table:
    """The size and the training of each model."""
    rows = []
    for variant in variants:
        config = variant.config
        row = {**_model_cells(variant), **variant.size}
        if not variant.entries[0].is_imported:
            row |= {"recipe": config.train.recipe, "epochs": config.train.epochs}
        row["backbone"] = without_folders(config.model.backbone)
        row |= counts([entry for entry in variant.entries if entry.is_done])
        row["note"] = ""
        if not variant.size:
            row["note"] = "The run did not store its size. `sr-jax plan` counts it."
        rows.append(row)
    columns = (*_MODEL, "backbone", "recipe", "epochs", *SIZES, "seeds", "note")
    return with_folds(Table("models", "Models", ("data",), columns, rows))


def runs(entries: Sequence[Entry]) -> Table:
    """Every run, including those that failed, lost a search or are copies."""
    rows = []
    for entry in entries:
        note = entry.status.get("message") or entry.not_counted
        row: Json = {"run": entry.name, "state": entry.status["state"], "note": note}
        if entry.is_readable:
            row |= _training_cells(entry)
        rows.append(row)
    return Table("runs", "Runs", (), _RUN_COLUMNS, rows)


def _training_cells(entry: Entry) -> Json:
    config = entry.config
    cells: Json = {
        "seed": config.seed,
        "fold": config.data.fold,
        "optimiser": None,
        "epochs": None,
        "validation_percent": None,
        "hardware": entry.hardware,
    }
    if entry.metrics:
        cells["optimiser"] = f"{config.train.recipe}, {optimiser(config)}"
        cells["epochs"] = f"{len(entry.metrics)} of {config.train.epochs}"
    validation = entry.status.get("result", {}).get("validation_accuracy")
    if isinstance(validation, int | float):
        cells["validation_percent"] = Stat(100 * validation)
    return cells


def distinct_rows(summary: Summary, variants: Sequence[Variant]) -> list[Row]:
    """The averaged rows.

    Where two would look the same, `measured_on` names the hidden settings that differ.
    """
    rows = averages.rows(summary, variants)
    shown = ("split", "measured_on", *summary.sections, *summary.columns)

    def appearance(row: Row) -> tuple[Variant, str]:
        return row.variant, repr([row.settings.get(key) for key in shown])

    for alike in grouped(rows, appearance).values():
        if len(alike) > 1:
            _tell_apart(alike)
    return rows


def _tell_apart(rows: Sequence[Row]) -> None:
    """Adds the settings that differ to each row's `measured_on`, or else its images' digest."""
    differing = differing_keys([row.settings for row in rows])
    for row in rows:
        parts = [row.settings["measured_on"]]
        if differing:
            parts += [f"{key}={row.settings.get(key)}" for key in differing]
        else:
            parts.append(f"images {row.results[0].get('fingerprint')}")
        row.settings["measured_on"] = ", ".join(filter(None, parts))


def _table(summary: Summary, rows: Sequence[Row]) -> Table:
    main = summary.figures[0]
    own_columns = _inserted(summary.columns, ["interval"], after=main)
    columns = (*_MODEL, "measured_on", *own_columns, "seeds", "note")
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
        if _is_the_papers_task(row):
            same_task.append(cells)

    paper_only = []
    main = table.figures[0]
    for identity, figure, note in published:
        matches = [cells for cells in same_task if _has_identity(cells, identity)]
        for cells in matches:
            cells["paper"] = figure
            cells["difference"] = Stat(cells[main].mean - figure.mean) if figure else None
            cells["note"] = f"{cells['note']} {note}".strip()
        if not matches:
            paper_only.append({**identity, "paper": figure, "note": note})
    return table._replace(
        columns=_inserted(table.columns, ["paper", "difference"], after="interval"),
        rows=table.rows + paper_only,
        figures=(*table.figures, "paper"),
    )


def _is_the_papers_task(row: Row) -> bool:
    """Whether a figure of the paper may stand beside this row.

    A score on the user's own images or on folds is of another task.
    """
    if row.variant.config.data.folds:
        return False
    return all(result.get("official_data") or "other_data" not in result for result in row.results)


def _has_identity(cells: Json, identity: Json) -> bool:
    # The paper names a model by its head, whatever name a sweep gave it.
    as_in_paper = cells | {"model": cells["head"]}
    return identity.items() <= as_in_paper.items()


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
