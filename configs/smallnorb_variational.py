"""Variational Bayes routing on smallNORB's stereo pairs (Ribeiro, Leontidis and Kollias, 2020)."""

from sr_jax.config import Config, default


def get_config() -> Config:
    config = default()
    config.data.name = "smallnorb"
    config.data.stereo = True
    config.data.validation_fraction = 0.2
    config.data.mean, config.data.std = 0.75, 0.175
    config.data.brightness = config.data.contrast = 0
    config.model.backbone = "one_conv"
    config.model.backbone_args = {"kernel": 5, "stride": 2, "batch_norm": True}
    config.model.channels = 64
    config.model.head = "variational"
    config.model.capsules = 16
    config.model.layers = [
        {"kernel": 1, "norm": "capsule"},
        {"kernel": 3, "stride": 2, "padding": 0},
        {"kernel": 3, "stride": 1, "padding": 0},
        {"shared": True},
    ]
    config.train.recipe = "paper"
    config.train.optimizer = "adam"
    config.train.learning_rate = 0.001
    config.train.schedule = "linear"
    config.train.weight_decay = 0
    config.train.batch_size = 128
    config.train.epochs = 300
    return config
