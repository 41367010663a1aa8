"""Matrix capsules with EM routing on smallNORB's stereo pairs (Hinton, Sabour and Frosst, 2018)."""

from sr_jax.config import Config, default


def get_config() -> Config:
    config = default()
    config.data.name = "smallnorb"
    config.data.stereo = True
    # All 25 objects are trained on, so the last epoch is reported.
    config.data.validation_fraction = 0
    config.model.backbone = "one_conv"
    config.model.backbone_args = {"kernel": 5, "stride": 2, "standardise": True}
    config.model.channels = 32
    config.model.head = "em"
    config.model.layers = [
        {"kernel": 1, "norm": "none"},
        {"kernel": 3, "stride": 2, "padding": 0, "norm": "none"},
        {"kernel": 3, "stride": 1, "padding": 0, "norm": "none"},
        {"shared": True},
    ]
    config.train.recipe = "quick"
    # Without BatchNorm, this network does not learn at the recipe's own rates.
    config.train.learning_rate = 0.001
    config.train.class_rate = 1
    config.train.loss = "spread"
    config.train.weight_decay = 0
    config.train.epochs = 300
    return config
