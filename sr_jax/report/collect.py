"""Finds the runs in a folder, and groups those that are seeds or folds of one experiment."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple, TypeVar

from sr_jax import config as configs
from sr_jax.config import Config
from sr_jax.config.model_names import CNN_HEADS, HEAD_ORDER, capsule_count, model_name
from sr_jax.errors import UserError
from sr_jax.report.entry import Entry
from sr_jax.report.same_data import data_names, have_same_data
from sr_jax.runs import Run, SweepFolder, code_record, searches
from sr_jax.runtime import digests, storage
from sr_jax.types import Json

Item = TypeVar("Item")
Key = TypeVar("Key")

SIZES = ("parameters", "flops_per_image")
_OPTIMISER_NAMES = {"sgd": "SGD", "adamw": "AdamW", "sgd_muon": "SGD and Muon"}
_ALWAYS_SHOWN = ("adversary.eps", "train.init_from")
"""When one of these fields is set, the head's name alone would mislead."""


@dataclasses.dataclass(eq=False)
class Variant:
    """One model on one data set.

    Attributes:
      entries: its runs, one for each seed and fold, in order.
      data: the name of the data set, with smallNORB's experiment.
      detail: what tells it from other variants with the same data and model.
    """

    entries: list[Entry]
    data: str
    detail: str = ""

    @property
    def config(self) -> Config:
        """The config of the first seed."""
        return self.entries[0].config

    @property
    def given_name(self) -> str | None:
        """The name that a sweep gave the model."""
        return next((entry.model_name for entry in self.entries if entry.model_name), None)

    @property
    def head(self) -> str:
        """The paper's name for the head."""
        return model_name(self.config.model)

    @property
    def model(self) -> str:
        """The name in a table."""
        return self.given_name or self.head

    @property
    def capsules(self) -> int | None:
        """The number of capsules in the first layer, if it has any."""
        return capsule_count(self.config.model)

    @property
    def depth(self) -> int:
        """The number of routing layers. A CNN head counts as one."""
        return 1 if self.config.model.head in CNN_HEADS else int(self.config.model.depth)

    @property
    def optimiser(self) -> str | None:
        """The optimiser and its peak learning rate. They are unknown for an imported run."""
        if self.entries[0].is_imported:
            return None
        return optimiser(*(entry.config for entry in self.entries))

    @functools.cached_property
    def label(self) -> str:
        """The name in a plot's legend."""
        width = "" if self.given_name or self.capsules in (None, 32) else f" ×{self.capsules}"
        return f"{self.model}{width} {self.detail}".strip()

    @property
    def size(self) -> Json:
        """`parameters` and `flops_per_image`, if a run has stored them."""
        return next((entry.size for entry in self.entries if entry.size), {})


def optimiser(*runs: Config) -> str:
    """The optimiser and its learning rate, such as `SGD 0.1`.

    Each fold may have picked another rate.
    """
    optimisers = [config.train.optimizer for config in runs]
    names = dict.fromkeys(_OPTIMISER_NAMES.get(name, name) for name in optimisers)
    rates = sorted({config.train.learning_rate for config in runs})
    return " or ".join(names) + " " + " or ".join(f"{rate:g}" for rate in rates)


def counts(entries: Sequence[Entry]) -> Json:
    """The numbers of `seeds` and of `folds` among these runs.

    Without cross-validation, `folds` is None.
    """
    folds = {entry.config.data.fold for entry in entries} - {None}
    return {"seeds": len({entry.config.seed for entry in entries}), "folds": len(folds) or None}


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """The items that have each key, in order of first appearance."""
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def differing_keys(records: Sequence[Json]) -> list[str]:
    """The keys whose value is not the same in all records, in order of first appearance."""
    keys = dict.fromkeys(key for record in records for key in record)
    first = records[0]
    return [key for key in keys if any(record.get(key) != first.get(key) for record in records)]


def collect(folder: SweepFolder) -> tuple[list[Entry], list[Variant]]:
    """Every run in the folder, and the variants that the tables show."""
    entries = [Entry(run, name or run.path.name) for name, run in folder.named_runs().items()]
    if not entries:
        raise UserError(
            f"There are no runs in {folder.path}. Give the --workdir of a sweep or of one run."
        )
    # Of several runs with the same weights, the first gives the name.
    run_names = {entry.weights: entry.name for entry in reversed(entries) if entry.is_done}
    for entry in entries:
        entry.run_names = run_names
    in_sweeps = [entry for entry in entries if entry.run.path != folder.path]
    for parent, siblings in grouped(in_sweeps, lambda entry: entry.run.path.parent).items():
        _mark_searches(SweepFolder(parent), siblings)

    counted = [entry for entry in entries if entry.is_readable and not entry.not_counted]
    groups = _seeds_together(counted)
    names = data_names([group[0] for group in groups])
    variants = sorted(map(Variant, groups, names), key=_sort_key)
    for namesakes in grouped(variants, _shown_name).values():
        _add_details(namesakes)
    return entries, variants


def _shown_name(variant: Variant) -> tuple[object, ...]:
    """What names a variant before it has its `detail`."""
    # A legend adds the width only to a name that the user did not give.
    width = None if variant.given_name else variant.capsules
    return variant.data, variant.model, width


def finished_runs(path: storage.PathLike) -> dict[str, list[Run]]:
    """The finished runs of each model in a folder, by the model's name.

    Trials and copies are left out.
    """
    _, variants = collect(SweepFolder(path))
    has_several_data_sets = len({variant.data for variant in variants}) > 1
    runs = {}
    for variant in variants:
        name = f"{variant.label} on {variant.data}" if has_several_data_sets else variant.label
        runs[name] = [entry.run for entry in variant.entries if entry.is_done]
    return runs


def _mark_searches(folder: SweepFolder, entries: Sequence[Entry]) -> None:
    """Leaves out the trials of searches, and the seeds of a winner that a wider search has beaten.

    A winner that was trained in full stays, as the first seed.
    """
    by_name = {entry.run.path.name: entry for entry in entries}
    records = {}
    for name, record in folder.searches().items():
        with entries[0].reading(folder.path / "searches" / f"{name}.json"):
            records[name] = _Search.of(record, by_name)
    entries[0].run.damage += folder.damage

    ended = [search for search in records.values() if search.has_ended]
    all_trials = {name for search in records.values() for name in search.trials}
    counted = set()
    for search in records.values():
        is_widened = any(search.trials.keys() < other.trials.keys() for other in ended)
        for entry in search.runs:
            if not is_widened:
                entry.search_notes += search.edges
                # After a search apart, a run that is also a trial is some other search's.
                is_of_other_search = search.is_apart and entry.run.path.name in all_trials
                if not is_of_other_search:
                    counted.add(entry)
            elif entry.model_name or not search.is_apart:
                # Without a name, the runs after a search apart cannot be told from the user's
                # others, so those stay.
                entry.not_counted = "a wider search picked other values"
        for name in by_name.keys() & search.trials.keys():
            by_name[name].not_counted = search.trials[name]
        if not is_widened:
            for name in by_name.keys() & search.runs_of_fold:
                by_name[name].searched = search.tried_values
    for entry in counted:
        entry.not_counted = None


class _Search(NamedTuple):
    """What a report needs of a search's record.

    Attributes:
      trials: for each trial's name, why it would be left out.
      is_apart: whether the trials had other settings than the runs.
      runs: the runs that use its winner.
      runs_of_fold: their names, if the search was of one fold.
      edges: a sentence for each winner at the edge of its grid.
    """

    trials: dict[str, str]
    has_ended: bool
    is_apart: bool
    runs: list[Entry]
    runs_of_fold: set[str]
    tried_values: dict[str, list[Any]]
    edges: list[str]

    @classmethod
    def of(cls, record: Json, by_name: dict[str, Entry]) -> "_Search":
        """Reads a record. `by_name` has the runs in its folder."""
        picked = record["picked_values"]
        trials = {}
        runs = []
        for trial in record["trials"]:
            if picked is None:
                trials[trial["name"]] = "a trial; its search has not ended yet"
            elif trial["values"] != picked:
                trials[trial["name"]] = "a trial that lost its search"
            else:
                trials[trial["name"]] = "a trial that won its search"
                runs = _runs_after(record, by_name.get(trial["name"]), by_name.values())
        return cls(
            trials,
            has_ended=picked is not None,
            is_apart=record["apart"],
            runs=runs,
            runs_of_fold=set(record.get("runs", ())),
            tried_values=searches.tried_values(record),
            edges=searches.edges(record),
        )


def _runs_after(search: Json, winner: Entry | None, entries: Iterable[Entry]) -> list[Entry]:
    """The runs that use a search's winning trial.

    They differ from it only in their seed. If the trials had settings of their own, they have its
    data, its network and the values that it picked.
    """
    if not (winner and winner.is_readable):
        return []

    def identity(entry: Entry) -> object:
        config = entry.config
        if not search["apart"]:
            return configs.essentials(config) | {"seed": None}
        data = [config.data[field] for field in ("name", "path", "viewpoints", "fold")]
        picked = [config[field] for field in search["picked_values"]]
        return [entry.model_name, config.model.to_dict(), data, picked]

    wanted = identity(winner)
    return [entry for entry in entries if entry.is_readable and identity(entry) == wanted]


def _settings(entry: Entry) -> Json:
    """The fields that decide a run's results, and that its other seeds and folds share.

    So the seed and the fold are left out. A field that the fold's own search has picked holds the
    values that were tried.
    """
    fields = configs.essentials(entry.config)
    del fields["seed"], fields["data.fold"]
    for field, tried in entry.searched.items():
        section, _, keyword = field.rpartition(".")
        if section in fields:  # As for model.head_args.NAME.
            fields[section] = {**fields[section], keyword: tried}
        else:
            fields[field] = tuple(tried)
    if "train.optimizer" in entry.searched and "train.learning_rate" not in entry.searched:
        fields["train.learning_rate"] = None  # Each optimiser has its own default.
    # The source may have moved, or have been replaced.
    source = fields["train.init_from"]
    if isinstance(source, str) and entry.initial_weights:
        fields["train.init_from"] = f"{PurePath(source).name} {entry.initial_weights[:6]}"
    return {**fields, "imported": entry.is_imported}


def _seeds_together(entries: Sequence[Entry]) -> list[list[Entry]]:
    """Groups the runs that differ only in seed and fold, in the order of `entries`."""
    by_settings: dict[str, list[list[Entry]]] = {}
    # The run that has got furthest comes first, so that it is the original and not the copy.
    for entry in sorted(entries, key=lambda entry: (not entry.is_done, -len(entry.metrics))):
        settings = digests.of_json(_settings(entry))
        _join_a_group(entry, by_settings.setdefault(settings, []))

    groups = list(itertools.chain.from_iterable(by_settings.values()))
    for group in groups:
        group.sort(key=lambda entry: entry.seed_and_fold)
    return sorted(groups, key=lambda group: min(entries.index(entry) for entry in group))


def _join_a_group(entry: Entry, groups: list[list[Entry]]) -> None:
    """Adds a run to one of the groups that have its settings, or starts a new group.

    A group has at most one run for each seed and fold. A second run of a seed is a copy if it has
    the same weights or is unfinished. Otherwise it goes to another group.
    """
    twins = []
    with_room = []
    for group in groups:
        if all(_have_same_inputs(entry, other) for other in group):
            of_same_seed = [other for other in group if other.seed_and_fold == entry.seed_and_fold]
            twins += of_same_seed
            if not of_same_seed:
                with_room.append(group)

    originals = [twin for twin in twins if not entry.is_done or twin.weights == entry.weights]
    if originals:
        originals[0].copies.append(entry)
        entry.not_counted = f"the same run as {originals[0].name}, and counted once"
    elif with_room:
        with_room[0].append(entry)
    else:
        groups.append([entry])


def _have_same_inputs(first: Entry, second: Entry) -> bool:
    """Whether two runs with the same settings also had the same data and code."""
    edited = _sections_of(code_record.edited_fields(first.code, second.code))
    # Where two folds picked other values in a section of the config, such as other arguments for a
    # head, that section's parts have other digests without any edit.
    differing = [field for field in first.searched if first.config[field] != second.config[field]]
    return have_same_data(first, second) and edited <= _sections_of(differing)


def _sections_of(fields: Iterable[str]) -> set[str]:
    return {field.partition(".")[0] for field in fields}


def _sort_key(variant: Variant) -> tuple[object, ...]:
    head = variant.config.model.head
    rank = HEAD_ORDER.index(head) if head in HEAD_ORDER else len(HEAD_ORDER)
    return variant.data, rank, variant.model, variant.capsules or 0


def _add_details(variants: Sequence[Variant]) -> None:
    """Tells variants of one name apart by their settings.

    If that is not enough, it adds their code, their data, and their folder.
    """
    settings = {variant.entries[0]: _settings(variant.entries[0]) for variant in variants}
    differing = differing_keys(list(settings.values()))
    has_several_sources = len({entry.info.digest for entry in settings} - {None}) > 1
    for variant in variants:
        entry = variant.entries[0]
        words = []
        for name, value in settings[entry].items():
            is_always_shown = name in _ALWAYS_SHOWN and not variant.given_name
            if name in differing or (is_always_shown and value):
                words.append(_shown(name, value))

        rivals = [other for other in settings if settings[other] == settings[entry]]
        if any(code_record.edited_fields(entry.code, rival.code) for rival in rivals):
            words.append(f"code={digests.of_json(entry.code)[:6]}")
        if has_several_sources or not all(have_same_data(entry, rival) for rival in rivals):
            digest = entry.info.digest or digests.of_json(entry.info.fingerprints)
            words.append(f"data={digest[:6]}")
        if sum(_have_same_inputs(entry, rival) for rival in rivals) > 1:  # It is among its rivals.
            words.append(entry.name)
        variant.detail = ", ".join(words)


def _shown(name: str, value: object) -> str:
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, dict | tuple) else value
    short_name = name if name.startswith("adversary.") else name.rpartition(".")[2]
    return f"{short_name}={text}"
