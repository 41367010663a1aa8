"""What a sweep file says, and the runs that it stands for."""

import dataclasses
import fnmatch
import hashlib
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sr_jax import config as configs
from sr_jax import evaluate
from sr_jax.config import Config
from sr_jax.config.fields import POOLING_HEADS
from sr_jax.errors import UserError
from sr_jax.parallel import Devices
from sr_jax.resolve import resolve
from sr_jax.robustness import audit_run, paper
from sr_jax.robustness.audit import Settings
from sr_jax.wording import model_name


@dataclasses.dataclass(frozen=True)
class Attacks:
    """The paper's evaluation for every combination of these, on the first `limit` test images."""

    attacks: tuple[str, ...] = ("fgsm", "bim")
    eps: tuple[float, ...] = (0.1, 0.2, 0.3)
    protocols: tuple[str, ...] = ("corrected", "released")
    targeted: tuple[bool, ...] = (False, True)
    limit: int | None = None

    def specs(self) -> list[paper.Attack]:
        """The combinations."""
        return [paper.Attack(*c, self.limit) for c in itertools.product(self.attacks, self.protocols, self.targeted)]

    def result_names(self) -> list[str]:
        """What it leaves in a run's folder."""
        return [spec.result_name(eps) for spec in self.specs() for eps in paper.sizes_run(spec, self.eps)]

    def run(self, opened: evaluate.Opened, devices: Devices) -> None:
        """Does what is missing."""
        for spec in self.specs():
            paper.attack(opened, spec, self.eps, devices=devices)


@dataclasses.dataclass(frozen=True)
class Audit:
    """The audit at each ε, in pixel units, on the first `limit` test images."""

    eps: tuple[float, ...] = (8 / 255,)
    limit: int | None = None
    attacks: tuple[str, ...] | None = None
    queries: int = Settings.queries

    def result_names(self) -> list[str]:
        """What it leaves in a run's folder."""
        return [audit_run.result_name(eps, self._settings(), self.limit, "test") for eps in self.eps]

    def run(self, opened: evaluate.Opened, devices: Devices) -> None:
        """Does what is missing."""
        audit_run.audit(opened, self.eps, self._settings(), self.limit, devices=devices)

    def _settings(self) -> Settings:
        return Settings(self.attacks, queries=self.queries)


Evaluation = Attacks | Audit


@dataclasses.dataclass(frozen=True)
class Runs:
    """configs × overrides × seeds.

    Attributes:
      configs: config files, or the names of shipped ones.
      overrides: each is one model, such as {"model.head": "em", "model.depth": 2}.
      seeds: how many, from 0.
      learning_rates: if given, seed 0 tries each, and the other seeds use the best on validation data.
      evaluations: done after training, and only for the rate that was picked.
    """

    configs: Sequence[str]
    overrides: Sequence[Mapping[str, Any]] = ({},)
    seeds: int = 1
    learning_rates: Sequence[float] = ()
    evaluations: Sequence[Evaluation] = ()


@dataclasses.dataclass(frozen=True)
class Selection:
    """What the command line changes about a sweep."""

    changes: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    only: str | None = None
    seeds: int | None = None
    limit: int | None = None
    shard: tuple[int, int] = (0, 1)


@dataclasses.dataclass(frozen=True)
class Group:
    """Runs that depend on each other, and so stay in one shard: one run, or one model's rates and seeds.

    `config` is resolved but for the seed and, where there are `learning_rates`, the rate.
    """

    config: Config
    seeds: tuple[int, ...]
    learning_rates: tuple[float, ...]
    evaluations: tuple[Evaluation, ...]

    def member(self, seed: int, rate: float | None = None) -> Config:
        """One run's config."""
        return configs.with_values(self.config, {"seed": seed, **({"train.learning_rate": rate} if rate else {})})


def label(config: Config) -> str:
    """The readable start of a run's name, such as `smallnorb-azimuth_SR-1_caps32`."""
    data, model = config.data, config.model
    width = "" if model.head in POOLING_HEADS else f"_caps{model.capsules}"
    views = "" if data.viewpoints == "all" else f"-{data.viewpoints}"
    return re.sub(r"[^\w.-]", "-", f"{data.name}{views}_{model_name(model.head, model.depth)}{width}")


def run_name(config: Config) -> str:
    """The same for the same results, so that sweeps in one folder share runs."""
    return f"{label(config)}_lr{config.train.learning_rate:g}_seed{config.seed}_{digest(config)}"


def digest(config: Config) -> str:
    """Of the fields that differ from the defaults, so that a field added later renames no run."""
    defaults = configs.essentials(configs.default())
    changed = {name: value for name, value in configs.essentials(config).items() if value != defaults[name]}
    if config.data.name == "custom":  # Here the path is all that tells one data set from another.
        changed["data.path"] = Path(config.data.path or "").name
    return hashlib.sha256(json.dumps(changed, sort_keys=True).encode()).hexdigest()[:8]


def load_sweep(name: str, selection: Selection) -> list[Group]:
    """The groups of a sweep file, or of the shipped sweep `name`, that `selection` picks."""
    path = configs.find_file(name, "experiments")
    parts = configs.call_in_file(path, "get_sweep")
    parts = [parts] if isinstance(parts, Runs) else parts
    if not isinstance(parts, list | tuple) or not parts or not all(isinstance(part, Runs) for part in parts):
        raise UserError(f"{path}: get_sweep() must return a list of sr_jax.sweep.Runs.")
    if "seed" in selection.changes:
        raise UserError("A sweep sets each run's seed. Use --seeds=N for seeds 0 to N − 1.")
    merged: dict[tuple[Any, ...], Group] = {}
    for group in (group for part in parts for group in _groups(part, selection, path.parent)):
        key = (digest(group.config), group.learning_rates or group.seeds)
        old = merged.get(key, group)
        seeds, evaluations = max(old.seeds, group.seeds, key=len), dict.fromkeys(old.evaluations + group.evaluations)
        merged[key] = dataclasses.replace(group, seeds=seeds, evaluations=tuple(evaluations))
    groups = [group for group in merged.values() if _is_wanted(group, selection.only)]
    if not groups:
        known = ", ".join(dict.fromkeys(label(group.config) for group in merged.values()))
        raise UserError(f"--only={selection.only} matches no run. Their names start with: {known}.")
    index, count = selection.shard
    return groups[index::count]


def _groups(part: Runs, selection: Selection, folder: Path) -> list[Group]:
    seeds = tuple(range(selection.seeds or part.seeds))
    evaluations = tuple(dataclasses.replace(e, limit=selection.limit or e.limit) for e in part.evaluations)
    # A rate on the command line replaces the search.
    rates = () if "train.learning_rate" in selection.changes else tuple(part.learning_rates)
    groups = []
    for file, override in itertools.product(
        [part.configs] if isinstance(part.configs, str) else part.configs, part.overrides
    ):
        beside = folder / file
        config = resolve(configs.load(beside if beside.is_file() else file, {**override, **selection.changes}))
        if config.data.path and (own := Path(config.data.path).expanduser() / config.data.name).is_dir():
            config.data.path = str(own)
        if rates and not config.data.validation_fraction:
            raise UserError("Picking a learning rate needs validation data, and data.validation_fraction is 0.")
        groups += [Group(config, some, rates, evaluations) for some in ([seeds] if rates else zip(seeds))]
    return groups


def _is_wanted(group: Group, only: str | None) -> bool:
    """Whether a pattern is in a run's name, in any case, or is its `model.head`. A search is taken whole."""
    names = [run_name(group.member(seed, rate)) for seed in group.seeds for rate in group.learning_rates or (None,)]
    return not only or any(
        pattern == group.config.model.head or fnmatch.fnmatchcase(name.lower(), f"*{pattern.lower()}*")
        for name in names
        for pattern in only.split(",")
    )
