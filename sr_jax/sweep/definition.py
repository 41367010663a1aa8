"""What a sweep file may say, and how it becomes groups of runs."""

import collections
import dataclasses
import fnmatch
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from sr_jax import config as configs
from sr_jax.config import Config
from sr_jax.config.fields import FIELDS
from sr_jax.errors import UserError
from sr_jax.evaluation import Evaluation
from sr_jax.evaluation.protocol import limited
from sr_jax.runs import input_paths, pretrained, unused_fields
from sr_jax.runs.resolve import resolve
from sr_jax.sweep.groups import Group, digest, label
from sr_jax.types import Json

_OF_OWN_DATA = ("data.groups", "data.file_column", "data.label_column")
_EARLIER_DEFAULTS = configs.default(train={"learning_rate": 0.001})
"""Earlier releases gave this learning rate, and no schedule, to every optimiser of Optax."""


@dataclasses.dataclass(frozen=True)
class Runs:
    """Trains every combination of a config, an override and a seed.

    A config that has `data.folds` and no `data.fold` is trained on each fold, with a search of its
    own for each.

    Attributes:
      configs: config files, or the names of built-in ones.
      overrides: each is one model, such as {"model.head": "em", "model.depth": 2}.
      seeds: the number of seeds, which start at 0.
      learning_rates: seed 0 tries each of these, and the other seeds use the one that is best on
        validation data.
      evaluations: what to measure after training. The trials of other learning rates are not
        evaluated.
      search_with: changes for the trials alone, such as {"train.epochs": 1}. Seed 0 then trains
        again in full.

    >>> Runs(["digits_sr"], [{"model.head": "em"}, {"model.head": "self"}], seeds=3).seeds
    3
    """

    configs: Sequence[str]
    overrides: Sequence[Mapping[str, Any]] = ({},)
    seeds: int = 1
    learning_rates: Sequence[float] = ()
    evaluations: Sequence[Evaluation] = ()
    search_with: Mapping[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """Evaluates pretrained models.

    They take only those command-line changes that affect no result, such as paths.

    Attributes:
      names: such as `cifar10_sr1`.
      evaluations: what to measure, on a copy of each model in the sweep's folder.
    """

    names: Sequence[str]
    evaluations: Sequence[Evaluation] = ()


@dataclasses.dataclass(frozen=True)
class SweepFlags:
    """What the command line changes about a sweep."""

    changes: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    only: str | None = None
    seeds: int | None = None
    limit: int | None = None


def load_sweep(name: str, flags: SweepFlags) -> list[Group]:
    """The groups that `flags` picks from a sweep file, or from the built-in sweep `name`."""
    path = configs.find_file(name, "experiments")
    parts = configs.call_in_file(path, "get_sweep")
    parts = [parts] if isinstance(parts, Runs | Pretrained) else parts
    if (
        not isinstance(parts, list | tuple)
        or not parts
        or not all(isinstance(p, Runs | Pretrained) for p in parts)
    ):
        raise UserError(f"{path}: get_sweep() must return a list of sr_jax.sweep.Runs.")
    if "seed" in flags.changes:
        raise UserError("A sweep sets each run's seed. Use --seeds=N for seeds 0 to N − 1.")
    groups = []
    for part in parts:
        if not isinstance(part.evaluations, Sequence):
            raise UserError(f"{path}: `evaluations` must be a list, not {part.evaluations!r}.")
        evaluations = tuple(limited(evaluation, flags.limit) for evaluation in part.evaluations)
        found = (
            _trained(part, flags, path.parent)
            if isinstance(part, Runs)
            else _pretrained(part, flags)
        )
        groups += [dataclasses.replace(group, evaluations=evaluations) for group in found]
    groups = _mark_namesakes(_merged(groups))
    wanted = [group for group in groups if _is_wanted(group, flags.only)]
    if not wanted:
        known = ", ".join(
            dict.fromkeys(g.name(g.config) if g.pretrained else label(g.config) for g in groups)
        )
        raise UserError(f"--only={flags.only} matches no run. Their names start with: {known}.")
    _refuse_unused(flags, groups)
    return wanted


def _merged(groups: Sequence[Group]) -> list[Group]:
    """Joins groups that would train the same runs.

    The joined group has the most seeds, and all their evaluations.
    """
    merged: dict[object, Group] = {}
    for group in groups:
        runs = group.learning_rates or group.seeds
        key = digest(group.config), group.search_name, runs, group.pretrained, _paths(group)
        old = merged.setdefault(key, group)
        evaluations = (
            *old.evaluations,
            *(e for e in group.evaluations if e not in old.evaluations),
        )
        merged[key] = dataclasses.replace(
            group, seeds=max(old.seeds, group.seeds, key=len), evaluations=evaluations
        )
    return list(merged.values())


def _mark_namesakes(groups: Sequence[Group]) -> list[Group]:
    """Marks the groups whose runs could have the same names although they read different files."""
    names = [
        digest(configs.with_values(g.config, {"seed": 0, "train.learning_rate": None}))
        for g in groups
    ]
    paths = collections.defaultdict(set)
    for name, group in zip(names, groups, strict=True):
        paths[name].add(_paths(group))
    return [
        dataclasses.replace(g, has_namesake=len(paths[name]) > 1)
        for name, g in zip(names, groups, strict=True)
    ]


def _paths(group: Group) -> str:
    return str([input_paths.located(config) for config in (group.config, group.search_config)])


def _refuse_unused(flags: SweepFlags, groups: Sequence[Group]) -> None:
    """Refuses a flag or a field that no run of the sweep would notice."""
    if flags.limit and not any(hasattr(e, "limit") for group in groups for e in group.evaluations):
        raise UserError(
            "--limit would have no effect: this sweep has no evaluation that takes a number of "
            "images."
        )
    if flags.seeds and all(group.pretrained for group in groups):
        raise UserError("--seeds would have no effect: this sweep trains nothing.")
    for field, value in flags.changes.items():
        is_unset = (
            field in FIELDS
            and FIELDS[field].default is None
            and FIELDS[field].read(field, value) is None
        )
        if not is_unset and all(reasons := [_why_unused(field, group) for group in groups]):
            raise UserError(f"{field}={value} would have no effect on this sweep: {reasons[0]}.")


def _why_unused(field: str, group: Group) -> str | None:
    if not group.pretrained:
        return _why_unread(field, group.config)
    if field in FIELDS and FIELDS[field].neutral:
        return unused_fields.why_ignored_on_opening(field, group.config)
    return "a pretrained model keeps its config"


def _why_unread(field: str, config: Config) -> str | None:
    """Why the data set of `config` has no use for a field that describes the user's files, or None."""
    if field in _OF_OWN_DATA and config.data.name != "custom":
        return "it is for your own data (data.name=custom)"
    return unused_fields.why_unread(field, config)


def _trained(part: Runs, flags: SweepFlags, folder: Path) -> list[Group]:
    if not isinstance(part.seeds, int) or part.seeds < 1:
        raise UserError(f"A sweep's `seeds` is the number of seeds, from 1 up, not {part.seeds!r}.")
    if part.search_with and not part.learning_rates:
        raise UserError("`search_with` would have no effect: there are no `learning_rates` to try.")
    if {"data.folds", "data.fold"} & configs.flatten(part.search_with).keys():
        raise UserError(
            "`search_with` cannot change the folds, because the trials would then see test images."
        )
    seeds = tuple(range(flags.seeds or part.seeds))
    # A learning rate on the command line replaces the search.
    rates = () if "train.learning_rate" in flags.changes else tuple(part.learning_rates)
    groups = []
    for source, override, fold in _models(part, flags, folder):
        given = [
            _for_its_data_set(
                configs.load(source, {**override, **more, **flags.changes, **fold}), flags
            )
            for more in ({}, part.search_with if rates else {})
        ]
        config, search = map(resolve, given)
        before = resolve(given[0], _EARLIER_DEFAULTS), resolve(given[1], _EARLIER_DEFAULTS)
        earlier = None if list(map(digest, before)) == [digest(config), digest(search)] else before
        if rates and not search.data.validation_fraction:
            raise UserError(
                "Picking a learning rate needs validation data, and data.validation_fraction is "
                "0. Hold some out for "
                'the trials with search_with={"data.validation_fraction": 0.1}, or set train.learning_rate.'
            )
        together = [seeds] if rates else [(seed,) for seed in seeds]
        groups += [Group(config, search, some, rates, earlier=earlier) for some in together]
    return groups


def _models(
    part: Runs, flags: SweepFlags, folder: Path
) -> Iterator[tuple[Path | str, Mapping[str, Any], Json]]:
    """Each config file with each override, and with the change that picks each of its folds.

    A fold's validation images are test images of other folds, so folds must not share a search for
    a learning rate.
    """
    for file, override in itertools.product(_listed(part.configs), part.overrides):
        source = folder / file if (folder / file).is_file() else file
        data = configs.load(source, {**override, **flags.changes}).data
        folds = (
            [{"data.fold": fold} for fold in range(data.folds)]
            if data.folds and data.fold is None
            else [{}]
        )
        yield from ((source, override, fold) for fold in folds)


def _pretrained(part: Pretrained, flags: SweepFlags) -> list[Group]:
    changes = {
        name: value
        for name, value in flags.changes.items()
        if name in FIELDS and FIELDS[name].neutral
    }
    configs.with_values({}, flags.changes)  # This refuses a name that is not a field.
    found = {name: pretrained.original(name).config() for name in _listed(part.names)}
    here = {
        name: _for_its_data_set(configs.with_values(config, changes), flags)
        for name, config in found.items()
    }
    return [Group(config, config, (config.seed,), pretrained=name) for name, config in here.items()]


def _listed(names: Sequence[str]) -> Sequence[str]:
    return [names] if isinstance(names, str) else names


def _for_its_data_set(config: Config, flags: SweepFlags) -> Config:
    """Drops the command line's fields that this data set does not read, and picks its subfolder of
    `data.path`.
    """
    config = configs.with_values(config, {f: None for f in flags.changes if _why_unread(f, config)})
    own = Path(config.data.path or "").expanduser() / config.data.name
    return (
        configs.with_values(config, {"data.path": own})
        if config.data.path and own.is_dir()
        else config
    )


def _is_wanted(group: Group, only: str | None) -> bool:
    """Whether a pattern is the group's `model.head`, or is in the name of one of its runs, in any
    letter case.
    """
    return not only or any(
        pattern == group.config.model.head
        or fnmatch.fnmatchcase(name.lower(), f"*{pattern.lower()}*")
        for name in group.possible_runs()
        for pattern in only.split(",")
    )
