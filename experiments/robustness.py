"""How robust each head is on CIFAR-10, at a size that two CPU cores allow."""

from sr_jax.sweep import Attacks, Audit, Pretrained, Runs, study

SHORT = {"train.recipe": "quick", "train.epochs": 6}
SEARCH = {"train.epochs": 1, "data.limit": 25_000}
SGD_RATES, ADAMW_RATES = (0.1, 0.03, 0.3), (0.003, 0.001, 0.01)
"""The recipe's learning rate, which wins a tie, and one on either side."""


def get_sweep() -> list[Runs | Pretrained]:
    attacks = Attacks(limit=500)
    trained = [
        Runs(
            ["cifar10_sr"],
            [{**SHORT, **model}],
            learning_rates=ADAMW_RATES if model["model.head"] == "em" else SGD_RATES,
            search_with=SEARCH,
            evaluations=[attacks, Audit(eps=(2 / 255,), limit=256)],
        )
        for model in study.robustness_models()
    ]
    return [
        *trained,
        Pretrained(
            ["cifar10_avgpool", "cifar10_sr1"], [attacks, Audit(eps=(1 / 255, 2 / 255), limit=256)]
        ),
    ]
