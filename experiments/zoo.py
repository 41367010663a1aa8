"""The published networks of docs/zoo.md, each cut down to between 15 and 30 minutes of training on one CPU core.

The three data sets lie in different places, so choose runs with `--only`, and give `--config.data.path`. A sample also
limits the test set. No run has a validation set, and each reports its last epoch.
"""

from sr_jax.sweep import Runs

SHORT = {
    "mnist_capsnet": {"train.epochs": 2, "train.batch_size": 64},
    "smallnorb_efficient": {"train.epochs": 27},
    "smallnorb_smallnet": {"train.epochs": 8, "data.sample": 10_000, "train.recipe": "quick"},
    "smallnorb_matrix": {"train.epochs": 9, "data.sample": 3_200, "train.batch_size": 16},
    "smallnorb_variational": {
        "train.epochs": 8,
        "data.sample": 3_000,
        "train.batch_size": 32,
        "train.learning_rate": 0.003,
    },
    "cifar10_inverted": {"train.epochs": 4, "data.sample": 2_300, "train.batch_size": 16, "train.recipe": "quick"},
}


def get_sweep() -> list[Runs]:
    return [Runs([name], [{**changes, "data.validation_fraction": 0}]) for name, changes in SHORT.items()]
