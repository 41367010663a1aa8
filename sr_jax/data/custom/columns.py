"""Chooses the columns of a CSV or Parquet table by their headers.

If the headers do not settle it, the user must.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sr_jax.data import images
from sr_jax.data.custom.inventory import Inventory, listed
from sr_jax.data.custom.listing import Options, Where, groups_in_paths, split_name
from sr_jax.errors import UserError

LABEL = (
    "label",
    "labels",
    "class",
    "category",
    "target",
    "y",
    "classname",
    "labelname",
    "classid",
    "labelid",
)
_FILE = re.compile(r"(image|img|photo|picture|file)(file)?(name|path|id)?|path|fname")
_ID = ("id", "name")
_INDEX = ("", "unnamed0", "index", "idx")
SPLIT = ("split", "splits", "set", "subset", "partition", "usage")
_FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
ROWS_TO_JUDGE_BY = 1000


@dataclasses.dataclass(eq=False)
class Column:
    """A table's column.

    `number` counts from 1, and `names` are what Parquet's metadata calls the values 0, 1, ...
    """

    header: str
    number: int
    cells: list[Any]
    names: tuple[str, ...] = ()

    def __str__(self) -> str:
        return self.header or f"column {self.number}"

    @functools.cached_property
    def texts(self) -> list[str]:
        """The cells as text."""
        names: dict[Any, str] = {None: "", **dict(enumerate(self.names))}
        return [names[cell] if cell in names else whole_number(str(cell)) for cell in self.cells]

    @property
    def is_flags(self) -> bool:
        return all(cell.lower() in _FLAGS for cell in set(self.texts))


class Meanings(NamedTuple):
    """A table's column of labels, and each row's role and group, or "".

    `used` says what each used column holds.
    """

    labels: Column
    roles: list[str]
    groups: list[str]
    used: dict[Column, str]


def key(header: str) -> str:
    """A header's letters and digits, in lower case."""
    return re.sub(r"[\W_]", "", header.lower())


def whole_number(cell: str) -> str:
    """A whole number as `3`, even if it was saved as `3.0`, `3,0` or `3.0e+00`.

    Any other cell is unchanged.
    """
    is_float = re.fullmatch(r"-?\d+([.,]0+|(\.\d+)?[eE]\+0\d)", cell)
    return (
        str(int(number))
        if is_float and (number := float(cell.replace(",", "."))).is_integer()
        else cell
    )


def has_image_suffix(cell: str) -> bool:
    return f".{cell.rpartition('.')[2].lower()}" in images.SUFFIXES and "." in cell


def named(table: Path, columns: Sequence[Column], field: str, name: str) -> Column:
    """The column that the user named in a field, by its header or else by its number."""
    if len(found := matching(columns, name)) != 1:
        raise UserError(
            f"data.{field}={name} must name one column of {table}. It can be: {listed(columns)}."
        )
    return found[0]


def matching(columns: Sequence[Column], name: str) -> list[Column]:
    """The columns that have this header, or else this number."""
    return (
        [column for column in columns if column.header == name]
        or [column for column in columns if column.header.casefold() == name.casefold()]
        or [column for column in columns if str(column.number) == name]
    )


def file_column(
    table: Path, columns: list[Column], find: Callable[[str], list[Path]], strict: bool
) -> Column:
    """The column of file names. `find` gives the images that a cell could name.

    Row numbers and ids can match files such as `7.png` by chance, so a column of numbers needs a
    header that says what it is, unless the table has no other column that could be the files.
    """
    cells = {column: column.cells[:ROWS_TO_JUDGE_BY] for column in columns}
    found = {column: [find(cell) for cell in some] for column, some in cells.items()}
    counts = {column: len({files[0] for files in some if files}) for column, some in found.items()}

    def has_names(column: Column) -> bool:
        pairs = zip(cells[column], found[column], strict=True)
        is_name = (
            has_image_suffix(cell) or (files and not whole_number(cell).isdigit())
            for cell, files in pairs
        )
        return sum(map(bool, is_name)) > len(cells[column]) / 2

    unknown = [column for column in columns if key(column.header) not in (*LABEL, *SPLIT)]
    unknown = [column for column in unknown if key(column.header) not in _INDEX] or unknown
    has_label = any(key(column.header) in LABEL for column in columns)
    candidates = (
        [column for column in columns if _FILE.fullmatch(key(column.header))]
        or [column for column in columns if has_names(column)]
        or [column for column in columns if key(column.header) in _ID]
        or (unknown if len(unknown) + has_label <= 2 else [])
    )
    fullest = max(columns, key=counts.__getitem__)
    best = max(candidates, key=counts.__getitem__, default=None)
    rivals = [
        c for c in candidates if best and counts[c] == counts[best] and found[c] != found[best]
    ]
    if not strict:  # The run exists already, so its fingerprints show whether these are its images.
        return best if best and counts[best] == counts[fullest] else fullest
    if best and counts[best] and not rivals:
        return best
    cause = "The headers do not say which column has the file names"
    if best and not counts[best]:
        cause = (
            f"The column {best} should have the file names, "
            f"but its {best.cells[0]!r} is no image in data.path"
        )
    raise UserError(
        f"{table} cannot be read. {cause}. Set data.file_column to one of: {listed(columns)}."
    )


def meanings(
    table: Path,
    columns: list[Column],
    paths: Sequence[str],
    role: str,
    where: Where,
    options: Options,
    inventory: Inventory,
    follow_splits: bool = True,
) -> Meanings:
    """Finds the labels, splits and groups among the columns other than that of the images.

    Args:
      table, where: what messages call the table and its rows.
      columns: the columns to choose from.
      paths: each image's path, in which `data.groups` is looked for if it names no column.
      role: that of the table's own name, if the data has several tables.
      options, inventory: of the reading.
      follow_splits: whether a column may give the splits.
    """
    group = next(iter(matching(columns, options.groups)), None) if options.groups else None
    groups = [""] * len(paths)
    if options.groups:
        groups = group.texts if group else groups_in_paths(options.groups, paths, columns)
    label = (
        named(table, columns, "label_column", options.label_column)
        if options.label_column
        else None
    )
    label = label or _headed_as_labels(table, columns, inventory.strict)
    rest = [c for c in columns if c not in (label, group) and any(c.texts) and not _is_row_id(c)]
    splits = [column for column in rest if _is_splits(column)]
    if label is None:
        label = _unheaded_labels(table, rest, splits, inventory.strict)
        splits = [
            column for column in splits if column.header not in label.cells or not column.is_flags
        ]
    splits = [
        column for column in splits if follow_splits and not inventory.excludes(column.header)
    ]
    readings = {
        tuple(some): column for column in splits if (some := _roles(column, role, where, inventory))
    }
    if len(readings) > 1:
        raise UserError(
            f"Several columns of {table} could be the splits: {listed(splits)}. Keep one, and "
            "data.exclude the rest."
        )
    roles, split = next(iter(readings.items()), ([role] * len(paths), None))
    used = {
        column: what
        for column, what in ((label, "labels"), (split, "splits"), (group, "groups"))
        if column
    }
    return Meanings(label, list(roles), groups, used)


def _headed_as_labels(table: Path, columns: list[Column], strict: bool) -> Column | None:
    keys = {column: key(column.header) for column in columns}
    # X and Y are coordinates.
    words = [word for word in LABEL if word != "y" or "x" not in keys.values()]
    found = (
        [column for column in columns if keys[column] == "label"]
        or [column for column in columns if keys[column] == "labels"]
        or [column for column in columns if column.names and keys[column] not in SPLIT]
        or [column for word in words for column in columns if keys[column] == word]
    )
    # A class's name and its number are the same labels.
    combinations = len(set(zip(*(column.texts for column in found), strict=True)))
    if strict and any(len(set(column.texts)) != combinations for column in found):
        raise _unclear_labels(table, found)
    return found[0] if found else None


def _unheaded_labels(table: Path, rest: list[Column], splits: list[Column], strict: bool) -> Column:
    """The labels of a table with no header such as `label`: its only other column, or one column
    for each class.
    """
    others = [column for column in rest if column not in splits]
    if len(others) > 1 and all(column.header and column.is_flags for column in others):
        # A column `train` may be one more class, or the splits.
        one_hot = _one_hot([column for column in rest if column.is_flags])
        return one_hot if not any("|" in cell for cell in one_hot.cells) else _one_hot(others)
    if not strict:  # As in `file_column`.
        others = [
            column for column in others if len(set(column.texts)) < len(column.texts)
        ] or others
    if len(others) != 1:
        raise _unclear_labels(table, others)
    return others[0]


def _one_hot(columns: list[Column]) -> Column:
    rows = zip(*(column.texts for column in columns), strict=True)
    cells = [
        "|".join(c.header for c, cell in zip(columns, row, strict=True) if _FLAGS[cell.lower()])
        for row in rows
    ]
    return Column(listed(columns), 0, cells)


def _unclear_labels(table: Path, candidates: list[Column]) -> UserError:
    if not candidates:
        return UserError(
            f"{table} has no labels. Add a column `label`, or name one in data.label_column."
        )
    return UserError(
        f"Several columns of {table} could be the labels: {listed(candidates)}. "
        "Name one in data.label_column, or head it `label`."
    )


def _is_row_id(column: Column) -> bool:
    """Whether a column is headed as an index, an id or a file name, and has another value in every
    row.
    """
    name = key(column.header)
    return (
        bool(name in (*_INDEX, *_ID) or _FILE.fullmatch(name))
        and len(set(column.texts)) == len(column.texts) > 2
    )


def _is_splits(column: Column) -> bool:
    """Whether a column is headed as the splits or as flags such as `is_test`, or has the names of
    several splits.
    """
    if key(column.header) in SPLIT or (split_name(column.header).role and column.is_flags):
        return True
    names = [split_name(cell) for cell in set(column.texts) - {""}]
    plain = [name for name in names if name.is_plain]
    return len({name.role for name in (names if all(name.role for name in names) else plain)}) > 1


def _roles(column: Column, of_table: str, where: Where, inventory: Inventory) -> list[str] | None:
    """Each row's role, by a column of splits. None if the column cannot be followed."""
    held_out = "" if of_table == "train" else of_table
    if (flagged := split_name(column.header).role) and column.is_flags:
        otherwise = held_out or ("test" if flagged == "train" else "train")
        roles = [flagged if _FLAGS[cell.lower()] else otherwise for cell in column.texts]
    else:
        roles = [split_name(cell).role for cell in column.texts]
    if not any(roles) and len(set(column.texts)) == 1:
        return None  # One value, such as `all`, divides nothing.
    remedy = f"Fix that, or leave the column out with data.exclude={column.header}."
    if unknown := {column.texts[row]: row for row in reversed(range(len(roles))) if not roles[row]}:
        shown = listed(f"{cell!r} on {where(row)}" for cell, row in reversed(unknown.items()))
        inventory.problem(
            f"A split must be train, val or test, and the column {column} has {shown}. {remedy}"
        )
        return None
    if of_table and ("train" in roles) != (of_table == "train"):
        row = roles.index("train") if held_out else 0
        inventory.problem(
            f"The column {column} puts {where(row)} in the {roles[row]} set, but the file is "
            f"named as the {of_table} set. {remedy}"
        )
    return roles
