"""The published networks of docs/zoo.md, on their whole data sets and on one CPU core.

Efficient-CapsNet has its full schedule, and the others have a few epochs. The three data sets lie
in different places, so choose runs with `--only`, and give `--config.data.path`. No run has a
validation set, and each reports its last epoch.
"""

from sr_jax.sweep import Runs

CHANGES = {
    "mnist_capsnet": {"train.epochs": 2, "train.batch_size": 64},
    "smallnorb_efficient": {},
    "smallnorb_smallnet": {"train.epochs": 2, "train.batch_size": 32, "train.recipe": "quick"},
    "smallnorb_matrix": {"train.epochs": 2, "train.batch_size": 16},
    "smallnorb_variational": {
        "train.epochs": 6,
        "train.batch_size": 32,
        "train.learning_rate": 0.003,
    },
    "cifar10_inverted": {"train.epochs": 2, "train.batch_size": 32, "train.recipe": "quick"},
}


def get_sweep() -> list[Runs]:
    return [
        Runs([name], [{**changes, "data.validation_fraction": 0}])
        for name, changes in CHANGES.items()
    ]
