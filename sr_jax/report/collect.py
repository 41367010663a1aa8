"""Finds the runs in a folder, and groups those that are seeds or folds of one experiment."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import PurePath
from typing import TypeVar

from sr_jax import config as configs
from sr_jax.config import Config
from sr_jax.config.fields import CNN_HEADS
from sr_jax.config.parts import NETWORK_FIELDS, own_parts
from sr_jax.errors import UserError
from sr_jax.report.entry import Entry
from sr_jax.runs import SweepFolder
from sr_jax.runs.code_digest import digest
from sr_jax.runtime import storage
from sr_jax.runtime.wording import HEAD_ORDER, capsule_count, model_name
from sr_jax.training import plan
from sr_jax.types import Json

Item = TypeVar("Item")
Key = TypeVar("Key")

SIZES = ("parameters", "flops_per_image")
_OPTIMISER_NAMES = {"sgd": "SGD", "adamw": "AdamW", "sgd_muon": "SGD and Muon"}
_ALWAYS_SHOWN = ("adversary.eps", "train.init_from")
"""When one of these fields is set, the model's name alone would mislead."""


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
    def model(self) -> str:
        """The paper's name for the head."""
        return model_name(self.config.model)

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
        return (
            None
            if self.entries[0].is_imported
            else optimiser(*(entry.config for entry in self.entries))
        )

    @functools.cached_property
    def label(self) -> str:
        """The name in a plot's legend."""
        width = "" if self.capsules in (None, 32) else f" ×{self.capsules}"
        return f"{self.model}{width} {self.detail}".strip()

    @functools.cached_property
    def size(self) -> Json:
        """`parameters` and `flops_per_image`.

        If no run stored them they are counted, but never by the user's code.
        """
        for entry in self.entries:
            stored = entry.status.get("result", entry.status)
            if all(isinstance(stored.get(key), int) for key in SIZES):
                return {key: stored[key] for key in SIZES}
        if not own_parts(self.config, NETWORK_FIELDS):
            with self.entries[0].reading(self.entries[0].run.path):
                cost = plan.cost(self.config, self.entries[0].info)
                return {key: cost[key] for key in SIZES}
        return {}


def optimiser(*runs: Config) -> str:
    """The optimiser and its learning rate, such as `SGD 0.1`.

    Each fold may have picked another rate.
    """
    name, rates = runs[0].train.optimizer, sorted({config.train.learning_rate for config in runs})
    return f"{_OPTIMISER_NAMES.get(name, name)} {' or '.join(f'{rate:g}' for rate in rates)}"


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


def collect(folder: SweepFolder) -> tuple[list[Entry], list[Variant]]:
    """Every run in the folder, and the variants that the tables show."""
    entries = [Entry(run, name or run.path.name) for name, run in folder.named_runs().items()]
    if not entries:
        raise UserError(
            f"There are no runs in {folder.path}. Give the --workdir of a sweep or of one run."
        )
    run_names = {entry.weights: entry.name for entry in reversed(entries) if entry.is_done}
    for entry in entries:
        entry.run_names = run_names
    in_sweeps = [entry for entry in entries if entry.run.path != folder.path]
    for parent, siblings in grouped(in_sweeps, lambda entry: entry.run.path.parent).items():
        _mark_trials(SweepFolder(parent), siblings)
    groups = _seeds_together(
        [entry for entry in entries if entry.is_readable and not entry.not_counted]
    )
    variants = sorted(map(Variant, groups, _data_names([group[0] for group in groups])), key=_place)
    for same_name in grouped(
        variants, lambda variant: (variant.data, variant.model, variant.capsules)
    ).values():
        _add_details(same_name)
    return entries, variants


def _mark_trials(folder: SweepFolder, entries: Sequence[Entry]) -> None:
    """Leaves out the trials of learning rates.

    A winner that was trained in full stays, as the first seed.
    """
    reasons, winners = {}, set()
    searched: dict[str, tuple[float, ...]] = {}
    for file in (
        file for file in storage.entries(folder.path / "searches") if file.match("[!.]*.json")
    ):
        with entries[0].reading(file):
            search = storage.read_json(file)
            searched |= dict.fromkeys(
                search.get("runs", ()), tuple(t["learning_rate"] for t in search["trials"])
            )
            for trial in search["trials"]:
                if search["picked"] is None:
                    reasons[trial["name"]] = "a trial; no learning rate is picked yet"
                elif trial["learning_rate"] != search["picked"]:
                    reasons[trial["name"]] = "another learning rate was picked"
                elif search.get("apart"):
                    reasons[trial["name"]] = "a trial, whose learning rate was picked"
                else:
                    winners.add(trial["name"])
    for entry in entries:
        entry.not_counted = (
            None if entry.run.path.name in winners else reasons.get(entry.run.path.name)
        )
        entry.searched_rates = searched.get(entry.run.path.name, ())


def _settings(entry: Entry) -> Json:
    """Everything that decides a run's results, except its seed, its fold and the contents of its
    data.
    """
    fields = {
        name: value
        for name, value in configs.essentials(entry.config).items()
        if name not in ("seed", "data.fold")
    }
    fields["train.learning_rate"] = entry.searched_rates or fields["train.learning_rate"]
    # The source may have moved, or have been replaced.
    if fields["train.init_from"] and entry.initial_weights:
        fields["train.init_from"] = (
            f"{PurePath(fields['train.init_from']).name} {entry.initial_weights[:6]}"
        )
    return {
        **fields,
        "code": digest(entry.code)[:6] if entry.code else None,
        "imported": entry.is_imported,
    }


def _seeds_together(entries: Sequence[Entry]) -> list[list[Entry]]:
    """Groups the runs that differ only in seed and fold.

    A group has at most one run for each seed and fold.

    A second run of a seed is a copy if it has the same weights or is unfinished. Otherwise it goes
    to another group.
    """
    by_settings: dict[str, list[list[Entry]]] = {}
    for entry in sorted(entries, key=lambda entry: (not entry.is_done, -len(entry.metrics))):
        groups = by_settings.setdefault(digest(_settings(entry)), [])
        alike = [group for group in groups if all(_have_same_data(entry, other) for other in group)]
        twins = [
            other
            for group in alike
            for other in group
            if other.seed_and_fold == entry.seed_and_fold
        ]
        if original := next(
            (twin for twin in twins if not entry.is_done or twin.weights == entry.weights), None
        ):
            original.copies.append(entry)
            entry.not_counted = f"the same run as {original.name}, and counted once"
        elif free := [group for group in alike if not any(twin in group for twin in twins)]:
            free[0].append(entry)
        else:
            groups.append([entry])
    found = [
        sorted(group, key=lambda entry: entry.seed_and_fold)
        for groups in by_settings.values()
        for group in groups
    ]
    return sorted(found, key=lambda group: min(map(entries.index, group)))


def _have_same_data(first: Entry, second: Entry) -> bool:
    """Whether two runs with the same settings were given the same images and labels."""
    a, b = first.info, second.info
    if (a.classes, a.shape, a.official) != (b.classes, b.shape, b.official):
        return False
    if a.digest and b.digest:
        return a.digest == b.digest
    # The first release stored only a digest of each split, and the splits may depend on the seed.
    if first.config.seed == second.config.seed or a.examples != b.examples:
        return a.fingerprints == b.fingerprints
    same = {
        name: a.fingerprints.get(name) == b.fingerprints.get(name)
        for name in ("train", "validation", "test")
    }
    if same["test"]:  # Two seeds that hold out the same images must also train on the same ones.
        return (a.mean, a.std) == (b.mean, b.std) and (same["train"] or not same["validation"])
    return (
        _path(first) == _path(second)
        and _may_have_drawn_test_set(first)
        and _may_have_drawn_test_set(second)
    )


def _may_have_drawn_test_set(entry: Entry) -> bool:
    """Whether the test set has the size that `data.test_fraction` gives, which is rounded in each
    class.
    """
    data, examples = entry.config.data, entry.info.examples
    if data.name != "custom" and not data.name.startswith("tfds:"):
        return False
    expected = data.test_fraction * sum(examples.values())
    return bool(data.limit or abs(examples.get("test", 0) - expected) <= len(entry.info.classes))


def _path(entry: Entry) -> tuple[str, ...]:
    """The parts of the path to the user's own data. Other data has none."""
    return (
        PurePath(entry.config.data.path or "").parts if entry.config.data.name == "custom" else ()
    )


def _data_names(entries: Sequence[Entry]) -> list[str]:
    """Names each run's data set.

    The user's own data gets the shortest end of its path that is unique.
    """

    def first_path(entry: Entry) -> tuple[str, ...]:
        """A data set that has moved keeps its first name."""
        same = (other for other in entries if other is entry or _is_same_source(entry, other))
        return _path(next(same))

    paths, names = [first_path(entry) for entry in entries], []
    for entry, path in zip(entries, paths, strict=True):
        name, views = entry.config.data.name, entry.config.data.viewpoints
        if name == "custom":
            ends = (path[-length:] for length in range(1, len(path)))
            end = next(
                (e for e in ends if all(other[-len(e) :] != e for other in paths if other != path)),
                path,
            )
            name = f"custom:{PurePath(*end).as_posix() if end else ''}"
        names.append(name if views == "all" else f"{name} {views}")
    return names


def _is_same_source(first: Entry, second: Entry) -> bool:
    a, b = first.info, second.info
    if not (_path(first) and _path(second)):
        return False
    return (
        a.digest == b.digest
        if a.digest and b.digest
        else bool(a.fingerprints) and a.fingerprints == b.fingerprints
    )


def _place(variant: Variant) -> tuple[object, ...]:
    head = variant.config.model.head
    rank = HEAD_ORDER.index(head) if head in HEAD_ORDER else len(HEAD_ORDER)
    return variant.data, rank, variant.model, variant.capsules or 0


def _add_details(variants: Sequence[Variant]) -> None:
    """Tells variants of one name apart by their settings.

    If that is not enough, by their data, and then by folder.
    """
    firsts = [variant.entries[0] for variant in variants]
    settings = [_settings(entry) for entry in firsts]
    differing = [
        name for name, value in settings[0].items() if any(own[name] != value for own in settings)
    ]
    details = [
        [
            _shown(name, value)
            for name, value in own.items()
            if name in differing or (name in _ALWAYS_SHOWN and value)
        ]
        for own in settings
    ]
    has_several_sources = len({entry.info.digest for entry in firsts} - {None}) > 1
    for variant, entry, detail in zip(variants, firsts, details, strict=True):
        rivals = [
            other
            for other, other_detail in zip(firsts, details, strict=True)
            if other_detail == detail
        ]
        same_data = [rival for rival in rivals if _have_same_data(entry, rival)]
        parts = list(detail)
        if has_several_sources or len(same_data) < len(rivals):
            parts.append(f"data={(entry.info.digest or digest(entry.info.fingerprints))[:6]}")
        if len(same_data) > 1:
            parts.append(entry.name)
        variant.detail = ", ".join(parts)


def _shown(name: str, value: object) -> str:
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, dict | tuple) else value
    return f"{name if name.startswith('adversary.') else name.rpartition('.')[2]}={text}"
