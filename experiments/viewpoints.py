"""The paper's errors on familiar and novel views of smallNORB."""

from sr_jax.sweep import Runs, study


def get_sweep() -> list[Runs]:
    models = [
        {**model, "data.viewpoints": experiment}
        for experiment in ("azimuth", "elevation")
        for model in [*study.cnn_heads(), *study.capsule_heads()]
    ]
    return [Runs(["smallnorb_sr"], models, study.SEEDS, study.LEARNING_RATES)]
