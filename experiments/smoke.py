"""Every head on the digits, attacked, audited and shifted, in minutes and with no download."""

from sr_jax.sweep import Attacks, Audit, Runs, Shifts, study

SMALL = {"model.backbone": "convnet", "model.channels": 8, "model.capsules": 8, "train.epochs": 4}
"""The digits end as a 1×1 map here, so AvgPool and MaxPool give the same figures."""


def get_sweep() -> list[Runs]:
    models = [
        {**SMALL, **model} for model in [*study.cnn_heads(), *study.capsule_heads(capsules=8)]
    ]
    attacks = Attacks(attacks=("fgsm",), eps=(0.1, 0.3), protocols=("corrected",), limit=128)
    thorough = [
        Attacks(attacks=("bim",), eps=(0.1, 0.3), targeted=(False,), limit=128),
        Audit(eps=(8 / 255, 32 / 255), attacks=("fgsm", "pgd"), limit=64),
        Shifts(["rotate:0,15,30", "noise:0,0.2"]),
    ]
    pair = [model for model in models if model["model.head"] in ("avgpool", "self")]
    return [
        Runs(["digits_sr"], models, seeds=2, evaluations=[attacks]),
        Runs(["digits_sr"], pair, seeds=2, evaluations=thorough),
    ]
