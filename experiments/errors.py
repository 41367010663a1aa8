"""The paper's test errors on CIFAR-10 and SVHN: every head, at depths 1 and 2."""

from sr_jax.sweep import Runs, study


def get_sweep() -> list[Runs]:
    models = [*study.cnn_heads(), *study.capsule_heads(depth=1), *study.capsule_heads(depth=2)]
    return [Runs(["cifar10_sr", "svhn_sr"], models, study.SEEDS, study.LEARNING_RATES)]
