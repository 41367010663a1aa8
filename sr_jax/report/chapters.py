"""Puts a report together: which tables and plots it has, and in which order."""

from collections.abc import Sequence
from typing import NamedTuple

from sr_jax.evaluation.summary import Summary
from sr_jax.report import (
    averages,
    formats,
    output_folder,
    pairs,
    paper,
    plots,
    tables,
    transfer_matrix,
)
from sr_jax.report.collect import Variant, collect
from sr_jax.report.drawing import Plot
from sr_jax.report.tables import Table
from sr_jax.runs import SweepFolder
from sr_jax.runtime import storage
from sr_jax.types import Json

_SUMMARY = (
    "Each model's test accuracy, and its accuracy under the strongest audit that all models have."
)
_DAMAGED = "The report lacks what these files held."
_MODELS = (
    "FLOPs are counted for one forward pass, as twice the products that are summed. Sizes leave "
    "out a decoder. Runs count as seeds of one model only if their data, settings and code are "
    "the same."
)
_PAIRS = (
    "Both models of a row are scored on the same images. Without an attack, the difference is in "
    "test accuracy, and a positive one favours the first model. Under an attack, it is in the "
    "attack's success on the images that both classify correctly, and a negative one favours the "
    "first model. An interval that includes 0 leaves open which is better. The table's files "
    "have every pair and every ε."
)


class _Chapter(NamedTuple):
    """A part of the page, with its table's title. The tables in `details` are folded."""

    table: Table
    introduction: str = ""
    plots: Sequence[Plot] = ()
    details: Sequence[Table] = ()


def write_report(path: storage.PathLike, out: storage.PathLike | None = None) -> Json:
    """Writes the report of a sweep or of one run.

    The report is a page, its tables in three formats, and its plots as vector files.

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
    evaluations = (*averages.SUMMARIES.values(), averages.OTHER_RESULTS)
    results = [_chapter(evaluation, variants) for evaluation in evaluations]
    summary = _Chapter(tables.summary(variants), _SUMMARY, list(plots.learning_curves(variants)))
    paired = pairs.pairs(variants)
    appendix = [_Chapter(tables.models(variants), _MODELS), _Chapter(tables.runs(entries))]

    # Damage is known only now that every file has been read.
    problems = list(dict.fromkeys(problem for entry in entries for problem in entry.run.damage))
    on_page = [
        _Chapter(_damage_table(problems), _DAMAGED),
        summary,
        _Chapter(pairs.for_page(paired), _PAIRS),
        *results,
        *appendix,
    ]
    in_files = [summary, _Chapter(paired), *results, *appendix]

    files = _files(in_files)
    cites_paper = any(variant.config.data.name in paper.DATA_SETS for variant in variants)
    with_content = [chapter for chapter in on_page if chapter.table.rows or chapter.plots]
    files["index.html"] = formats.page(folder.path.name, with_content, cites_paper)
    target = folder.report if out is None else storage.locate(out)
    output_folder.write(target, files)
    return {"report": str(target / "index.html"), "runs": len(entries), "damaged": problems}


def _chapter(summary: Summary, variants: Sequence[Variant]) -> _Chapter:
    """The chapter of one evaluation. Three of them have tables and plots of their own."""
    if summary.name == "errors":
        table = tables.errors(variants)
        drawn = [*plots.viewpoints(table), *plots.roc_curves(summary, variants)]
    elif summary.name == "attacks":
        table = tables.attacks(variants)
        drawn = [*plots.success_rates(table, variants), *plots.adversarial_images(variants)]
    elif summary.name == "transfer":
        table = transfer_matrix.table(variants)
        drawn = list(transfer_matrix.matrices(table))
    else:
        table = tables.of_summary(summary, variants)
        drawn = []
    drawn += [*plots.curves(summary, variants), *plots.confusions(summary, variants)]
    details = [tables.of_summary(detail, variants) for detail in summary.details]
    return _Chapter(table, summary.introduction, drawn, details)


def _damage_table(problems: Sequence[str]) -> Table:
    rows = [{"problem": problem} for problem in problems]
    return Table("damaged", "Files that could not be used", (), ("problem",), rows)


def _files(chapters: Sequence[_Chapter]) -> dict[str, bytes | str]:
    """The contents of every file except the page, by the file's name."""
    all_tables: list[Table] = []
    all_plots: list[Plot] = []
    for chapter in chapters:
        all_tables += [table for table in (chapter.table, *chapter.details) if table.rows]
        all_plots += chapter.plots

    files: dict[str, bytes | str] = {}
    for table in all_tables:
        files[f"{table.name}.md"] = formats.to_markdown(table)
        files[f"{table.name}.csv"] = formats.to_csv(table)
        files[f"{table.name}.tex"] = formats.to_latex(table)
    names = output_folder.file_names(plot.name for plot in all_plots)
    captions = {}
    for name, plot in zip(names, all_plots, strict=True):
        files[f"plots/{name}.pdf"] = plot.pdf
        files[f"plots/{name}.{plot.kind}"] = plot.content
        captions[name] = plot.caption
    files["report.tex"] = formats.latex_document(all_tables, captions)
    return files
