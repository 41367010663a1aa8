"""SR-1 on CIFAR-10, as in the paper. Change model.head and model.depth for its other models."""

from sr_jax.config import Config, default


def get_config() -> Config:
    config = default()
    config.data.name = "cifar10"
    config.train.recipe = "paper"
    config.train.epochs = 350
    config.train.lr_drops = (150 / 350, 250 / 350)
    return config
