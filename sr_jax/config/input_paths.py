"""The fields that point to the user's files: data, labels, and weights to start from."""

import os
from pathlib import PurePath

from sr_jax import parts
from sr_jax.config.model_names import PRETRAINED_MODELS
from sr_jax.config.values import Config
from sr_jax.runtime import storage


def last_parts(config: Config) -> dict[str, str]:
    """The path fields that are set, with each path shortened to its last part."""
    shortened = {}
    for field, paths in _given(config).items():
        shortened[field] = ",".join(PurePath(path).name for path in paths)
    if parts.is_timm(config.model.backbone):
        shortened["model.backbone"] = parts.without_folders(config.model.backbone)
    return shortened


def located(config: Config) -> dict[str, str]:
    """The path fields that are set, with each path made absolute."""
    return {
        field: ",".join(_absolute(field, path) for path in paths)
        for field, paths in _given(config).items()
    }


def _given(config: Config) -> dict[str, list[str]]:
    paths = {}
    if config.data.name == "custom":  # A built-in set is the same wherever its files are.
        if config.data.path:
            paths["data.path"] = [config.data.path]
        if config.data.labels:
            labels = config.data.labels  # Several tables, or one whose name has a comma.
            paths["data.labels"] = [labels] if os.path.exists(labels) else labels.split(",")
    if config.train.init_from:
        paths["train.init_from"] = [config.train.init_from]
    return paths


def _absolute(field: str, path: str) -> str:
    if field == "data.labels" and not os.path.isfile(os.path.expanduser(path)):
        return path  # It names a column, or a file within `data.path`.
    if field == "train.init_from" and path in PRETRAINED_MODELS:
        return path
    return str(storage.locate(path))
