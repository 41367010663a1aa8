"""A model's accuracy on a split or on a test set of the user's own, and its predictions for image
files.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np

from sr_jax.data import splits
from sr_jax.data.custom.folders import list_images
from sr_jax.errors import UserError
from sr_jax.evaluation import metrics
from sr_jax.evaluation.predictions import Predictions, checked_file, write_csv
from sr_jax.evaluation.protocol import Selection, Summary, wilson_percent
from sr_jax.runs.loading import LoadedRun
from sr_jax.runs.model import Model
from sr_jax.runtime import console, storage
from sr_jax.runtime.parallel import Devices, in_batches
from sr_jax.types import Json

_MOST_DENSE_CLASSES = 200
"""With more classes a result has no confusion matrix, because its size grows with their square."""
_FIGURES = ("error_percent", "balanced_accuracy_percent", "macro_f1", "auc", "calibration_error")


class Scores(NamedTuple):
    """The share classified correctly, the mean cross-entropy, and the label given to each image."""

    accuracy: float
    loss: float
    predictions: np.ndarray

    @classmethod
    def of(cls, log_probs: np.ndarray, labels: np.ndarray) -> "Scores":
        """Scores log-probabilities [N, classes] against labels [N]."""
        predictions = log_probs.argmax(axis=1)
        loss = -np.take_along_axis(log_probs, labels[:, None], axis=1).mean(dtype=np.float64)
        return cls(float(np.mean(predictions == labels)), float(loss), predictions)


def log_probs(
    model: Model,
    pixels: np.ndarray,
    devices: Devices = None,
    on_rows: Callable[[int], object] | None = None,
) -> np.ndarray:
    """[N, classes], for N images that are uint8, or float in [0, 1].

    `on_rows` is told each batch's size.
    """
    size = min(model.batch_size, len(pixels))
    return np.asarray(in_batches(lambda m, x: m(x), model, [pixels], size, devices, on_rows or int))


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
      The first split's result, with all of them under `splits`. Each has `examples`, `accuracy` and
      `loss`; `balanced_accuracy`, `macro_f1`, `auc` and `calibration_error`, as `metrics.measure`
      defines them; `seen`, the number of images left out because the weights trained on them;
      `per_class`, name -> accuracy, which is None for a class with no image; and `class_examples`,
      the number of images in each class. The rows of `confusion` are the true classes and its
      columns are the predicted ones, both in the order of `per_class`. With over 200 classes it is
      None, and `commonest_mistakes` lists [true class, predicted class, count] instead.
    """
    results, rows, file = {}, {}, None if predictions is None else checked_file(predictions)
    for name in names or splits.test_splits(opened.config):
        selection = Selection(name, limit, sample)
        figures, probabilities = _measure(opened, selection, devices)
        results[name] = opened.result_files(f"eval_{selection.name}", name).write(figures)
        if file:
            labels = opened.split(name).labels
            chosen = selection.rows(labels)
            rows[name] = Predictions(opened.names(name)[chosen], labels[chosen], probabilities)
    if file:
        write_csv(file, rows, opened.model.classes)
        console.say(f"Wrote the predictions to {file}")
    return {**next(iter(results.values())), "splits": results, "workdir": str(opened.run.path)}


def predict(model: Model, paths: Sequence[storage.PathLike], top: int | None = None) -> list[Json]:
    """The likeliest class of each image file, and of each image in each folder.

    Returns:
      For each image, its `file`, `label` and `probability`. With `top`, also `top`: the `label` and
      `probability` of so many of the likeliest classes, or of all if there are fewer.
    """
    if top is not None and top < 1:
        raise UserError(f"top must be 1 or more, not {top}.")
    files = []
    for path in (Path(path).expanduser() for path in paths):
        if not path.exists():
            raise UserError(f"There is no file or folder {path}.")
        found = list_images(path) if path.is_dir() else [path]
        if not found:
            raise UserError(f"There are no images in {path}.")
        files += found
    predictions = []
    for file, row in zip(files, log_probs(model, model.read(*files)), strict=True):
        if np.isnan(row).any():
            raise UserError(f"The model gives NaN for {file}, so its weights are unusable.")
        leading = [
            {"label": model.classes[label], "probability": float(np.exp(row[label]))}
            for label in np.argsort(-row, kind="stable")[: top or 1]
        ]
        predictions.append({"file": str(file), **leading[0], **({"top": leading} if top else {})})
    return predictions


def _measure(opened: LoadedRun, selection: Selection, devices: Devices) -> tuple[Json, np.ndarray]:
    """The result, and the probabilities [N, classes] that it was computed from."""
    (images, labels), classes = selection.take(opened), opened.model.classes
    with console.progress(
        len(labels), f"scoring {selection.split}", "image", opened.config.log.progress
    ) as bar:
        outputs = log_probs(opened.model, images, devices, bar.update)
    scores, probabilities = Scores.of(outputs, labels), metrics.probabilities(outputs)
    if not np.isfinite(scores.loss):
        raise UserError(
            f"The model of {opened.run.path} gives NaN on the {selection.split} split, so its "
            "weights are unusable."
        )
    totals, hits = (
        np.bincount(y, minlength=len(classes))
        for y in (labels, labels[scores.predictions == labels])
    )
    result = {
        **selection.to_json(opened),
        "examples": len(labels),
        "accuracy": scores.accuracy,
        "loss": scores.loss,
        **metrics.measure(probabilities, labels),
        "per_class": {
            name: float(hits[y] / totals[y]) if totals[y] else None
            for y, name in enumerate(classes)
        },
        "class_examples": totals.tolist(),
        **_confusion(labels, scores.predictions, len(classes)),
    }
    return result, probabilities


def _confusion(labels: np.ndarray, predictions: np.ndarray, classes: int) -> Json:
    if classes <= _MOST_DENSE_CLASSES:
        matrix = np.zeros((classes, classes), np.int64)
        np.add.at(matrix, (labels, predictions), 1)
        return {"confusion": matrix.tolist()}
    pairs, counts = np.unique(
        np.column_stack([labels, predictions])[labels != predictions], axis=0, return_counts=True
    )
    commonest = np.argsort(-counts, kind="stable")[:classes]
    return {
        "confusion": None,
        "commonest_mistakes": np.column_stack([pairs, counts])[commonest].tolist(),
    }


def _rows(result: Json) -> Iterator[Json]:
    if result["split"].startswith("test") or "other_data" in result:
        # Results of earlier releases have only the accuracy.
        balanced = result.get("balanced_accuracy")
        yield {
            "error_percent": 100 * (1 - result["accuracy"]),
            "balanced_accuracy_percent": None if balanced is None else 100 * balanced,
            **{key: result.get(key) for key in ("macro_f1", "auc", "calibration_error")},
            "interval": wilson_percent(1 - result["accuracy"], result["examples"]),
            "departure": f"only {result['examples']} images"
            if result.get("limit") or result.get("sample")
            else "",
            "note": "Scored later, on another test set than the run's own."
            if "other_data" in result
            else "",
        }


def _class_rows(result: Json) -> Iterator[Json]:
    if "per_class" not in result or not any(_rows(result)):
        return
    totals = result.get("class_examples") or [sum(row) for row in result["confusion"]]
    for label, (name, share) in enumerate(result["per_class"].items()):
        if share is not None:
            yield {
                "class_number": label,
                "class": name,
                "accuracy_percent": 100 * share,
                "interval": wilson_percent(share, totals[label]),
            }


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

    summary: ClassVar[Summary] = Summary(
        kind="eval",
        name="errors",
        title="Test error",
        introduction="The share of test images that each model classifies wrongly. Balanced accuracy, macro F1 and AUC "
        "(one class against the rest) give every class the same weight. The calibration error is "
        f"the expected gap between confidence and accuracy, over {metrics.CALIBRATION_BINS} bins "
        "of equal width.",
        rows=_rows,
        figures=_FIGURES,
        columns=("images", *_FIGURES),
        bounds=dict.fromkeys(("macro_f1", "auc", "calibration_error"), (0.0, 1.0)),
        details=(
            Summary(
                "eval",
                "classes",
                "Accuracy for each class",
                "",
                _class_rows,
                ("accuracy_percent",),
                ("class", "accuracy_percent"),
            ),
        ),
        confusion=lambda result: result.get("confusion"),
    )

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
        return [f"eval_{self._selection().name}"]

    def run(self, opened: LoadedRun, devices: Devices = None) -> Json:
        """Returns the stored result, and makes it first if it is missing."""
        if self.data is not None:
            opened = opened.on_test_set(self.data, self.split)
        selection = self._selection()
        opened.split(selection.split)  # This refuses a split that the data lacks.
        files = opened.result_files(self.result_names()[0], selection.split)
        stored = files.read("examples", "accuracy", "loss", "per_class", "confusion")
        return {
            **selection.to_json(opened),
            **(stored or files.write(_measure(opened, selection, devices)[0])),
        }

    def _selection(self) -> Selection:
        return Selection(self.split or "test", self.limit, self.sample)
