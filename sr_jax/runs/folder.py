"""A run's folder. docs/runs.md describes its files."""

import contextlib
import dataclasses
import importlib.metadata
import io
import json
import platform
from collections.abc import Callable, Iterator, Mapping
from pathlib import PurePath
from typing import Any

import jax
import numpy as np
from etils import epath

from sr_jax import __version__
from sr_jax import config as configs
from sr_jax.config import Config
from sr_jax.config.parts import own_parts
from sr_jax.data import seen
from sr_jax.data.types import DataInfo
from sr_jax.errors import UserError
from sr_jax.runs import checkpoints, code_digest, formats, input_paths, presence
from sr_jax.runs.selection import best_epoch
from sr_jax.runtime import buckets, console, storage
from sr_jax.runtime.parallel import DeviceGroup
from sr_jax.runtime.wording import PRETRAINED_MODELS
from sr_jax.types import Json

FORMAT_VERSION = 1
_FIRST_FILES: dict[str, Callable[[epath.Path], object]] = {
    "status.json": formats.status,
    "data.json": formats.data_info,
    "environment.json": formats.environment,
    seen.FILE: lambda file: seen.read(file.parent),
}
"""The files that a run writes before config.json, each with the reader that tells it from a file of
the user's.
"""


class Run:
    """The folder at `path`, which need not exist yet.

    Attributes:
      damage: a message for each damaged file that was found and skipped.
    """

    def __init__(self, path: storage.PathLike) -> None:
        self.path = storage.locate(path)
        self.checkpoints = self.path / "checkpoints"
        self.tensorboard = self.path / "tensorboard"
        self.profile = self.path / "profile"
        self.damage: list[str] = []

    @classmethod
    def open(cls, path: storage.PathLike) -> "Run":
        """The run at `path`, which must exist."""
        run = cls(path)
        if not run.exists():
            raise UserError(
                f"{path} is not a run: it has no config.json. Give the --workdir of a training or "
                f"an import, or a pretrained model: {', '.join(PRETRAINED_MODELS)}."
            )
        return run

    def exists(self) -> bool:
        """Whether a run has been started here."""
        return storage.exists(self.path / "config.json")

    @contextlib.contextmanager
    def lock(self) -> Iterator[Callable[[], None]]:
        """Keeps other writers out; see `storage.exclusive`.

        Another program's output is never overwritten.
        """
        if self.exists():
            self.config()
        elif foreign := self._foreign_entry():
            raise UserError(
                f"{self.path} is not a run, since it has no config.json, but already has "
                f"{foreign}. Choose another folder."
            )
        with storage.exclusive(self.path) as confirm, presence.announced(self.path):
            yield confirm

    def _foreign_entry(self) -> str | None:
        for name in ("checkpoints", "metrics.jsonl", "results", "tensorboard", *_FIRST_FILES):
            read = _FIRST_FILES.get(name)
            if storage.exists(self.path / name) and not (
                read and formats.if_readable(read, self.path / name)
            ):
                return name
        return None

    def note_damage(self, error: UserError) -> None:
        """Warns once that a damaged file is skipped, and adds it to `damage`.

        An unreachable bucket raises instead.
        """
        if isinstance(error, buckets.Unreachable):
            raise error
        if str(error) not in self.damage:
            self.damage.append(str(error))
            console.warn(str(error))

    def create(
        self, config: Config, info: DataInfo, environment: Json, absolute_paths: bool = True
    ) -> None:
        """Writes the run's description. config.json is written last, because it marks the folder as
        a run.
        """
        storage.write_json(self.path / "data.json", dataclasses.asdict(info))
        storage.write_json(
            self.path / "environment.json", {**environment, "digests": _digests(config, info)}
        )
        if absolute_paths:
            paths = {
                field: str(storage.locate(config[field]))
                for field in ("data.path", "data.cache")
                if config[field]
            }
            config = configs.with_values(config, {**paths, **input_paths.located(config)})
        values = config.to_dict()
        storage.write_json(self.path / "config.json", {"format_version": FORMAT_VERSION, **values})

    def config(self) -> Config:
        """The resolved config that the run was started with."""
        file = self.path / "config.json"
        values = storage.read_json(file)
        version = values.pop("format_version", None) if isinstance(values, dict) else None
        if not isinstance(version, int):
            raise UserError(
                f"{file} was not written by sr_jax: it has no format_version. Choose another "
                "folder."
            )
        if version > FORMAT_VERSION:
            raise UserError(
                f"{file} has format {version}, and this sr_jax reads up to {FORMAT_VERSION}. "
                "Upgrade it."
            )
        if missing := [key for key in ("seed", "data", "model", "train") if key not in values]:
            raise formats.damaged(file, f"it has no {missing[0]}")
        try:
            return configs.with_values(values, {})
        except UserError as error:
            raise UserError(f"{file} is damaged, or is from a later sr_jax: {error}") from error

    def require_same(self, config: Config) -> None:
        """Refuses a config that would give other results than the run's own."""
        stored = self.config()
        if self._starts_from(config.train.init_from):
            stored = configs.with_values(stored, {"train.init_from": config.train.init_from})
        if changed := configs.differences(stored, config):
            raise UserError(
                f"{self.path} was started with another config, says its config.json:\n  "
                + "\n  ".join(changed)
                + "\nUse the same values to resume it, or another --workdir for a new run."
            )
        source = config.train.init_from
        recorded, now = (
            (self.initial_weights(), Run(seen.folder_of(source)).weights())
            if source
            else (None, None)
        )
        if recorded and now and recorded != now:
            console.warn(
                f"{source} has been replaced since {self.path} started from it, so this run rests "
                "on the earlier weights. To start from the new ones, use another --workdir."
            )

    def _starts_from(self, source: str | None) -> bool:
        """Whether `source` is the run that this one started from, even if that has moved or was
        deleted.
        """
        before = self.config().train.init_from
        if not (source and before):
            return False
        if before == source or (
            source not in PRETRAINED_MODELS and before == str(storage.locate(source))
        ):
            return True
        recorded, weights = self.initial_weights(), Run(source).weights()
        return (
            recorded == weights
            if recorded and weights
            else PurePath(before).name == PurePath(source).name
        )

    def data_info(self) -> DataInfo:
        """The images' shape, classes and statistics."""
        return formats.data_info(self.path / "data.json")

    def environment(self) -> Json:
        """Versions and devices."""
        return formats.environment(self.path / "environment.json")

    def initial_weights(self) -> str | None:
        """The digest of the weights that `train.init_from` had when the run began, if it was
        recorded.
        """
        return self.readable_environment().get("initial_weights")

    def readable_environment(self) -> Json:
        """`environment`, or an empty dict if its file is damaged."""
        try:
            return self.environment()
        except UserError as error:
            self.note_damage(error)
            return {}

    def check_description(self) -> None:
        """Warns if config.json or data.json has changed in a way that affects the model's output."""
        recorded = self.readable_environment().get("digests", {})
        for name, digest in _digests(self.config(), self.data_info()).items():
            if recorded.get(name, digest) != digest:
                self.note_damage(
                    UserError(
                        f"{self.path / name} was edited or is damaged: it is not as the run wrote "
                        "it."
                    )
                )

    def trained_code(self) -> dict[str, str]:
        """For each field that names a part of the user's own, the digest of its code at training,
        if recorded.
        """
        if not (own := own_parts(self.config())):
            return {}
        recorded = {
            **self.status().get("result", {}).get("code", {}),
            **self.readable_environment().get("code", {}),
        }
        return {
            field: value
            for field, value in recorded.items()
            if code_digest.is_comparable(own.get(field, ""), value)
        }

    def edited_parts(self, config: Config) -> list[str]:
        """The user's parts, as `field=module:name`, whose code is no longer what the run was
        trained with.
        """
        before, now = self.trained_code(), code_digest.digests(config)
        return [
            f"{field}={own_parts(config)[field]}"
            for field in now
            if before.get(field, now[field]) != now[field]
        ]

    def status(self) -> Json:
        """`state` is `finished`, `imported`, `diverged`, `failed` or `unfinished`; `unreadable` for
        a damaged file.
        """
        file = self.path / "status.json"
        try:
            return formats.status(file) if storage.exists(file) else {"state": "unfinished"}
        except UserError as error:
            self.note_damage(error)
            return {"state": "unreadable", "message": str(error)}

    def set_status(self, state: str, **details: Any) -> None:
        """Records how the run ended."""
        storage.write_json(self.path / "status.json", {"state": state, **details})

    def weights(self) -> str | None:
        """The digest of the final weights. None unless the run is finished or imported."""
        status = self.status()
        return status.get("result", status).get("weights")

    def best_checkpoint(self) -> int | None:
        """The epoch of the final weights, or else the best epoch so far.

        None if its checkpoint is missing.
        """
        saved, status = checkpoints.epochs(self.checkpoints), self.status()
        if status["state"] == "finished":
            return epoch if (epoch := status["result"]["best_epoch"]) in saved else None
        if saved in ([], [0]):  # An imported run's weights are those of epoch 0.
            return max(saved, default=None)
        return self.best_of([row for row in self.history(max(saved)) if row["epoch"] in saved])

    def best_of(self, history: list[Json]) -> int:
        """`best_epoch` by the rule that this run was started with."""
        return best_epoch(history, self.readable_environment().get("ties") == "validation_loss")

    def metrics(self) -> list[Json]:
        """One record for each epoch."""
        file = self.path / "metrics.jsonl"
        return formats.metrics(file) if storage.exists(file) else []

    def history(self, epoch: int) -> list[Json]:
        """The records up to a checkpoint's epoch.

        If metrics.jsonl is incomplete, the checkpoint's copy is read.
        """
        copy = self.checkpoints / str(epoch) / "metrics.jsonl"
        try:
            if len(history := self.metrics()) < epoch:
                raise formats.damaged(
                    self.path / copy.name, f"it has {len(history)} of {epoch} epochs"
                )
        except UserError as error:
            if len(history := formats.if_readable(formats.metrics, copy) or []) < epoch:
                raise type(error)(f"{error} Restore it from a copy.") from error
            self.note_damage(error)
        return history[:epoch]

    def write_metrics(self, history: list[Json], folder: epath.Path | None = None) -> None:
        """Writes metrics.jsonl whole, since a bucket cannot append.

        By default it goes in the run's own folder.
        """
        lines = "".join(json.dumps(row, allow_nan=False) + "\n" for row in history)
        storage.write((folder or self.path) / "metrics.jsonl", lines)

    def result_file(self, name: str, suffix: str = ".json") -> epath.Path:
        """Where an evaluation keeps its figures, arrays or picture."""
        return self.path / "results" / f"{name}{suffix}"

    def write_result(self, name: str, result: Json) -> None:
        """Stores an evaluation."""
        storage.write_json(self.result_file(name), result)

    def result(self, name: str) -> Json | None:
        """A stored evaluation, or None. A damaged one raises a `UserError`."""
        file = self.result_file(name)
        return formats.mapping(file) if storage.exists(file) else None

    def results(self, kind: str) -> dict[str, Json]:
        """Every stored evaluation whose name starts with `kind`, by name.

        A damaged one gives a warning.
        """
        found = {}
        for file in storage.entries(self.path / "results"):
            if (
                file.name.startswith(kind)
                and file.suffix == ".json"
                and not file.name.startswith(".")
            ):
                try:
                    found[file.stem] = formats.mapping(file)
                except UserError as error:
                    self.note_damage(error)
        return found

    def write_arrays(self, name: str, arrays: Mapping[str, np.ndarray]) -> None:
        """Stores arrays beside an evaluation, as an .npz."""
        buffer = io.BytesIO()
        np.savez_compressed(buffer, allow_pickle=False, **arrays)
        storage.write(self.result_file(name, ".npz"), buffer.getvalue())

    def arrays(self, name: str) -> dict[str, np.ndarray] | None:
        """What `write_arrays` stored, or None. A damaged file raises a `UserError`."""
        file = self.result_file(name, ".npz")
        return storage.read_arrays(file) if storage.exists(file) else None


def _digests(config: Config, info: DataInfo) -> dict[str, str]:
    """Digests of the two files.

    They ignore paths and default values, so they survive an export and an upgrade.
    """
    defaults = configs.essentials(configs.default())
    fields = {
        name: value for name, value in configs.essentials(config).items() if value != defaults[name]
    }
    parts = {
        "config.json": {**fields, "train.init_from": None},
        "data.json": [info.shape, info.stored_size, info.classes, info.mean, info.std],
    }
    return {name: code_digest.digest(part)[:16] for name, part in parts.items()}


def environment_of(group: DeviceGroup) -> Json:
    """Versions and devices, for environment.json."""
    packages = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
    return {
        "versions": {
            "sr_jax": __version__,
            "python": platform.python_version(),
            **{name: importlib.metadata.version(name) for name in packages},
        },
        "platform": group.devices[0].platform,
        "device_kind": group.devices[0].device_kind,
        "device_count": len(group.devices),
        "process_count": jax.process_count() if len(group.local) < len(group.devices) else 1,
    }
