"""The runs of a sweep, and the names of their folders."""

import dataclasses
import re
from collections.abc import Mapping
from typing import NamedTuple

from sr_jax import config as configs
from sr_jax.config import Config, input_paths
from sr_jax.config.model_names import capsule_count, model_name
from sr_jax.evaluation import Evaluation
from sr_jax.runs import SweepFolder, searches
from sr_jax.runs.conventions import Conventions
from sr_jax.runtime import digests
from sr_jax.types import Json

RATE = "train.learning_rate"


def label(config: Config) -> str:
    """The readable start of a run's name, such as `smallnorb-azimuth_SR-1_caps32`."""
    data = config.data
    data_name = data.name if data.viewpoints == "all" else f"{data.name}-{data.viewpoints}"
    words = [data_name, model_name(config.model)]
    capsules = capsule_count(config.model)
    if capsules:
        words.append(f"caps{capsules}")
    if data.fold is not None:
        words.append(f"fold{data.fold}")
    return re.sub(r"[^\w.-]", "-", "_".join(words))


def digest(config: Config) -> str:
    """A digest of the fields that decide results.

    Of each path it has only the last part, so that a sweep can move.
    """
    return configs.digest(config, input_paths.last_parts(config))[:8]


def model_digest(config: Config) -> str:
    """Configs with the same digest take the same time for an epoch."""
    irrelevant = {"seed": 0, "data.fold": None, RATE: None, "train.epochs": 1}
    return digest(configs.with_values(config, irrelevant))


def run_name(config: Config) -> str:
    """The name of a run's folder.

    Configs with the same results have the same name, so that sweeps in one folder share their runs.
    """
    return f"{label(config)}_lr{config.train.learning_rate:g}_seed{config.seed}_{digest(config)}"


class Candidate(NamedTuple):
    """One combination of a search's `values`, and the resolved configs of its runs and trial."""

    values: Json
    config: Config
    trial: Config


@dataclasses.dataclass(frozen=True)
class Group:
    """One run, or one model's search and seeds.

    The runs of a group depend on each other, and so stay in one shard.

    Attributes:
      config: resolved, except for the seed and for the fields that a search is still to pick.
      search_config: the same for the trials of the search.
      pretrained: the name of a pretrained model that takes the place of training.
      model_name: the user's name for the model.
      has_namesake: whether another group has the same name, but reads its data, labels or weights
          from other folders.
      tag: the end of its runs' names, which then tells them apart.
      earlier: the group as other conventions resolve it. A sweep that began under those goes on
          with them.
    """

    config: Config
    search_config: Config
    seeds: tuple[int, ...]
    candidates: tuple[Candidate, ...] = ()
    evaluations: tuple[Evaluation, ...] = ()
    pretrained: str | None = None
    model_name: str | None = None
    has_namesake: bool = False
    tag: str = ""
    earlier: Mapping[Conventions, "Group"] = dataclasses.field(default_factory=dict)

    def member(self, seed: int, winner: Candidate | None = None) -> Config:
        """The config of one of its runs."""
        return configs.with_values(winner.config if winner else self.config, {"seed": seed})

    def with_settings(self, values: Json) -> "Group":
        """The group with these values of fields that change no result, in all its configs."""

        def changed(config: Config) -> Config:
            return configs.with_values(config, values)

        return dataclasses.replace(
            self,
            config=changed(self.config),
            search_config=changed(self.search_config),
            candidates=tuple(
                candidate._replace(config=changed(candidate.config), trial=changed(candidate.trial))
                for candidate in self.candidates
            ),
            earlier={old: group.with_settings(values) for old, group in self.earlier.items()},
        )

    def trials(self) -> list[Config]:
        """The configs of the search, one for each candidate."""
        return [
            configs.with_values(candidate.trial, {"seed": self.seeds[0]})
            for candidate in self.candidates
        ]

    def possible_runs(self) -> dict[str, Config]:
        """By name, the trials, and the seeds with each candidate that may win."""
        winners = self.candidates or (None,)
        members = [self.member(seed, winner) for seed in self.seeds for winner in winners]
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
        return self.seeds[1:] if self.candidates and not self.is_search_apart else self.seeds

    @property
    def search_name(self) -> str:
        """The name under which the search is recorded."""
        grid = [candidate.values for candidate in self.candidates]
        if all(list(values) == [RATE] for values in grid):
            tried = "lr" + "-".join(f"{values[RATE]:g}" for values in grid)
        else:
            tried = f"search{digests.of_json(grid)[:8]}"
        return f"{label(self.config)}_{digest(self.search_config)}_{tried}{self.tag}"

    def name(self, config: Config) -> str:
        """The name of the folder of one of its runs."""
        return f"shipped_{self.pretrained}" if self.pretrained else run_name(config) + self.tag

    def picked(self, folder: SweepFolder) -> Candidate | None:
        """The winner of its search, if that has ended."""
        if not self.candidates:
            return None
        values = folder.search(self.search_name).get("picked_values")
        if not values:
            return None
        by_key = {searches.key_of(candidate.values): candidate for candidate in self.candidates}
        return by_key.get(searches.key_of(values))

    def planned_name(self, seed: int, winner: Candidate | None) -> str:
        """The name of a seed's run. It has `lr?` until its search has a winner."""
        if self.candidates and not winner:
            return f"{label(self.config)}_lr?_seed{seed}"
        return self.name(self.member(seed, winner))
