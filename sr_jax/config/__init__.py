"""Configs: `ml_collections.ConfigDict`s with the fields of `sr_jax.config.fields`."""

import contextlib
import difflib
import json
import runpy
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from ml_collections import ConfigDict

from sr_jax.config.fields import FIELDS, KEYWORD_FIELDS
from sr_jax.config.parts import without_folders
from sr_jax.errors import UserError

__all__ = ["Config", "default", "differences", "essentials", "flatten", "load", "with_values"]

Config: TypeAlias = ConfigDict


def default(**sections: Any) -> Config:
    """The defaults, changed by `sections`, as in `default(data={"name": "svhn"}, seed=1)`."""
    return with_values({}, sections)


def flatten(config: Any, prefix: str = "") -> dict[str, Any]:
    """A config or nested dict as {"model.head": ...}.

    A field of keyword arguments stays one value, a dict.
    """
    flat = {}
    for key, value in config.items():
        if f"{prefix}{key}" in KEYWORD_FIELDS:
            flat[f"{prefix}{key}"] = value.to_dict() if isinstance(value, ConfigDict) else value
        elif isinstance(value, Mapping | ConfigDict):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def with_values(config: Any, changes: Mapping[str, Any]) -> Config:
    """A checked copy of `config` with `changes`, whose values may be text.

    Missing fields get their defaults.
    """
    values = _with_keywords_gathered({**flatten(config), **flatten(changes)})
    for name in sorted(values.keys() - FIELDS.keys()):
        same_leaf = [known for known in FIELDS if known.split(".")[-1] == name.split(".")[-1]]
        near = same_leaf or difflib.get_close_matches(name, FIELDS, n=1)
        hint = f"Did you mean {near[0]}?" if near else f"The fields are: {', '.join(FIELDS)}."
        raise UserError(f"There is no config field {name}. {hint}")
    nested: dict[str, Any] = {}
    for name, field in FIELDS.items():
        section, _, leaf = name.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[leaf] = field.read(
            name, values.get(name, field.default)
        )
    checked = ConfigDict(nested, type_safe=False).lock()
    for name in KEYWORD_FIELDS:
        checked[name].unlock()
    return checked


def _with_keywords_gathered(values: dict[str, Any]) -> dict[str, Any]:
    """Moves each `model.head_args.NAME`, and the like, into its field.

    Text that is JSON is read as JSON.
    """
    for key in list(values):
        field, _, keyword = key.rpartition(".")
        if field in KEYWORD_FIELDS:
            value = values.pop(key)
            with contextlib.suppress(ValueError, TypeError):
                value = json.loads(
                    {"True": "true", "False": "false", "None": "null"}.get(value, value)
                )
            values[field] = {**FIELDS[field].read(field, values.get(field, {})), keyword: value}
    return values


def essentials(config: Any) -> dict[str, Any]:
    """The fields that affect a run's results, as {name: value}."""
    return {
        name: without_folders(value) if name == "model.backbone" else value
        for name, value in flatten(config).items()
        if not FIELDS[name].neutral
    }


def differences(old: Config, new: Config) -> list[str]:
    """A line for each field that affects results and has different values in the two configs."""
    before, after = essentials(old), essentials(new)
    return [
        f"{name}: {before[name]} -> {after[name]}" for name in before if before[name] != after[name]
    ]


def shipped_folder(name: str) -> Path:
    """The folder `name` that lies beside the package in a checkout, and inside it once installed."""
    package = Path(__file__).resolve().parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def find_file(name: str | Path, folder: str) -> Path:
    """The Python file `name`, or the built-in one in `folder` as `NAME`, `NAME.py` or
    `folder/NAME.py`.
    """
    path = Path(name).expanduser()
    shipped = shipped_folder(folder) / f"{path.stem}.py"
    if path.is_file():
        return path
    if str(path.parent) in (".", folder) and shipped.is_file():
        return shipped
    names = ", ".join(sorted(file.stem for file in shipped.parent.glob("*.py")))
    raise UserError(
        f"There is no file {name}. Give a path, or one of the built-in {folder}: {names}."
    )


def call_in_file(path: Path, function: str) -> Any:
    """Runs the user's Python file and returns what its `function` returns."""
    if path.suffix != ".py":
        raise UserError(f"{path} is not a Python file. It should define {function}().")
    try:
        namespace = runpy.run_path(str(path))
        if function not in namespace:
            raise UserError(f"it defines no {function}().")
        return namespace[function]()
    except Exception as error:
        lines = [
            f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)
        ]
        cause = error if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        raise UserError(f"{path}{f', line {lines[-1]}' if lines else ''}: {cause}") from error


def load(name: str | Path, changes: Mapping[str, Any] | None = None) -> Config:
    """The config in a file, or the built-in one called `name`, with `changes` such as
    {"model.head": "em"}.
    """
    path = find_file(name, "configs")
    config = call_in_file(path, "get_config")
    if not isinstance(config, Mapping | ConfigDict):
        raise UserError(
            f"{path}: get_config() must return a config, such as sr_jax.config.default()."
        )
    return with_values(config, changes or {})
