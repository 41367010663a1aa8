"""The fields of a config that point to the user's files: data, labels, and weights to start from."""

import os
from pathlib import PurePath

from sr_jax.config import Config, parts
from sr_jax.runtime import storage
from sr_jax.runtime.wording import PRETRAINED_MODELS


def last_parts(config: Config) -> dict[str, str]:
    """The path fields that are set, with each path shortened to its last part."""
    cut = {
        field: ",".join(PurePath(path).name for path in paths)
        for field, paths in _given(config).items()
    }
    if parts.is_timm(config.model.backbone):
        cut["model.backbone"] = parts.without_folders(config.model.backbone)
    return cut


def located(config: Config) -> dict[str, str]:
    """The path fields that are set, with each path made absolute."""
    return {
        field: ",".join(_absolute(field, path) for path in paths)
        for field, paths in _given(config).items()
    }


def _given(config: Config) -> dict[str, list[str]]:
    fields = ("data.path", "data.labels") if config.data.name == "custom" else ()
    values = {field: config[field] for field in (*fields, "train.init_from") if config[field]}
    return {
        field: value.split(",") if field == "data.labels" and not os.path.exists(value) else [value]
        for field, value in values.items()
    }


def _absolute(field: str, path: str) -> str:
    """Leaves a value unchanged if it is a column, a file within `data.path`, or the name of a
    pretrained model.
    """
    if field == "data.labels" and not os.path.isfile(os.path.expanduser(path)):
        return path
    return (
        path
        if field == "train.init_from" and path in PRETRAINED_MODELS
        else str(storage.locate(path))
    )
