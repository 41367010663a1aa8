"""What ImageNet's weights are worth on 2,000 images of CIFAR-10, enlarged to 128×128.

Tested on all 10,000 test images.

python experiments/pretrained_backbone.py CIFAR10_FOLDER cifar10_2000.npz
sr-jax sweep experiments/pretrained_backbone.py --config.data.path=cifar10_2000.npz
"""

import sys

import numpy as np

import sr_jax
from sr_jax.sweep import Runs

SHARED = {
    "data.image_size": 128,
    "data.validation_fraction": 0,
    "train.epochs": 3,
    "model.implementation": "fast",
}
"""Nothing is chosen: each model has the default recipe, and its last epoch is tested."""
FROZEN = {**SHARED, "model.backbone": "timm:resnet18.a1_in1k", "train.freeze": "backbone"}


def get_sweep() -> list[Runs]:
    from_scratch = {**SHARED, "model.backbone": "sr_jax.models.imagenet:ResNet"}
    return [Runs(["custom_sr"], [FROZEN, from_scratch, {**FROZEN, "model.head": "avgpool"}])]


def write_images(folder: str, file: str) -> None:
    """Writes the first 200 training images of each class, and the whole test set."""
    config = sr_jax.config.load("cifar10_sr", {"data.path": folder, "data.validation_fraction": 0})
    splits = sr_jax.data.load(config).splits
    rows = np.concatenate(
        [np.flatnonzero(splits["train"].labels == label)[:200] for label in range(10)]
    )
    train, test = splits["train"].take(np.sort(rows)), splits["test"]
    np.savez(
        file, x_train=train.images, y_train=train.labels, x_test=test.images, y_test=test.labels
    )


if __name__ == "__main__":
    write_images(*sys.argv[1:])
