"""The transfer of attacks between the models of a sweep, as a table and as a matrix."""

from collections.abc import Iterator, Sequence

from sr_jax.report import drawing, tables
from sr_jax.report.collect import Variant
from sr_jax.report.tables import Table
from sr_jax.sweep import Transfer
from sr_jax.types import Json


def table(variants: Sequence[Variant]) -> Table:
    """The table of transfers, in which each source is named by its model.

    So the seeds and folds of a source are averaged. Other sources keep their folders' names.
    """
    models: dict[str | None, str] = {}
    for variant in variants:
        models |= {entry.weights: variant.label for entry in variant.entries if entry.is_done}

    def rows(result: Json) -> Iterator[Json]:
        for row in Transfer.summary.rows(result):
            yield {**row, "source": models.get(result["transfer_weights"], row["source"])}

    return tables.of_summary(Transfer.summary._replace(rows=rows), variants)


def matrices(transfer: Table) -> Iterator[drawing.Plot]:
    """The success of each source's attack on each model, for each data set and ε."""
    known = [row for row in transfer.rows if row["success_percent"]]
    for (data, eps, _), rows in tables.sections(known, ["data", "eps", "limit"]).items():
        cells = {}
        for row in rows:
            target = f"{row['label']} {row['measured_on']}".strip()
            cells[row["source"], target] = row["success_percent"].mean
        caption = (
            f"{data}: the success of PGD at ε = {eps}, when "
            "it is made for one model and tried on another."
        )
        yield drawing.rendered(f"transfer {data} {eps}", caption, drawing.transfer_matrix(cells))
