"""Compares `LongestVote` with self-routing and a CNN, on the same small backbone."""

from sr_jax.sweep import Audit, Runs

SMALL = {"model.backbone": "convnet", "model.channels": 8, "train.epochs": 4}
MODELS = {
    "Ours": {**SMALL, "model.head": "my_routing:LongestVote", "model.capsules": 4},
    "Self-routing": {**SMALL, "model.head": "self", "model.capsules": 4},
    "CNN": {**SMALL, "model.head": "avgpool"},
}


def get_sweep() -> list[Runs]:
    search = {"train.learning_rate": (0.03, 0.1, 0.3)}
    audit = Audit(eps=(4 / 255, 8 / 255, 16 / 255), attacks=("pgd",))
    return [Runs(["digits_sr"], MODELS, seeds=3, search=search, evaluations=[audit])]
