"""The paper's headline: SR-1 and AvgPool on CIFAR-10 for 350 epochs, under FGSM and BIM.

Every 50th epoch is kept, to show when a gap in robustness opens.
"""

from sr_jax.sweep import Attacks, Runs


def get_sweep() -> list[Runs]:
    models = [{"model.head": head, "train.keep_every": 50} for head in ("self", "avgpool")]
    return [Runs(["cifar10_sr"], models, evaluations=[Attacks()])]
