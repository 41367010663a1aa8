"""Labels and caveats that the terminal, the pictures and the report must all give alike."""

from typing import Any

PRETRAINED_MODELS = (
    "cifar10_sr1",
    "cifar10_avgpool",
    "cifar10_sr1_modern",
    "cifar10_avgpool_modern",
    "cifar10_sr1_robust",
    "cifar10_avgpool_robust",
    "smallnorb_sr1",
)
SELECTED_ON_TEST = (
    "The epoch was picked on the novel views of the test set, as the authors' code does."
)
RELEASED_CLAMP = (
    "The released protocol clamps the standardised image to [−1, 1], as the authors' code does. "
    "That changes images by far more than ε, so use it only to compare with the paper."
)

_CNN_NAMES = {"avgpool": "AvgPool", "maxpool": "MaxPool", "conv": "Conv"}
_ROUTING_NAMES = {
    "dynamic": "DR",
    "em": "EM",
    "self": "SR",
    "variational": "VB",
    "inverted_attention": "IA",
    "self_attention": "SA",
    "uniform": "Uniform",
}
HEAD_ORDER = (*_CNN_NAMES, *_ROUTING_NAMES)


def model_name(model: Any) -> str:
    """The name of the head in a resolved config's `model` section, such as `SR-2`, or `EM+SR-2`
    with two routings.
    """
    heads = [layer.get("routing", model.head) for layer in model.layers[1:]] or [model.head]
    name = "+".join(
        _ROUTING_NAMES.get(head, head.rpartition(":")[2]) for head in dict.fromkeys(heads)
    )
    return _CNN_NAMES.get(model.head) or (f"{name}-{model.depth}" if model.depth else name)


def capsule_count(model: Any) -> int | None:
    """The capsules at each position of the first layer.

    A pooling head has none, nor has the user's own head.
    """
    if model.head in ("avgpool", "maxpool") or not model.depth:
        return None
    return int(model.layers[0].get("capsules", model.capsules) if model.layers else model.capsules)


def targeting(targeted: bool) -> str:
    """`targeted` or `untargeted`."""
    return "targeted" if targeted else "untargeted"


def percent(share: float | None) -> str:
    """`12.3%`, or nothing."""
    return "" if share is None else f"{share:.1%}"
