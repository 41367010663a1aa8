"""Inverted dot-product attention routing on CIFAR-10, on a simple backbone (Tsai et al., 2020)."""

from sr_jax.config import Config, default


def get_config() -> Config:
    config = default()
    config.data.name = "cifar10"
    config.model.backbone = "one_conv"
    config.model.backbone_args = {"kernel": 3, "stride": 2, "padding": 1}
    config.model.channels = 256
    config.model.head = "inverted_attention"
    config.model.iterations = 2
    config.model.layers = [
        {"kernel": 1, "norm": "layer"},
        {"kernel": 3, "stride": 2, "padding": 0},
        {"kernel": 3, "stride": 1, "padding": 0},
        {},
    ]
    config.train.recipe = "paper"
    config.train.weight_decay = 5e-4
    config.train.batch_size = 128
    config.train.epochs = 350
    config.train.lr_drops = (150 / 350, 250 / 350)
    return config
