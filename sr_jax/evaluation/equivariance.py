"""How well a vector that represents an image follows a transformation of that image."""

from collections.abc import Iterator

import numpy as np

FEWEST = 8
"""A class with fewer images is left out."""
MOST = 200
"""No more images of a class are used."""
_RIDGES = np.logspace(-4, 4, 9)
_ALPHAS = np.linspace(0, 1, 5)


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
    """How much of f(T x)'s variance, given the class and T, an affine function of f(x) explains.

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
    error_with_image = np.zeros((len(_RIDGES), len(_ALPHAS)))
    error_without = np.zeros(len(_RIDGES))
    for label in np.unique(labels):
        rows = labels == label
        x = _centred(before[rows])
        y = _centred(after[rows])
        theta = _unit(_unit(_centred(maps[rows]), axis=0))
        linear = 1 + theta @ theta.T
        kernel_without = linear**2
        kernel_with_image = kernel_without + linear * (_unit(x) @ _unit(x).T)

        for ridge, to_errors in enumerate(_leave_one_out(kernel_without)):
            error_without[ridge] += np.sum((to_errors @ y) ** 2)
        for ridge, to_errors in enumerate(_leave_one_out(kernel_with_image)):
            of_x = to_errors @ x
            of_y = to_errors @ y
            error_with_image[ridge] += [np.sum((of_y - alpha * of_x) ** 2) for alpha in _ALPHAS]

    float32_rounding = 1e-10 * np.sum(np.square(after, dtype=np.float64))
    if error_without.min() <= float32_rounding:
        return None
    return max(0.0, float(1 - error_with_image.min() / error_without.min()))


def _leave_one_out(kernel: np.ndarray) -> Iterator[np.ndarray]:
    """For each ridge, the matrix [N, N] that takes targets y to their leave-one-out errors.

    Those are the errors of predicting each target from the others. With a free intercept, and H the
    regression's hat matrix, they are (y − H y) / (1 − diag H).
    """
    eigenvalues, eigenvectors = np.linalg.eigh(_centred(_centred(kernel).T))
    eigenvalues = eigenvalues.clip(0)
    for ridge in _RIDGES:
        shrunk = eigenvectors * eigenvalues / (eigenvalues + ridge)
        hat = 1 / len(kernel) + shrunk @ eigenvectors.T
        residual = np.eye(len(kernel)) - hat
        yield residual / residual.diagonal()[:, None]


def change(before: np.ndarray, after: np.ndarray) -> float | None:
    """How far the vectors move, relative to their length.

    It is sqrt(Σ |f(T x) − f(x)|² / Σ |f(x)|²), so 0 is invariance.
    """
    moved = float(np.linalg.norm((after - before).astype(np.float64)))
    length = float(np.linalg.norm(before.astype(np.float64)))
    if length == 0 or not np.isfinite([moved, length]).all():
        return None
    return moved / length


def _centred(values: np.ndarray) -> np.ndarray:
    return np.asarray(values - values.mean(axis=0, dtype=np.float64))


def _unit(values: np.ndarray, axis: int | None = None) -> np.ndarray:
    """Scales the values so that the rows have a mean square of 1. Zeros stay zeros.

    With axis 0, it is each column's entries that have a mean square of 1.
    """
    size = np.sqrt(np.sum(values**2, axis=axis) / len(values))
    return np.asarray(values / np.where(size > 1e-12, size, np.inf))
