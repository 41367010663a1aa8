"""The names of the built-in heads and pretrained models, and what tables call a config's model."""

from typing import Any

PRETRAINED_MODELS = (
    "cifar10_sr1",
    "cifar10_avgpool",
    "cifar10_sr1_paper",
    "cifar10_avgpool_paper",
    "cifar10_sr1_modern",
    "cifar10_avgpool_modern",
    "cifar10_sr1_robust",
    "cifar10_avgpool_robust",
    "smallnorb_sr1",
)
ROUTINGS = {
    "dynamic": "DR",
    "em": "EM",
    "self": "SR",
    "variational": "VB",
    "inverted_attention": "IA",
    "self_attention": "SA",
    "uniform": "Uniform",
}
"""Each value of `model.head` that routes, with its name in tables."""
CNN_HEADS = {"avgpool": "AvgPool", "maxpool": "MaxPool", "conv": "Conv"}
POOLING_HEADS = ("avgpool", "maxpool")
HEAD_ORDER = (*CNN_HEADS, *ROUTINGS)
"""The order of the models in a table."""


def model_name(model: Any) -> str:
    """The name of the head in a resolved config's `model` section, such as `SR-2` or `EM+SR-2`."""
    if model.head in CNN_HEADS:
        return CNN_HEADS[model.head]
    heads = [layer.get("routing", model.head) for layer in model.layers[1:]] or [model.head]
    # The user's own `module:Class` is called by its class.
    names = [ROUTINGS.get(head, head.rpartition(":")[2]) for head in dict.fromkeys(heads)]
    name = "+".join(names)
    return f"{name}-{model.depth}" if model.depth else name


def capsule_count(model: Any) -> int | None:
    """The capsules at each position of the first layer.

    A pooling head has none, nor has the user's own head.
    """
    if model.head in POOLING_HEADS or not model.depth:
        return None
    first_layer = model.layers[0] if model.layers else {}
    return int(first_layer.get("capsules", model.capsules))
