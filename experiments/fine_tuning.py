"""SR-1 on a few hundred SVHN images: fine-tuned from the pretrained model, and from scratch."""

from sr_jax.sweep import Runs

FEW = {"data.limit": 600, "train.recipe": "quick", "train.epochs": 10}


def get_sweep() -> list[Runs]:
    return [Runs(["svhn_sr"], [{**FEW, "train.init_from": "cifar10_sr1"}, FEW], seeds=3)]
