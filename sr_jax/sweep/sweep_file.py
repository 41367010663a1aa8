"""Reads a sweep file into groups of runs."""

import collections
import dataclasses
import fnmatch
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from sr_jax import config as configs
from sr_jax.building import unused_fields
from sr_jax.building.defaults import resolve
from sr_jax.config import Config, files, input_paths
from sr_jax.config.field_types import PATH
from sr_jax.config.fields import FIELDS
from sr_jax.config.values import require_field
from sr_jax.errors import UserError
from sr_jax.evaluation.protocol import limited
from sr_jax.runs import pretrained, upgrade
from sr_jax.runs.conventions import CURRENT, Conventions
from sr_jax.sweep.definition import Pretrained, Runs
from sr_jax.sweep.run_groups import RATE, Candidate, Group, digest, label
from sr_jax.types import Json

_FIELDS_OF_THE_HELD_OUT_IMAGES = (
    "seed",
    "data.name",
    "data.limit",
    "data.sample",
    "data.file_column",
    "data.label_column",
    "data.groups",
    "data.exclude",
    "data.validation_fraction",
    "data.test_fraction",
    "data.folds",
    "data.fold",
    "data.viewpoints",
    "train.select_on",
    "train.select_by",
    "adversary.eps",
    "adversary.norm",
)
"""These decide the held-out images, or how they are scored.

Trials that differed in them could not be compared.
"""


@dataclasses.dataclass(frozen=True)
class SweepFlags:
    """What the command line changes about a sweep."""

    changes: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    only: str | None = None
    seeds: int | None = None
    limit: int | None = None


def load_sweep(name: str, flags: SweepFlags) -> list[Group]:
    """The groups that `flags` picks from a sweep file, or from the built-in sweep `name`."""
    path = files.find(name, "experiments")
    parts = _parts_of(path)
    if "seed" in flags.changes:
        raise UserError("A sweep sets each run's seed. Use --seeds=N for seeds 0 to N − 1.")

    groups = []
    for part in parts:
        if not isinstance(part.evaluations, Sequence):
            raise UserError(f"{path}: `evaluations` must be a list, not {part.evaluations!r}.")
        evaluations = tuple(limited(evaluation, flags.limit) for evaluation in part.evaluations)
        if isinstance(part, Runs):
            of_part = _trained(part, flags, path.parent)
        else:
            of_part = _pretrained(part, flags)
        groups += [dataclasses.replace(group, evaluations=evaluations) for group in of_part]
    groups = _with_namesakes_marked(_merged(groups))

    wanted = [group for group in groups if _is_wanted(group, flags.only)]
    if not wanted:
        known = dict.fromkeys(
            group.name(group.config) if group.pretrained else label(group.config)
            for group in groups
        )
        raise UserError(
            f"--only={flags.only} matches no run. Their names start with: {', '.join(known)}."
        )
    _refuse_unused(flags, groups)
    return wanted


def _parts_of(path: Path) -> Sequence[Runs | Pretrained]:
    """What the file's `get_sweep()` returns, as a list."""
    parts = files.call(path, "get_sweep")
    if isinstance(parts, Runs | Pretrained):
        return [parts]
    is_filled_list = isinstance(parts, list | tuple) and len(parts) > 0
    if not is_filled_list or not all(isinstance(part, Runs | Pretrained) for part in parts):
        raise UserError(f"{path}: get_sweep() must return a list of sr_jax.sweep.Runs.")
    return parts


def _trained(part: Runs, flags: SweepFlags, folder: Path) -> Iterator[Group]:
    if not isinstance(part.seeds, int) or part.seeds < 1:
        raise UserError(f"A sweep's `seeds` is the number of seeds, from 1 up, not {part.seeds!r}.")
    seeds = tuple(range(flags.seeds or part.seeds))
    grid = _grid(part, flags)
    trial_changes = {
        field: value
        for field, value in configs.flatten(part.search_with).items()
        if grid and field not in flags.changes
    }
    for file, (name, override) in itertools.product(_listed(part.configs), _models(part)):
        source = folder / file if (folder / file).is_file() else file
        changes = {**override, **flags.changes}
        for fold in _folds(configs.load(source, changes)):
            given = _for_its_data_set(configs.load(source, changes | fold), flags)
            group = _group(given, grid, trial_changes, CURRENT)
            earlier = {
                old: _group(given, grid, trial_changes, old) for old in upgrade.EARLIER_CONVENTIONS
            }
            if grid and not group.search_config.data.validation_fraction:
                raise UserError(
                    "A search needs validation data, and data.validation_fraction is 0. Hold some "
                    'out for the trials with search_with={"data.validation_fraction": 0.1}, or set '
                    "the searched fields."
                )
            # Seeds depend on each other only through a search.
            seeds_of_each_group = [seeds] if grid else [(seed,) for seed in seeds]
            for together in seeds_of_each_group:
                yield dataclasses.replace(group, seeds=together, model_name=name, earlier=earlier)


def _models(part: Runs) -> list[tuple[str | None, Mapping[str, Any]]]:
    models: list[tuple[str | None, Mapping[str, Any]]]
    if isinstance(part.overrides, Mapping):
        models = list(part.overrides.items())
    else:
        models = [(None, fields) for fields in part.overrides]
    for name, fields in models:
        is_named_well = name is None or (isinstance(name, str) and name.strip())
        if not (is_named_well and isinstance(fields, Mapping)):
            raise UserError(
                'A sweep\'s models are a list such as [{"model.head": "em"}], or have names, as in '
                '{"Ours": {"model.head": "em"}}.'
            )
    return models


def _folds(config: Config) -> list[Json]:
    """The change that picks each fold.

    Folds must not share a search: one's validation images are another's test images.
    """
    if config.data.folds and config.data.fold is None:
        return [{"data.fold": fold} for fold in range(config.data.folds)]
    return [{}]


def _grid(part: Runs, flags: SweepFlags) -> list[Json]:
    """Every combination of the searched values. A field on the command line is not searched."""
    search = dict(part.search)
    if len(part.learning_rates):
        if RATE in search:
            raise UserError(f"Give `learning_rates`, or {RATE} in `search`, but not both.")
        search = {RATE: tuple(part.learning_rates), **search}
    if part.search_with and not search:
        raise UserError(
            "`search_with` would have no effect: there is no `search`, and there are no "
            "`learning_rates` to try."
        )
    if {"data.folds", "data.fold", *search} & configs.flatten(part.search_with).keys():
        raise UserError(
            "`search_with` cannot change the folds, because the trials would then see test "
            "images, nor a searched field."
        )

    for field, values in search.items():
        section, _, _ = field.rpartition(".")
        whole_field = section if section in FIELDS else field  # As for model.head_args.NAME.
        require_field(whole_field)
        if field in _FIELDS_OF_THE_HELD_OUT_IMAGES or FIELDS[whole_field].neutral:
            raise UserError(
                f"{field} cannot be searched, because its values cannot be compared on the same "
                "validation images."
            )
        if isinstance(values, str | Mapping) or not hasattr(values, "__len__") or not len(values):
            raise UserError(f"`search` needs a list of values for {field}, not {values!r}.")
    search = {field: values for field, values in search.items() if field not in flags.changes}
    if not search:
        return []
    combinations = itertools.product(*search.values())
    return [dict(zip(search, values, strict=True)) for values in combinations]


def _group(
    given: Config, grid: Sequence[Json], trial_changes: Json, conventions: Conventions
) -> Group:
    def resolved(changes: Json) -> Config:
        return resolve(configs.with_values(given, changes), conventions)

    candidates: dict[str, Candidate] = {}
    for values in grid:
        config = resolved(values)
        trial = resolved(values | trial_changes) if trial_changes else config
        as_stored = {field: _stored_value(config, field) for field in values}
        candidates.setdefault(digest(config), Candidate(as_stored, config, trial))
    return Group(
        resolved({}), resolved(trial_changes), seeds=(), candidates=tuple(candidates.values())
    )


def _stored_value(config: Config, field: str) -> Any:
    """A searched value as JSON, even if the user gave a class or text."""
    values = configs.flatten(config)
    section, _, keyword = field.rpartition(".")
    value = values[field] if field in values else values[section][keyword]
    return list(value) if isinstance(value, tuple) else value


def _pretrained(part: Pretrained, flags: SweepFlags) -> Iterator[Group]:
    configs.with_values({}, flags.changes)  # This refuses a name that is not a field.
    changes = {
        name: value
        for name, value in flags.changes.items()
        if name in FIELDS and FIELDS[name].neutral
    }
    for name in _listed(part.names):
        config = configs.with_values(pretrained.original(name).config(), changes)
        config = _for_its_data_set(config, flags)
        yield Group(config, config, (config.seed,), pretrained=name)


def _listed(names: Sequence[str]) -> Sequence[str]:
    return [names] if isinstance(names, str) else names


def _for_its_data_set(config: Config, flags: SweepFlags) -> Config:
    """Fits the command line's fields to one of the sweep's data sets.

    Those that it does not read are dropped, and `data.path` becomes its subfolder, if it has one.
    """
    unread = {field: None for field in flags.changes if unused_fields.why_unread(field, config)}
    config = configs.with_values(config, unread)
    subfolder = Path(config.data.path or "").expanduser() / config.data.name
    if config.data.path and subfolder.is_dir():
        return configs.with_values(config, {"data.path": subfolder})
    return config


def _merged(groups: Sequence[Group]) -> list[Group]:
    """Joins groups that would train the same runs.

    The joined group has the most seeds, and all their evaluations and settings.
    """
    merged: dict[object, Group] = {}
    for group in groups:
        key = (
            digest(group.config),
            group.search_name,
            None if group.candidates else group.seeds,
            group.pretrained,
            _paths(group),
        )
        old = merged.setdefault(key, group)
        if old.model_name and group.model_name and old.model_name != group.model_name:
            raise UserError(
                f"The models {old.model_name!r} and {group.model_name!r} have the same config. "
                "Keep one of them."
            )
        new_evaluations = [
            evaluation for evaluation in group.evaluations if evaluation not in old.evaluations
        ]
        settings = _joined_settings(old.config, group.config)
        merged[key] = dataclasses.replace(
            group.with_settings(settings) if settings else group,
            seeds=max(old.seeds, group.seeds, key=len),
            evaluations=(*old.evaluations, *new_evaluations),
            model_name=group.model_name or old.model_name,
        )
    return list(merged.values())


def _joined_settings(first: Config, second: Config) -> Json:
    """Where two configs of one run differ, the values that give each what it asks for."""
    first_values = configs.flatten(first)
    second_values = configs.flatten(second)
    joined = {}
    for name, field in FIELDS.items():
        # Of two paths, either leads to the same data.
        if not field.neutral or field.kind is PATH or first_values[name] == second_values[name]:
            continue
        asked = {first_values[name], second_values[name]} - {field.default}
        if len(asked) == 1:
            joined[name] = asked.pop()
        elif name == "train.keep_every":
            joined[name] = math.gcd(*asked)
        else:
            raise UserError(
                f"The sweep lists {label(first)} with {name}={first_values[name]}, and again with "
                f"{second_values[name]}. That changes no result, so they are one run. Keep one "
                "value."
            )
    return joined


def _with_namesakes_marked(groups: Sequence[Group]) -> list[Group]:
    """Marks the groups whose runs could have the same names although they read different files."""
    names = [digest(configs.with_values(group.config, {"seed": 0, RATE: None})) for group in groups]
    paths = collections.defaultdict(set)
    for name, group in zip(names, groups, strict=True):
        paths[name].add(_paths(group))
    return [
        dataclasses.replace(group, has_namesake=len(paths[name]) > 1)
        for name, group in zip(names, groups, strict=True)
    ]


def _paths(group: Group) -> str:
    return str([input_paths.located(config) for config in (group.config, group.search_config)])


def _is_wanted(group: Group, only: str | None) -> bool:
    """Whether one of the patterns in `only` picks the group.

    A pattern is the group's name or `model.head`, or a part of a run's name in any letter case.
    """
    if not only:
        return True
    patterns = only.split(",")
    if group.config.model.head in patterns or group.model_name in patterns:
        return True
    return any(
        fnmatch.fnmatchcase(name.lower(), f"*{pattern.lower()}*")
        for name in group.possible_runs()
        for pattern in patterns
    )


def _refuse_unused(flags: SweepFlags, groups: Sequence[Group]) -> None:
    """Refuses a flag or a field that no run of the sweep would notice."""
    evaluations = [evaluation for group in groups for evaluation in group.evaluations]
    if flags.limit and not any(hasattr(evaluation, "limit") for evaluation in evaluations):
        raise UserError(
            "--limit would have no effect: this sweep has no evaluation that takes a number of "
            "images."
        )
    if flags.seeds and all(group.pretrained for group in groups):
        raise UserError("--seeds would have no effect: this sweep trains nothing.")
    for field, value in flags.changes.items():
        is_unset = field in FIELDS and FIELDS[field].read(field, value) is None
        reasons = [_why_unused(field, group) for group in groups]
        if not is_unset and all(reasons):
            raise UserError(f"{field}={value} would have no effect on this sweep: {reasons[0]}.")


def _why_unused(field: str, group: Group) -> str | None:
    if not group.pretrained:
        return unused_fields.why_unread(field, group.config)
    if field in FIELDS and FIELDS[field].neutral:
        return unused_fields.why_ignored_on_opening(field, group.config)
    return "a pretrained model keeps its config"
