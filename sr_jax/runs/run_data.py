"""The data of a run that may exist already: the splits that it has, and the images that its weights
have seen.
"""

import contextlib
import dataclasses
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from sr_jax import config as configs
from sr_jax.config import Config
from sr_jax.data import builtin, loading, seen, splits
from sr_jax.data.loading import SplitData
from sr_jax.data.seen import Seen
from sr_jax.data.types import Source
from sr_jax.errors import UserError
from sr_jax.runs import checkpoints
from sr_jax.runs.folder import Run
from sr_jax.runtime import console, storage

_UNKNOWN = Seen(is_complete=False)
_LOCATION = ("data.path", "data.cache", "data.mirror", "data.labels")


class Past(NamedTuple):
    """What decides a run's splits, besides its config.

    Attributes:
      has_begun: whether the run has weights already. It then keeps the splits that it has.
      rule: the version of the rule for splits.
      earlier: the images that its initial weights had seen.
    """

    has_begun: bool
    rule: int
    earlier: Seen

    def open_source(self, config: Config) -> Source:
        """Lists the run's data.

        Problems that would refuse a new run are only warnings for one that has begun.
        """
        return loading.open_source(config, strict=not self.has_begun, rule=self.rule)

    def split(self, source: Source, config: Config) -> SplitData:
        """Reads the run's data, and makes its splits."""
        return loading.split_source(source, config, self.earlier, self.rule)


def past_of(run: Run, config: Config) -> Past:
    """A run that has begun keeps what it recorded.

    A new run gets the current rule, and what its source has seen.
    """
    if not (run.exists() and (checkpoints.epochs(run.checkpoints) or run.weights())):
        return Past(False, splits.RULE, _inherited(config, is_new=True))
    return Past(
        True, run.data_info().split_rule, _record(run) or _inherited(config, run.initial_weights())
    )


def load(run: Run, config: Config) -> SplitData:
    """The splits of `run`, from the data that `config` points to."""
    past = past_of(run, config)
    return past.split(past.open_source(config), config)


def changed_splits(run: Run, data: SplitData) -> list[str]:
    """The splits whose images or labels are not those that the run recorded."""
    before, now = run.data_info().fingerprints, data.info.fingerprints
    return [name for name in before if before[name] != now.get(name)]


def require_same(run: Run, data: SplitData) -> None:
    """Refuses images or labels other than those that the run began with."""
    if changed := changed_splits(run, data):
        raise UserError(
            f"The data is not what {run.path} was trained on. These splits differ: "
            f"{', '.join(changed)}. Point data.path at the same files, or use another --workdir."
        )


def seen_by(run: Run, now: Config, data: SplitData | None = None) -> Seen:
    """The images that the weights of `run` have trained on.

    A run of an earlier release has no record, so its training split is made again, and recorded if
    it is the same.

    Args:
      run: any run that has weights.
      now: the config of the work at hand. The run's data is also looked for where this has its own.
      data: the run's splits, if they have been loaded already.
    """
    if record := _record(run):
        return record
    if data is None or "train" in changed_splits(run, data):
        data = _load_again(run, now)
    if data is None:
        return _UNKNOWN
    # The authors' code does not record which images it held out.
    if run.status()["state"] == "imported":
        keys = [data.keys[name] for name in ("train", "validation") if name in data.keys]
        return Seen(np.unique(np.concatenate(keys)))
    with contextlib.suppress(UserError):  # The folder may be read-only.
        seen.write(run.path, data.seen)
    return data.seen


def for_evaluation(run: Run, config: Config, data: SplitData) -> SplitData:
    """The run's own `data`, without the held-out images that its weights have trained on."""
    trained, standard = seen_by(run, config, data), set()
    if config.data.name in builtin.SETS and "train" not in changed_splits(run, data):
        standard = data.splits.keys() - (
            {"validation"} if run.status()["state"] == "imported" else set()
        )
    return without_seen(data, trained, standard)


def without_seen(data: SplitData, trained: Seen, standard: Collection[str] = ()) -> SplitData:
    """`data`, where no split but `train` has an image that the weights have `trained` on.

    `info.seen` counts those.

    The `standard` splits of a built-in set keep any copies of their own training images, as
    published figures do.
    """
    everything = trained.handed_on().inherited
    kept, keys, names, counts = (
        dict(data.splits),
        dict(data.keys),
        dict(data.names),
        dict(data.info.seen),
    )
    for name in kept.keys() - {"train"}:
        is_seen = seen.is_among(
            data.keys[name], trained.inherited if name in standard else everything
        )
        if is_seen.any():
            kept[name], keys[name], names[name] = (
                kept[name].take(~is_seen),
                keys[name][~is_seen],
                names[name][~is_seen],
            )
        count = (counts.get(name) or 0) + int(is_seen.sum())
        counts[name] = count if count or trained.is_complete else None
    return SplitData(dataclasses.replace(data.info, seen=counts), kept, keys, data.seen, names)


def _record(run: Run) -> Seen | None:
    try:
        return seen.read(run.path)
    except UserError as error:
        run.note_damage(error)
        return None


def _load_again(run: Run, now: Config) -> SplitData | None:
    """The splits that `run` trained with, or None if its data is no longer there.

    Nothing new is downloaded.
    """
    stored = run.config()
    is_there = stored.data.name == "digits" or (
        stored.data.path and storage.exists(storage.locate(stored.data.path))
    )
    places = [stored] if is_there else []
    if now.data.name == stored.data.name:
        places.append(configs.with_values(stored, {field: now[field] for field in _LOCATION}))
    for config in places:
        with contextlib.suppress(UserError), console.speaking_for(f"the data of {run.path.name}"):
            data = load(run, config)
            if "train" not in changed_splits(run, data):
                return data
    return None


def _inherited(config: Config, weights: str | None = None, is_new: bool = False) -> Seen:
    """What the weights of `train.init_from` have seen.

    If `weights` is given, that run must still have them.
    """
    if not (name := config.train.init_from):
        return Seen()
    source = Run(seen.folder_of(name))
    if not source.exists() or (weights and source.weights() not in (weights, None)):
        return _UNKNOWN
    earlier = seen_by(source, config).handed_on()
    if is_new and not earlier.is_complete:
        cause = (
            f"{name} is from a release that did not record "
            "its training images, or started from such a run"
        )
        advice = (
            f"Run `sr-jax eval {name} "
            "--config.data.path=ITS_ORIGINAL_DATA` once, which records them."
        )
        before, is_built_in = source.config().data.path, config.data.name in builtin.SETS
        if not (is_built_in or len(earlier.inherited)) and before == str(
            storage.locate(config.data.path or "")
        ):
            raise UserError(
                f"{cause}, and {before} has changed since. So no image there can be held out. "
                f"{advice}"
            )
        console.warn(
            f"{cause}. If it trained on any of these images, the held-out figures will be too "
            f"good. {advice}"
        )
    return earlier
