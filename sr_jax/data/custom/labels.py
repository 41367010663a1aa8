"""Checks the labels in a table or an array, and numbers the classes."""

import collections
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from sr_jax.data.custom.found_images import Where
from sr_jax.data.custom.survey import Survey, listed
from sr_jax.errors import UserError
from sr_jax.runtime import console

# The words that start with # are the errors of spreadsheets.
_MISSING = re.compile(
    r"\s*(|nan|n/?a|<na>|null|\?|-?inf|unlabell?ed|#n/a|#[\w/]+[!?])\s*", re.IGNORECASE
)
_DECIMAL = re.compile(r"-?\d*[.,]\d+")
_OBJECT = re.compile(r"\{.+:.+\}")
_PYTHON_LIST = re.compile(r"""\[\s*(?:(?:'[^']*'|"[^"]*"|\d+\b)[,\s]*){2,}\]""")


def is_missing(value: Any) -> bool:
    """Whether a cell is empty, or has what programs write for an empty one."""
    return value is None or bool(_MISSING.fullmatch(str(value)))


def checked(values: Sequence[Any], where: Where, survey: Survey) -> list[Any]:
    """Each row's label as a whole number or a name.

    Missing labels, and several labels in a cell, are refused.
    """
    first_row: dict[Any, int] = {}
    for row, value in enumerate(values):
        first_row.setdefault(value, row)
    _refuse_missing(values, first_row.keys(), where, survey)

    places = {value: where(row) for value, row in first_row.items() if isinstance(value, str)}
    if places:
        _check_names(places, collections.Counter(values), survey)
        return list(values)
    for value, row in first_row.items():
        if not (isinstance(value, int | float) and value % 1 == 0):
            raise UserError(
                f"The labels are neither whole numbers nor names: {where(row)} has {value}."
            )
    return [int(value) for value in values]


def numbered(values: Sequence[Any]) -> tuple[tuple[str, ...], np.ndarray]:
    """The sorted distinct labels as text, and each value's index among them.

    The values are whole numbers or names.
    """
    if any(isinstance(value, str) for value in values):
        values = [str(value) for value in values]
    index = {value: number for number, value in enumerate(sorted(set(values)))}
    return tuple(map(str, index)), np.array([index[value] for value in values], np.int32)


def _refuse_missing(
    values: Sequence[Any], distinct: Collection[Any], where: Where, survey: Survey
) -> None:
    missing = {value for value in distinct if is_missing(value)}
    # A negative number means unlabelled, unless the two classes are −1 and 1.
    if set(distinct) not in ({-1, 1}, {"-1", "1"}):
        missing |= {value for value in distinct if _is_negative(value)}
    if not missing:
        return
    # A run that exists already may have taken such a word for a class.
    if not survey.strict and all(isinstance(value, str) for value in missing):
        return
    rows = [row for row, value in enumerate(values) if value in missing]
    raise UserError(
        f"There is no label on {listed(map(where, rows))}. The value {values[rows[0]]!r} means "
        "unlabelled. Label those images, remove them, or leave their files out with "
        "data.exclude. If that is a class, rename it."
    )


def _is_negative(value: Any) -> bool:
    """Whether a label is a number below 0, or the text `-1`."""
    return value == "-1" or (isinstance(value, int | float) and value < 0)


def _check_names(places: dict[str, str], counts: collections.Counter[str], survey: Survey) -> None:
    """Refuses labels that are not the names of classes, and warns of those that may be misspelt.

    `places` has what messages call the first row of each label.
    """
    names = places.keys()

    def shown(suspects: Iterable[str]) -> str:
        return listed(f"{name!r} ({places[name]})" for name in suspects)

    decimals = [name for name in names if _DECIMAL.fullmatch(name)]
    if len(decimals) > max(10, counts.total() / 2):
        raise UserError(
            f"The labels, such as {shown(decimals[:1])}, are measurements, not classes."
        )

    nested = [name for name in names if _OBJECT.fullmatch(name)]
    if nested:
        survey.problem(
            f"A label must be a name or a number, and these are objects: {shown(nested[:3])}. "
            "Give the class a column of its own."
        )

    several = [name for name in names if _is_several(name, names)]
    if several:
        survey.problem(
            f"An image has one class, and these look like several labels: {shown(several)}. Keep "
            "one label for each image. If a combination is a class of its own, join its words "
            "with an underscore."
        )

    alike = _look_alikes(names)
    if alike:
        survey.problem(
            f"These labels differ only in letter case, width or spaces: {shown(alike)}. Spell "
            "them alike."
        )

    lone = [name for name, count in counts.items() if count == 1]
    if lone and counts.total() >= 4 * len(counts):
        console.warn(
            f"only one image has each of these labels, which may be misspelt: {shown(lone)}."
        )


def _look_alikes(names: Iterable[str]) -> list[str]:
    """The labels that look like another one, with those that look alike next to each other."""
    by_look = collections.defaultdict(list)
    for name in names:
        by_look[_look(name)].append(name)
    alike = []
    for spellings in by_look.values():
        if len(spellings) > 1:
            alike += spellings
    return alike


def _look(name: str) -> str:
    """What is left of a label without its letter case, its width and its invisible characters."""
    words = unicodedata.normalize("NFKC", name).split()
    visible = "".join(filter(str.isprintable, " ".join(words)))
    # Single letters in both cases are the classes of a set of handwriting.
    return visible.casefold() if len(visible) > 1 else visible


def _is_several(label: str, labels: Collection[str]) -> bool:
    """Whether a label stands for several.

    It may be a list, such as `cat|dog` or `['cat', 'dog']`, or join other labels, as `cat, dog`
    does.
    """
    if "|" in label or _PYTHON_LIST.fullmatch(label):
        return True
    for separator in (";", ",", "+", "&", "/", " "):
        is_a_label = [part.strip() in labels for part in label.split(separator) if part.strip()]
        # A class's name hardly ever has a semicolon, so one known part is enough there.
        joins_labels = any(is_a_label) if separator == ";" else all(is_a_label)
        if len(is_a_label) > 1 and joins_labels:
            return True
    return False
