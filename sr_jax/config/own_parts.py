"""Which fields of a config name the user's own code."""

from collections.abc import Sequence

from sr_jax import parts
from sr_jax.config.values import Config

NETWORK_FIELDS = ("model.backbone", "model.head", "model.layers")
"""The fields of the only parts that opening a run builds. All must be Linen modules."""
TRAINING_FIELDS = ("train.loss", "train.optimizer", "train.schedule")
"""These are functions. Only training imports them, and never from a stored config."""


def own_parts(
    config: Config, fields: Sequence[str] = (*NETWORK_FIELDS, *TRAINING_FIELDS)
) -> dict[str, str]:
    """The user's parts among `fields`, as {field: name}.

    A layer's is under a key such as `model.layers[1].routing`.
    """
    names = {field: config[field] for field in fields if field != "model.layers"}
    if "model.layers" in fields:
        for index, layer in enumerate(config.model.layers):
            names[f"model.layers[{index}].routing"] = layer.get("routing")
    return {field: name for field, name in names.items() if parts.is_own(name)}
