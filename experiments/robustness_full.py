"""robustness.py with the paper's recipe, rates and seeds, on all test images.

It shares runs with attacks.py.

It adds AutoAttack in both norms, and the least perturbations of 1,000 images.
"""

from sr_jax.sweep import Attacks, Audit, Minimum, Runs, study


def get_sweep() -> list[Runs]:
    evaluations = [
        Attacks(),
        Audit(eps=(1 / 255, 2 / 255, 4 / 255)),
        Audit(eps=(2 / 255,), attacks=("autoattack",)),
        Audit(eps=(0.25,), attacks=("autoattack",), norm="l2"),
        Minimum(("linf", "l2"), sample=1000),
    ]
    return [
        Runs(
            ["cifar10_sr"],
            study.robustness_models(),
            study.SEEDS,
            study.LEARNING_RATES,
            evaluations,
        )
    ]
