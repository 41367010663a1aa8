"""Refuses a network that would train wrongly although all its shapes are right.

To find that out, it runs the network on a few random images.

The weights are random too, because layers that start at zero would hide what the network does.
"""

import functools

import jax
import numpy as np

from sr_jax.building.network import head_alone
from sr_jax.building.part_checks import HEAD_FIELDS, blaming, require
from sr_jax.config import Config
from sr_jax.config.own_parts import own_parts
from sr_jax.errors import UserError
from sr_jax.models.classifier import Classifier, initialise
from sr_jax.routing.base import LOSSES
from sr_jax.types import Array, PyTree

_BATCH = 4
_DRAWS = 6
"""Logits may all lie in [0, 1] for one draw of the weights, but hardly for so many."""


def check(config: Config, network: Classifier, image_shape: tuple[int, ...]) -> None:
    """Checks the user's own parts of a network, and any network that trains on single images."""
    network = network.clone(
        axis_name=None, decoded_shape=None, dtype="float32", precision="highest"
    )
    of_backbone, of_head = own_parts(config, ["model.backbone"]), own_parts(config, HEAD_FIELDS)
    if of_backbone:
        with blaming(of_backbone):
            _require_independent_images(
                network.clone(head="avgpool", head_args={}, layers=()), "features", image_shape
            )
    if of_head:
        head, feature_shape = head_alone(network, image_shape)
        with blaming(of_head):
            _require_independent_images(head, "log_scores", feature_shape)
            _require_logits(head, feature_shape)
    if config.train.batch_size == 1:
        _require_single_images_differ(network, image_shape)


def _require_independent_images(network: Classifier, method: str, shape: tuple[int, ...]) -> None:
    variables, images = _random_inputs(network, shape, draw=0)
    with_others = np.concatenate([images[:1], 0.1 * images[1:]])
    first = _outputs(network, method, False, variables, images)[0]
    again = _outputs(network, method, False, variables, with_others)[0]
    require(
        not np.abs(first - again).max() > 1e-3 * np.abs(first).max(),
        "with train=False, its result for an image must not depend on the other images in the "
        "batch.",
    )


def _require_logits(head: Classifier, shape: tuple[int, ...]) -> None:
    scores = np.array(
        [
            _outputs(head, "log_scores", False, *_random_inputs(head, shape, draw))
            for draw in range(_DRAWS)
        ]
    )
    are_probabilities = 0 <= scores.min() < scores.max() <= 1
    require(
        not are_probabilities,
        "it gives probabilities, and must give logits or log-probabilities. Leave out its last "
        "softmax or sigmoid.",
    )


def _require_single_images_differ(network: Classifier, shape: tuple[int, ...]) -> None:
    """BatchNorm over a single number gives 0, whatever that number is."""
    variables, images = _random_inputs(network, shape, draw=0)
    first, second = (
        _outputs(network, "log_scores", True, variables, image[None]) for image in images[:2]
    )
    if np.allclose(first, second, rtol=0, atol=1e-3):
        raise UserError(
            "With train.batch_size=1, this network gives every image the same scores in "
            "training, because one of its layers normalises over the batch. Use a larger batch."
        )


def _random_inputs(
    network: Classifier, shape: tuple[int, ...], draw: int
) -> tuple[PyTree, np.ndarray]:
    random = np.random.default_rng(draw)
    variables = jax.device_get(_initialise(network, jax.random.key(draw), shape))
    params = jax.tree.map(
        lambda x: x + random.normal(0, 0.3, x.shape).astype(x.dtype), variables["params"]
    )
    return {**variables, "params": params}, random.random((_BATCH, *shape), np.float32)


_initialise = jax.jit(initialise, static_argnums=(0, 2))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _outputs(
    network: Classifier, method: str, train: bool, variables: PyTree, images: Array
) -> Array:
    outputs, _ = network.apply(
        variables,
        images,
        train,
        method=method,
        mutable=["batch_stats", LOSSES],
        rngs={"dropout": jax.random.key(0)},
    )
    return outputs
