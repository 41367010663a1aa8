"""Scores a model on held-out images after each epoch."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sr_jax.attacks.core import keys_for
from sr_jax.data import Examples
from sr_jax.data.resizing import centre_crop
from sr_jax.evaluation import metrics
from sr_jax.learning import Adversary
from sr_jax.loading.model import Model, log_probs
from sr_jax.numerics import to_unit
from sr_jax.runtime.devices import Device
from sr_jax.training import routing_health
from sr_jax.types import Array, Json, PyTree

MOST_ATTACKED = 1024
"""The most images that robust validation attacks. Each costs ten gradients in every epoch."""
_IMAGES_FOR_HEALTH = 256

_to_unit = jax.jit(to_unit)


class Measurement(NamedTuple):
    """An epoch's figures, whether every loss was finite, and any sign of a collapse."""

    figures: Json
    is_finite: bool
    collapse: str | None


class Validator:
    """Scores a split in equal batches.

    They are kept on the `devices`. If that is None, they are read from the host.

    If the data has no such split, a few training images show whether the network is healthy. Their
    scores are never reported.
    """

    def __init__(
        self,
        model: Model,
        splits: Mapping[str, Examples],
        split: str,
        devices: Sequence[Device] | None,
        adversary: Adversary | None = None,
        select_by: str | None = None,
    ) -> None:
        self._model = model
        self._is_held_out = split in splits
        self._adversary = adversary.for_validation() if adversary and self._is_held_out else None
        self._selects_balanced = self._is_held_out and select_by == "balanced_accuracy"
        images, labels = (
            splits[split] if self._is_held_out else splits["train"].take(slice(_IMAGES_FOR_HEALTH))
        )
        self._examples = Examples(centre_crop(images, model.image_shape), labels)

        # The last batch repeats the last image, so that only one shape is compiled.
        self._size = min(model.batch_size, len(labels))
        padded = math.ceil(len(labels) / self._size) * self._size
        self._rows = np.minimum(np.arange(padded, dtype=np.int32), len(labels) - 1).reshape(
            -1, self._size
        )
        self._held = []
        if devices:
            self._held = [
                jax.device_put(self._read(rows), devices[index % len(devices)])
                for index, rows in enumerate(self._rows)
            ]

    def __call__(self, copies: Sequence[PyTree]) -> Measurement:
        """Measures the model with other variables. Each device has one of the `copies`."""
        models = [dataclasses.replace(self._model, variables=variables) for variables in copies]
        outputs = {"validation": self._log_probs(models, None)}
        if self._adversary:
            outputs["validation_robust"] = self._log_probs(models, self._adversary)

        figures = routing_health.statistics(models[0], self._examples.images)
        collapse = routing_health.collapse(
            figures, outputs["validation"].argmax(axis=1), self._examples.labels
        )
        is_finite = True
        for kind, found in outputs.items():
            scores = metrics.scores(found, self._examples.labels[: len(found)])
            is_finite &= math.isfinite(scores["loss"])
            figures |= {
                f"{kind}_{name}": score if self._is_held_out else None
                for name, score in scores.items()
            }
        if self._selects_balanced:
            figures["selected_by"] = "balanced_accuracy"
        return Measurement(figures, is_finite, collapse)

    def _read(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self._examples.images[rows], self._examples.labels[rows], rows

    def _log_probs(self, models: Sequence[Model], adversary: Adversary | None) -> np.ndarray:
        """If the devices hold the batches, the host waits once.

        Otherwise it reads only a few batches ahead.
        """
        count = len(self._examples.labels)
        if adversary:
            count = min(count, MOST_ATTACKED)
        most_ahead, outputs = 2 * len(models), []
        for index in range(math.ceil(count / self._size)):
            pixels, labels, rows = (
                self._held[index] if self._held else self._read(self._rows[index])
            )
            model = models[index % len(models)]
            images = _to_unit(jax.device_put(pixels, jax.tree.leaves(model)[0].device))
            outputs.append(
                _attacked(adversary, model, images, labels, rows)
                if adversary
                else log_probs(model, images)
            )
            if not self._held and index >= most_ahead:
                jax.block_until_ready(outputs[index - most_ahead])
        return np.concatenate(jax.device_get(outputs))[:count]


@functools.partial(jax.jit, static_argnums=0)
def _attacked(
    adversary: Adversary, model: Model, images: Array, labels: Array, rows: Array
) -> Array:
    """The outputs under attack.

    An image that is already misclassified keeps its clean output, so that the attack cannot correct
    it.
    """
    clean = model(images)
    attacked = model(adversary(model, keys_for(jax.random.key(0), rows), images, labels))
    is_correct = clean.argmax(axis=1) == labels
    return jnp.where(is_correct[:, None], attacked, clean)
