"""The accuracy, cost and audit of all six routings and the uniform control, on the digits."""

from sr_jax import routing
from sr_jax.sweep import Audit, Runs


def get_sweep() -> list[Runs]:
    models = [
        {"model.head": head, "model.depth": 2, "model.capsules": 16} for head in routing.BUILT_IN
    ]
    audit = Audit(eps=0.1, limit=128, attacks=("pgd", "vote", "square"), queries=500)
    return [Runs(["digits_sr"], models, evaluations=[audit])]
