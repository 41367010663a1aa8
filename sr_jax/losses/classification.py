"""The losses of class scores."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from sr_jax import parts
from sr_jax.types import Array

Loss = Callable[[Array, Array, Array | float], Array]
"""(log_scores [B, K], labels [B], the share of the epochs that are finished) -> [B]."""


def cross_entropy(log_probs: Array, labels: Array) -> Array:
    """−log p[y].

    Args:
      log_probs: log p, [B, K].
      labels: y, integers [B].

    Returns:
      [B].

    Example:
      >>> cross_entropy(jnp.array([[-0.25, -1.5]]), jnp.array([1])).tolist()
      [1.5]
    """
    return -jnp.take_along_axis(log_probs, labels[:, None], axis=1)[:, 0]


def smoothed_cross_entropy(
    log_scores: Array, labels: Array, smoothing: float, scale: float = 1.0
) -> Array:
    """−(1 − s) log p[y] − s/K Σ_j log p[j], where p = softmax(scale · log_scores).

    Args:
      log_scores: [B, K], which need not be normalised.
      labels: y, integers [B].
      smoothing: s, the share of each label that is spread over all classes.
      scale: above 1, the scores need to differ less for the same loss.

    Returns:
      [B].

    Example:
      >>> log_scores = jnp.log(jnp.array([[0.8, 0.2]]))
      >>> print(f"{smoothed_cross_entropy(log_scores, jnp.array([0]), 0.5)[0]:.3f}")
      0.570

    Reference:
      Szegedy et al., Rethinking the Inception Architecture for Computer Vision, 2016.
    """
    log_probs = jax.nn.log_softmax(scale * log_scores)
    return (1 - smoothing) * cross_entropy(log_probs, labels) - smoothing * log_probs.mean(axis=1)


def margin(scores: Array, labels: Array) -> Array:
    """max(0, 0.9 − s[y])² + 0.5 Σ_{j≠y} max(0, s[j] − 0.1)².

    Args:
      scores: the class activations s, [B, K], in [0, 1].
      labels: y, integers [B].

    Returns:
      [B].

    Example:
      >>> print(f"{margin(jnp.array([[0.5, 0.3]]), jnp.array([0]))[0]:.2f}")
      0.18

    Reference:
      Sabour, Frosst and Hinton, Dynamic Routing Between Capsules, 2017.
    """
    present = jnp.square(jax.nn.relu(0.9 - scores))
    absent = 0.5 * jnp.square(jax.nn.relu(scores - 0.1))
    return jnp.where(_is_label(scores, labels), present, absent).sum(axis=1)


def spread(scores: Array, labels: Array, m: Array | float = 0.2) -> Array:
    """Σ_{j≠y} max(0, m − (s[y] − s[j]))².

    The authors' code also counts j = y, which adds m² and changes no gradient.

    Args:
      scores: the class activations s, [B, K], in [0, 1].
      labels: y, integers [B].
      m: the margin.

    Returns:
      [B].

    Example:
      >>> print(f"{spread(jnp.array([[0.5, 0.4]]), jnp.array([0]))[0]:.2f}")
      0.01

    Reference:
      Hinton, Sabour and Frosst, Matrix Capsules with EM Routing, 2018.
    """
    gap = jnp.take_along_axis(scores, labels[:, None], axis=1) - scores
    return jnp.where(_is_label(scores, labels), 0, jnp.square(jax.nn.relu(m - gap))).sum(axis=1)


def cross_entropy_loss(log_scores: Array, labels: Array, progress: Array | float) -> Array:
    """`train.loss=cross_entropy`. It takes the arguments of `by_name`, as do the two below."""
    return cross_entropy(jax.nn.log_softmax(log_scores), labels)


def margin_loss(log_scores: Array, labels: Array, progress: Array | float) -> Array:
    """`train.loss=margin`."""
    return margin(jnp.exp(log_scores), labels)


def spread_loss(log_scores: Array, labels: Array, progress: Array | float) -> Array:
    """`train.loss=spread`."""
    return spread(jnp.exp(log_scores), labels, 0.2 + 0.2 * progress)


@functools.cache  # Equal settings give the same function, so their runs share a compiled step.
def smoothed_loss(smoothing: float, scale: float) -> Loss:
    """`train.loss=cross_entropy` with `train.label_smoothing` or `model.logit_scale`."""
    return lambda log_scores, labels, progress: smoothed_cross_entropy(
        log_scores, labels, smoothing, scale
    )


BUILT_IN: dict[str, Loss] = {
    "cross_entropy": cross_entropy_loss,
    "margin": margin_loss,
    "spread": spread_loss,
}
NAMES = tuple(BUILT_IN)


def find(name: str) -> Loss:
    """The function that `train.loss` calls `name`. The user's own is not told the progress."""
    loss = parts.find(name, BUILT_IN, "train.loss")
    if name in BUILT_IN:
        return loss
    return lambda log_scores, labels, progress: loss(log_scores, labels)


def by_name(name: str, log_scores: Array, labels: Array, progress: Array | float = 0.0) -> Array:
    """The loss that `train.loss` calls `name`.

    Args:
      name: one of `NAMES`, or `package.module:function` for a function of `log_scores` and
        `labels`.
      log_scores: a classifier's, [B, K]: the log of the class activations, which need not sum to 1.
      labels: integers [B].
      progress: the share of the epochs that are finished. The spread loss has m = 0.2 + 0.2 ·
        progress.

    Returns:
      [B].
    """
    return find(name)(log_scores, labels, progress)


def _is_label(scores: Array, labels: Array) -> Array:
    return labels[:, None] == jnp.arange(scores.shape[1])[None]
