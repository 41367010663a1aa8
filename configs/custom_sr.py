"""SR-1 on your own images. Give them with --config.data.path."""

from sr_jax.config import Config, default


def get_config() -> Config:
    config = default()
    config.data.name = "custom"
    config.train.recipe = "quick"
    config.train.epochs = 30
    return config
