"""Makes a report from run folders alone: one page, its tables and its plots.

It imports none of the user's code.
"""

from collections.abc import Sequence
from typing import NamedTuple

from sr_jax.evaluation.protocol import Summary
from sr_jax.report import averages, formats, output_folder, pairs, plots, tables, transfer
from sr_jax.report.collect import Variant, collect
from sr_jax.report.drawing import Plot
from sr_jax.report.tables import Table
from sr_jax.runs import SweepFolder
from sr_jax.runtime import storage
from sr_jax.types import Json

__all__ = ["write_report"]

_DAMAGED = "The report lacks what these files held."
_MODELS = (
    "FLOPs are counted for one forward pass, as twice the multiply-adds of its convolutions and "
    "matrix products. Runs count as seeds of one model only if their data, settings and code are "
    "the same."
)
_PAIRS = (
    "Each row takes the images that both models classify correctly, and gives the share on which "
    "the attack succeeds. A negative difference means that the first model is more robust. The "
    "table's files have every ε."
)


class _Chapter(NamedTuple):
    """A part of the page, with its table's title. The tables in `details` are folded."""

    table: Table
    introduction: str = ""
    plots: Sequence[Plot] = ()
    details: Sequence[Table] = ()


def write_report(path: storage.PathLike, out: storage.PathLike | None = None) -> Json:
    """Writes the report of a sweep or of one run: a page, its tables in three formats, and its
    plots as vector files.

    Args:
      path: the folder of the sweep or run.
      out: the report's folder. By default it is `report` in `path`. Your own files in it are never
        overwritten.

    Returns:
      `report`, the page's path; `runs`, their number; and `damaged`, a message for each file that
      could not be used.
    """
    folder = SweepFolder(path)
    entries, variants = collect(folder)
    results = [
        _Chapter(tables.models(variants), _MODELS, list(plots.learning_curves(variants))),
        *(
            _chapter(summary, variants)
            for summary in (*averages.SUMMARIES.values(), averages.OTHER_RESULTS)
        ),
    ]
    paired, runs = pairs.pairs(variants), tables.runs(entries)
    # Damage is known only now that every file has been read.
    problems = list(dict.fromkeys(problem for entry in entries for problem in entry.run.damage))
    damage = Table(
        "damaged",
        "Files that could not be used",
        (),
        ("problem",),
        [{"problem": p} for p in problems],
    )
    chapters = [
        _Chapter(damage, _DAMAGED),
        *results,
        _Chapter(pairs.at_smallest_eps(paired), _PAIRS),
        _Chapter(runs),
    ]
    all_tables = [
        *(table for chapter in results for table in (chapter.table, *chapter.details)),
        paired,
        runs,
    ]
    files = _files(all_tables, [plot for chapter in results for plot in chapter.plots])
    files["index.html"] = formats.page(
        folder.path.name, [c for c in chapters if c.table.rows or c.plots]
    )
    target = folder.report if out is None else storage.locate(out)
    output_folder.write(target, files)
    return {"report": str(target / "index.html"), "runs": len(entries), "damaged": problems}


def _chapter(summary: Summary, variants: Sequence[Variant]) -> _Chapter:
    """The chapter of one evaluation. Three of them have tables and plots of their own."""
    if summary.name == "errors":
        table = tables.errors(variants)
        drawn = list(plots.viewpoints(table))
    elif summary.name == "attacks":
        table = tables.attacks(variants)
        drawn = [*plots.success_rates(table, variants), *plots.adversarial_images(variants)]
    elif summary.name == "transfer":
        table = transfer.table(variants)
        drawn = list(transfer.matrices(table))
    else:
        table, drawn = tables.of_summary(summary, variants), []
    drawn += [*plots.curves(summary, variants), *plots.confusions(summary, variants)]
    details = [tables.of_summary(detail, variants) for detail in summary.details]
    return _Chapter(table, summary.introduction, drawn, details)


def _files(all_tables: Sequence[Table], all_plots: Sequence[Plot]) -> dict[str, bytes | str]:
    files: dict[str, bytes | str] = {}
    for table in all_tables:
        for suffix, write in (
            ("md", formats.to_markdown),
            ("csv", formats.to_csv),
            ("tex", formats.to_latex),
        ):
            files[f"{table.name}.{suffix}"] = write(table)
    named = dict(
        zip(output_folder.file_names(plot.name for plot in all_plots), all_plots, strict=True)
    )
    for name, plot in named.items():
        files |= {f"plots/{name}.pdf": plot.pdf, f"plots/{name}.{plot.kind}": plot.content}
    files["report.tex"] = formats.latex_document(
        all_tables, {name: plot.caption for name, plot in named.items()}
    )
    return files
