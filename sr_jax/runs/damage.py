"""Checks that a run's files hold what sr_jax wrote.

A damaged file raises a `UserError` that names it.
"""

import json
from collections.abc import Callable
from typing import Any, TypeVar

from etils import epath

from sr_jax.errors import UserError
from sr_jax.runtime import buckets, storage
from sr_jax.types import Json

T = TypeVar("T")

_KEYS_BY_STATE = {
    "unfinished": (),
    "finished": ("result",),
    "imported": ("weights",),
    "diverged": ("message",),
    "failed": ("message",),
}
_KEYS_OF_A_FINAL_RESULT = (
    "weights",
    "split",
    "splits",
    "accuracy",
    "best_epoch",
    "validation_accuracy",
)


def damaged(file: epath.Path, why: object) -> UserError:
    """The error for a file that cannot be used."""
    return UserError(f"{file} is damaged: {str(why).rstrip('.')}.")


def if_readable(read: Callable[..., T], *arguments: Any) -> T | None:
    """`read(*arguments)`, or None if what it reads is missing, damaged or another program's."""
    try:
        return read(*arguments)
    except buckets.Unreachable:
        raise
    except UserError:
        return None


def read_mapping(file: epath.Path, *keys: str) -> Json:
    """A JSON object that has `keys`."""
    values = storage.read_json(file)
    _require_keys(file, values, *keys)
    return dict(values)


def read_status(file: epath.Path) -> Json:
    """status.json."""
    values = read_mapping(file, "state")
    state = str(values["state"])
    if state not in _KEYS_BY_STATE:
        raise damaged(file, f"{state!r} is not a run's state")
    _require_keys(file, values, *_KEYS_BY_STATE[state])
    if state == "finished":
        _require_keys(file, values["result"], *_KEYS_OF_A_FINAL_RESULT)
        _require_keys(file, values["result"]["splits"])
    return values


def read_metrics(file: epath.Path) -> list[Json]:
    """metrics.jsonl."""
    lines = storage.read(file).splitlines()
    try:
        records = [json.loads(line) for line in lines if line.strip()]
    except ValueError as error:
        raise damaged(file, error) from error
    for epoch, record in enumerate(records, 1):
        _require_keys(file, record, "epoch", "validation_accuracy")
        if record["epoch"] != epoch:
            raise damaged(file, f"line {epoch} is of epoch {record['epoch']}")
    return records


def _require_keys(file: epath.Path, value: Any, *keys: str) -> None:
    if not isinstance(value, dict) or not value:
        raise damaged(file, "it does not hold the JSON object that sr_jax wrote")
    for key in keys:
        if key not in value:
            raise damaged(file, f"it has no {key}")
