"""SR-1 on smallNORB, as in the paper.

Set data.viewpoints to azimuth or elevation for its experiments.
"""

from sr_jax.config import Config, default


def get_config() -> Config:
    config = default()
    config.data.name = "smallnorb"
    # The authors train on all 25 objects, so the last epoch is reported.
    config.data.validation_fraction = 0
    config.model.backbone = "convnet"
    config.train.recipe = "paper"
    config.train.epochs = 100
    config.train.lr_drops = (50 / 100, 75 / 100)
    return config
