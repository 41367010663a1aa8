"""The figures of a classifier's outputs.

Most are more informative than accuracy when some classes are rare.
"""

from collections.abc import Sequence

import numpy as np

from sr_jax import intervals
from sr_jax.types import Json

CALIBRATION_BINS = 15
FALSE_POSITIVE_RATES = np.linspace(0, 1, 101) ** 2
"""Where ROC curves are read. They are steepest near 0."""
_MOST_DENSE_CLASSES = 200
"""With more classes a result has no confusion matrix, because its size grows with their square."""


def scores(log_probs: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """The `accuracy`, `balanced_accuracy` and `loss` of log-probabilities [N, classes].

    The loss is the mean cross-entropy.
    """
    is_correct = log_probs.argmax(axis=1) == labels
    recalls = [np.mean(is_correct[labels == label]) for label in np.unique(labels)]
    return {
        "accuracy": float(np.mean(is_correct)),
        "balanced_accuracy": float(np.mean(recalls)),
        "loss": float(-log_probs[np.arange(len(labels)), labels].mean(dtype=np.float64)),
    }


def probabilities(log_probs: np.ndarray) -> np.ndarray:
    """The probabilities, float64 [N, classes], whose rows sum to 1.

    In float32, confident answers would all be 1, and tie in the AUC.
    """
    shares = np.exp(log_probs, dtype=np.float64)
    return np.asarray(shares / shares.sum(axis=1, keepdims=True))


def of_outputs(
    log_probs: np.ndarray,
    labels: np.ndarray,
    classes: Sequence[str],
    clusters: np.ndarray | None = None,
) -> Json:
    """The figures of `of_predictions`, and those that also need the probabilities.

    Those are `loss`, `auc` and `calibration_error`. `auc` is the mean over the classes that have
    images. It is None if all the images are of one class.
    """
    shares = probabilities(log_probs)
    predictions = log_probs.argmax(axis=1)
    result = of_predictions(predictions, labels, classes, clusters)
    present = np.unique(labels)
    areas = {}
    if len(present) > 1:
        areas = {classes[label]: _auc(shares[:, label], labels == label) for label in present}
    if len(classes) == 2 and areas:  # The two are the same, but for rounding.
        areas[classes[0]] = areas[classes[1]]
    for name, area in areas.items():
        result["by_class"][name]["auc"] = area
    return result | {
        "loss": scores(log_probs, labels)["loss"],
        "auc": float(np.mean(list(areas.values()))) if areas else None,
        "calibration_error": _calibration_error(shares.max(axis=1), predictions == labels),
    }


def of_predictions(
    predictions: np.ndarray,
    labels: np.ndarray,
    classes: Sequence[str],
    clusters: np.ndarray | None = None,
) -> Json:
    """The figures that depend only on each image's predicted class.

    A class with no image has no recall, so `balanced_accuracy` leaves it out. It counts in
    `macro_f1`, as 0, only if it is predicted.
    """
    is_correct = predictions == labels
    sizes = np.bincount(labels, minlength=len(classes))
    predicted = np.bincount(predictions, minlength=len(classes))
    hits = np.bincount(labels[is_correct], minlength=len(classes))
    others = len(labels) - sizes

    by_class = {}
    class_intervals = []
    for label, name in enumerate(classes):
        false_alarms = predicted[label] - hits[label]
        by_class[name] = {
            "precision": _share(hits[label], predicted[label]),
            "recall": _share(hits[label], sizes[label]),
            "specificity": _share(others[label] - false_alarms, others[label]),
            "auc": None,
        }
        rows = labels == label
        own_clusters = None if clusters is None else clusters[rows]
        interval = intervals.of_share(is_correct[rows], own_clusters) if sizes[label] else None
        class_intervals.append(interval)

    is_present = sizes > 0
    is_involved = sizes + predicted > 0
    return {
        "examples": len(labels),
        "accuracy": float(np.mean(is_correct)),
        "interval": intervals.of_share(is_correct, clusters),
        "balanced_accuracy": float(np.mean(hits[is_present] / sizes[is_present])),
        "macro_f1": float(np.mean(2 * hits[is_involved] / (sizes + predicted)[is_involved])),
        "absent_classes": [name for name, size in zip(classes, sizes, strict=True) if not size],
        "per_class": {name: figures["recall"] for name, figures in by_class.items()},
        "by_class": by_class,
        "class_examples": sizes.tolist(),
        "class_intervals": class_intervals,
        **_confusion(predictions, labels, len(classes)),
    }


def roc_curves(log_probs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """[classes, P]: each class's true positive rate at the `FALSE_POSITIVE_RATES`.

    A class gets NaN if it has no images, or all of them.
    """
    from sklearn.metrics import roc_curve  # noqa: PLC0415  It is slow to import.

    shares = probabilities(log_probs)
    curves = np.full((shares.shape[1], len(FALSE_POSITIVE_RATES)), np.nan, np.float32)
    for label in np.unique(labels):
        if (labels != label).any():
            false_rates, true_rates, _ = roc_curve(labels == label, shares[:, label])
            curves[label] = np.interp(FALSE_POSITIVE_RATES, false_rates, true_rates)
    return curves


def _share(part: int, whole: int) -> float | None:
    return float(part / whole) if whole else None


def _confusion(predictions: np.ndarray, labels: np.ndarray, classes: int) -> Json:
    if classes <= _MOST_DENSE_CLASSES:
        matrix = np.zeros((classes, classes), np.int64)
        np.add.at(matrix, (labels, predictions), 1)
        return {"confusion": matrix.tolist()}
    mistakes = np.column_stack([labels, predictions])[labels != predictions]
    pairs, counts = np.unique(mistakes, axis=0, return_counts=True)
    commonest = np.argsort(-counts, kind="stable")[:classes]
    return {
        "confusion": None,
        "commonest_mistakes": np.column_stack([pairs, counts])[commonest].tolist(),
    }


def _auc(scores: np.ndarray, is_of_class: np.ndarray) -> float:
    """The chance that an image of the class scores above another image. A tie counts as half.

    This equals scikit-learn's `roc_auc_score`, which builds the whole curve and so takes seconds
    for 1,000 classes.
    """
    own = scores[is_of_class]
    others = np.sort(scores[~is_of_class])
    below = others.searchsorted(own, "left")
    not_above = others.searchsorted(own, "right")
    return float(np.mean(below + not_above) / (2 * len(others)))


def _calibration_error(confidence: np.ndarray, is_correct: np.ndarray) -> float:
    """Σ_b (n_b / N) |accuracy_b − mean confidence_b|, over equal bins (Guo et al., 2017)."""
    edges = np.linspace(0, 1, CALIBRATION_BINS + 1)[1:-1]
    bins = np.digitize(confidence, edges, right=True)
    gaps = np.bincount(bins, weights=is_correct - confidence)
    return float(np.abs(gaps).sum() / len(confidence))
