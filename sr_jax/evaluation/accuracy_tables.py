"""How a report shows accuracy: overall, for each class, and over a cross-validation's folds."""

from collections.abc import Iterator, Sequence

import numpy as np

from sr_jax.evaluation import metrics
from sr_jax.evaluation.chosen_images import count_groups
from sr_jax.evaluation.summary import Arrays, Summary, in_percent, interval_in_percent
from sr_jax.runtime import phrases
from sr_jax.types import Json

_FIGURES = ("error_percent", "balanced_accuracy_percent", "macro_f1", "auc", "calibration_error")
_CLASS_FIGURES = ("accuracy_percent", "precision_percent", "specificity_percent", "auc")
_FROM_0_TO_1 = dict.fromkeys(("macro_f1", "auc", "calibration_error"), (0.0, 1.0))


def _is_a_test(result: Json) -> bool:
    return result["split"].startswith("test") or "other_data" in result


def _rows(result: Json) -> Iterator[Json]:
    if not _is_a_test(result):
        return
    notes = []
    if "other_data" in result:
        notes.append("Scored later, on another test set than the run's own.")
    if result["absent_classes"]:
        notes.append(phrases.absent_classes(result["absent_classes"]))
    error_interval = None
    if result["interval"]:
        low, high = result["interval"]
        error_interval = [1 - high, 1 - low]
    is_partial = result.get("limit") or result.get("sample")
    yield {
        "error_percent": 100 * (1 - result["accuracy"]),
        "balanced_accuracy_percent": in_percent(result["balanced_accuracy"]),
        **{key: result[key] for key in _FROM_0_TO_1},
        "interval": interval_in_percent(error_interval),
        "departure": f"only {result['examples']} images" if is_partial else "",
        "note": " ".join(notes),
    }


def _class_rows(result: Json) -> Iterator[Json]:
    """One row for each class.

    A class without images gets a row too, because its precision in one fold counts in that of all
    folds.
    """
    if not _is_a_test(result):
        return
    recalls = result["per_class"] or {}
    for label, (name, recall) in enumerate(recalls.items()):
        figures = result["by_class"][name] if result["by_class"] else {}
        interval = result["class_intervals"][label] if result["class_intervals"] else None
        yield {
            "class_number": label,
            "class": name,
            "accuracy_percent": in_percent(recall),
            "precision_percent": in_percent(figures.get("precision")),
            "specificity_percent": in_percent(figures.get("specificity")),
            "auc": figures.get("auc"),
            "interval": interval_in_percent(interval),
        }


def pool(folds: Sequence[tuple[Json, Arrays | None]]) -> Json | None:
    """The result on all the folds' images together.

    Without the folds' arrays, their confusion matrices still give the figures that need no
    probabilities.
    """
    first, _ = folds[0]
    classes = list(first["per_class"] or ())
    stored = [arrays for _, arrays in folds if arrays and "log_probs" in arrays]
    if len(stored) == len(folds):
        outputs = np.concatenate([arrays["log_probs"] for arrays in stored])
        labels = np.concatenate([arrays["labels"] for arrays in stored])
        clusters = np.concatenate([arrays["clusters"] for arrays in stored])
        figures = metrics.of_outputs(outputs, labels, classes, clusters)
        return first | figures | {"groups": count_groups(clusters)}

    if not all(result["confusion"] for result, _ in folds):
        return None
    counts = np.sum([result["confusion"] for result, _ in folds], axis=0)
    cells = np.indices(counts.shape).reshape(2, -1)  # [2, classes²]: a label and a prediction.
    labels, predictions = cells.repeat(counts.ravel(), axis=1)
    unknown = dict.fromkeys(("auc", "calibration_error", "interval", "class_intervals"))
    return first | metrics.of_predictions(predictions, labels, classes) | unknown


_CLASSES = Summary(
    kind="eval",
    name="classes",
    title="Each class: its accuracy, which is its recall, and its precision, specificity and AUC",
    introduction="",
    rows=_class_rows,
    figures=_CLASS_FIGURES,
    columns=("class", *_CLASS_FIGURES),
    bounds=_FROM_0_TO_1,
    pool=pool,
)
SUMMARY = Summary(
    kind="eval",
    name="errors",
    title="Test error",
    introduction=(
        "The share of test images that each model classifies wrongly. Balanced accuracy, macro "
        "F1 and AUC (one class against the rest) give every class the same weight. The "
        "calibration error is the expected gap between confidence and accuracy, over "
        f"{metrics.CALIBRATION_BINS} bins of equal width."
    ),
    rows=_rows,
    figures=_FIGURES,
    columns=("images", *_FIGURES),
    bounds=_FROM_0_TO_1,
    details=(_CLASSES,),
    confusion=lambda result: result["confusion"],
    pool=pool,
)
