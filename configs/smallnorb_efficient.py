"""Efficient-CapsNet (Mazzia, Salvetti and Chiaberge, 2021) on smallNORB's stereo pairs.

It has no decoder here.
"""

from sr_jax.config import Config, default


def get_config() -> Config:
    config = default()
    config.data.name = "smallnorb"
    config.data.stereo = True
    config.data.image_size = 48
    # All 25 objects are trained on, so the last epoch is reported.
    config.data.validation_fraction = 0
    config.data.mean, config.data.std = 0.75, 0.175
    config.data.brightness, config.data.contrast = 0.25, 0.5
    config.model.backbone = "efficient"
    config.model.channels = 32
    config.model.head = "self_attention"
    config.model.layers = [
        {
            "capsules": 16,
            "pose_size": 8,
            "kernel": 8,
            "padding": 0,
            "depthwise": True,
            "bias": True,
            "norm": "none",
        },
        {"pose_size": 16},
    ]
    config.train.recipe = "paper"
    config.train.loss = "margin"
    config.train.optimizer = "adam"
    config.train.learning_rate = 0.0005
    config.train.schedule = "linear"
    config.train.weight_decay = 0
    config.train.batch_size = 16
    config.train.epochs = 150
    return config
