"""Makes, changes and compares configs."""

import difflib
import json
from collections.abc import Mapping
from typing import Any, TypeAlias

from ml_collections import ConfigDict

from sr_jax import parts
from sr_jax.config.fields import FIELDS, KEYWORD_FIELDS
from sr_jax.errors import UserError
from sr_jax.runtime import digests

Config: TypeAlias = ConfigDict

_PYTHON_AS_JSON = {"True": "true", "False": "false", "None": "null"}


def default(**sections: Any) -> Config:
    """The defaults, changed by `sections`, as in `default(data={"name": "svhn"}, seed=1)`."""
    return with_values({}, sections)


def flatten(config: Any, prefix: str = "") -> dict[str, Any]:
    """A config or nested dict as {"model.head": ...}.

    A field of keyword arguments stays one value, a dict.
    """
    flat = {}
    for key, value in config.items():
        name = f"{prefix}{key}"
        if name in KEYWORD_FIELDS:
            flat[name] = value.to_dict() if isinstance(value, ConfigDict) else value
        elif isinstance(value, Mapping | ConfigDict):
            flat.update(flatten(value, f"{name}."))
        else:
            flat[name] = value
    return flat


def with_values(config: Any, changes: Mapping[str, Any]) -> Config:
    """A checked copy of `config` with `changes`, whose values may be text.

    Missing fields get their defaults.
    """
    values = _with_keywords_gathered(flatten(config) | flatten(changes))
    for name in sorted(values):
        require_field(name)

    nested: dict[str, Any] = {}
    for name, field in FIELDS.items():
        section, _, key = name.rpartition(".")
        parent = nested.setdefault(section, {}) if section else nested
        parent[key] = field.read(name, values.get(name, field.default))

    # Locking makes a misspelt field an error. The user's keyword arguments may have any names.
    checked = ConfigDict(nested, type_safe=False).lock()
    for name in KEYWORD_FIELDS:
        checked[name].unlock()
    return checked


def require_field(name: str) -> None:
    """Refuses a name that is not a field, and suggests one that is."""
    if name in FIELDS:
        return
    key = name.rpartition(".")[2]
    in_other_sections = [known for known in FIELDS if known.rpartition(".")[2] == key]
    near = in_other_sections or difflib.get_close_matches(name, FIELDS, n=1)
    hint = f"Did you mean {near[0]}?" if near else f"The fields are: {', '.join(FIELDS)}."
    raise UserError(f"There is no config field {name}. {hint}")


def _with_keywords_gathered(values: dict[str, Any]) -> dict[str, Any]:
    """Moves each `model.head_args.NAME`, and the like, into its field."""
    for name in list(values):
        field, _, keyword = name.rpartition(".")
        if field in KEYWORD_FIELDS:
            keywords = FIELDS[field].read(field, values.get(field, {}))
            values[field] = {**keywords, keyword: _from_json_if_possible(values.pop(name))}
    return values


def _from_json_if_possible(value: Any) -> Any:
    """A command line has only text, so `3` must become a number there, and `relu` stay a word."""
    try:
        return json.loads(_PYTHON_AS_JSON.get(value, value))
    except (ValueError, TypeError):
        return value


def essentials(config: Any) -> dict[str, Any]:
    """The fields that affect a run's results, as {name: value}."""
    values = {name: value for name, value in flatten(config).items() if not FIELDS[name].neutral}
    if "model.backbone" in values:
        # `model.backbone_args` identifies the weights in a folder, wherever that folder is.
        values["model.backbone"] = parts.without_folders(values["model.backbone"])
    return values


def differences(old: Config, new: Config) -> list[str]:
    """A line for each field that affects results and has different values in the two configs."""
    before, after = essentials(old), essentials(new)
    return [
        f"{name}: {before[name]} -> {after[name]}" for name in before if before[name] != after[name]
    ]


def digest(config: Config, paths: Mapping[str, Any]) -> str:
    """A digest of the fields that affect results.

    Fields at their defaults do not count, so adding a field to the package changes no digest.

    Args:
      config: any config.
      paths: values that stand in for the fields with paths, so that moving files changes nothing.
    """
    changed = {
        name: value for name, value in essentials(config).items() if value != FIELDS[name].default
    }
    return digests.of_json({**changed, **paths})
