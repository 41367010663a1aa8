"""Metrics that are more informative than accuracy when some classes are rare."""

import warnings

import numpy as np

from sr_jax.types import Json

CALIBRATION_BINS = 15


def probabilities(log_probs: np.ndarray) -> np.ndarray:
    """Float64 [N, classes], whose rows sum to 1.

    In float32, confident answers would all be 1, and tie in the AUC.
    """
    shares = np.exp(log_probs, dtype=np.float64)
    return np.asarray(shares / shares.sum(axis=1, keepdims=True))


def measure(probabilities: np.ndarray, labels: np.ndarray) -> Json:
    """`balanced_accuracy`, `macro_f1`, `auc` and `calibration_error` of probabilities [N, classes]
    and labels [N].

    A class with no image has no recall and no AUC, so it is left out of their means. It counts in
    `macro_f1`, as 0, only if it is predicted. `auc` is None if all the images are of one class.
    """
    from sklearn.metrics import f1_score  # noqa: PLC0415  It is slow to import.

    predictions, present = probabilities.argmax(axis=1), np.unique(labels)
    with warnings.catch_warnings():
        # It takes a small sample for a regression.
        warnings.filterwarnings("ignore", "The number of unique classes")
        f1 = f1_score(labels, predictions, average="macro", zero_division=0)
    # Two classes have the same AUC.
    ranked = present[1:] if probabilities.shape[1] == 2 else present
    areas = [_auc(probabilities[:, y], labels == y) for y in ranked] if len(present) > 1 else []
    return {
        "balanced_accuracy": balanced_accuracy(predictions, labels),
        "macro_f1": float(f1),
        "auc": float(np.mean(areas)) if areas else None,
        "calibration_error": _calibration_error(probabilities.max(axis=1), predictions == labels),
    }


def balanced_accuracy(predictions: np.ndarray, labels: np.ndarray) -> float:
    """The mean of the classes' accuracies, over the classes that are among the `labels`."""
    return float(
        np.mean([np.mean(predictions[labels == label] == label) for label in np.unique(labels)])
    )


def _auc(scores: np.ndarray, is_of_class: np.ndarray) -> float:
    """The chance that an image of the class scores above another image. A tie counts as half.

    This equals scikit-learn's `roc_auc_score`, which builds the whole curve and so takes seconds
    for 1,000 classes.
    """
    own, others = scores[is_of_class], np.sort(scores[~is_of_class])
    return float(
        np.mean(others.searchsorted(own, "left") + others.searchsorted(own, "right"))
        / (2 * len(others))
    )


def _calibration_error(confidence: np.ndarray, is_correct: np.ndarray) -> float:
    """Σ_b (n_b / N) |accuracy_b − mean confidence_b|, over bins of equal width (Guo et al., 2017)."""
    bins = np.digitize(confidence, np.linspace(0, 1, CALIBRATION_BINS + 1)[1:-1], right=True)
    return float(np.abs(np.bincount(bins, is_correct - confidence)).sum() / len(confidence))
