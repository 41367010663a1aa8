"""A run's folder. docs/runs.md describes its files."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from etils import epath

from sr_jax import config as configs
from sr_jax.config import Config, input_paths
from sr_jax.config.model_names import PRETRAINED_MODELS
from sr_jax.data.trained_images import TrainedImages
from sr_jax.data.types import DataInfo
from sr_jax.errors import UserError
from sr_jax.runs import checkpoints, upgrade
from sr_jax.runs.conventions import CURRENT, Conventions
from sr_jax.runs.damage import damaged, if_readable, read_mapping, read_metrics, read_status
from sr_jax.runs.selection import best_epoch
from sr_jax.runtime import buckets, console, digests, locks, storage
from sr_jax.types import Json

_METRICS = "metrics.jsonl"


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

    def has_begun(self) -> bool:
        """Whether the run has weights, or had them before it was exported."""
        return self.exists() and bool(checkpoints.epochs(self.checkpoints) or self.weights())

    @contextlib.contextmanager
    def lock(self) -> Iterator[Callable[[], None]]:
        """Keeps other writers out; see `locks.exclusive`.

        Another program's output is never overwritten.
        """
        if self.exists():
            self.config()  # This refuses a config.json that is not ours.
        else:
            self._refuse_foreign_files()
        with locks.exclusive(self.path) as confirm:
            yield confirm

    def _refuse_foreign_files(self) -> None:
        # A run that was killed as it started has the first four, and no config.json yet.
        readers: dict[str, Callable[[], object]] = {
            "status.json": lambda: read_status(self.path / "status.json"),
            "data.json": self._data_json,
            "environment.json": self.environment,
            "seen.npz": self.trained_images,
        }
        for name in ("checkpoints", _METRICS, "results", "tensorboard", *readers):
            if not storage.exists(self.path / name):
                continue
            if name not in readers or if_readable(readers[name]) is None:
                raise UserError(
                    f"{self.path} is not a run, since it has no config.json, but already has "
                    f"{name}. Choose another folder."
                )

    def note_damage(self, error: UserError) -> None:
        """Warns once that a damaged file is skipped, and adds it to `damage`.

        An unreachable bucket raises instead.
        """
        if isinstance(error, buckets.Unreachable):
            raise error
        if str(error) not in self.damage:
            self.damage.append(str(error))
            console.warn(str(error))

    @contextlib.contextmanager
    def skipping_damage(self) -> Iterator[None]:
        """If the block meets a damaged file, this notes the damage and skips the rest."""
        try:
            yield
        except UserError as error:
            self.note_damage(error)

    # The run's description.

    def create(
        self,
        config: Config,
        info: DataInfo,
        environment: Json,
        absolute_paths: bool = True,
        conventions: Conventions = CURRENT,
    ) -> None:
        """Writes the run's description. config.json comes last, since it marks a run."""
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
            config = configs.with_values(config, paths | input_paths.located(config))
        versions = {"format_version": upgrade.FORMAT_VERSION, "release": conventions.release}
        storage.write_json(self.path / "config.json", versions | config.to_dict())

    def config(self) -> Config:
        """The resolved config that the run was started with."""
        values = self._config_json()
        values.pop("release", None)
        try:
            return configs.with_values(values, {})
        except UserError as error:
            raise UserError(
                f"{self.path / 'config.json'} is damaged, or is from a later sr_jax: {error}"
            ) from error

    def conventions(self) -> Conventions:
        """Those that the run was started with."""
        release = self._config_json().get("release")
        found = upgrade.conventions(release, self._data_json)
        if found is None:
            raise UserError(
                f"{self.path} is from sr_jax {release}, which is later than this one. Upgrade it."
            )
        return found

    def _config_json(self) -> Json:
        file = self.path / "config.json"
        values = storage.read_json(file)
        version = values.pop("format_version", None) if isinstance(values, dict) else None
        if not isinstance(version, int):
            raise UserError(
                f"{file} was not written by sr_jax: it has no format_version. Choose another "
                "folder."
            )
        if version > upgrade.FORMAT_VERSION:
            raise UserError(
                f"{file} has format {version}, and this sr_jax reads up to "
                f"{upgrade.FORMAT_VERSION}. Upgrade it."
            )
        for key in ("seed", "data", "model", "train"):
            if key not in values:
                raise damaged(file, f"it has no {key}")
        return dict(values)

    def data_info(self) -> DataInfo:
        """The images' shape, classes and statistics."""
        values = upgrade.data_json(self._data_json(), self.config)
        try:
            return DataInfo.from_json(values)
        except TypeError as error:
            raise damaged(self.path / "data.json", error) from error

    def _data_json(self) -> Json:
        return read_mapping(self.path / "data.json", "shape", "classes", "mean", "std")

    def environment(self) -> Json:
        """Versions and devices, and what else the run recorded as it began."""
        return upgrade.environment(
            read_mapping(self.path / "environment.json", "device_kind", "device_count")
        )

    def readable_environment(self) -> Json:
        """`environment`, or an empty dict if its file is damaged."""
        with self.skipping_damage():
            return self.environment()
        return {}

    def initial_weights(self) -> str | None:
        """The digest of the weights in `train.init_from` when the run began, if recorded."""
        return self.readable_environment().get("initial_weights")

    def trained_code(self) -> dict[str, str]:
        """The digest of each of the user's own parts as it was trained, by field, if recorded."""
        # The final result repeats the network's digests, and outlasts a damaged environment.json.
        of_result = self.status().get("result", {}).get("code", {})
        return dict(of_result | self.readable_environment().get("code", {}))

    def check_description(self) -> None:
        """Warns if config.json or data.json has a change that affects the model's output."""
        recorded = self.readable_environment().get("digests", {})
        for name, digest in _digests(self.config(), self.data_info()).items():
            if recorded.get(name, digest) != digest:
                self.note_damage(
                    UserError(
                        f"{self.path / name} was edited or is damaged: it is not as the run wrote "
                        "it."
                    )
                )

    def model_name(self) -> str | None:
        """The name that a sweep gave the run's model, if any did."""
        file = self.path / "model_name.json"
        if storage.exists(file):
            with self.skipping_damage():
                return str(read_mapping(file, "name")["name"])
        return None

    def write_model_name(self, name: str) -> None:
        """Stores the name for tables and legends. It is no part of the run's identity."""
        if self.model_name() != name:
            storage.write_json(self.path / "model_name.json", {"name": name})

    def trained_images(self) -> TrainedImages | None:
        """The record of the images that the weights have trained on, if the run has one."""
        file = self.path / "seen.npz"
        if not storage.exists(file):
            return None
        arrays = upgrade.trained_images(storage.read_arrays(file))
        try:
            return TrainedImages.from_arrays(arrays)
        except (KeyError, ValueError) as error:
            raise damaged(file, error) from error

    def write_trained_images(self, trained: TrainedImages) -> None:
        """Stores that record."""
        storage.write_arrays(self.path / "seen.npz", trained.as_arrays())

    # How far the run has come.

    def status(self) -> Json:
        """The content of status.json.

        Its `state` is `finished`, `imported`, `diverged`, `failed` or `unfinished`, or `unreadable`
        if the file is damaged.
        """
        file = self.path / "status.json"
        if not storage.exists(file):
            return {"state": "unfinished"}
        try:
            values = read_status(file)
        except UserError as error:
            self.note_damage(error)
            return {"state": "unreadable", "message": str(error)}
        return if_readable(upgrade.status, values, self.config, self._data_json) or values

    def set_status(self, state: str, **details: Any) -> None:
        """Records how the run ended."""
        storage.write_json(self.path / "status.json", {"state": state, **details})

    def weights(self) -> str | None:
        """The digest of the final weights. None unless the run is finished or imported."""
        status = self.status()
        return status.get("result", status).get("weights")

    def best_checkpoint(self) -> int | None:
        """The epoch of the final weights, or else the best epoch so far.

        It is None if that epoch's checkpoint is missing.

        Epoch 0 has the weights that were imported, or those that fine-tuning started from.
        """
        saved, status = checkpoints.epochs(self.checkpoints), self.status()
        if status["state"] == "finished":
            epoch = status["result"]["best_epoch"]
            return epoch if epoch in saved else None
        if saved in ([], [0]):
            return max(saved, default=None)
        environment = self.readable_environment()
        records = [*self.history(max(saved)), environment.get("before_training")]
        candidates = [record for record in records if record and record["epoch"] in saved]
        return best_epoch(candidates, ties_by_loss=environment.get("ties") == "validation_loss")

    def metrics(self) -> list[Json]:
        """One record for each epoch."""
        file = self.path / _METRICS
        return read_metrics(file) if storage.exists(file) else []

    def history(self, epoch: int) -> list[Json]:
        """The records up to a checkpoint's epoch.

        If metrics.jsonl is incomplete, the checkpoint's copy is read.
        """
        try:
            history = self.metrics()
            if len(history) < epoch:
                raise damaged(self.path / _METRICS, f"it has {len(history)} of {epoch} epochs")
        except UserError as error:
            history = if_readable(read_metrics, self.checkpoints / str(epoch) / _METRICS) or []
            if len(history) < epoch:
                raise type(error)(f"{error} Restore it from a copy.") from error
            self.note_damage(error)
        return history[:epoch]

    def write_metrics(self, history: list[Json], folder: epath.Path | None = None) -> None:
        """Writes metrics.jsonl whole, since a bucket cannot append.

        By default it goes in the run's own folder.
        """
        lines = "".join(json.dumps(record, allow_nan=False) + "\n" for record in history)
        storage.write((folder or self.path) / _METRICS, lines)

    # The results of evaluations.

    def result_file(self, name: str, suffix: str = ".json") -> epath.Path:
        """Where an evaluation keeps its figures, arrays or picture."""
        return self.path / "results" / f"{name}{suffix}"

    def result(self, name: str) -> Json | None:
        """A stored evaluation, or None. A damaged one raises a `UserError`."""
        file = self.result_file(name)
        return _read_result(file, self.config) if storage.exists(file) else None

    def results(self, kind: str) -> dict[str, Json]:
        """Every stored evaluation whose name starts with `kind`, by name.

        A damaged one gives a warning.
        """
        found, read_config = {}, functools.cache(self.config)
        for file in storage.entries(self.path / "results"):
            if file.name.startswith(kind) and file.match("[!.]*.json"):
                with self.skipping_damage():
                    found[file.stem] = _read_result(file, read_config)
        return found

    def write_result(self, name: str, result: Json) -> None:
        """Stores an evaluation."""
        storage.write_json(self.result_file(name), result)

    def arrays(self, name: str) -> dict[str, np.ndarray] | None:
        """What `write_arrays` stored, or None. A damaged file raises a `UserError`."""
        file = self.result_file(name, ".npz")
        return storage.read_arrays(file) if storage.exists(file) else None

    def write_arrays(self, name: str, arrays: Mapping[str, np.ndarray]) -> None:
        """Stores arrays beside an evaluation, as an .npz."""
        storage.write_arrays(self.result_file(name, ".npz"), arrays)


def _read_result(file: epath.Path, read_config: Callable[[], Config]) -> Json:
    values = read_mapping(file)
    return if_readable(upgrade.result, file.stem, values, read_config) or values


def _digests(config: Config, info: DataInfo) -> dict[str, str]:
    """Digests of the two files.

    They ignore paths and default values, so they survive an export and an upgrade.
    """
    of_config = configs.digest(config, paths={"train.init_from": None})
    of_data = digests.of_json([info.shape, info.stored_size, info.classes, info.mean, info.std])
    return {"config.json": of_config[:16], "data.json": of_data[:16]}
