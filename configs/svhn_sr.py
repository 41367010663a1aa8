"""SR-1 on SVHN, as in the paper. Change model.head and model.depth for its other models."""

from sr_jax.config import Config, default


def get_config() -> Config:
    config = default()
    config.data.name = "svhn"
    config.train.recipe = "paper"
    config.train.epochs = 200
    config.train.lr_drops = (100 / 200, 150 / 200)
    return config
