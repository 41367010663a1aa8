"""Chooses the columns of a table by their headers.

If the headers do not settle it, the user must.
"""

import dataclasses
import functools
import re
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sr_jax.data import picture_files
from sr_jax.data.custom import groups
from sr_jax.data.custom.found_images import Where
from sr_jax.data.custom.options import Options
from sr_jax.data.custom.split_names import split_name
from sr_jax.data.custom.survey import Survey, listed
from sr_jax.data.identity import THOUSANDS
from sr_jax.errors import UserError

# These headers are spelt as `key` returns them.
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
SPLIT = ("split", "splits", "set", "subset", "partition", "usage")
_FILE = re.compile(r"(image|img|photo|picture|file)(file)?(name|path|id)?|path|fname")
_ID = ("id", "name")
_INDEX = ("", "unnamed0", "index", "idx")

_FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_WHOLE_FLOAT = re.compile(r"-?\d+([.,]0+|(\.\d+)?[eE]\+0\d)")
ROWS_TO_JUDGE_BY = 1000


@dataclasses.dataclass(eq=False)
class Column:
    """A table's column.

    Attributes:
      number: its place in the table, counted from 1.
      names: what Parquet's metadata calls the values 0, 1 and so on.
    """

    header: str
    number: int
    cells: list[Any]
    names: tuple[str, ...] = ()

    def __str__(self) -> str:
        return self.header or f"column {self.number}"

    def take(self, rows: Sequence[int]) -> "Column":
        """The column with only these rows."""
        return dataclasses.replace(self, cells=[self.cells[row] for row in rows])

    @functools.cached_property
    def texts(self) -> list[str]:
        """The cells as text."""
        names: dict[Any, str] = {None: "", **dict(enumerate(self.names))}
        return [names[cell] if cell in names else whole_number(str(cell)) for cell in self.cells]

    @property
    def is_flags(self) -> bool:
        """Whether every cell says yes or no."""
        return all(cell.lower() in _FLAGS for cell in set(self.texts))


class Meanings(NamedTuple):
    """What a table's columns say about its rows.

    Attributes:
      labels: the column of labels.
      roles: each row's role, or "".
      groups: each row's group, or "".
      used: what each used column holds: `labels`, `splits` or `groups`.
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
    if not _WHOLE_FLOAT.fullmatch(cell):
        return cell
    number = float(cell.replace(",", "."))
    return str(int(number)) if number.is_integer() else cell


def has_image_suffix(cell: str) -> bool:
    """Whether a cell ends as the name of an image file does."""
    _, dot, suffix = cell.rpartition(".")
    return f"{dot}{suffix.lower()}" in picture_files.SUFFIXES


def could_be_labels(column: Column) -> bool:
    """Whether a column is headed as the labels, or has a few values that are repeated."""
    distinct = len(set(column.texts))
    if distinct < 2 or _is_splits(column):
        return False
    return key(column.header) in LABEL or 4 * distinct <= len(column.texts)


def named(table: Path, columns: Sequence[Column], field: str, name: str) -> Column:
    """The column that the user named in a field, by its header or else by its number."""
    candidates = matching(columns, name)
    if len(candidates) != 1:
        raise UserError(
            f"data.{field}={name} must name one column of {table}. It can be: {listed(columns)}."
        )
    return candidates[0]


def matching(columns: Sequence[Column], name: str) -> list[Column]:
    """The columns that have this header, or else have it in another case, or else this number."""
    exact = [column for column in columns if column.header == name]
    if exact:
        return exact
    in_any_case = [column for column in columns if column.header.casefold() == name.casefold()]
    if in_any_case:
        return in_any_case
    return [column for column in columns if name in (str(column.number), f"column {column.number}")]


def file_column(
    table: Path, columns: list[Column], find: Callable[[str], list[Path]], strict: bool
) -> Column:
    """The column of file names. `find` gives the images that a cell could name."""
    matches = {}
    images_named = {}
    for column in columns:
        matches[column] = [find(cell) for cell in column.cells[:ROWS_TO_JUDGE_BY]]
        images_named[column] = len({paths[0] for paths in matches[column] if paths})
    candidates = _file_candidates(columns, matches)
    best = max(candidates, key=images_named.__getitem__, default=None)

    if not strict:  # The run exists already, so its fingerprints show whether these are its images.
        fullest = max(columns, key=images_named.__getitem__)
        return best if best and images_named[best] == images_named[fullest] else fullest

    cause = "The headers do not say which column has the file names"
    if best and not images_named[best]:
        cause = (
            f"The column {best} should have the file names, but its {best.cells[0]!r} is no image "
            "in data.path"
        )
    elif best:
        as_good = [column for column in candidates if images_named[column] == images_named[best]]
        if all(matches[column] == matches[best] for column in as_good):
            return best
    raise UserError(
        f"{table} cannot be read. {cause}. Set data.file_column to one of: {listed(columns)}."
    )


def _file_candidates(
    columns: list[Column], matches: dict[Column, list[list[Path]]]
) -> list[Column]:
    """The columns that may have the file names.

    Row numbers and ids can match files such as `7.png` by chance, so a column of numbers needs a
    header that says what it is, unless the table has no other column that could be the files.
    """
    headed_as_files = [column for column in columns if _FILE.fullmatch(key(column.header))]
    if headed_as_files:
        return headed_as_files
    with_names = [column for column in columns if _has_file_names(column, matches[column])]
    if with_names:
        return with_names
    headed_as_ids = [column for column in columns if key(column.header) in _ID]
    if headed_as_ids:
        return headed_as_ids

    unknown = [column for column in columns if key(column.header) not in (*LABEL, *SPLIT)]
    without_indices = [column for column in unknown if key(column.header) not in _INDEX]
    if without_indices:
        unknown = without_indices
    has_label = any(key(column.header) in LABEL for column in columns)
    has_only_files_and_labels = len(unknown) <= (1 if has_label else 2)
    return unknown if has_only_files_and_labels else []


def _has_file_names(column: Column, matches: list[list[Path]]) -> bool:
    """Whether most of a column's first cells are file names, and not bare numbers.

    `matches` has the images that each of those cells could name.
    """
    names = 0
    for cell, paths in zip(column.cells, matches, strict=False):
        if has_image_suffix(cell) or (paths and not whole_number(cell).isdigit()):
            names += 1
    return 2 * names > len(matches)


def meanings(
    table: Path,
    columns: list[Column],
    paths: Sequence[str],
    role: str,
    where: Where,
    options: Options,
    survey: Survey,
    follows_splits: bool = True,
) -> Meanings:
    """Finds the labels, splits and groups among the columns other than that of the images.

    Args:
      table, where: what messages call the table and its rows.
      columns: the columns to choose from.
      paths: each image's path, in which `data.groups` is looked for if it names no column.
      role: that of the table's own name, if the data has several tables.
      options, survey: of the reading.
      follows_splits: whether a column may give the splits.
    """
    group_column, group_names = _groups(columns, paths, options)
    label_column, split_columns = _labels_and_splits(table, columns, group_column, options, survey)
    _refuse_unclear_numbers(label_column, where, survey)

    if follows_splits:
        split_columns = [column for column in split_columns if not survey.excludes(column.header)]
    else:
        split_columns = []
    split_column, roles = _splits(table, split_columns, role, where, survey)
    if not split_column:
        roles = [role] * len(paths)

    used = {label_column: "labels"}
    if split_column:
        used[split_column] = "splits"
    if group_column:
        used[group_column] = "groups"
    return Meanings(label_column, roles, group_names, used)


def _groups(
    columns: list[Column], paths: Sequence[str], options: Options
) -> tuple[Column | None, list[str]]:
    """The column that gives the groups, if one does, and each row's group or ""."""
    if not options.groups:
        return None, [""] * len(paths)
    candidates = matching(columns, options.groups)
    if candidates:
        return candidates[0], _as_groups(candidates[0])
    return None, groups.in_paths(options, paths, columns)


def _labels_and_splits(
    table: Path,
    columns: list[Column],
    group_column: Column | None,
    options: Options,
    survey: Survey,
) -> tuple[Column, list[Column]]:
    """The column of labels, and the columns that could give the splits."""
    label_column: Column | None
    if options.label_column:
        label_column = named(table, columns, "label_column", options.label_column)
    else:
        label_column = _headed_as_labels(table, columns, survey.strict)
    unused = [column for column in columns if column not in (label_column, group_column)]
    rest = [column for column in unused if any(column.texts) and not _is_row_id(column)]
    split_columns = [column for column in rest if _is_splits(column)]
    if label_column:
        return label_column, split_columns

    label_column = _unheaded_labels(table, rest, split_columns, survey.strict)
    # A column `train` of flags may have turned out to be one of the classes.
    flags = [column for column in split_columns if column.is_flags]
    classes = [column for column in flags if column.header in label_column.cells]
    return label_column, [column for column in split_columns if column not in classes]


def _refuse_unclear_numbers(column: Column, where: Where, survey: Survey) -> None:
    """Refuses a label such as 1.000, which may be one or a thousand.

    It is plainly one only if all labels are written with such zeros.
    """
    distinct = set(column.cells)
    shortened = {cell for cell in distinct if isinstance(cell, str) and whole_number(cell) != cell}
    unclear = sorted(filter(THOUSANDS.fullmatch, shortened))
    if unclear and shortened != distinct:
        row = column.cells.index(unclear[0])
        survey.problem(
            f"The label {unclear[0]!r} on {where(row)} could have decimals or a separator of "
            "thousands. Write whole numbers with digits only."
        )


def _as_groups(column: Column) -> list[str]:
    """A column's texts, except that beside 1.001, the cell 1.000 is a thousand and not one."""
    if not any(map(THOUSANDS.fullmatch, column.texts)):
        return column.texts
    cells = zip(map(str, column.cells), column.texts, strict=True)
    return [cell if THOUSANDS.fullmatch(cell) else text for cell, text in cells]


def _splits(
    table: Path, candidates: list[Column], role: str, where: Where, survey: Survey
) -> tuple[Column | None, list[str]]:
    """The column that gives the splits, if one does, and each row's role."""
    readings = {}
    for column in candidates:
        roles = _roles(column, role, where, survey)
        if roles:
            readings[tuple(roles)] = column
    if len(readings) > 1:
        raise UserError(
            f"Several columns of {table} could be the splits: {listed(candidates)}. Keep one, and "
            "data.exclude the rest."
        )
    if not readings:
        return None, []
    reading, column = readings.popitem()
    return column, list(reading)


def _headed_as_labels(table: Path, columns: list[Column], strict: bool) -> Column | None:
    """The column whose header says that it has the labels, if there is one."""
    candidates = _label_candidates(columns)
    if not candidates:
        return None
    # A class's name and its number are the same labels, so several columns are fine if they agree.
    rows = zip(*(column.texts for column in candidates), strict=True)
    combinations = len(set(rows))
    if strict and any(len(set(column.texts)) != combinations for column in candidates):
        raise _unclear_labels(table, candidates)
    return candidates[0]


def _label_candidates(columns: list[Column]) -> list[Column]:
    """The columns whose headers or metadata speak most clearly of labels, the likeliest first."""
    keys = {column: key(column.header) for column in columns}
    for word in ("label", "labels"):
        headed = [column for column in columns if keys[column] == word]
        if headed:
            return headed
    with_names = [column for column in columns if column.names and keys[column] not in SPLIT]
    if with_names:
        return with_names

    candidates = []
    for word in LABEL:
        is_coordinate = word == "y" and "x" in keys.values()
        if not is_coordinate:
            candidates += [column for column in columns if keys[column] == word]
    return candidates


def _unheaded_labels(
    table: Path, rest: list[Column], split_columns: list[Column], strict: bool
) -> Column:
    """The labels of a table with no header such as `label`.

    They are its only other column, or it has one column of flags for each class.
    """
    others = [column for column in rest if column not in split_columns]
    if len(others) > 1 and all(column.header and column.is_flags for column in others):
        # A column `train` may be one more class, or the splits. As a class, it would never overlap
        # with another.
        one_hot = _one_hot([column for column in rest if column.is_flags])
        overlaps = any("|" in cell for cell in one_hot.cells)
        return _one_hot(others) if overlaps else one_hot
    if not strict:  # The run exists already, so its fingerprints show whether a guess is right.
        with_repeats = [column for column in others if len(set(column.texts)) < len(column.texts)]
        if with_repeats:
            others = with_repeats
    if len(others) != 1:
        raise _unclear_labels(table, others)
    return others[0]


def _one_hot(columns: list[Column]) -> Column:
    """A column whose cells are the headers of the flags that are set, joined by `|`."""
    cells = []
    for row in range(len(columns[0].texts)):
        headers = [column.header for column in columns if _FLAGS[column.texts[row].lower()]]
        cells.append("|".join(headers))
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
    """Whether a column is headed as an index, an id or a file name, and repeats no value."""
    name = key(column.header)
    is_headed_so = name in (*_INDEX, *_ID) or bool(_FILE.fullmatch(name))
    return is_headed_so and len(set(column.texts)) == len(column.texts) > 2


def _is_splits(column: Column) -> bool:
    """Whether a column could give the splits.

    It is headed as the splits, or is flags such as `is_test`, or has the names of several splits.
    """
    if key(column.header) in SPLIT or (split_name(column.header).role and column.is_flags):
        return True
    names = [split_name(cell) for cell in set(column.texts) - {""}]
    if not all(name.role for name in names):  # Among other values, `test tube` is no split.
        names = [name for name in names if name.is_plain]
    return len({name.role for name in names}) > 1


def _roles(column: Column, table_role: str, where: Where, survey: Survey) -> list[str] | None:
    """Each row's role, by a column of splits. None if the column cannot be followed."""
    roles = _roles_of_cells(column, table_role)
    if not any(roles) and len(set(column.texts)) == 1:
        return None  # One value, such as `all`, divides nothing.

    remedy = f"Fix that, or leave the column out with data.exclude={shlex.quote(column.header)}."
    unknown: dict[str, int] = {}
    for row, role in enumerate(roles):
        if not role:
            unknown.setdefault(column.texts[row], row)
    if unknown:
        shown = listed(f"{cell!r} on {where(row)}" for cell, row in unknown.items())
        survey.problem(
            f"A split must be train, val or test, and the column {column} has {shown}. {remedy}"
        )
        return None

    is_training_table = table_role == "train"
    has_training_rows = "train" in roles
    if table_role and has_training_rows != is_training_table:
        row = roles.index("train") if has_training_rows else 0
        survey.problem(
            f"The column {column} puts {where(row)} in the {roles[row]} set, but the file is "
            f"named as the {table_role} set. {remedy}"
        )
    return roles


def _roles_of_cells(column: Column, table_role: str) -> list[str]:
    """The role that each cell names, or "". In a column of flags, the header names the role."""
    if_set = split_name(column.header).role
    if not (if_set and column.is_flags):
        return [split_name(cell).role for cell in column.texts]
    if table_role not in ("", "train"):
        if_unset = table_role
    elif if_set == "train":
        if_unset = "test"
    else:
        if_unset = "train"
    return [if_set if _FLAGS[cell.lower()] else if_unset for cell in column.texts]
