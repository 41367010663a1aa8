"""Looks at the tables under `data.path` that `data.labels` does not name.

A table that seems to give other labels or splits must not be ignored silently.
"""

import contextlib
import os
import re
import shlex
import zipfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from sr_jax.data.custom import columns, table_files
from sr_jax.data.custom.columns import Column
from sr_jax.data.custom.decoding import File
from sr_jax.data.custom.file_names import FileFinder
from sr_jax.data.custom.folder_tree import Folder
from sr_jax.data.custom.options import Options
from sr_jax.data.custom.split_names import ROLES, split_name
from sr_jax.data.custom.survey import Survey, listed
from sr_jax.errors import UserError

HUB_TABLES = ("metadata.csv", "metadata.jsonl", "metadata.parquet", "_classes.csv")
"""The tables that Hugging Face and Roboflow put beside their images."""
_READ = (".txt", ".lst", ".csv", ".tsv", ".jsonl", ".parquet")
_NOT_READ = (".json", ".xlsx")
_MOST_BYTES_SEARCHED = 1 << 24


class _Rows(NamedTuple):
    """The images that a table names, and its other columns, for those rows only."""

    paths: list[Path]
    others: list[Column]


def hub_tables(top: Folder, options: Options, survey: Survey) -> list[Path]:
    """The tables from Hugging Face or Roboflow, if they say more than the folders do."""
    tables = [file for file in top.all_others() if file.name in HUB_TABLES]
    if not tables:
        return []
    finder = FileFinder(top.all_images(), survey)
    for table in tables:
        rows = _rows(table, finder)
        if rows and (_names_a_column(options, rows) or _says_more_than_folders(rows)):
            return tables
    return []


def _names_a_column(options: Options, rows: _Rows) -> bool:
    """Whether the user has asked for a column of the table."""
    if options.file_column or options.label_column:
        return True
    return bool(options.groups and columns.matching(rows.others, options.groups))


def _says_more_than_folders(rows: _Rows) -> bool:
    """Whether the images all lie in one folder, or have labels that their folders do not follow."""
    if all(path.parent == rows.paths[0].parent for path in rows.paths):
        return True
    folders = [path.parent.name for path in rows.paths]
    for column in rows.others:
        if columns.key(column.header) in columns.LABEL and not _agree(column.texts, folders):
            return True
    return False


def refuse_other_labels(
    top: Folder, files: Sequence[File], refused: Collection[Path], survey: Survey
) -> None:
    """Refuses a table that names images of several classes, and may give them other ones."""
    class_of = {file.path: file.label for file in files}
    candidates = [file for file in _tables_in(top, (*_READ, *_NOT_READ)) if file not in refused]
    if not candidates:
        return
    finder = FileFinder(list(class_of), survey)
    for table in candidates:
        name = shlex.quote(survey.name(table))
        if_folders = f"If the folders are the classes, set data.exclude={name}."
        if table.suffix.lower() in _NOT_READ:
            words = _words_in(table)
            named = [file for file in files if file.path.name in words]
            if 2 * len(named) >= len(files):
                survey.problem(
                    f"{table} names the images, and may have their labels. To use it, save it as "
                    f"CSV, and give that as data.labels. {if_folders}"
                )
            continue

        rivals = _rival_labels(table, finder, class_of)
        if rivals:
            survey.problem(
                f"{table} names the images, and its column(s) {listed(rivals)} could be their "
                f"labels, which the folders do not follow. To use those, set data.labels={name}. "
                f"{if_folders}"
            )


def _rival_labels(table: Path, finder: FileFinder, class_of: dict[Path, str]) -> list[Column]:
    """A table's columns that could be labels, unless any column agrees with the class folders."""
    rows = _rows(table, finder)
    if not rows:
        return []
    classes = [class_of[path] for path in rows.paths]
    if len(set(classes)) < 2 or any(_agree(column.texts, classes) for column in rows.others):
        return []
    return [column for column in rows.others if columns.could_be_labels(column)]


def refuse_lists_of_splits(
    top: Folder, used: Collection[Path], splits: Collection[str], survey: Survey
) -> list[Path]:
    """Refuses the files that seem to give a split other than `splits`, and returns them."""
    stems = {file.stem for file in top.all_images()}
    suffixes = (".txt", ".lst", ".csv", ".tsv", ".json", ".jsonl")
    unused = [file for file in _tables_in(top, suffixes) if file not in used]
    refused = [file for file in unused if _gives_a_split(file, stems, splits)]
    if refused:
        survey.problem(
            f"{survey.names(refused)} in {top.path} may say which images are held out, and would "
            "not be followed. To follow lists of files, give them all, as in "
            "data.labels=train.txt,test.txt. To split at random, leave them out with "
            "data.exclude."
        )
    return refused


def _gives_a_split(file: Path, stems: set[str], splits: Collection[str]) -> bool:
    """Whether a file seems to give a split other than `splits`, by its name and its words."""
    role = split_name(file.stem).role
    is_named_split = "split" in file.stem.lower()
    if role in splits:
        return False
    if file.suffix.lower() == ".txt" and not (role or is_named_split):
        return False
    if is_named_split and len(splits) == 1:
        return True
    words = _words_in(file)
    named_images = stems & (words | {os.path.splitext(word)[0] for word in words})
    other_roles = {ROLES.get(word.lower(), "train") for word in words}.difference(splits)
    return bool(role or other_roles) and len(named_images) >= min(20, len(stems) / 20)


def _tables_in(top: Folder, suffixes: Collection[str]) -> Iterator[Path]:
    stems = {file.stem for file in top.all_images()}
    for file in top.all_others():
        # cat7.txt only describes cat7.png.
        if file.suffix.lower() in suffixes and file.stem not in stems:
            yield file


def _words_in(file: Path) -> set[str]:
    """The cells and the words at the start of a text file or a spreadsheet, whatever its layout."""
    content = b""
    with contextlib.suppress(OSError, KeyError, zipfile.BadZipFile), _open_text(file) as stream:
        content = stream.read(_MOST_BYTES_SEARCHED)
    pieces = re.split(r'[\n,;\t|"/\\<>]', content.decode(errors="replace"))
    cells = {piece.strip() for piece in pieces}
    words = {word for cell in cells for word in cell.split()}
    return cells | words


def _open_text(file: Path) -> IO[bytes]:
    """Opens a text file, or the part of a spreadsheet that has its text."""
    if file.suffix.lower() == ".xlsx":
        return zipfile.Path(file, "xl/sharedStrings.xml").open("rb")
    return file.open("rb")


def _rows(table: Path, finder: FileFinder) -> _Rows | None:
    """The rows that each name one image. None if the file is not a table of these images."""
    find = finder.beside(table)
    silent_survey = Survey(table)  # It is never entered, so it reports nothing.
    try:
        _, every_column = table_files.read(table, find, silent_survey)
        names = columns.file_column(table, every_column, find, strict=False)
    except UserError:
        return None
    matches = [find(name) for name in names.cells]
    rows = [row for row, paths in enumerate(matches) if len(paths) == 1]
    if 2 * len(rows) <= len(matches):
        return None
    others = [column.take(rows) for column in every_column if column is not names]
    return _Rows([matches[row][0] for row in rows], others)


def _agree(first: Sequence[str], second: Sequence[str]) -> bool:
    """Whether two columns divide their rows in the same way, under whatever names."""
    pairs = set(zip(first, second, strict=True))
    return len(pairs) == len(set(first)) == len(set(second))
