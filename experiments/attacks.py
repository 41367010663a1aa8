"""The paper's FGSM and BIM tables, under both protocols.

In the same folder, it reuses the runs of errors.py.
"""

from sr_jax.sweep import Attacks, Runs, study


def get_sweep() -> list[Runs]:
    narrow = [model for capsules in (8, 16) for model in study.capsule_heads(capsules=capsules)]
    models = [
        *study.cnn_heads(),
        *narrow,
        *study.capsule_heads(depth=1),
        *study.capsule_heads(depth=2),
    ]
    return [Runs(["cifar10_sr", "svhn_sr"], models, study.SEEDS, study.LEARNING_RATES, [Attacks()])]
