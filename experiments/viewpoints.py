"""The paper's errors on smallNORB's novel views, with five seeds and a search of learning rates.

The search needs validation data, so one training object of each class is held out.
`viewpoints_smallnorb` has no search, and trains on all of them.
"""

from sr_jax.sweep import Runs, study


def get_sweep() -> list[Runs]:
    models = [
        {**model, "data.viewpoints": experiment, "data.validation_fraction": 0.1}
        for experiment in ("azimuth", "elevation")
        for model in [*study.cnn_heads(), *study.capsule_heads()]
    ]
    return [Runs(["smallnorb_sr"], models, study.SEEDS, study.LEARNING_RATES)]
