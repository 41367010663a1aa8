"""A table as HTML, Markdown, CSV and LaTeX. In each, a user's text stays text."""

import csv
import html
import io
import re
from collections.abc import Sequence
from typing import Any

from sr_jax.report.tables import Stat, Table
from sr_jax.types import Json

_HEADINGS = {"eps": "ε", "interval": "95% interval"}
_WITH_DEVIATION = (
    "error_percent", "success_percent", "its_success_percent", "clean_percent", "its_clean_percent", "robust_percent",
    "paper",
)  # fmt: skip
_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}",
    ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}",
    "±": r"$\pm$", "×": r"$\times$", "ε": r"$\epsilon$", "−": "$-$",
}  # fmt: skip


def heading(column: str) -> str:
    """A column's name for readers."""
    return _HEADINGS.get(column, column.replace("_percent", ", %").replace("_", " "))


def text(row: Json, column: str) -> str:
    """A cell as one line. What is missing is empty."""
    value = row.get(column)
    if isinstance(value, Stat):
        mean = f"{value.mean:+.2f}" if column == "difference" else f"{value.mean:.2f}"
        return mean if value.deviation is None else f"{mean} ± {value.deviation:.2f}"
    return "" if value is None else " ".join((f"{value:g}" if isinstance(value, float) else str(value)).split())


def to_html(columns: Sequence[str], rows: Sequence[Json]) -> str:
    """Rows as a table without its empty columns. Notes are numbered, and each is printed once, below."""
    notes = list(dict.fromkeys(row["note"] for row in rows if row.get("note")))
    shown = [column for column in columns if any(text(row, column) for row in rows)]

    def cell(tag: str, column: str, content: str) -> str:
        is_number = any(isinstance(row.get(column), Stat | int | float) for row in rows)
        return f"<{tag}{' class=number' if is_number else ''}>{html.escape(content)}</{tag}>"

    def content(row: Json, column: str) -> str:
        if column == "note" and row.get("note"):
            return f"{'not comparable ' if 'not comparable' in row['note'] else ''}[{notes.index(row['note']) + 1}]"
        return text(row, column)

    head = "".join(cell("th", column, heading(column)) for column in shown)
    body = "\n".join(f"<tr>{''.join(cell('td', c, content(row, c)) for c in shown)}</tr>" for row in rows)
    below = "".join(f"<p class=note>[{i + 1}] {html.escape(note)}</p>" for i, note in enumerate(notes))
    return f"<div class=scroll><table><thead><tr>{head}</tr></thead><tbody>\n{body}</tbody></table></div>{below}"


def to_markdown(table: Table) -> str:
    """A GitHub table."""
    lines = [
        [re.sub(r"([\\`*_\[\]|$~])", r"\\\1", html.escape(cell, quote=False)) for cell in line] for line in _grid(table)
    ]
    lines.insert(1, ["---"] * len(lines[0]))
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def to_latex(table: Table) -> str:
    """A `tabular` that needs no package."""
    head, *body = (
        " & ".join("".join(_LATEX.get(c, c) for c in cell) for cell in line) + r" \\" for line in _grid(table)
    )
    start = rf"\begin{{tabular}}{{{'l' * len(table.sections + table.columns)}}}"
    return "\n".join([start, r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}", ""])


def to_csv(table: Table) -> str:
    """Numbers unrounded, with a column of its own for each deviation."""
    columns, out = table.sections + table.columns, io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(
        n for c in columns for n in ([c, f"{c.removesuffix('_percent')}_deviation"] if c in _WITH_DEVIATION else [c])
    )
    for row in table.rows:
        writer.writerow(field for column in columns for field in _fields(row, column))
    return out.getvalue()


def _fields(row: Json, column: str) -> Sequence[Any]:
    value = row.get(column)
    if column in _WITH_DEVIATION:
        return value or (None, None)
    if isinstance(value, str):  # A spreadsheet would take these for formulas.
        return ["'" + text(row, column) if text(row, column).startswith(("=", "+", "-", "@")) else text(row, column)]
    return [value.mean if isinstance(value, Stat) else value]


def _grid(table: Table) -> list[list[str]]:
    columns = table.sections + table.columns
    return [[heading(column) for column in columns], *([text(row, column) for column in columns] for row in table.rows)]
