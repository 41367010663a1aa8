"""Shows where in an image a model found the evidence for its answer."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sr_jax import parts
from sr_jax.errors import UserError
from sr_jax.layers.capsules import windows
from sr_jax.loading import Model
from sr_jax.models.layer_plan import CLASS_LAYER
from sr_jax.types import Array


class Explanation(NamedTuple):
    """Why a model gives one image its class.

    Attributes:
      image: float [H, W, C], as the model took it.
      label, probability: of the predicted class.
      routing: [H', W'], the share in that class of each position of PrimaryCaps. The shares sum to
        1.
      method: `routing`, or `class activation map` for the `avgpool` head, which does not route.
      gradient: [H, W, C], of the log-odds of that class with respect to the pixels.
      classes: the names of all the model's classes.
    """

    image: np.ndarray
    label: str
    probability: float
    routing: np.ndarray
    method: str
    gradient: np.ndarray
    classes: tuple[str, ...]

    def picture(self) -> bytes:
        """The image, the shares and the gradient, side by side, as a PNG."""
        from sr_jax.evaluation import pictures  # noqa: PLC0415  It loads matplotlib.

        captions = pictures.class_captions(self.classes, width=20)
        caption = captions[self.classes.index(self.label)]
        return pictures.explanation(
            self.image, caption, self.probability, self.routing, self.method, self.gradient
        )


def explain(model: Model, image: Any) -> Explanation:
    """Follows the predicted class back through the routing, to the positions of PrimaryCaps.

    The predicted class starts with a share of 1. Each parent j hands its share to its children i in
    proportion to c[i,j] a[i], the routing coefficient times the child's activation. A negative
    coefficient counts as 0. A position has the sum of its primary capsules.

    Args:
      model: as `sr_jax.load` gives it.
      image: float [H, W, C] in [0, 1], such as `model.read(FILE)[0]`.

    Example:
      >>> import sr_jax
      >>> explain(sr_jax.load("cifar10_sr1"), np.full((32, 32, 3), 0.5, np.float32)).routing.shape
      (8, 8)
    """
    if np.shape(image) != model.image_shape:
        raise UserError(
            f"explain takes one image of shape {list(model.image_shape)}, not "
            f"{list(np.shape(image))}."
        )
    head = parts.name_of(model.network.head)
    images = np.asarray(image)[None]
    if not (model.has_capsules or head == "avgpool"):
        raise UserError(
            f"The {head} head does not route, so it cannot be explained. Use a capsule head or "
            "avgpool."
        )
    log_probs = np.asarray(model(images)[0])
    label = int(log_probs.argmax())
    if model.has_capsules:
        method = "routing"
        evidence = _routed(model, images, label)
    else:
        method = "class activation map"
        evidence = _class_activation(model, images, label)
    if np.isnan(log_probs).any() or not 0 < evidence.sum() < np.inf:
        raise UserError(
            "No position of this image has a share in the model's answer, or the model gives NaN "
            "for it."
        )
    return Explanation(
        image=images[0],
        label=model.classes[label],
        probability=float(np.exp(log_probs[label])),
        routing=evidence / evidence.sum(),
        method=method,
        gradient=np.asarray(_gradient(model, images, label)[0]),
        classes=model.classes,
    )


def _routed(model: Model, images: np.ndarray, label: int) -> np.ndarray:
    """[H', W']: the share in the class of each position of PrimaryCaps."""
    layers = model.routing(images)
    shares: np.ndarray = np.eye(1, len(model.classes), label)
    for below, layer in reversed(list(itertools.pairwise(model.network.plan))):
        if "coefficients" not in layers[layer.name]:
            raise UserError(
                f"{parts.name_of(layer.routing)} does not record its coefficients, so there is no "
                "routing to show. Call self.record(coefficients) in the routing."
            )
        activation = np.asarray(layers[below.name]["activation"], np.float64)
        coefficients = np.asarray(layers[layer.name]["coefficients"], np.float64).clip(0)

        # The children are numbered from 1, because the padding of the windows has the number 0.
        children = np.arange(1, activation.size + 1).reshape(activation.shape)
        if layer.name != CLASS_LAYER:
            in_windows = windows(jnp.asarray(children), layer.kernel, layer.stride, layer.padding)
            children = np.asarray(in_windows)
        shares = _shares_of_children(shares, coefficients, activation, children)
    return np.asarray(shares[0].sum(axis=-1))


def _shares_of_children(
    shares: np.ndarray, coefficients: np.ndarray, activation: np.ndarray, children: np.ndarray
) -> np.ndarray:
    """Hands each parent's share to its children. A child adds up what all windows hand it.

    `children` has the numbers of the children in each window. The result has the shape of their
    `activation`.
    """
    coefficients = coefficients.reshape(-1, *coefficients.shape[-2:])  # [windows, N, M]
    children = children.reshape(coefficients.shape[:2])  # [windows, N]
    activation_by_number = np.append(0, activation)
    weights = coefficients * activation_by_number[children][..., None]
    weights /= np.maximum(weights.sum(axis=1, keepdims=True), np.finfo(np.float64).tiny)
    handed = np.einsum("wnm,wm->wn", weights, shares.reshape(len(weights), -1))
    share_by_number = np.bincount(children.ravel(), handed.ravel(), activation.size + 1)
    return share_by_number[1:].reshape(activation.shape)


def _class_activation(model: Model, images: np.ndarray, label: int) -> np.ndarray:
    """How much more each position adds to the class's logit than to the mean logit, or 0.

    This is the class activation map of Zhou et al. (2016).
    """
    kernel = np.asarray(model.variables["params"]["head"][CLASS_LAYER]["kernel"], np.float64)
    features = np.asarray(model.features(images)[0], np.float64)
    return np.asarray(np.maximum(features @ (kernel[:, label] - kernel.mean(axis=1)), 0))


@jax.jit
def _gradient(model: Model, images: Array, label: Array | int) -> Array:
    """The gradient of the log-odds. That of the probability vanishes for a confident model."""

    def log_odds(images: Array) -> Array:
        scores = model(images)[0]
        return scores[label] - jax.nn.logsumexp(scores.at[label].set(-jnp.inf))

    return jnp.asarray(jax.grad(log_odds)(images))
