"""Images whose labels are in a table, `data.labels`. Every row must name one image."""

import collections
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from sr_jax.data.custom import columns, labels, table_files
from sr_jax.data.custom.columns import Column
from sr_jax.data.custom.decoding import File
from sr_jax.data.custom.file_names import FileFinder, Find
from sr_jax.data.custom.folder_tree import Folder
from sr_jax.data.custom.options import Options
from sr_jax.data.custom.split_names import first_role, split_name
from sr_jax.data.custom.survey import Survey, listed, text
from sr_jax.errors import UserError
from sr_jax.runtime import console


class _Row(NamedTuple):
    """What a table says of one image. `matches` has the files that its name could mean."""

    where: str
    name: str
    matches: list[Path]
    label: str
    role: str
    group: str


def named_tables(given: str, root: Path) -> list[Path]:
    """The files that `data.labels` names. A relative name is also looked for in `root`."""

    def find(name: str) -> Path | None:
        places = (Path(name).expanduser(), root / name)
        return next((path for path in places if path.is_file()), None)

    # One file's name may have a comma in it.
    one_table = find(given)
    if one_table:
        return [one_table]
    tables = [find(name.strip()) for name in given.split(",")]
    if None in tables:
        raise UserError(f"data.labels={given}: there is no such file, here or in {root}.")
    return [table for table in tables if table]


def files_of(top: Folder, tables: list[Path], options: Options, survey: Survey) -> list[File]:
    """The images under `top` that the tables name.

    In place of its split, each has the role that a column, its table's name or its folders give it,
    or "".
    """
    present = FileFinder(top.all_images(), survey)
    excluded = FileFinder(list(_files_in(survey.excluded)), survey)
    rows = []
    for table in tables:
        role = split_name(table.stem).role if len(tables) > 1 else ""
        rows += _rows(table, role, present.beside(table), excluded.beside(table), options, survey)

    matched = _matched(rows, survey)
    wheres = [row.where for row in matched.values()]
    labels.checked([row.label for row in matched.values()], lambda row: wheres[row], survey)
    files = []
    for path, row in matched.items():
        role = row.role or _role_of_folders(path, row.label, survey)
        files.append(File(path, row.label, role, row.group))
    return files


def _files_in(entries: Iterable[Path]) -> Iterator[Path]:
    for entry in entries:
        if not entry.is_dir():
            yield entry
        for folder, _, names in os.walk(entry):
            yield from (Path(folder, name) for name in names)


def _rows(
    table: Path, role: str, find: Find, find_excluded: Find, options: Options, survey: Survey
) -> list[_Row]:
    """A table's rows, without those of excluded images."""

    def find_any(name: str) -> list[Path]:
        return find(name) or find_excluded(name)

    def is_excluded(name: str) -> bool:
        return not find(name) and bool(find_excluded(name))

    line_numbers, every_column = table_files.read(table, find_any, survey)
    if options.file_column:
        name_column = columns.named(table, every_column, "file_column", options.file_column)
    else:
        name_column = columns.file_column(table, every_column, find_any, survey.strict)

    kept = [row for row, name in enumerate(name_column.cells) if not is_excluded(name)]
    if not kept:
        return []
    names = name_column.take(kept).cells
    matches = [find(name) for name in names]
    wheres = [f"line {line_numbers[row]} of {table.name}" for row in kept]
    others = [column.take(kept) for column in every_column if column is not name_column]
    if not others:
        others = [_folders_as_labels(table, matches, options)]

    paths = [""] * len(kept)
    if options.groups:
        paths = [survey.name(files[0]) if files else "" for files in matches]
    meanings = columns.meanings(
        table, others, paths, role, lambda row: wheres[row], options, survey
    )
    uses = "".join(f", the {what} in `{column}`" for column, what in meanings.used.items())
    console.say(f"{table.name} has the files in `{name_column}`{uses}.")
    cells = zip(
        wheres, names, matches, meanings.labels.texts, meanings.roles, meanings.groups, strict=True
    )
    return [_Row(*row) for row in cells]


def _folders_as_labels(table: Path, matches: list[list[Path]], options: Options) -> Column:
    """A column with each image's folder as its class, for a list of file names without labels."""
    homes = [files[0].parent if files else None for files in matches]
    lie_side_by_side = len({home.parent for home in homes if home}) <= 1
    has_classes = bool(options.run) or len(set(homes)) > 1  # A test set may have only one class.
    if not (lie_side_by_side and has_classes):
        raise UserError(
            f"{table} has no labels, and its images are not in class folders that lie side by side."
        )
    return Column("the folders", 2, [text(home.name) if home else "" for home in homes])


def _matched(rows: list[_Row], survey: Survey) -> dict[Path, _Row]:
    """Each image's row."""
    matched: dict[Path, _Row] = {}
    faults = collections.defaultdict(list)
    for row in rows:
        paths = _files_meant(row, survey)
        if not paths:
            faults["name no image in data.path"].append(f"{row.where} ({row.name or 'no name'})")
        elif len(paths) > 1:
            fault = "could name several files, so they need their folders (or data.exclude)"
            faults[fault].append(f"{row.where} ({survey.names(paths[:3])})")
        elif paths[0] not in matched:
            matched[paths[0]] = row
        else:
            first = matched[paths[0]]
            if (first.label, first.role, first.group) == (row.label, row.role, row.group):
                survey.leave_out(row.where, "the same as an earlier row")
            else:
                fault = "give one image two labels, splits or groups"
                faults[fault].append(f"{first.where} and {row.where} ({row.name})")

    if faults:
        raise _faulty_rows(faults)
    if not matched:
        raise UserError("data.exclude leaves none of the images that data.labels names.")
    return matched


def _files_meant(row: _Row, survey: Survey) -> list[Path]:
    """The files that a row could mean. In `test.csv`, 7.png is test/7.png and not train/7.png."""
    if len(row.matches) <= 1 or not row.role:
        return row.matches
    first_few = row.matches[:10]
    in_split = [path for path in first_few if _role_of_folders(path, row.label, survey) == row.role]
    return in_split or row.matches


def _faulty_rows(faults: dict[str, list[str]]) -> UserError:
    lines = [f"{len(rows):,} row(s) {fault}: {listed(rows)}." for fault, rows in faults.items()]
    advice = "Fix or remove those rows. If another column has the file names, set data.file_column."
    return UserError("\n".join([*lines, advice]))


def _role_of_folders(path: Path, label: str, survey: Survey) -> str:
    *folders, _ = survey.name(path).split("/")
    return first_role(name for name in folders if name != label)  # A class may be called `train`.
