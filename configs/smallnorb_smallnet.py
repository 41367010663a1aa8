"""SmallNet with self-routing on smallNORB, from the code of Hahn, Pyeon and Kim (2019)."""

from sr_jax.config import Config, default


def get_config() -> Config:
    config = default()
    config.data.name = "smallnorb"
    # All 25 objects are trained on, so the last epoch is reported.
    config.data.validation_fraction = 0
    config.model.backbone = "one_conv"
    config.model.backbone_args = {"kernel": 7, "stride": 2, "padding": 1, "batch_norm": True}
    config.model.channels = 256
    config.model.head = "self"
    config.model.capsules = 16
    config.model.layers = [
        {"kernel": 5, "padding": 1},
        {"kernel": 3, "stride": 2, "padding": 1},
        {},
    ]
    config.train.recipe = "paper"
    config.train.epochs = 100
    return config
