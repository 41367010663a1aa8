"""Reads a table of file names and labels as people and programs save it.

It may be a CSV of any dialect, JSON Lines, or Parquet.
"""

import collections
import csv
import functools
import io
import itertools
import json
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from sr_jax.data import files
from sr_jax.data.custom import columns
from sr_jax.data.custom.columns import Column, has_image_suffix
from sr_jax.data.custom.file_names import Find
from sr_jax.data.custom.survey import Survey, listed
from sr_jax.errors import UserError

_ONE_COLUMN = "\x1f"
"""A separator that no table has. With it, a list of file names is read as a table of one column."""
_SEPARATORS = ",;\t| " + _ONE_COLUMN
_INVISIBLE = "\ufeff\u200b\x1a"
_MOST_LINES_IN_A_CELL = 20


class _Line(NamedTuple):
    number: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class _Layout(NamedTuple):
    """How a CSV is laid out.

    Attributes:
      name_column: the index of the column that names the most images.
      has_suffixes: whether any of those names has a suffix.
    """

    separator: str
    name_column: int
    has_suffixes: bool


def read(table: Path, find: Find, survey: Survey) -> tuple[list[int], list[Column]]:
    """The line number of each row, and the columns.

    `find` gives the images that a cell could name.
    """
    if table.suffix.lower() == ".parquet":
        import pyarrow.parquet  # noqa: PLC0415  Only Parquet needs Arrow.

        with files.parsing(table):
            records = pyarrow.parquet.read_table(table).to_pylist()
            return _of_records(dict(enumerate(records, 1)))
    content = _content(table)
    if table.suffix.lower() in (".jsonl", ".ndjson"):
        return _of_records(_json_lines(table, content))
    return _csv(table, content, find, survey)


def _content(table: Path) -> str:
    with files.parsing(table):
        data = table.read_bytes()
    other_format = files.format_by_content(data[:512])
    if not other_format and table.suffix.lower() not in (".csv", ".tsv", ".jsonl"):
        other_format = files.format_by_name(table.name)
    if other_format:
        raise UserError(f"data.labels={table} is {other_format}.")
    if data.startswith(b"PK\3\4"):
        raise UserError(
            f"data.labels={table} is a spreadsheet or a zip file, whatever its name says. Save it "
            "as CSV."
        )
    try:
        return unicodedata.normalize("NFC", data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        line = len(data[: error.start + 1].splitlines())
        raise UserError(
            f'Line {line} of {table} is neither UTF-8 nor UTF-16. Save the file as "CSV UTF-8".'
        ) from error


def _json_lines(table: Path, content: str) -> dict[int, dict[str, Any]]:
    """Each line's object, by the line's number."""
    records = {}
    for number, line in enumerate(io.StringIO(content, newline=None), 1):
        line = line.strip().strip(_INVISIBLE)
        if not line:
            continue
        try:
            records[number] = json.loads(line)
        except ValueError as error:
            raise UserError(
                f"Line {number} of {table} is not JSON: {error}. Each line must be one object."
            ) from error
        if not isinstance(records[number], dict):
            raise UserError(
                f"Line {number} of {table} is not an object, such as "
                '{"file_name": "7.png", "label": "cat"}.'
            )
    if not records:
        raise UserError(f"{table} has no rows.")
    return records


def _of_records(records: dict[int, dict[str, Any]]) -> tuple[list[int], list[Column]]:
    headers = dict.fromkeys(header for record in records.values() for header in record)
    every_column = []
    for number, header in enumerate(headers, 1):
        cells = [_as_cell(record.get(header)) for record in records.values()]
        every_column.append(Column(header.strip(), number, cells))
    return list(records), every_column


def _as_cell(value: Any) -> str:
    """A JSON value as a CSV would have it.

    A list of several labels is refused when the labels are checked.
    """
    if isinstance(value, list):
        return "|".join(map(_as_cell, value))
    return "" if value is None else unicodedata.normalize("NFC", str(value)).strip()


def _csv(table: Path, content: str, find: Find, survey: Survey) -> tuple[list[int], list[Column]]:
    """As `read`, for a CSV. Titles, comments, empty lines and repeated headers are skipped."""
    layout = _layout(table, content, find)
    try:
        lines = list(_lines(content, layout.separator))
    except csv.Error as error:
        raise UserError(
            f"{table} cannot be read as a CSV: {error}. Is a quotation mark not closed?"
        ) from error

    above = list(itertools.takewhile(lambda line: not _names_a_file(line, layout, find), lines))
    header = _header(above)
    skipped = [line.number for line in above if line is not header]
    if skipped:
        survey.leave_out(f"line(s) {listed(skipped)} of {table.name}", "above the table")
    lines = [line for line in lines[len(above) :] if line.cells != header.cells]

    comments = {line.number for line in lines if _is_comment(line, layout, find)}
    if comments:
        survey.leave_out(f"line(s) {listed(sorted(comments))} of {table.name}", "comments")
        lines = [line for line in lines if line.number not in comments]

    line_numbers = [line.number for line in lines]
    return line_numbers, _columns(table, header, lines, layout.separator)


def _names_a_file(line: _Line, layout: _Layout, find: Find) -> bool:
    cell = line.cell(layout.name_column)
    # pandas may write the header `0`, which is then not the file `0.png`.
    is_bare_number = layout.has_suffixes and cell.isdigit()
    return has_image_suffix(cell) or (bool(find(cell)) and not is_bare_number)


def _is_comment(line: _Line, layout: _Layout, find: Find) -> bool:
    return line.cells[0].startswith("#") and not find(line.cell(layout.name_column))


def _columns(table: Path, header: _Line, lines: list[_Line], separator: str) -> list[Column]:
    """The columns that are not empty. A line with too many cells is refused."""
    if header.cells:
        width = len(header.cells)
    else:
        widths = collections.Counter(len(line.cells) for line in lines)
        width = max(widths, key=widths.__getitem__)
    too_wide = [line.number for line in lines if len(line.cells) > width]
    if too_wide:
        raise UserError(
            f"Line(s) {listed(too_wide)} of {table} have more than the table's {width} cells. "
            f"Put quotation marks around a name or label that has {separator!r} in it."
        )

    filled = []
    for index in range(width):
        cells = [line.cell(index) for line in lines]
        if header.cell(index) or any(cells):
            filled.append(Column(header.cell(index), index + 1, cells))
    return filled


def _header(above: list[_Line]) -> _Line:
    """The header among the lines above the first row, or a line with no cells if there is none.

    Of the lines with several cells, it is the last with a word such as `label`, or else the last.
    """
    candidates = [line for line in above if len(line.cells) > 1]
    for line in reversed(candidates):
        if any(columns.key(cell) in columns.LABEL for cell in line.cells):
            return line
    return candidates[-1] if candidates else _Line(0, [])


def _lines(content: str, separator: str, strict: bool = True) -> Iterator[_Line]:
    """The lines that are not empty, without the padding around their cells."""
    reader = csv.reader(
        io.StringIO(content, newline=""), delimiter=separator, skipinitialspace=True
    )
    start = 1
    for row in reader:
        cells = [cell.strip().strip(_INVISIBLE) for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if strict and any(cell.count("\n") > _MOST_LINES_IN_A_CELL for cell in cells):
            raise csv.Error(f"a cell on line {start} runs on to line {reader.line_num}")
        if cells:
            yield _Line(start, cells)
        start = reader.line_num + 1


def _layout(table: Path, content: str, find: Find) -> _Layout:
    """Tries each separator. The right one is that under which a column names the most images."""
    first_lines = itertools.islice(io.StringIO(content, newline=""), columns.ROWS_TO_JUDGE_BY)
    start = "".join(first_lines)[: csv.field_size_limit()]
    find = functools.cache(find)
    names = collections.defaultdict(set)
    for separator in _SEPARATORS:
        for line in _lines(start, separator, strict=False):
            if len(line.cells) == 1 and separator != _ONE_COLUMN:
                continue
            for column, cell in enumerate(line.cells):
                if find(cell):
                    names[separator, column].add(cell)
    if not names:
        shown = listed(repr(line[:80]) for line in start.strip().splitlines()[:2])
        raise UserError(
            f"No line of {table} has both a label and the name of an image in data.path. It "
            f"starts with {shown}. The names must be the files' own, and the separator a comma, "
            "semicolon, tab, | or space."
        )
    with_suffix = {place: sum(map(has_image_suffix, cells)) for place, cells in names.items()}
    best = max(names, key=lambda place: (len(names[place]), with_suffix[place]))
    separator, name_column = best
    return _Layout(separator, name_column, has_suffixes=with_suffix[best] > 0)
