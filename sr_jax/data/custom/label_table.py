"""Images whose labels are in a CSV, `data.labels`.

Every row must name one image, and every image must have a row.
"""

import collections
import csv
import functools
import io
import itertools
import json
import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from sr_jax.data import files
from sr_jax.data.custom import columns, pictures
from sr_jax.data.custom.columns import Column, has_image_suffix, whole_number
from sr_jax.data.custom.inventory import Folder, Inventory, listed, text
from sr_jax.data.custom.listing import Listing, Options, checked_labels, split_name, splits_of_rows
from sr_jax.errors import UserError
from sr_jax.runtime import console

_ONE_COLUMN = "\x1f"
"""A separator that no table has. With it, a list of file names is read as a table of one column."""
_SEPARATORS = ",;\t| " + _ONE_COLUMN
Find = Callable[[str], list[Path]]


class _Row(NamedTuple):
    """What a table says of one image. `found` has the files that its name could mean."""

    where: str
    name: str
    found: list[Path]
    label: str
    role: str
    group: str


class _Line(NamedTuple):
    number: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def tables(given: str, root: Path) -> list[Path]:
    """The files that `data.labels` names. A relative name is also looked for in `root`."""

    def find(name: str) -> Path | None:
        return next(
            (path for path in (Path(name).expanduser(), root / name) if path.is_file()), None
        )

    found = [find(given)] if find(given) else [find(name.strip()) for name in given.split(",")]
    if None in found:
        raise UserError(f"data.labels={given}: there is no such file, here or in {root}.")
    return [table for table in found if table]


def listing(top: Folder, tables: list[Path], options: Options, inventory: Inventory) -> Listing:
    """The images under `top`, with the labels in `tables`.

    Splits come from a column, a table's name or the folders.
    """
    present = top.all_images()
    find, find_excluded = (
        _finder(present, inventory),
        _finder(_files_in(inventory.excluded), inventory),
    )
    rows = []
    for table in tables:
        role = split_name(table.stem).role if len(tables) > 1 else ""
        rows += _rows(table, role, find, find_excluded, options, inventory)
    matched = _matched(rows, inventory)
    if unlisted := [file for file in present if file not in matched]:
        inventory.problem(
            f"{len(unlisted):,} image(s) in {top.path} have no row in {listed(tables)}: "
            f"{inventory.names(unlisted)}. Add their rows, or leave them out with data.exclude."
        )
    paths, rows = list(matched), list(matched.values())
    labels = checked_labels([row.label for row in rows], lambda index: rows[index].where, inventory)
    roles = [
        row.role or _role_of_folders(file, row.label, inventory) for file, row in matched.items()
    ]
    splits = splits_of_rows(roles, lambda index: inventory.name(paths[index]), inventory)
    found = map(pictures.File, paths, labels, splits, (row.group for row in rows))
    return pictures.of_files(dict.fromkeys(splits, listed(tables)), found, options, inventory)


def _files_in(entries: Iterable[Path]) -> list[Path]:
    below = (
        Path(folder, name)
        for entry in entries
        for folder, _, names in os.walk(entry)
        for name in names
    )
    return [*(entry for entry in entries if not entry.is_dir()), *below]


def _finder(paths: list[Path], inventory: Inventory) -> Find:
    """A function that finds files by the end of their path, with or without the suffix.

    If nothing fits exactly, the letter case may differ, and `7` or `7.0` finds `007.png`.
    """
    whole = {inventory.name(file): file for file in paths}
    exact, loose = collections.defaultdict(list), collections.defaultdict(list)

    def loosened(name: str) -> str:
        return (
            (number.lstrip("0") or "0")
            if (number := whole_number(name)).isdigit()
            else name.casefold()
        )

    for name, file in whole.items():
        for parts in (name.split("/"), os.path.splitext(name)[0].split("/")):
            for ending in ("/".join(parts[start:]) for start in range(len(parts))):
                exact[ending].append(file)
                loose[loosened(ending)].append(file)

    def find(name: str) -> list[Path]:
        parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]
        if (name := "/".join(parts)) in whole:
            return [whole[name]]
        # A table's paths may start further up, or on another machine.
        tails = (whole.get("/".join(parts[start:])) for start in range(1, len(parts)))
        return exact.get(name) or loose.get(loosened(name)) or [file for file in tails if file][:1]

    return find


def _rows(
    table: Path, role: str, find: Find, find_excluded: Find, options: Options, inventory: Inventory
) -> list[_Row]:
    """A table's rows, without those of excluded images."""

    def find_any(name: str) -> list[Path]:
        return find(name) or find_excluded(name)

    numbers, every = _parsed(table, find_any, inventory)
    if options.file_column:
        file = columns.named(table, every, "file_column", options.file_column)
    else:
        file = columns.file_column(table, every, find_any, inventory.strict)
    found = [find(name) for name in file.cells]
    kept = [row for row, name in enumerate(file.cells) if found[row] or not find_excluded(name)]
    if not kept:
        return []
    others = [
        Column(c.header, c.number, [c.cells[row] for row in kept]) for c in every if c is not file
    ]
    if len(every) == 1:  # A list of file names has no labels, so each image's folder is its class.
        homes = [found[row][0].parent if found[row] else None for row in kept]
        if len({home.parent for home in homes if home}) > 1 or not (
            options.run or len(set(homes)) > 1
        ):
            raise UserError(
                f"{table} has no labels, and its images are not in class folders that lie side by "
                "side."
            )
        others = [Column("the folders", 2, [text(home.name) if home else "" for home in homes])]
    where = [f"line {numbers[row]} of {table.name}" for row in kept]
    paths = [inventory.name(found[row][0]) if found[row] and options.groups else "" for row in kept]
    label, roles, groups, used = columns.meanings(
        table, others, paths, role, where.__getitem__, options, inventory
    )
    holds = "".join(f", the {what} in `{column}`" for column, what in used.items())
    console.say(f"{table.name} has the files in `{file}`{holds}.")
    return list(
        map(
            _Row,
            where,
            (file.cells[i] for i in kept),
            (found[i] for i in kept),
            label.texts,
            roles,
            groups,
        )
    )


def _matched(rows: list[_Row], inventory: Inventory) -> dict[Path, _Row]:
    """Each image's row."""
    matched: dict[Path, _Row] = {}
    faults = collections.defaultdict(list)
    for row in rows:
        found = row.found
        if len(found) > 1 and row.role:
            found = [
                file
                for file in found[:10]
                if _role_of_folders(file, row.label, inventory) == row.role
            ] or found
        if not found:
            faults["name no image in data.path"].append(f"{row.where} ({row.name or 'no name'})")
        elif len(found) > 1:
            fault = "could name several files, so they need their folders (or data.exclude)"
            faults[fault].append(f"{row.where} ({inventory.names(found[:3])})")
        elif (first := matched.setdefault(found[0], row)) is not row:
            if (first.label, first.role, first.group) == (row.label, row.role, row.group):
                inventory.leave_out(row.where, "the same as an earlier row")
            else:
                faults["give one image two labels, splits or groups"].append(
                    f"{first.where} and {row.where} ({row.name})"
                )
    if faults:
        lines = [f"{len(some):,} row(s) {fault}: {listed(some)}." for fault, some in faults.items()]
        advice = (
            "Fix or remove those rows. If another column has the file names, set data.file_column."
        )
        raise UserError("\n".join([*lines, advice]))
    if not matched:
        raise UserError("data.exclude leaves none of the images that data.labels names.")
    return matched


def _role_of_folders(file: Path, label: str, inventory: Inventory) -> str:
    folders = [name for name in inventory.name(file).split("/")[:-1] if name != label]
    return next((role for name in folders if (role := split_name(name).role)), "")


def _parsed(table: Path, find: Find, inventory: Inventory) -> tuple[list[int], list[Column]]:
    """The line number of each row, and the columns.

    Titles, comments, empty lines and repeated headers are skipped.
    """
    content = _content(table)
    separator, column, has_suffixes = _layout(table, content, find)
    try:
        lines = list(_lines(content, separator))
    except csv.Error as error:
        raise UserError(
            f"{table} cannot be read as a CSV: {error}. Is a quotation mark not closed?"
        ) from error

    def names_a_file(line: _Line) -> bool:
        # pandas may write the header `0`, which is then not the file `0.png`.
        cell = line.cell(column)
        return has_image_suffix(cell) or bool(find(cell) and not (has_suffixes and cell.isdigit()))

    above = list(itertools.takewhile(lambda line: not names_a_file(line), lines))
    headers = [line for line in above if len(line.cells) > 1]
    named = [
        line for line in headers if any(columns.key(cell) in columns.LABEL for cell in line.cells)
    ]
    header = (named or headers or [_Line(0, [])])[-1]
    if skipped := [line.number for line in above if line is not header]:
        inventory.leave_out(f"line(s) {listed(skipped)} of {table.name}", "above the table")
    lines = [line for line in lines[len(above) :] if line.cells != header.cells]
    if comments := {
        line.number
        for line in lines
        if line.cells[0].startswith("#") and not find(line.cell(column))
    }:
        inventory.leave_out(f"line(s) {listed(sorted(comments))} of {table.name}", "comments")
        lines = [line for line in lines if line.number not in comments]
    width = (
        len(header.cells)
        or collections.Counter(len(line.cells) for line in lines).most_common(1)[0][0]
    )
    if wide := [line.number for line in lines if len(line.cells) > width]:
        raise UserError(
            f"Line(s) {listed(wide)} of {table} have more than the table's {width} cells. "
            f"Put quotation marks around a name or label that has {separator!r} in it."
        )
    found = [
        Column(header.cell(index), index + 1, [line.cell(index) for line in lines])
        for index in range(width)
    ]
    return [line.number for line in lines], [
        column for column in found if column.header or any(column.cells)
    ]


def _content(table: Path) -> str:
    with files.parsing(table):
        data = table.read_bytes()
    is_csv = table.suffix.lower() in (".csv", ".tsv")
    if what := files.format_by_content(data[:512]) or (
        not is_csv and files.format_by_name(table.name)
    ):
        raise UserError(f"data.labels={table} is {what}.")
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


def _lines(content: str, separator: str, strict: bool = True) -> Iterator[_Line]:
    """The lines that are not empty, without the padding around their cells."""
    reader = csv.reader(
        io.StringIO(content, newline=""), delimiter=separator, skipinitialspace=True
    )
    start = 1
    for row in reader:
        cells = [cell.strip().strip("\ufeff\u200b\x1a") for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if strict and any(cell.count("\n") > 20 for cell in cells):
            raise csv.Error(f"a cell on line {start} runs on to line {reader.line_num}")
        if cells:
            yield _Line(start, cells)
        start = reader.line_num + 1


def _layout(table: Path, content: str, find: Find) -> tuple[str, int, bool]:
    """The separator under which a column names the most images, that column, and whether its names
    have suffixes.
    """
    first_lines = itertools.islice(io.StringIO(content, newline=""), columns.ROWS_TO_JUDGE_BY)
    start, find = "".join(first_lines)[: csv.field_size_limit()], functools.cache(find)
    names = collections.defaultdict(set)
    for separator in _SEPARATORS:
        for line in _lines(start, separator, strict=False):
            for column, cell in enumerate(
                line.cells if len(line.cells) > 1 or separator == _ONE_COLUMN else ()
            ):
                if find(cell):
                    names[separator, column].add(cell)
    if not names:
        raise UserError(
            f"No line of {table} has both a label and the name of an image in data.path. It "
            f"starts with {listed(repr(line[:80]) for line in start.strip().splitlines()[:2])}. "
            "The names must be the files' own, and the separator a comma, semicolon, tab, | or "
            "space."
        )
    separator, column = max(
        names, key=lambda place: (len(names[place]), sum(map(has_image_suffix, names[place])))
    )
    return separator, column, any(map(has_image_suffix, names[separator, column]))
