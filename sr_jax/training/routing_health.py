"""Whether a network's capsules are alive, and how sharply they route."""

import collections
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import entr

from sr_jax.loading import Model
from sr_jax.numerics import safe_divide, to_unit
from sr_jax.types import Array, Json

_IMAGES = 32
_IMAGES_AT_ONCE = 8
"""Only the plain form records coefficients, and it holds every vote."""


def statistics(model: Model, images: np.ndarray) -> Json:
    """Two figures for each capsule layer and their means, on the first 32 of the uint8 `images`.

    `routing_entropy` is the entropy of a child's coefficients divided by log M: 1 is uniform, and 0
    is one parent. `dead_capsules` is the share of a layer's M capsules whose activation never
    reaches 0.01 / M. It leaves out the class layer, where a class that is not among the images
    should be silent.
    """
    if not model.has_capsules:
        return {}
    sample = to_unit(np.resize(images[:_IMAGES], (_IMAGES, *images.shape[1:])))
    by_batch = [_summaries(model, batch) for batch in np.split(sample, _IMAGES // _IMAGES_AT_ONCE)]
    peaks, entropies = jax.tree.map(lambda *arrays: np.stack(arrays), *jax.device_get(by_batch))

    entropy = {layer: float(np.nan_to_num(np.mean(values))) for layer, values in entropies.items()}
    dead = {layer: float(np.mean(values.max(axis=0) < 0.01)) for layer, values in peaks.items()}
    return {
        "routing_entropy": float(np.mean(list(entropy.values()))) if entropy else None,
        "dead_capsules": float(np.mean(list(dead.values()))),
        "layers": {"routing_entropy": entropy, "dead_capsules": dead},
    }


@jax.jit
def _summaries(model: Model, images: Array) -> tuple[dict[str, Array], dict[str, Array]]:
    """For each layer, each capsule's largest activation times M, and the mean entropy / log M."""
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


def collapse(figures: Json, predictions: np.ndarray, labels: np.ndarray) -> str | None:
    """How the network has collapsed, or None if it has not. `figures` are from `statistics`."""
    for layer, share in figures.get("layers", {}).get("dead_capsules", {}).items():
        if share >= 0.9:
            return f"{share:.0%} of the capsules of {layer} are dead"
    if len(np.unique(predictions)) == 1 and len(np.unique(labels)) > 1:
        return "it gives every image the same class"
    return None
