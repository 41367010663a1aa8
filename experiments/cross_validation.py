"""Self-routing beside average pooling on your own images, in five folds.

Give the images with --config.data.path.
"""

from sr_jax.sweep import Runs


def get_sweep() -> list[Runs]:
    return [
        Runs(["custom_sr"], [{"model.head": head, "data.folds": 5} for head in ("self", "avgpool")])
    ]
