"""What is measured after each epoch: the held-out scores, and whether the routing is healthy."""

import collections
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import entr

from sr_jax.attacks.core import keys_for
from sr_jax.data import Examples
from sr_jax.data.images import centre_crop
from sr_jax.evaluation.accuracy import Scores
from sr_jax.evaluation.metrics import balanced_accuracy
from sr_jax.numerics import safe_divide, to_unit
from sr_jax.runs.model import Model, log_probs
from sr_jax.runtime.parallel import Device
from sr_jax.training.step import Adversary
from sr_jax.types import Array, Json

MOST_ATTACKED = 1024
"""Robust validation attacks at most this many images, because each costs ten gradients in every
epoch.
"""
# Only the plain form records coefficients, and it holds every vote.
_ROUTED_IMAGES, _ROUTED_AT_ONCE = 32, 8


class Measurement(NamedTuple):
    """The figures for an epoch's record, whether every loss was finite, and any sign of a collapse."""

    figures: Json
    is_finite: bool
    collapse: str | None


class Validator:
    """Scores a split in equal batches.

    They are kept on the `devices`, or with None are read from the host.

    If the data has no such split, a few training images show whether the network is healthy. Their
    scores are never reported.
    """

    def __init__(
        self,
        splits: Mapping[str, Examples],
        image_shape: tuple[int, ...],
        split: str,
        batch_size: int,
        devices: Sequence[Device] | None,
        adversary: Adversary | None = None,
        select_by: str | None = None,
    ) -> None:
        self._is_held_out, self._adversary = (
            split in splits,
            adversary and adversary.for_validation(),
        )
        self._selects_balanced = self._is_held_out and select_by == "balanced_accuracy"
        images, labels = splits[split] if self._is_held_out else splits["train"].take(slice(256))
        self._examples = Examples(centre_crop(images, image_shape), labels)
        count, self._size = len(labels), min(batch_size, len(labels))
        rows = np.minimum(
            np.arange(-(-count // self._size) * self._size, dtype=np.int32), count - 1
        )
        self._rows = rows.reshape(-1, self._size)
        self._held = devices and [
            jax.device_put(self._read(numbers), devices[i % len(devices)])
            for i, numbers in enumerate(self._rows)
        ]

    def _read(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self._examples.images[numbers], self._examples.labels[numbers], numbers

    def __call__(self, models: Sequence[Model]) -> Measurement:
        """Measures one model, of which `models` has a copy on each device."""
        scores = {"validation": self._score(models, None)}
        if self._adversary and self._is_held_out:
            scores["validation_robust"] = self._score(models, self._adversary)
        figures = routing_statistics(models[0], self._examples.images)
        for name, score in scores.items():
            figures[f"{name}_accuracy"] = score.accuracy if self._is_held_out else None
            balanced = balanced_accuracy(
                score.predictions, self._examples.labels[: len(score.predictions)]
            )
            figures[f"{name}_balanced_accuracy"] = balanced if self._is_held_out else None
            figures[f"{name}_loss"] = score.loss if self._is_held_out else None
        if self._selects_balanced:
            figures["selected_by"] = "balanced_accuracy"
        is_finite = all(math.isfinite(score.loss) for score in scores.values())
        return Measurement(
            figures,
            is_finite,
            collapse(figures, scores["validation"].predictions, self._examples.labels),
        )

    def _score(self, models: Sequence[Model], adversary: Adversary | None) -> Scores:
        """If the devices hold the batches, the host waits once.

        Otherwise it reads only a few batches ahead.
        """
        labels, outputs = self._examples.labels[: MOST_ATTACKED if adversary else None], []
        for index, numbers in enumerate(self._rows[: -(-len(labels) // self._size)]):
            pixels, *rest = self._held[index] if self._held else self._read(numbers)
            model = models[index % len(models)]
            images = _to_unit(jax.device_put(pixels, jax.tree.leaves(model)[0].device))
            outputs.append(
                _attacked(adversary, model, images, *rest)
                if adversary
                else log_probs(model, images)
            )
            if not self._held and index >= 2 * len(models):
                jax.block_until_ready(outputs[index - 2 * len(models)])
        return Scores.of(np.concatenate(jax.device_get(outputs))[: len(labels)], labels)


_to_unit = jax.jit(to_unit)


@functools.partial(jax.jit, static_argnums=0)
def _attacked(
    adversary: Adversary, model: Model, images: Array, labels: Array, numbers: Array
) -> Array:
    """An image that is already misclassified keeps its clean output, so that the attack cannot
    correct it.
    """
    clean = model(images)
    attacked = model(adversary(model, keys_for(jax.random.key(0), numbers), images, labels))
    return jnp.where((clean.argmax(axis=1) == labels)[:, None], attacked, clean)


def routing_statistics(model: Model, images: np.ndarray) -> Json:
    """Two figures for each capsule layer and their means, on the first 32 of the uint8 `images`.

    `routing_entropy` is the entropy of a child's coefficients divided by log M: 1 is uniform, and 0
    is one parent. `dead_capsules` is the share of a layer's M capsules whose activation never
    reaches 0.01 / M. It leaves out the class layer, where a class that is not among the images
    should be silent.
    """
    if not model.has_capsules:
        return {}
    sample = to_unit(np.resize(images[:_ROUTED_IMAGES], (_ROUTED_IMAGES, *images.shape[1:])))
    parts = jax.device_get(
        [_summaries(model, part) for part in np.split(sample, _ROUTED_IMAGES // _ROUTED_AT_ONCE)]
    )
    peaks, entropies = zip(*parts, strict=True)
    entropy = {
        layer: float(np.nan_to_num(np.mean([e[layer] for e in entropies])))
        for layer in entropies[0]
    }
    dead = {
        layer: float(np.mean(np.max([p[layer] for p in peaks], axis=0) < 0.01))
        for layer in peaks[0]
    }
    return {
        "routing_entropy": float(np.mean(list(entropy.values()))) if entropy else None,
        "dead_capsules": float(np.mean(list(dead.values()))),
        "layers": {"routing_entropy": entropy, "dead_capsules": dead},
    }


@jax.jit
def _summaries(model: Model, images: Array) -> tuple[dict[str, Array], dict[str, Array]]:
    """For each layer: each capsule's largest activation times M, and the mean entropy divided by
    log M.
    """
    peaks, entropies = collections.OrderedDict(), collections.OrderedDict()
    for layer, recorded in model.routing(images).items():
        count = recorded["activation"].shape[-1]
        if "pose" in recorded:
            peaks[layer] = count * recorded["activation"].reshape(-1, count).max(axis=0)
        if "coefficients" in recorded and count > 1:
            # With some routings they are not yet shares of 1.
            shares = jnp.maximum(recorded["coefficients"], 0)
            shares = safe_divide(shares, shares.sum(axis=-1, keepdims=True))
            entropies[layer] = entr(shares).sum(axis=-1).mean() / math.log(count)
    return peaks, entropies


def collapse(statistics: Json, predictions: np.ndarray, labels: np.ndarray) -> str | None:
    """How the network has collapsed, or None if it has not."""
    for layer, share in statistics.get("layers", {}).get("dead_capsules", {}).items():
        if share >= 0.9:
            return f"{share:.0%} of the capsules of {layer} are dead"
    if len(set(predictions.tolist())) == 1 < len(set(labels.tolist())):
        return "it gives every image the same class"
    return None
