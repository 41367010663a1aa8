"""What every attack and the audit require of their arguments.

Values that are traced under `jit` are not checked.
"""

import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sr_jax.attacks.norms import Norm, per_image
from sr_jax.attacks.tracing import is_traced, predict, with_present_weights
from sr_jax.errors import UserError
from sr_jax.types import Array, LogProbFn

_LARGEST = float(np.finfo(np.float32).max)


def check_images(images: Any, model: Any = None) -> None:
    """Requires a batch of float pixels in [0, 1], with the channels last."""
    if images.ndim < 2 or not images.size:
        raise UserError(
            f"Give a batch of at least one image, [B, H, W, C], not {list(images.shape)}."
        )
    is_models_own = images.shape[1:] == getattr(model, "image_shape", None)
    if images.ndim == 4 and images.shape[1] in (1, 3) and images.shape[3] > 4 and not is_models_own:
        raise UserError(
            f"The images must have their channels last, [B, H, W, C], but {list(images.shape)} "
            "has them first. Give images.transpose(0, 2, 3, 1), and let the model transpose them "
            "back if it needs to."
        )
    wanted = "The images must be float pixels in [0, 1], not standardised"
    if not jnp.issubdtype(images.dtype, jnp.floating):
        raise UserError(f"{wanted}, but they are {images.dtype}. Divide uint8 images by 255.")
    if is_traced(images):
        return
    low = float(np.asarray(images).min())
    high = float(np.asarray(images).max())
    if not 0 <= low <= high <= 1:
        raise UserError(
            f"{wanted}, but they have values from {low:.4g} to {high:.4g}. Divide uint8 images by "
            "255."
        )
    if 0 < high < 1.5 / 255:
        raise UserError(
            f"{wanted}, but the brightest is only {high:.2g}. Give them as floats in which white "
            "is 1."
        )


def check_labels(labels: Any, count: int, classes: int) -> None:
    """Requires the number of a class for each of `count` images."""
    if labels.shape != (count,) or not jnp.issubdtype(labels.dtype, jnp.integer):
        advice = ""
        if labels.shape == (count, 1):
            advice = " Give labels[:, 0]."
        elif labels.ndim == 2 and len(labels) == count:
            advice = " If they are one-hot, give labels.argmax(1)."
        raise UserError(
            f"labels must be one integer for each of {count} images, not {labels.dtype} "
            f"{labels.shape}.{advice}"
        )
    if not is_traced(labels) and not _within(labels, 0, classes - 1):
        raise UserError(
            f"labels must be from 0 to {classes - 1}, but they go from {labels.min()} to "
            f"{labels.max()}."
        )


def count_classes(model: LogProbFn, batch: Any) -> int:
    """Requires that a model, which is a pytree, gives one score for each image and class."""
    outputs = _output_shapes.eval_shape(model, batch)
    count = batch.shape[0]
    shape = getattr(outputs, "shape", None)
    if shape in ((count,), (count, 1)):
        raise UserError(
            "The model has one output, but it needs one for each class, so at least two. "
            "For a binary classifier with logit z [B], return jnp.stack([0 * z, z], axis=1)."
        )
    has_a_row_each = shape is not None and len(shape) == 2 and shape[0] == count
    if not has_a_row_each or not jnp.issubdtype(outputs.dtype, jnp.floating):
        found = f"a {type(outputs).__name__}" if shape is None else f"{outputs.dtype} {list(shape)}"
        raise UserError(
            f"The model must return logits or log-probabilities, float [{count}, classes], not "
            f"{found}."
        )
    return int(outputs.shape[1])


_output_shapes = jax.jit(lambda model, images: model(images))


def check_behaviour(model: LogProbFn, present: LogProbFn, images: Array) -> Array:
    """Refuses a model that is random, depends on its batch or returns probabilities.

    `present` is the model `with_present_weights`. Its scores must stay the same when the model is
    traced again, when half of the batch is replaced, and when the images change places. Under `jit`
    nothing can be raised, so this returns whether the model passed.
    """
    again = with_present_weights(model, images)
    mixed, moved = _other_batches(images)
    varies, has_probabilities = _faults(
        predict(present, images), predict(again, mixed), predict(again, moved)
    )
    if not is_traced(varies) and varies:
        raise UserError(
            "The model's scores for an image change from call to call, or with the other images "
            "in its batch. An attack on it would give a wrong figure. Put the model in inference "
            "mode: turn off dropout and noise, and let batch normalisation use its running "
            "statistics."
        )
    if not is_traced(has_probabilities) and has_probabilities:
        raise UserError(
            "The model returns probabilities, whose gradient vanishes where the model is "
            "confident. Leave out its last softmax, so that it returns logits."
        )
    return ~(varies | has_probabilities)


@jax.jit
def _other_batches(images: Array) -> tuple[Array, Array]:
    """The batch with dark noise in its even rows, and the batch moved down by one row."""
    noise = jax.random.uniform(jax.random.key(0), images.shape, images.dtype, maxval=0.25)
    is_even = per_image(jnp.arange(len(images)) % 2 == 0, images)
    return jnp.where(is_even, noise, images), jnp.roll(images, 1, axis=0)


@jax.jit
def _faults(scores: Array, of_mixed: Array, of_moved: Array) -> tuple[Array, Array]:
    """Whether an image's scores vary with its batch, and whether they are probabilities."""
    finite = jnp.isfinite(scores)
    spread = scores.max(where=finite, initial=-jnp.inf) - scores.min(where=finite, initial=jnp.inf)

    def differs(other: Array, share_of_spread: float) -> Array:
        return jnp.abs(other - scores) > share_of_spread * spread + 1e-5 * jnp.abs(scores)

    varies = differs(of_mixed, 1e-3)[1::2].any()  # The odd rows have the same images.
    # Another row may round an image differently. In bfloat16 that changes a score by about 1%.
    varies |= differs(jnp.roll(of_moved, -1, axis=0), 2e-2).any()
    both = jnp.concatenate([scores, of_mixed])
    sums_to_one = (jnp.abs(both.sum(axis=1) - 1) < 0.01).all()
    return varies, (both >= 0).all() & sums_to_one


def check_eps(eps: Any, norm: Norm, shape: Sequence[int], diameters: float = 1.0) -> None:
    """Requires a bound in pixel units for a batch of `shape`.

    A bound of more than `diameters` times the distance from black to white was probably meant in
    levels of 255.
    """
    try:
        values = jnp.asarray(eps) if is_traced(eps) else np.asarray(eps, np.float64)
    except (TypeError, ValueError):
        raise UserError(f"eps must be a number, such as 8 / 255, not {eps!r}.") from None
    own = values.shape
    sizes_from_last = zip(reversed(own), reversed(shape), strict=False)
    if len(own) > len(shape) or any(size not in (1, full) for size, full in sizes_from_last):
        raise UserError(
            f"eps must be one number, or one for each channel of {tuple(shape)}, not of shape "
            f"{own}."
        )
    within_an_image = own[::-1][: len(shape) - 1]
    if not norm.bounds_each_pixel and any(size > 1 for size in within_an_image):
        raise UserError(
            f"In {norm.symbol}, eps bounds a whole image, so it must be one number, not of shape "
            f"{own}."
        )
    if is_traced(values):
        return
    if not _within(values, 0, _LARGEST):
        raise UserError(f"eps must be finite and not negative, not {eps}.")
    most = values.max()
    diameter = norm.diameter(shape[1:])
    if most > diameters * diameter:
        raise UserError(
            f"ε is in pixel units, where black to white is {diameter:.4g} in {norm.symbol}. "
            f"For {most:g} levels, write {most:g}/255."
        )


def checked_radii(
    eps: Any, norm: Norm, shape: Sequence[int], diameters: float = 1.0
) -> list[float]:
    """One bound or several, as a list. Each is checked by `check_eps`."""
    if np.ndim(eps) > 1 or not np.size(eps):
        raise UserError(f"eps must be a number or a list of numbers, not {eps!r}.")
    radii = np.atleast_1d(eps).tolist()
    for radius in radii:
        check_eps(radius, norm, shape, diameters)
    return [float(radius) for radius in radii]


def check_counts(least: int = 1, /, **counts: Any) -> None:
    """Requires whole numbers from `least` up."""
    for name, count in counts.items():
        if not isinstance(count, numbers.Integral) or int(count) < least:
            raise UserError(f"{name} must be at least {least}, and a whole number, not {count!r}.")


def check_step_size(step_size: Any) -> None:
    """Requires None, or a step that moves uphill."""
    if step_size is not None and not is_traced(step_size) and not _within(step_size, 0, _LARGEST):
        raise UserError(f"step_size must be finite and not negative, not {step_size}.")


def _within(x: Any, low: float, high: float) -> bool:
    values = np.asarray(x)
    return bool(values.min() >= low and values.max() <= high)
