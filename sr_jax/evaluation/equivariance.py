"""How well a vector that represents an image follows a transformation of that image."""

from collections.abc import Iterator

import numpy as np

FEWEST, MOST = 8, 200
"""The number of images used of each class. A class with fewer than `FEWEST` is left out."""
_RIDGES = np.logspace(-4, 4, 9)
_KEPT = np.linspace(0, 1, 5)


def rows_to_use(labels: np.ndarray) -> np.ndarray:
    """The rows that the measure is taken on, in ascending order."""
    is_used = np.zeros(len(labels), bool)
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)[:MOST]
        is_used[rows] = len(rows) >= FEWEST
    return np.flatnonzero(is_used)


def equivariance(
    before: np.ndarray, after: np.ndarray, labels: np.ndarray, maps: np.ndarray
) -> float | None:
    """How much of the variance of f(T x), given the class and T, an affine function of f(x)
    explains.

        E = 1 − Σ |f(T x) − the prediction with f(x)|² / Σ |f(T x) − the prediction without it|²

    Each prediction is a ridge regression on the other images of the class. That without f(x) is
    quadratic in T's parameters θ, and so is the class's mean if T is the same for all images. That
    with f(x) adds α f(x), and terms in f(x) and in its products with θ. α and the ridges are the
    best of a small grid, and E is from 0 to 1.

    Args:
      before, after: f(x) and f(T x), [N, D].
      labels: [N].
      maps: θ, [N, K].

    Returns:
      E; or None if f(T x) does not vary within the classes, or is not finite.
    """
    if not (np.isfinite(before).all() and np.isfinite(after).all()):
        return None
    with_image, without = np.zeros((len(_RIDGES), len(_KEPT))), np.zeros(len(_RIDGES))
    for rows in (labels == label for label in np.unique(labels)):
        x, y = (_centred(values[rows]) for values in (before, after))
        theta = _unit(_unit(_centred(maps[rows]), axis=0))
        linear = 1 + theta @ theta.T
        without += [np.sum((errors @ y) ** 2) for errors in _leave_one_out(linear**2)]
        for at, errors in enumerate(_leave_one_out(linear**2 + linear * (_unit(x) @ _unit(x).T))):
            of_x, of_y = errors @ x, errors @ y
            with_image[at] += [np.sum((of_y - kept * of_x) ** 2) for kept in _KEPT]
    # Constant, but for float32's rounding.
    if without.min() <= 1e-10 * np.sum(np.square(after, dtype=np.float64)):
        return None
    return max(0.0, float(1 - with_image.min() / without.min()))


def _leave_one_out(kernel: np.ndarray) -> Iterator[np.ndarray]:
    """For each ridge, the matrix [N, N] that takes targets to the errors of predicting each from
    the others.

    With a free intercept, and H the regression's hat matrix, these errors are (y − H y) / (1 − diag
    H).
    """
    strengths, directions = np.linalg.eigh(_centred(_centred(kernel).T))
    strengths = strengths.clip(0)
    for ridge in _RIDGES:
        hat = 1 / len(kernel) + (directions * strengths / (strengths + ridge)) @ directions.T
        residual = np.eye(len(kernel)) - hat
        yield residual / residual.diagonal()[:, None]


def change(before: np.ndarray, after: np.ndarray) -> float | None:
    """How far the vectors move, relative to their length: sqrt(Σ |f(T x) − f(x)|² / Σ |f(x)|²). 0
    is invariance.
    """
    moved = float(np.linalg.norm((after - before).astype(np.float64)))
    length = float(np.linalg.norm(before.astype(np.float64)))
    return moved / length if length and np.isfinite([moved, length]).all() else None


def _centred(values: np.ndarray) -> np.ndarray:
    return np.asarray(values - values.mean(axis=0, dtype=np.float64))


def _unit(values: np.ndarray, axis: int | None = None) -> np.ndarray:
    """Scaled so that the rows, or with axis 0 each column's entries, have a mean square of 1.

    Zeros stay.
    """
    size = np.sqrt(np.sum(values**2, axis=axis) / len(values))
    return np.asarray(values / np.where(size > 1e-12, size, np.inf))
