"""The runs of a sweep, and the names of their folders.

A name has only the last part of each path to the user's files, so that a sweep can move. If runs on
different files would then have the same name, the name also gets a tag, which is a digest of the
files' contents.
"""

import dataclasses
import functools
import re
from collections.abc import Sequence

from sr_jax import config as configs
from sr_jax.config import Config
from sr_jax.data import splits
from sr_jax.data.seen import Seen
from sr_jax.errors import UserError
from sr_jax.evaluation import Evaluation
from sr_jax.runs import Run, SweepFolder, code_digest, formats, input_paths, pretrained, run_data
from sr_jax.runtime import storage
from sr_jax.runtime.wording import capsule_count, model_name


def label(config: Config) -> str:
    """The readable start of a run's name, such as `smallnorb-azimuth_SR-1_caps32`."""
    width = f"_caps{count}" if (count := capsule_count(config.model)) else ""
    views = "" if config.data.viewpoints == "all" else f"-{config.data.viewpoints}"
    model = model_name(config.model)
    fold = "" if config.data.fold is None else f"_fold{config.data.fold}"
    return re.sub(r"[^\w.-]", "-", f"{config.data.name}{views}_{model}{width}{fold}")


def digest(config: Config) -> str:
    """A digest of the fields that decide results.

    Those at their defaults do not count, so a new one renames no run.
    """
    defaults = configs.essentials(configs.default())
    changed = {
        name: value for name, value in configs.essentials(config).items() if value != defaults[name]
    }
    return code_digest.digest({**changed, **input_paths.last_parts(config)})[:8]


def model_digest(config: Config) -> str:
    """Configs with the same digest take the same time for an epoch."""
    return digest(
        configs.with_values(
            config, {"seed": 0, "data.fold": None, "train.learning_rate": None, "train.epochs": 1}
        )
    )


def run_name(config: Config) -> str:
    """Configs with the same results have the same name, so that sweeps in one folder share their
    runs.
    """
    return f"{label(config)}_lr{config.train.learning_rate:g}_seed{config.seed}_{digest(config)}"


@dataclasses.dataclass(frozen=True)
class Group:
    """Runs that depend on each other, and so stay in one shard: one run, or one model's learning
    rates and seeds.

    Attributes:
      config: resolved, except for the seed and for a learning rate that is still to be picked.
      search_config: the same for the trials of the learning rates.
      pretrained: the name of a pretrained model that takes the place of training.
      has_namesake: whether another group has the same name, but reads its data, labels or weights
        from other folders.
      tag: the end of its runs' names, which then tells them apart.
      earlier: `config` and `search_config` as earlier releases resolved them, with other defaults
        for Optax.
    """

    config: Config
    search_config: Config
    seeds: tuple[int, ...]
    learning_rates: tuple[float, ...] = ()
    evaluations: tuple[Evaluation, ...] = ()
    pretrained: str | None = None
    has_namesake: bool = False
    tag: str = ""
    earlier: tuple[Config, Config] | None = None

    def member(self, seed: int, rate: float | None = None) -> Config:
        """The config of one of its runs."""
        return configs.with_values(
            self.config, {"seed": seed, **({"train.learning_rate": rate} if rate else {})}
        )

    def trials(self) -> list[Config]:
        """The configs of the search, one for each learning rate."""
        changes = [
            {"seed": self.seeds[0], "train.learning_rate": rate} for rate in self.learning_rates
        ]
        return [configs.with_values(self.search_config, change) for change in changes]

    def possible_runs(self) -> dict[str, Config]:
        """By name, the trials, and the seeds with each learning rate that may be picked."""
        members = [
            self.member(seed, rate)
            for seed in self.seeds
            for rate in self.learning_rates or (None,)
        ]
        return {self.name(config): config for config in self.trials() + members}

    @property
    def is_search_apart(self) -> bool:
        """Whether the trials have other settings than the runs.

        The winner then cannot serve as the first seed.
        """
        return digest(self.search_config) != digest(self.config)

    @property
    def later_seeds(self) -> tuple[int, ...]:
        """The seeds that are trained after the search.

        The winning trial may already be the first seed.
        """
        return self.seeds[1:] if self.learning_rates and not self.is_search_apart else self.seeds

    @property
    def search_name(self) -> str:
        """The name under which the search is recorded."""
        rates = "-".join(f"{rate:g}" for rate in self.learning_rates)
        return f"{label(self.config)}_{digest(self.search_config)}_lr{rates}{self.tag}"

    def name(self, config: Config) -> str:
        """The name of the folder of one of its runs."""
        return f"shipped_{self.pretrained}" if self.pretrained else run_name(config) + self.tag

    def picked(self, folder: SweepFolder) -> float | None:
        """The learning rate that its search has picked, if it has."""
        return folder.search(self.search_name).get("picked") if self.learning_rates else None

    def planned_name(self, seed: int, rate: float | None) -> str:
        """The name of a seed's run. It has `lr?` while the learning rate is still to be picked."""
        if self.learning_rates and not rate:
            return f"{label(self.config)}_lr?_seed{seed}"
        return self.name(self.member(seed, rate))


def sweep_folder(workdir: storage.PathLike) -> SweepFolder:
    """The folder for a sweep, which must not be that of one run."""
    run = Run(workdir)
    if formats.if_readable(run.config):
        raise UserError(
            f"{run.path} is one run's folder, where a report would not find a sweep. Choose "
            "another."
        )
    return SweepFolder(workdir)


def tagged(groups: Sequence[Group], folder: SweepFolder) -> list[Group]:
    """Gives a tag to each group that could otherwise take another group's runs in `folder`.

    A model that an earlier release began there keeps that release's defaults, and so its names, for
    all its seeds.
    """
    inputs = _Inputs(folder)
    as_before = [
        dataclasses.replace(g, config=g.earlier[0], search_config=g.earlier[1]) if g.earlier else g
        for g in groups
    ]
    begun = {
        digest(g.config)
        for g, old in zip(groups, as_before, strict=True)
        if g.earlier and _began_earlier(old, folder)
    }
    groups = [
        old if digest(g.config) in begun else g for g, old in zip(groups, as_before, strict=True)
    ]
    return [
        dataclasses.replace(group, tag=inputs.tag(group.config))
        if inputs.are_ambiguous(group)
        else group
        for group in groups
    ]


def _began_earlier(group: Group, folder: SweepFolder) -> bool:
    """Whether `folder` has one of the group's runs from an earlier release, which had the first
    rule for splits.
    """
    names = tuple(group.possible_runs())
    runs = [Run(path) for path in storage.entries(folder.path) if path.name.startswith(names)]
    return any(
        (info := formats.if_readable(run.data_info)) and info.split_rule == 1 for run in runs
    )


class _Inputs:
    """The user's data, labels and initial weights.

    They are read only if a name depends on them, and only once.
    """

    def __init__(self, folder: SweepFolder) -> None:
        self._folder, self._names = folder, [path.name for path in storage.entries(folder.path)]
        self._weights = functools.cache(pretrained.weights_of)
        self._known: dict[str, dict[str, str] | None] = {}

    def are_ambiguous(self, group: Group) -> bool:
        """Whether runs on other inputs have, or could get, the group's names without a tag."""
        if group.pretrained or not input_paths.located(group.config):
            return False
        planned = group.possible_runs()
        if started := [name for name in planned if self._folder.run(name).exists()]:
            return not all(self._match(self._folder.run(name), planned[name]) for name in started)
        return group.has_namesake or any(name.rpartition("_")[0] in planned for name in self._names)

    def tag(self, config: Config) -> str:
        """A digest of the inputs.

        A sweep that began under the first rule for splits keeps the tags of that rule.
        """
        earlier_tag = self._tag(config, rule=1)
        is_in_use = any(name.endswith(earlier_tag) for name in self._names)
        return earlier_tag if is_in_use else self._tag(config, splits.RULE)

    def _tag(self, config: Config, rule: int) -> str:
        """A digest of the inputs' contents, or of their paths if they cannot be read."""
        fingerprints = self._fingerprints(
            configs.with_values(config, {"seed": 0}), run_data.Past(True, rule, Seen())
        )
        weights = self._weights(config.train.init_from)
        is_known = (fingerprints or config.data.name != "custom") and (
            weights or not config.train.init_from
        )
        contents = {"data": fingerprints, "weights": weights}
        return f"_{code_digest.digest(contents if is_known else input_paths.located(config))[:6]}"

    def _match(self, run: Run, config: Config) -> bool:
        """Whether `run` was started on the inputs of `config`, as far as can be told.

        Data that has changed under the same path counts as the run's, so that training refuses it
        and says why.
        """
        weights, now = self._weights(config.train.init_from), input_paths.located(config)
        try:
            if weights and run.initial_weights() not in (weights, None):
                return False
            before, info = input_paths.located(run.config()), run.data_info()
            if all(before.get(field) == now.get(field) for field in ("data.path", "data.labels")):
                return True
            past = run_data.Past(True, info.split_rule, run_data.past_of(run, config).earlier)
        except UserError as error:
            run.note_damage(error)
            return True
        return self._fingerprints(config, past) in (None, info.fingerprints)

    def _fingerprints(self, config: Config, past: run_data.Past) -> dict[str, str] | None:
        """The digest of each split.

        None for a built-in data set, and for unreadable data, which its run reports.
        """
        if config.data.name != "custom":
            return None
        key = code_digest.digest(
            [config.seed, config.data.to_dict(), past.rule, past.earlier.inherited.tolist()]
        )
        if key not in self._known:
            try:
                self._known[key] = past.split(past.open_source(config), config).info.fingerprints
            except UserError:
                self._known[key] = None
        return self._known[key]
