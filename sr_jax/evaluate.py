"""A model's accuracy on a split, and its answers for image files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sr_jax import console, data, shipped, storage, trained
from sr_jax.batches import in_batches
from sr_jax.config import Config
from sr_jax.data import Dataset, Examples, folders, images, splits
from sr_jax.errors import UserError
from sr_jax.parallel import Devices
from sr_jax.runs import Run
from sr_jax.trained import Model
from sr_jax.types import Json


class Scores(NamedTuple):
    """The share classified correctly, the mean cross-entropy, and the label given to each image."""

    accuracy: float
    loss: float
    predictions: np.ndarray


def log_probs(model: Model, pixels: np.ndarray, devices: Devices = None) -> np.ndarray:
    """[N, classes], for N images that are uint8, or float in [0, 1]."""
    size = min(model.batch_size, len(pixels))
    return np.asarray(in_batches(lambda m, x: m(x), model, [pixels], size, devices))


def score(model: Model, examples: Examples, devices: Devices = None) -> Scores:
    """Counts every example once."""
    output = log_probs(model, examples.images, devices)
    predictions = output.argmax(axis=1)
    loss = -np.take_along_axis(output, examples.labels[:, None], axis=1).mean(dtype=np.float64)
    return Scores(float(np.mean(predictions == examples.labels)), float(loss), predictions)


class Opened(NamedTuple):
    """A run with its model and data."""

    run: Run
    config: Config
    model: Model
    dataset: Dataset

    def split(self, name: str) -> Examples:
        """A split's examples, as the model takes them."""
        if name not in self.dataset.splits:
            raise UserError(f"This run has no split {name!r}. It has: {', '.join(self.dataset.splits)}.")
        pixels, labels = self.dataset.splits[name]
        return Examples(images.centre_crop(pixels, self.model.image_shape), labels)

    def provenance(self, split: str) -> Json:
        """What a result on `split` rests on. A stored result is reused only while this is the same."""
        return {
            "split": split,
            "fingerprint": self.dataset.info.fingerprints[split],
            "weights": self.model.fingerprint(),
            "dtype": self.config.model.dtype,
            "precision": self.config.model.precision,
            "official_data": self.dataset.info.official,
            "selected_on": self.config.train.select_on,
        }


def open_run(path: storage.PathLike, changes: Mapping[str, Any] | None = None) -> Opened:
    """Loads a run's best checkpoint and its data. `changes` may say where the data is now."""
    run = Run.open(shipped.working_folder(path))
    config = trained.config_of(run, changes or {})
    model, dataset, before = trained.restore(run, config), data.load(config), run.data_info()
    if (dataset.info.shape, dataset.info.classes) != (before.shape, before.classes):
        raise UserError(
            f"The data now has images {dataset.info.shape} in {len(dataset.info.classes)} classes, and does not match "
            f"the run's: {before.shape}, with {', '.join(before.classes[:10])}. Point data.path at the run's data."
        )
    changed = [name for name, digest in before.fingerprints.items() if dataset.info.fingerprints.get(name) != digest]
    if changed == ["test"] and dataset.info.official:
        console.say(f"This is the official test set. The run was tested on {before.examples['test']:,} images before.")
    elif changed:
        console.warn(f"the data is not what the run was trained with: {', '.join(changed)} differ(s).")
    return Opened(run, config, model, dataset)


def evaluate(opened: Opened, names: Sequence[str] = (), devices: Devices = None) -> Json:
    """Scores splits, by default the run's test splits, and stores each result in the run's folder.

    Returns the first split's result, with all of them under `splits`.
    """
    results = {}
    for name in names or splits.test_splits(opened.config):
        scores = score(opened.model, opened.split(name), devices)
        if not np.isfinite(scores.loss):
            raise UserError(
                f"The model of {opened.run.path} gives NaN on the {name} split, so its weights are unusable."
            )
        figures = {"examples": len(scores.predictions), "accuracy": scores.accuracy, "loss": scores.loss}
        results[name] = {**opened.provenance(name), **figures}
        opened.run.write_result(f"eval_{name}", results[name])
    return {**next(iter(results.values())), "splits": results, "workdir": str(opened.run.path)}


def predict(model: Model, paths: Sequence[storage.PathLike]) -> list[Json]:
    """The likeliest class of each image file, and of each image in each folder."""
    files = []
    for path in map(Path, paths):
        if not path.exists():
            raise UserError(f"There is no file or folder {path}.")
        found = folders.list_images(path) if path.is_dir() else [path]
        if not found:
            raise UserError(f"There are no images in {path}.")
        files += found
    return [
        {"file": str(file), "label": model.classes[row.argmax()], "probability": float(np.exp(row.max()))}
        for file, row in zip(files, log_probs(model, model.read(*files)), strict=True)
    ]
