"""Reads the files in a run's folder. A damaged file raises a `UserError` that names it."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

from etils import epath

from sr_jax.data.types import DataInfo
from sr_jax.errors import UserError
from sr_jax.runtime import buckets, storage
from sr_jax.types import Json

T = TypeVar("T")

_STATES = {
    "unfinished": (),
    "finished": ("result",),
    "imported": ("weights",),
    "diverged": ("message",),
    "failed": ("message",),
}
"""The keys that status.json must have in each state."""


def damaged(file: epath.Path, why: object) -> UserError:
    """The error for a file that cannot be used."""
    return UserError(f"{file} is damaged: {str(why).rstrip('.')}.")


def mapping(file: epath.Path, *keys: str) -> Json:
    """A JSON object that has `keys`."""
    return _having(file, storage.read_json(file), *keys)


def _having(file: epath.Path, value: Any, *keys: str) -> Json:
    if not isinstance(value, dict) or not value:
        raise damaged(file, "it does not hold the JSON object that sr_jax wrote")
    if missing := [key for key in keys if key not in value]:
        raise damaged(file, f"it has no {missing[0]}")
    return value


def status(file: epath.Path) -> Json:
    """status.json."""
    values = mapping(file, "state")
    if str(values["state"]) not in _STATES:
        raise damaged(file, f"{values['state']!r} is not a run's state")
    _having(file, values, *_STATES[values["state"]])
    if values["state"] == "finished":
        _having(
            file,
            values["result"],
            "weights",
            "split",
            "splits",
            "accuracy",
            "best_epoch",
            "validation_accuracy",
        )
    return values


def data_info(file: epath.Path) -> DataInfo:
    """data.json."""
    values = mapping(file, "shape", "classes", "mean", "std")
    try:
        return DataInfo.from_json(values)
    except TypeError as error:
        raise damaged(file, error) from error


def environment(file: epath.Path) -> Json:
    """environment.json."""
    return mapping(file, "device_kind", "device_count")


def metrics(file: epath.Path) -> list[Json]:
    """metrics.jsonl."""
    content = storage.read(file)
    try:
        rows = [json.loads(line) for line in content.splitlines() if line.strip()]
    except ValueError as error:
        raise damaged(file, error) from error
    for epoch, row in enumerate(rows, 1):
        if _having(file, row, "epoch", "validation_accuracy")["epoch"] != epoch:
            raise damaged(file, f"line {epoch} is of epoch {row['epoch']}")
    return rows


def if_readable(read: Callable[..., T], *arguments: Any) -> T | None:
    """`read(*arguments)`, or None if what it reads is missing, damaged or another program's."""
    try:
        return read(*arguments)
    except buckets.Unreachable:
        raise
    except UserError:
        return None
