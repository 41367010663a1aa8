"""`data.groups`: which patient, object or scene each image is of."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from sr_jax.data.custom import labels
from sr_jax.data.custom.found_images import Where
from sr_jax.data.custom.options import Options
from sr_jax.data.custom.survey import listed
from sr_jax.errors import UserError


def refusal(message: str, options: Options) -> UserError:
    """The error for groups that cannot be found.

    A test set takes `data.groups` from its run, so it gets advice.
    """
    if options.run:
        message += (
            " The run keeps its groups apart, so it must know those of these images. Say where "
            "they are with --config.data.groups. If the run trained on none of them, give "
            "--config.data.groups=none."
        )
    return UserError(message)


def in_paths(options: Options, paths: Iterable[str], columns: Sequence[object] = ()) -> list[str]:
    """What the first group of the pattern `data.groups` finds in each path, or "".

    If there is a table, an error names its `columns`.
    """
    negation = f"neither one of the table's columns ({listed(columns)}) nor" if columns else "not"
    message = (
        f"data.groups={options.groups} is {negation} a regular expression with a group in "
        "brackets, such as 'patient(\\d+)'"
    )
    try:
        expression = re.compile(str(options.groups))
    except re.error as error:
        raise refusal(f"{message}: {error}.", options) from error
    if not expression.groups:
        raise refusal(f"{message}.", options)
    matches = (expression.search(path) for path in paths)
    return [match[1] if match and match[1] else "" for match in matches]


def checked(values: Sequence[Any], where: Where, options: Options) -> np.ndarray | None:
    """Each row's group as text, if `data.groups` is set. Every row must have one."""
    if not options.groups:
        return None
    rows = [row for row, value in enumerate(values) if labels.is_missing(value)]
    if rows:
        raise refusal(
            f"data.groups={options.groups} gives no group to {len(rows):,} image(s): "
            f"{listed(map(where, rows))}. Every image needs a group, because otherwise it could "
            "be held out while its group is trained on.",
            options,
        )
    return np.array([str(value) for value in values])
