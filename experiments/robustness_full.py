"""robustness.py with the paper's recipe, rates and seeds, on all test images. It shares runs with attacks.py."""

from sr_jax.sweep import Attacks, Audit, Runs, study


def get_sweep() -> list[Runs]:
    evaluations = [Attacks(), Audit(eps=(1 / 255, 2 / 255, 4 / 255))]
    return [Runs(["cifar10_sr"], study.robustness_models(), study.SEEDS, study.LEARNING_RATES, evaluations)]
