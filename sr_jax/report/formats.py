"""Writes tables as CSV, Markdown and LaTeX, and the page as HTML.

In each format, the user's text stays text.
"""

import base64
import csv
import html
import io
import itertools
import re
import textwrap
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from tabulate import simple_separated_format, tabulate

from sr_jax.evaluation.prediction_files import spreadsheet_text
from sr_jax.report.averages import Stat
from sr_jax.report.collect import SIZES
from sr_jax.report.tables import Table, decimals, sections
from sr_jax.types import Json

_HEADINGS = {
    "eps": "ε",
    "interval": "95% interval",
    "flops_per_image": "FLOPs per image",
    "auc": "AUC",
    "macro_f1": "macro F1",
}
_NARROW_CHARACTERS = 50
_LATEX_SYMBOLS = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "ε": r"$\epsilon$",
    "σ": r"$\sigma$",
    "−": "$-$",
    "∞": r"$\infty$",
    "≤": r"$\leq$",
    "≥": r"$\geq$",
    "°": r"\textdegree{}",
    "…": r"\dots{}",
    "–": "--",
    "—": "---",
    "‘": "`",
    "’": "'",
    "“": "``",
    "”": "''",
    "ß": r"\ss{}",
    "æ": r"\ae{}",
    "Æ": r"\AE{}",
    "ø": r"\o{}",
    "Ø": r"\O{}",
    "œ": r"\oe{}",
    "Œ": r"\OE{}",
    "ł": r"\l{}",
    "Ł": r"\L{}",
    "ı": r"\i{}",
}
_LATEX_ACCENTS = {
    "\N{COMBINING GRAVE ACCENT}": "`",
    "\N{COMBINING ACUTE ACCENT}": "'",
    "\N{COMBINING CIRCUMFLEX ACCENT}": "^",
    "\N{COMBINING TILDE}": "~",
    "\N{COMBINING MACRON}": "=",
    "\N{COMBINING BREVE}": "u",
    "\N{COMBINING DOT ABOVE}": ".",
    "\N{COMBINING DIAERESIS}": '"',
    "\N{COMBINING RING ABOVE}": "r",
    "\N{COMBINING DOUBLE ACUTE ACCENT}": "H",
    "\N{COMBINING CARON}": "v",
    "\N{COMBINING CEDILLA}": "c",
}


class Printed(NamedTuple):
    """Rows as they are printed on the page and in LaTeX.

    They have no empty columns, and numbers stand for their notes.
    """

    headings: list[str]
    alignments: list[str]
    rows: list[list[str]]
    notes: list[str]


def to_csv(table: Table) -> str:
    """A table as CSV, with numbers that are not rounded.

    Each standard deviation, and each end of the interval, has its own column.
    """
    columns = table.sections + table.columns
    if "interval" in table.columns:
        columns += ("low", "high")
    header = []
    for column in columns:
        header.append(column)
        if column in table.figures:
            header.append(f"{column.removesuffix('_percent')}_deviation")

    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(header)
    for row in table.rows:
        writer.writerow([field for column in columns for field in _csv_fields(table, row, column)])
    return out.getvalue()


def to_markdown(table: Table) -> str:
    """A table as GitHub shows it."""

    def escape(text: str) -> str:
        return re.sub(r"([\\`*_\[\]|$~])", r"\\\1", html.escape(text, quote=False))

    columns = table.sections + table.columns
    cells = [[escape(_text(row, column)) for column in columns] for row in table.rows]
    headings = [escape(_heading(column)) for column in columns]
    return tabulate(cells, headings, "github", disable_numparse=True) + "\n"


def to_latex(table: Table) -> str:
    """A `tabular` with the rules of booktabs.

    Each section has a heading, and the notes stand below the table.
    """
    parts = _titled_sections(table)
    printed = _printed(table, [row for _, rows in parts for row in rows])
    grid = [_latex_cells(row, printed.alignments) for row in (printed.headings, *printed.rows)]
    if table.is_narrow:
        # The names take the width that the figures leave of a column. A letter is about half an em.
        ems = 12 if len(table.figures) == 1 else 6
        for cells, texts in zip(grid[1:], printed.rows, strict=True):
            if len(texts[0]) > 2 * ems:
                cells[0] = rf"\parbox[t]{{{ems}em}}{{\raggedright {cells[0]}\strut}}"
        notes = [line for note in printed.notes for line in textwrap.wrap(note, _NARROW_CHARACTERS)]
        printed = printed._replace(notes=notes)
    lines = tabulate(
        grid,
        tablefmt=simple_separated_format(" & "),
        colalign=printed.alignments,
        disable_numparse=True,
    )
    return _render(
        "table.tex",
        is_narrow=table.is_narrow,
        printed=printed,
        sections=parts,
        lines=iter(lines.split("\n")),
    )


def _latex_cells(texts: Sequence[str], alignments: Sequence[str]) -> list[str]:
    cells = []
    for text, alignment in zip(texts, alignments, strict=True):
        if alignment == "right":  # It is a number, so a hyphen in front is a minus sign.
            text = re.sub(r"(?<!\w)-", "−", text)
        cells.append(latex_escape(text))
    return cells


def latex_document(tables: Sequence[Table], captions: Mapping[str, str]) -> str:
    """A document that includes each table that has rows, and each plot.

    `captions` are by the plots' names.
    """
    return _render("report.tex", tables=tables, captions=captions)


def latex_escape(text: str) -> str:
    """LaTeX that prints `text`.

    It compiles for any text, which tabulate's own escaping does not ensure.
    """
    characters = unicodedata.normalize("NFC", text)
    pieces = []
    for character, following in itertools.pairwise(f"{characters} "):
        pieces.append(_latex_character(character))
        if character == following and character in "-',":
            pieces.append("{}")  # LaTeX would join the two into a ligature.
    return "".join(pieces)


def page(name: str, chapters: Sequence[Any], cites_paper: bool) -> str:
    """The HTML page.

    It has no script and loads nothing, so it can be mailed or printed as it is.
    """
    return _render(
        "page.html",
        name=name,
        chapters=chapters,
        cites_paper=cites_paper,
        sections=_titled_sections,
        printed=_printed,
    )


def _render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=jinja2.select_autoescape(["html"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "latex": latex_escape,
        "base64": lambda content: base64.b64encode(content).decode(),
    }
    environment.globals |= {"zip": zip, "next": next}
    return environment.get_template(template).render(values)


def _heading(column: str) -> str:
    return _HEADINGS.get(column, column.replace("_percent", ", %").replace("_", " "))


def _text(row: Json, column: str) -> str:
    """A cell as one line of text.

    A control character is written as its code, and a missing value as nothing.
    """
    value = row.get(column)
    if isinstance(value, Stat):
        digits = decimals(column, value.mean)
        sign = "+" if column == "difference" else ""
        mean = f"{value.mean:{sign}.{digits}f}"
        return mean if value.deviation is None else f"{mean} ± {value.deviation:.{digits}f}"
    if isinstance(value, float):
        return f"{value:g}"
    if isinstance(value, int) and column in SIZES:
        return f"{value:,}"
    line = "" if value is None else " ".join(str(value).split())
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], line)


def _csv_fields(table: Table, row: Json, column: str) -> Sequence[object]:
    value = row.get(column)
    if column in table.figures:
        return value or (None, None)  # A `Stat` is the mean and the deviation.
    if isinstance(value, str):
        return [spreadsheet_text(_text(row, column))]
    return [value.mean if isinstance(value, Stat) else value]


def _titled_sections(table: Table) -> list[tuple[str, list[Json]]]:
    """The title and the rows of each section."""
    titled = []
    for rows in sections(table.rows, table.sections).values():
        words = [_text(rows[0], column) for column in table.sections]
        titled.append((", ".join(filter(None, words)), rows))
    return titled


def _printed(table: Table, rows: Sequence[Json]) -> Printed:
    columns = list(table.columns)
    if rows:
        columns = [column for column in columns if any(_text(row, column) for row in rows)]
    all_notes = [_text(row, "note") for row in rows]
    notes = list(dict.fromkeys(note for note in all_notes if note))

    def cell(row: Json, column: str) -> str:
        text = _text(row, column)
        if column != "note" or not text:
            return text
        mark = f"[{notes.index(text) + 1}]"
        return f"not comparable {mark}" if "not comparable" in text else mark

    headings = [_heading(column) for column in columns]
    alignments = [_alignment(rows, column) for column in columns]
    cells = [[cell(row, column) for column in columns] for row in rows]
    if not table.is_narrow:
        notes = [f"[{number}] {note}" for number, note in enumerate(notes, 1)]
    return Printed(headings, alignments, cells, notes)


def _alignment(rows: Sequence[Json], column: str) -> str:
    has_numbers = any(isinstance(row.get(column), Stat | int | float) for row in rows)
    return "right" if has_numbers or column == "interval" else "left"


def _latex_character(character: str) -> str:
    if character in _LATEX_SYMBOLS:
        return _LATEX_SYMBOLS[character]
    if character.isascii() and character.isprintable():
        return character
    base, *marks = list(unicodedata.normalize("NFD", character))
    if base.isascii() and base.isalpha() and len(marks) == 1 and marks[0] in _LATEX_ACCENTS:
        return f"\\{_LATEX_ACCENTS[marks[0]]}{{{base}}}"
    code_point = f"{{[}}U+{ord(character):04X}{{]}}"
    if not character.isprintable():
        return code_point
    # pdfLaTeX stops at a character that it has no font for. XeLaTeX and LuaLaTeX take any
    # character.
    return rf"\ifdefined\Umathcode {character}\else{code_point}\fi{{}}"
