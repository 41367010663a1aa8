"""Every head on MNIST, trained with translations alone and tested under every shift."""

from sr_jax.sweep import Runs, Shifts, study

TRANSLATED = {"data.canvas": 40, "data.pad": 6}


def get_sweep() -> list[Runs]:
    models = [
        {**TRANSLATED, **model} for model in [*study.cnn_heads(), *study.capsule_heads(capsules=16)]
    ]
    return [Runs(["mnist_sr"], models, study.SEEDS, evaluations=[Shifts()])]
