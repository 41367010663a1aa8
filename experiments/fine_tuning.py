"""The pretrained SR-1, fine-tuned on a few hundred SVHN images, beside the same network trained on
them alone.
"""

from sr_jax.sweep import Runs

FEW = {"data.limit": 600, "train.recipe": "quick", "train.epochs": 10}


def get_sweep() -> list[Runs]:
    return [Runs(["svhn_sr"], [{**FEW, "train.init_from": "cifar10_sr1"}, FEW], seeds=3)]
