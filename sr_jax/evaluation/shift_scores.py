"""Scores a model on shifted images, and how well its poses and features follow the shift."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sr_jax import intervals
from sr_jax.evaluation import equivariance
from sr_jax.evaluation.transforms import Transform, find, shifted
from sr_jax.loading import Model
from sr_jax.runtime import console
from sr_jax.runtime.batches import in_batches
from sr_jax.runtime.devices import Devices
from sr_jax.types import Array, Json, LogProbFn, PyTree


class ShiftScores(NamedTuple):
    """The figures for one shift at one severity.

    The last four exist for a trained model under a geometric shift.
    """

    shift: str
    severity: float
    examples: int
    accuracy: float
    interval: list[float]
    nan_outputs: int
    pose_equivariance: float | None = None
    feature_equivariance: float | None = None
    pose_change: float | None = None
    feature_change: float | None = None


class ShiftScorer:
    """Scores one model on one set of images, under any shift.

    `numbers` are the images' places in their split, on which their random shifts depend. Images
    with the same number in `clusters` are not independent.
    """

    def __init__(
        self,
        model: LogProbFn,
        images: np.ndarray,
        labels: np.ndarray,
        numbers: np.ndarray,
        seed: int,
        clusters: np.ndarray | None = None,
        devices: Devices = None,
        show_bars: bool = False,
    ) -> None:
        self._model = as_pytree(model)
        self._batch_size = min(getattr(model, "batch_size", 64), len(labels))
        self._labels = labels
        self._arrays = [images, labels.astype(np.int32), numbers.astype(np.int32)]
        self._seed = seed
        self._clusters = clusters
        self._devices = devices
        self._show_bars = show_bars
        has_vectors = isinstance(model, Model) and hasattr(model.network, "features")
        self._equivariance_rows = equivariance.rows_to_use(labels) if has_vectors else np.arange(0)

    def __call__(self, shift: str | Transform, severity: float) -> ShiftScores:
        definition = find(shift, [severity])
        name = getattr(shift, "__name__", str(shift))
        equivariance_rows = self._equivariance_rows if definition.is_geometric else np.arange(0)

        def outputs(model: LogProbFn, images: Array, labels: Array, numbers: Array) -> Array:
            moved, _ = shifted(definition, images, severity, self._seed, numbers)
            return model(moved)

        def vectors_and_maps(
            model: Model, images: Array, labels: Array, numbers: Array
        ) -> tuple[Json, Array]:
            moved, maps = shifted(definition, images, severity, self._seed, numbers)
            return _vectors(model, moved, labels), maps

        vector_figures = {}
        total = len(self._labels) + len(equivariance_rows)
        with console.progress(total, f"{name} {severity:g}", "image", self._show_bars) as bar:
            scores = self._in_batches(outputs, self._arrays, bar.update)
            if len(equivariance_rows):
                arrays = [array[equivariance_rows] for array in self._arrays]
                after, maps = self._in_batches(vectors_and_maps, arrays, bar.update)
                vector_figures = self._vector_figures(after, maps)

        is_nan = np.isnan(scores).any(axis=1)
        is_correct = (scores.argmax(axis=1) == self._labels) & ~is_nan
        return ShiftScores(
            shift=name,
            severity=severity,
            examples=len(is_correct),
            accuracy=float(is_correct.mean()),
            interval=intervals.of_share(is_correct, self._clusters),
            nan_outputs=int(is_nan.sum()),
            **vector_figures,
        )

    def _vector_figures(self, after: Json, maps: np.ndarray) -> Json:
        """The equivariance and the change of each kind of vector."""
        labels = self._labels[self._equivariance_rows]
        figures = {}
        for kind, before in self._unshifted_vectors.items():
            figures[f"{kind}_equivariance"] = equivariance.equivariance(
                before, after[kind], labels, maps
            )
            figures[f"{kind}_change"] = equivariance.change(before, after[kind])
        return figures

    @functools.cached_property
    def _unshifted_vectors(self) -> Json:
        images, labels, _ = self._arrays
        rows = self._equivariance_rows
        return dict(self._in_batches(_vectors, [images[rows], labels[rows]]))

    def _in_batches(
        self,
        function: Callable[..., PyTree],
        arrays: Sequence[np.ndarray],
        on_rows: Callable[[int], object] = lambda rows: None,
    ) -> PyTree:
        return in_batches(function, self._model, arrays, self._batch_size, self._devices, on_rows)


def as_pytree(model: LogProbFn) -> LogProbFn:
    """The model in a form that can be put on a device."""
    if isinstance(model, Model):
        return model
    return jax.tree_util.Partial(lambda images: model(images))


@jax.jit
def _vectors(model: Model, images: Array, labels: Array) -> dict[str, Array]:
    """The backbone's features, averaged over positions, and the true class's pose."""
    vectors = {"feature": model.features(images).astype(jnp.float32).mean(axis=(1, 2))}
    if model.has_capsules:
        vectors["pose"] = model.poses(images)[jnp.arange(len(labels)), labels].astype(jnp.float32)
    return vectors
