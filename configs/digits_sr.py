"""SR-1 on the 8×8 digits that ship with scikit-learn: no download, and about a minute on a CPU."""

from sr_jax.config import Config, default


def get_config() -> Config:
    config = default()
    config.data.name = "digits"
    config.train.recipe = "quick"
    config.train.epochs = 20
    return config
