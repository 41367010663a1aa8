"""CapsNet on MNIST (Sabour, Frosst and Hinton, 2017), with its decoder."""

from sr_jax.config import Config, default


def get_config() -> Config:
    config = default()
    config.data.name = "mnist"
    config.data.pad = 2
    config.data.mean, config.data.std = 0, 1
    config.model.backbone = "one_conv"
    config.model.backbone_args = {"kernel": 9, "stride": 1}
    config.model.channels = 256
    config.model.head = "dynamic"
    config.model.layers = [
        {"pose_size": 8, "kernel": 9, "stride": 2, "padding": 0, "bias": True, "norm": "none"},
        {"pose_size": 16},
    ]
    config.train.recipe = "paper"
    config.train.loss = "margin"
    config.train.reconstruction = 0.0005
    config.train.optimizer = "adam"
    config.train.learning_rate = 0.001
    config.train.schedule = "linear"
    config.train.weight_decay = 0
    config.train.batch_size = 128
    config.train.epochs = 640
    return config
