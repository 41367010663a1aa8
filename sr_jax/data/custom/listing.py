"""The listing that every reader gives, and the checks of its labels, splits and groups that all
readers share.
"""

import collections
import functools
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from sr_jax.data.custom.inventory import Inventory, listed
from sr_jax.data.types import DataInfo
from sr_jax.errors import UserError
from sr_jax.runtime import console

T = TypeVar("T")
Where = Callable[[int], str]
"""A row's index -> what messages call the row, such as `line 7 of labels.csv`."""

SPLITS = ("train", "validation", "test")
ROLES = {
    **dict.fromkeys(("train", "training", "trn", "trainval"), "train"),
    **dict.fromkeys(("test", "tests", "testing", "tst", "t10k"), "test"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "validating"), "validation"),
    **dict.fromkeys(("dev", "devel", "development"), "validation"),
    **dict.fromkeys(("holdout", "heldout"), "holdout"),
    **dict.fromkeys(("eval", "evaluation"), "eval"),
}
"""A word in a name -> its role.

The roles `holdout` and `eval` become a split once the other roles are known.
"""
_FILLER = "sets?|data|dataset|images?|imgs?|pics|pictures|photos|files|folder|dir|split|samples"
_ROLE_WORD = re.compile(f"({'|'.join(ROLES)})(?:{_FILLER})?")
# The words that start with # are the errors of spreadsheets.
_MISSING = re.compile(
    r"\s*(|nan|n/?a|<na>|null|\?|-?inf|unlabell?ed|#n/a|#[\w/]+[!?])\s*", re.IGNORECASE
)


class Options(NamedTuple):
    """The `data.*` fields that say how to read, and two facts about the run.

    Attributes:
      earlier_release: whether the run was begun by a release that ignored ICC profiles, Parquet's
        columns of splits and the like. It then gets the same images as before.
      run: the data of the run, if the images are a test set for it.
    """

    labels: str | None = None
    file_column: str | None = None
    label_column: str | None = None
    groups: str | None = None
    exclude: tuple[str, ...] = ()
    layout: str | None = None
    pixel_max: float | None = None
    image_size: tuple[int, ...] | None = None
    cache: str | None = None
    earlier_release: bool = False
    run: DataInfo | None = None

    @property
    def pixel_max_of_run(self) -> float | None:
        return self.run.pixel_max if self.run else None

    @property
    def for_cache(self) -> tuple[object, ...]:
        """The options that affect the decoded images, and so identify them in the cache."""
        return (*self._replace(cache=None, run=None), self.pixel_max_of_run)

    def refuse(self, fields: Iterable[str], reason: str) -> None:
        """Raises if one of `fields` is set, because it would have no effect for this `reason`."""
        for field in fields:
            if value := getattr(self, field):
                raise UserError(f"data.{field}={value} would have no effect: {reason}.")


class Listing(NamedTuple):
    """Labelled images that have been found but not yet decoded, with one row for each.

    Attributes:
      origins: where each split is, for messages. Unsplit data is all `train`.
      splits: [N], each row's split.
      classes: the names of the classes.
      labels: int32 [N], indices into `classes`.
      groups: integers [N], or None without `data.groups`.
      shape: gives the (H, W, C) to train at.
      decode: (some splits, a shape) -> their images and keys. The splits follow each other, each in
        the rows' order.
      files: [N], each image's path below `data.path`. None if the images are not files.
    """

    origins: dict[str, str]
    splits: np.ndarray
    classes: tuple[str, ...]
    labels: np.ndarray
    groups: np.ndarray | None
    shape: Callable[[], tuple[int, ...]]
    decode: Callable[[Sequence[str], tuple[int, ...]], tuple[np.ndarray, np.ndarray]]
    files: np.ndarray | None = None

    def rows(self, split: str) -> np.ndarray:
        """The indices of a split's rows."""
        return np.flatnonzero(self.splits == split)

    def classes_in(self, split: str) -> list[str]:
        """The names of the classes that a split has images of."""
        return [self.classes[label] for label in np.unique(self.labels[self.rows(split)])]


class SplitName(NamedTuple):
    """A name's role, or "" if it has none, and its other words.

    `seg_train` has the role `train` and the rest `seg`.
    """

    role: str
    rest: tuple[str, ...]

    @property
    def is_plain(self) -> bool:
        """Whether the name says nothing but its role, as `training_set` does."""
        return bool(self.role) and not self.rest


@functools.lru_cache(maxsize=4096)
def split_name(name: str) -> SplitName:
    """Finds the split that a folder, file, array or cell is named after.

    A name with two roles has none.
    """
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    words = re.findall(r"t10k|[^\W\d_]+", re.sub(r"(hold|held)[\W_]out", r"\1out", spaced))
    roles = {ROLES[match[1]] for word in words if (match := _ROLE_WORD.fullmatch(word))}
    rest = tuple(
        word for word in words if not (_ROLE_WORD.fullmatch(word) or re.fullmatch(_FILLER, word))
    )
    return SplitName(roles.pop() if len(roles) == 1 else "", rest)


def _split_of(role: str, roles: Collection[str], inventory: Inventory) -> str:
    """`holdout` and `eval` are the test set.

    Beside a test set, `eval` is for validation, and `holdout` is unclear.
    """
    if role == "holdout" and "test" in roles:
        inventory.problem(
            f"{inventory.root} has both a test set and a holdout set. If the holdout set is for "
            "choosing the epoch, rename it to val. If it is the final test, rename it to test, "
            "and the test set to val. Or leave one out with data.exclude."
        )
    return role if role in SPLITS else "validation" if "test" in roles else "test"


def by_split(by_role: Mapping[str, list[T]], inventory: Inventory) -> dict[str, list[T]]:
    """Regroups folders, files or arrays from their roles to their splits, with `train` first."""
    roles = [role for role in (*SPLITS, "holdout", "eval") if by_role.get(role)]
    found: dict[str, list[T]] = {}
    for role in roles:
        found.setdefault(_split_of(role, roles, inventory), []).extend(by_role[role])
    return found


def splits_of_rows(roles: Sequence[str], where: Where, inventory: Inventory) -> list[str]:
    """Each row's split.

    Rows without a role are for training, unless other rows are marked as that.
    """
    distinct = set(roles)
    if len(distinct) == 1:
        return ["train"] * len(roles)
    if {"", "train"} <= distinct:
        inventory.problem(
            "Other images are in splits, but not "
            f"{listed(where(i) for i, role in enumerate(roles) if not role)}. Give every row a "
            "split in a column `split`, or leave those images out with data.exclude."
        )
    splits = {role: _split_of(role or "train", distinct, inventory) for role in distinct}
    return [splits[role] for role in roles]


def require_one(what: str, candidates: Iterable[str], inventory: Inventory) -> None:
    """Refuses several candidates for one split."""
    if len(names := list(candidates)) > 1:
        inventory.problem(
            f"{' and '.join(names)} in {inventory.root} could each be the {what} set. "
            "Merge them, or leave out all but one with data.exclude."
        )


def checked_labels(values: Sequence[Any], where: Where, inventory: Inventory) -> list[Any]:
    """Each row's label as a whole number or a name.

    Missing labels, and several labels in a cell, are refused.
    """
    first_row = {value: row for row, value in reversed(list(enumerate(values)))}
    names = {value: where(row) for value, row in first_row.items() if isinstance(value, str)}
    missing = {value for value in first_row if value is None or _MISSING.fullmatch(str(value))}
    if set(first_row) not in ({-1, 1}, {"-1", "1"}):
        missing |= {
            value
            for value in first_row
            if value == "-1" or (isinstance(value, int | float) and value < 0)
        }
    if rows := [row for row, value in enumerate(values) if value in missing]:
        message = (
            f"There is no label on {listed(map(where, rows))}. The value {values[rows[0]]!r} "
            "means unlabelled. Label those images, remove them, or leave their files out with "
            "data.exclude. If that is a class, rename it."
        )
        if inventory.strict or not missing <= names.keys():
            raise UserError(message)
    if names:
        _check_names(names, collections.Counter(values), inventory)
        return list(values)
    if odd := [
        row
        for value, row in first_row.items()
        if not (isinstance(value, int | float) and value % 1 == 0)
    ]:
        raise UserError(
            f"The labels are neither whole numbers nor names: {where(odd[0])} has {values[odd[0]]}."
        )
    return [int(value) for value in values]


def _check_names(
    names: dict[str, str], counts: collections.Counter[str], inventory: Inventory
) -> None:
    """`names` has the first row of each label."""

    def shown(some: Iterable[str]) -> str:
        return listed(f"{name!r} ({names[name]})" for name in some)

    if len(numbers := [name for name in names if re.fullmatch(r"-?\d*[.,]\d+", name)]) > max(
        10, counts.total() / 2
    ):
        raise UserError(f"The labels, such as {shown(numbers[:1])}, are measurements, not classes.")
    if several := [name for name in names if _is_several(name, names)]:
        inventory.problem(
            f"An image has one class, and these look like several labels: {shown(several)}. Keep "
            "one label for each image. If a combination is a class of its own, join its words "
            "with an underscore."
        )
    spellings = collections.defaultdict(list)
    for name in names:
        visible = "".join(
            filter(str.isprintable, " ".join(unicodedata.normalize("NFKC", name).split()))
        )
        # Single letters in both cases are the classes of a set of handwriting.
        spellings[visible.casefold() if len(visible) > 1 else visible].append(name)
    if alike := [name for some in spellings.values() if len(some) > 1 for name in some]:
        inventory.problem(
            f"These labels differ only in letter case, width or spaces: {shown(alike)}. Spell "
            "them alike."
        )
    if counts.total() >= 4 * len(counts) and (
        lone := [name for name, count in counts.items() if count == 1]
    ):
        console.warn(
            f"only one image has each of these labels, which may be misspelt: {shown(lone)}."
        )


def _is_several(label: str, labels: Collection[str]) -> bool:
    """Whether a label is a list, as `cat|dog` and `['cat', 'dog']` are, or joins others, as `cat,
    dog` may.
    """
    if "|" in label or re.fullmatch(r"""\[\s*(?:(?:'[^']*'|"[^"]*"|\d+\b)[,\s]*){2,}\]""", label):
        return True
    for separator in (";", ",", "+", "&", "/", " "):
        known = [part.strip() in labels for part in label.split(separator) if part.strip()]
        if len(known) > 1 and (any(known) if separator == ";" else all(known)):
            return True
    return False


def numbered(values: Sequence[Any]) -> tuple[tuple[str, ...], np.ndarray]:
    """Whole numbers or names -> the distinct ones in sorted order, and the index of each value
    among them.
    """
    if any(isinstance(value, str) for value in values):
        values = [str(value) for value in values]
    index = {value: number for number, value in enumerate(sorted(set(values)))}
    return tuple(map(str, index)), np.array([index[value] for value in values], np.int32)


def groups_in_paths(
    pattern: str, paths: Iterable[str], columns: Sequence[object] = ()
) -> list[str]:
    """What the first group of `data.groups` finds in each path, or "".

    `columns` are the table's, if there is one.
    """
    nor = f"neither one of the table's columns ({listed(columns)}) nor" if columns else "not"
    refusal = (
        f"data.groups={pattern} is {nor} a regular expression with "
        "a group in brackets, such as 'patient(\\d+)'"
    )
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise UserError(f"{refusal}: {error}.") from error
    if not expression.groups:
        raise UserError(f"{refusal}.")
    return [(match[1] or "") if (match := expression.search(path)) else "" for path in paths]


def numbered_groups(values: Sequence[Any], where: Where, options: Options) -> np.ndarray | None:
    """A number for each row's group, if `data.groups` is set. Every row must have a group."""
    if not options.groups:
        return None
    if rows := [
        row for row, value in enumerate(values) if value is None or _MISSING.fullmatch(str(value))
    ]:
        raise UserError(
            f"data.groups={options.groups} gives no group to {len(rows):,} image(s): "
            f"{listed(map(where, rows))}. Every image needs a group, because otherwise it could "
            "be held out while its group is trained on."
        )
    return numbered(values)[1]
