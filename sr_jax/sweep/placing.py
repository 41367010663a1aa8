"""Fits a sweep's groups to the folder in which they run.

A name has only the last part of each path to the user's files. If runs on different files would
then have the same name, the name also gets a tag, which is a digest of the files' contents.
"""

import dataclasses
import functools
from collections.abc import Sequence

from sr_jax import config as configs
from sr_jax.building import run_data, unused_fields
from sr_jax.building.run_data import SplitBasis
from sr_jax.config import Config, input_paths
from sr_jax.data.rules import Rules
from sr_jax.data.trained_images import TrainedImages
from sr_jax.errors import UserError
from sr_jax.runs import Run, SweepFolder, pretrained
from sr_jax.runs.conventions import CURRENT, Conventions
from sr_jax.runs.damage import if_readable
from sr_jax.runtime import digests, storage
from sr_jax.sweep.run_groups import Group, digest
from sr_jax.types import Json


def sweep_folder(workdir: storage.PathLike) -> SweepFolder:
    """The folder for a sweep, which must not be that of one run."""
    run = Run(workdir)
    if if_readable(run.config):
        raise UserError(
            f"{run.path} is one run's folder, where a report would not find a sweep. Choose "
            "another."
        )
    return SweepFolder(workdir)


def placed(groups: Sequence[Group], folder: SweepFolder) -> list[Group]:
    """The groups with the configs and the tags that they have in `folder`.

    A model that began there under other conventions keeps those, and so its names, for all its
    seeds. Any other must have no field without effect.
    """
    present = [path.name for path in storage.entries(folder.path)]
    begun: dict[str, Conventions] = {}
    for group in groups:
        conventions = _conventions_in(folder, group, present)
        if conventions:
            begun.setdefault(_model_key(group), conventions)

    inputs = _Inputs(folder, present)
    placed_groups = []
    for group in groups:
        conventions = begun.get(_model_key(group))
        if conventions:
            group = _resolved_by(conventions, group)
        elif not group.pretrained:
            for config in group.possible_runs().values():
                unused_fields.check(config, warns=False)
        if inputs.are_ambiguous(group):
            group = dataclasses.replace(group, tag=inputs.tag(group))
        placed_groups.append(group)
    return placed_groups


def _model_key(group: Group) -> str:
    """A model's seeds share it. So do models whose files differ only in their folders."""
    return f"{digest(group.config)} {group.search_name}"


def _resolved_by(conventions: Conventions, group: Group) -> Group:
    resolved = group.earlier.get(conventions, group)
    return dataclasses.replace(
        group,
        config=resolved.config,
        search_config=resolved.search_config,
        candidates=resolved.candidates,
    )


def _conventions_in(
    folder: SweepFolder, group: Group, present: Sequence[str]
) -> Conventions | None:
    """The conventions of the group's runs in `folder`, or None if it has no runs there."""
    for conventions in (*group.earlier, CURRENT):
        names = tuple(_resolved_by(conventions, group).possible_runs())
        runs = [folder.run(name) for name in present if name.startswith(names)]
        if any(if_readable(run.conventions) == conventions for run in runs):
            return conventions
    return None


class _Inputs:
    """The user's data, labels and initial weights.

    They are read only if a name depends on them, and only once.
    """

    def __init__(self, folder: SweepFolder, present: Sequence[str]) -> None:
        self._folder = folder
        self._present = present
        self._weights = functools.cache(pretrained.weights_of)
        self._known: dict[str, dict[str, str] | None] = {}

    def are_ambiguous(self, group: Group) -> bool:
        """Whether runs on other inputs have, or could get, the group's names without a tag."""
        if group.pretrained or not input_paths.located(group.config):
            return False
        planned = group.possible_runs()
        started = [name for name in planned if self._folder.run(name).exists()]
        if started:
            return not all(self._match(self._folder.run(name), planned[name]) for name in started)
        has_tagged_runs = any(name.rpartition("_")[0] in planned for name in self._present)
        return group.has_namesake or has_tagged_runs

    def tag(self, group: Group) -> str:
        """A digest of the inputs.

        It depends on the rules for splits, so a sweep keeps a tag that it has used.
        """
        for conventions in group.earlier if self._present else ():
            tag = self._tag(group.config, conventions.data_rules)
            if any(name.endswith(tag) for name in self._present):
                return tag
        return self._tag(group.config, CURRENT.data_rules)

    def _tag(self, config: Config, rules: Rules) -> str:
        """A digest of the inputs' contents, or of their paths if they cannot be read."""
        first_seed = configs.with_values(config, {"seed": 0})
        basis = SplitBasis(True, rules, TrainedImages())
        fingerprints = self._fingerprints(first_seed, basis)
        weights = self._weights(config.train.init_from)
        is_data_known = fingerprints or config.data.name != "custom"
        are_weights_known = weights or not config.train.init_from
        inputs: Json
        if is_data_known and are_weights_known:
            inputs = {"data": fingerprints, "weights": weights}
        else:
            inputs = input_paths.located(config)
        return f"_{digests.of_json(inputs)[:6]}"

    def _match(self, run: Run, config: Config) -> bool:
        """Whether `run` was started on the inputs of `config`, as far as can be told.

        Data that has changed under the same path counts as the run's, so that training refuses it
        and says why.
        """
        weights = self._weights(config.train.init_from)
        with run.skipping_damage():
            if weights and run.initial_weights() not in (weights, None):
                return False
            before = input_paths.located(run.config())
            now = input_paths.located(config)
            if any(before.get(field) != now.get(field) for field in ("data.path", "data.labels")):
                earlier = run_data.basis_of(run, config).earlier
                basis = SplitBasis(True, run.conventions().data_rules, earlier)
                return self._fingerprints(config, basis) in (None, run.data_info().fingerprints)
        return True

    def _fingerprints(self, config: Config, basis: SplitBasis) -> dict[str, str] | None:
        """The digest of each split.

        None for a built-in data set, and for unreadable data, which its run reports.
        """
        if config.data.name != "custom":
            return None
        inherited = basis.earlier.inherited.keys.tolist()
        key = digests.of_json([config.seed, config.data.to_dict(), basis.rules, inherited])
        if key not in self._known:
            try:
                source = basis.open_source(config)
                self._known[key] = basis.split(source, config).info.fingerprints
            except UserError:
                self._known[key] = None
        return self._known[key]
