"""The splits of a run that may exist already, and the images that its weights have seen."""

import contextlib
from typing import NamedTuple

import numpy as np

from sr_jax import config as configs
from sr_jax.building import dataset
from sr_jax.config import Config
from sr_jax.data import builtin, rules
from sr_jax.data.split_data import SplitData, without_trained
from sr_jax.data.trained_images import UNKNOWN, Known, TrainedImages
from sr_jax.data.types import Source
from sr_jax.errors import UserError
from sr_jax.runs import Run, pretrained
from sr_jax.runtime import console, storage

_LOCATION = ("data.path", "data.cache", "data.mirror", "data.labels")


class SplitBasis(NamedTuple):
    """What decides a run's splits, besides its config.

    Attributes:
      has_begun: whether the run has weights already. It then keeps the splits that it has.
      rules: for reading and splitting.
      earlier: has the images that the run's initial weights had seen, as `inherited`.
    """

    has_begun: bool
    rules: rules.Rules
    earlier: TrainedImages

    def open_source(self, config: Config) -> Source:
        """Lists the run's data.

        Problems that would refuse a new run are only warnings for one that has begun.
        """
        return dataset.open_source(config, strict=not self.has_begun, rules=self.rules)

    def split(self, source: Source, config: Config) -> SplitData:
        """Reads the run's data, and makes its splits."""
        return dataset.split(source, config, self.earlier, self.rules)


def basis_of(run: Run | None, config: Config) -> SplitBasis:
    """A run that has begun keeps what it recorded.

    A new run gets the current rules, and what its source has seen.
    """
    if run is None or not run.has_begun():
        inherited = _inherited(config)
        _check_inherited(config, inherited)
        return SplitBasis(False, rules.CURRENT, inherited)
    earlier = _record(run) or _inherited(config, run.initial_weights())
    return SplitBasis(True, run.conventions().data_rules, earlier)


def load(run: Run, config: Config) -> SplitData:
    """The splits of `run`, from the data that `config` points to."""
    basis = basis_of(run, config)
    return basis.split(basis.open_source(config), config)


def changed_splits(run: Run, data: SplitData) -> list[str]:
    """The splits whose images or labels are not those that the run recorded."""
    before, now = run.data_info().fingerprints, data.info.fingerprints
    return [name for name in before if before[name] != now.get(name)]


def require_same(run: Run, data: SplitData) -> None:
    """Refuses images or labels other than those that the run began with."""
    changed = changed_splits(run, data)
    if changed:
        raise UserError(
            f"The data is not what {run.path} was trained on. These splits differ: "
            f"{', '.join(changed)}. Point data.path at the same files, or use another --workdir."
        )


def for_evaluation(run: Run, config: Config, data: SplitData) -> SplitData:
    """The run's own `data`, without the held-out images that its weights have trained on."""
    published = set()
    if config.data.name in builtin.SETS and "train" not in changed_splits(run, data):
        published = set(data.splits)
        if _is_imported(run):
            published.discard("validation")
    return without_trained(data, trained_images(run, config, data), published)


def trained_images(run: Run, now: Config, data: SplitData | None = None) -> TrainedImages:
    """The images that the weights of `run` have trained on.

    If the run's record is missing or lacks its groups, its training split is made again, and
    recorded if it is the same.

    Args:
      run: any run that has weights.
      now: the config of the work at hand. The run's data is also looked for where this has its own.
      data: the run's splits, if they have been loaded already.
    """
    record, stored = _record(run), run.config()
    if record and not (record.own.has_only_keys and stored.data.name == "custom"):
        return record

    if data is None or "train" in changed_splits(run, data):
        data = _load_again(run, now)
    if data is None:
        return (
            record._replace(is_complete=record.is_complete and not stored.data.groups)
            if record
            else UNKNOWN
        )
    if _is_imported(run):  # The authors' code does not record which images it held out.
        details = [data.details[name] for name in ("train", "validation") if name in data.details]
        return TrainedImages(Known.of(np.concatenate([each.identities for each in details])))
    with contextlib.suppress(UserError):  # The folder may be read-only.
        run.write_trained_images(data.trained)
    return data.trained


def _is_imported(run: Run) -> bool:
    return bool(run.status()["state"] == "imported")


def _record(run: Run) -> TrainedImages | None:
    with run.skipping_damage():
        return run.trained_images()
    return None


def _load_again(run: Run, now: Config) -> SplitData | None:
    """The splits that `run` trained with, or None if its data is no longer there.

    Nothing new is downloaded.
    """
    stored = run.config()
    places = []
    is_still_there = stored.data.path and storage.exists(storage.locate(stored.data.path))
    if stored.data.name == "digits" or is_still_there:
        places.append(stored)
    if now.data.name == stored.data.name:
        places.append(configs.with_values(stored, {field: now[field] for field in _LOCATION}))
    for config in places:
        with contextlib.suppress(UserError), console.speaking_for(f"the data of {run.path.name}"):
            data = load(run, config)
            if "train" not in changed_splits(run, data):
                return data
    return None


def _inherited(config: Config, weights: str | None = None) -> TrainedImages:
    """What the weights of `train.init_from` have seen.

    If `weights` is given, that run must still have them.
    """
    if not config.train.init_from:
        return TrainedImages()
    source = pretrained.named(config.train.init_from)
    if not source.exists() or (weights and source.weights() not in (weights, None)):
        return UNKNOWN
    return trained_images(source, config).handed_on()


def _check_inherited(config: Config, inherited: TrainedImages) -> None:
    """Tells the user if a new run cannot know which images to keep out of its held-out splits."""
    name = config.train.init_from
    if inherited.is_complete or not pretrained.named(name).exists():
        return
    cause = (
        f"{name} has no whole record of its training images and groups, or started from such a run"
    )
    advice = (
        f"Run `sr-jax eval {name} --config.data.path=ITS_ORIGINAL_DATA` once, which records them."
    )
    its_path = pretrained.named(name).config().data.path
    our_path = str(storage.locate(config.data.path or ""))
    has_same_path = config.data.name not in builtin.SETS and its_path == our_path
    if has_same_path and not len(inherited.inherited.keys):
        raise UserError(
            f"{cause}, and {its_path} has changed since. So no image there can be held out. "
            f"{advice}"
        )
    console.warn(
        f"{cause}. If it trained on any of these images, the held-out figures will be too good. "
        f"{advice}"
    )
