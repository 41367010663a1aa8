"""The paper's models and method, for sweep files to share."""

from typing import Any

from sr_jax.config.model_names import CNN_HEADS

SEEDS = 5
LEARNING_RATES = (0.1, 0.01, 0.001)
ROUTINGS = ("dynamic", "em", "self", "uniform")
"""The paper's three, and uniform routing as the control."""


def cnn_heads() -> list[dict[str, Any]]:
    """AvgPool, MaxPool and Conv."""
    return [{"model.head": head} for head in CNN_HEADS]


def capsule_heads(depth: int = 1, capsules: int = 32) -> list[dict[str, Any]]:
    """Each of `ROUTINGS`."""
    return [
        {"model.head": head, "model.depth": depth, "model.capsules": capsules} for head in ROUTINGS
    ]


def robustness_models() -> list[dict[str, Any]]:
    """AvgPool; Conv, which is SR-1's twin in size; each of `ROUTINGS` at depth 1; and SR-2."""
    return [
        {"model.head": "avgpool"},
        {"model.head": "conv"},
        *capsule_heads(),
        {"model.head": "self", "model.depth": 2},
    ]
