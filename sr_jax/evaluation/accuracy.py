"""A model's accuracy on a split, or on a test set of the user's own."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np

from sr_jax.building.dataset import splitter_of
from sr_jax.errors import UserError
from sr_jax.evaluation import accuracy_tables, metrics, prediction_files
from sr_jax.evaluation.chosen_images import Selection
from sr_jax.evaluation.prediction_files import Predictions
from sr_jax.evaluation.summary import Summary
from sr_jax.loading import LoadedRun, Model
from sr_jax.runtime import console, storage
from sr_jax.runtime.batches import in_batches
from sr_jax.runtime.devices import Devices
from sr_jax.types import Json

MOST_CLASSES_DRAWN = 30
"""With more classes, neither ROC curves nor a confusion matrix could be read."""


def log_probs(
    model: Model,
    pixels: np.ndarray,
    devices: Devices = None,
    on_rows: Callable[[int], object] = lambda rows: None,
) -> np.ndarray:
    """The log-probabilities [N, classes] of N images that are uint8, or float in [0, 1].

    `on_rows` is told each batch's size.
    """
    size = min(model.batch_size, len(pixels))
    return np.asarray(in_batches(Model.__call__, model, [pixels], size, devices, on_rows))


def evaluate(
    opened: LoadedRun,
    names: Sequence[str] = (),
    devices: Devices = None,
    *,
    limit: int | None = None,
    sample: int | None = None,
    predictions: storage.PathLike | None = None,
) -> Json:
    """Scores splits, and stores each result in the run's folder.

    Args:
      opened: the run.
      names: the splits. By default, the run's test splits.
      devices: by default, all local ones.
      limit, sample: score only the first N images, or a seeded sample of N in the classes'
          proportions.
      predictions: a CSV file to write, with each image's label, prediction and probabilities.

    Returns:
      The first split's result, with all of them under `splits`. docs/evaluation.md describes a
      result.
    """
    file = None if predictions is None else prediction_files.checked(predictions)
    names = names or splitter_of(opened.config).test_splits
    results = {}
    blocks = []
    for name in names:
        results[name], predicted = measure(opened, Selection(name, limit, sample), devices)
        if file:
            context = {"split": name} if len(names) > 1 else {}
            blocks.append(predicted._replace(context=context))
    if file:
        prediction_files.write(file, blocks, opened.model.classes)
    return {**results[names[0]], "splits": results, "workdir": str(opened.run.path)}


def measure(
    opened: LoadedRun, selection: Selection, devices: Devices = None
) -> tuple[Json, Predictions]:
    """Scores and stores one selection of images.

    Returns the result, and what it was computed from.
    """
    images, labels, clusters, rows, description = selection.take(opened)
    model = opened.model
    split = selection.split
    show_bar = opened.config.log.progress
    with console.progress(len(labels), f"scoring {split}", "image", show_bar) as bar:
        outputs = log_probs(model, images, devices, bar.update)
    if not np.isfinite(metrics.scores(outputs, labels)["loss"]):
        raise UserError(
            f"The model of {opened.run.path} gives NaN on the {split} split, so its weights are "
            "unusable."
        )

    arrays = {
        "labels": labels,
        "predictions": outputs.argmax(axis=1).astype(np.int32),
        "clusters": clusters,
    }
    if len(model.classes) <= MOST_CLASSES_DRAWN:
        arrays["roc"] = metrics.roc_curves(outputs, labels)
    if opened.config.data.folds:
        # A report computes its figures from all the folds' outputs together.
        arrays["log_probs"] = outputs
    files = opened.result_files(_result_name(selection), split)
    files.write_arrays(arrays)
    figures = metrics.of_outputs(outputs, labels, model.classes, clusters)
    result = files.write(description | figures)
    return result, Predictions(opened.names(split)[rows], labels, outputs, context={})


def _result_name(selection: Selection) -> str:
    return f"eval_{selection.name}"


@dataclasses.dataclass(unsafe_hash=True)
class Accuracy:
    """Accuracy, overall and for each class.

    Training already measures it on all of a run's own test images.

    Attributes:
      data: labelled images of your own, as `eval --data` takes them. By default, the run's data.
      limit, sample: use the first N images, or a seeded sample of N in the classes' proportions.
      split: the split to score. The default is `test`.
    """

    data: storage.PathLike | None = None
    limit: int | None = None
    sample: int | None = None
    split: str | None = None

    summary: ClassVar[Summary] = accuracy_tables.SUMMARY

    def __post_init__(self) -> None:
        self._selection()  # A mistake is refused before anything is trained.
        if self.data is not None and not Path(self.data).expanduser().exists():
            raise UserError(f"There is no file or folder {self.data}.")

    @property
    def reads_other_data(self) -> bool:
        """Whether only `run` can tell if a stored result is up to date."""
        return self.data is not None

    def result_names(self) -> list[str]:
        """The name of its result in a run's folder."""
        return [_result_name(self._selection())]

    def run(self, opened: LoadedRun, devices: Devices = None) -> Json:
        """Returns the stored result, and makes it first if it is missing."""
        if self.data is not None:
            opened = opened.on_test_set(self.data, self.split)
        selection = self._selection()
        opened.split(selection.split)  # This refuses a split that the data lacks.
        files = opened.result_files(_result_name(selection), selection.split)
        stored = files.read("examples", "accuracy", "loss")
        if stored and stored["by_class"]:
            return stored
        result, _ = measure(opened, selection, devices)
        return result

    def _selection(self) -> Selection:
        return Selection(self.split or "test", self.limit, self.sample)
