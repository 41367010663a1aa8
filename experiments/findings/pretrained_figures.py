"""The tables of docs/pretrained.md, from the results of the sweep `pretrained`."""

from pathlib import Path

from markdown_table import table
from sr_jax.config.model_names import PRETRAINED_MODELS, model_name
from sr_jax.intervals import wilson
from sr_jax.runs import Run
from sr_jax.types import Json

TEST_IMAGES = 10_000
PGD = "PGD, 20 steps of 2/255"
ROBUST = ("cifar10_sr1_robust", "cifar10_avgpool_robust")


class PretrainedModels:
    """A folder of results.

    `scores` has each model's float32 result on the whole test set, by its name.
    """

    def __init__(self, folder: Path) -> None:
        self.runs = {
            name: Run.open(folder / f"shipped_{name}")
            for name in PRETRAINED_MODELS
            if "cifar10" in name
        }
        self.scores = {name: _on_all_images(run) for name, run in self.runs.items()}

    def table(self) -> str:
        """What each model is, and its accuracy."""
        rows = []
        for name, run in self.runs.items():
            config = run.config()
            link = f"[`{name}`](../sr_jax/runs/pretrained/{name}/README.md)"
            training = f"{config.train.epochs} epochs of `{config.train.recipe}`"
            if config.adversary.eps:
                training += f", adversarial, from `{config.train.init_from}`"
            score = self.scores[name]
            accuracy = _with_interval(score["accuracy"], score["examples"], decimals=2)
            rows.append([link, model_name(config.model), training, accuracy])
        return table(["name", "head", "training", "accuracy (95% interval)"], rows)

    def attacked(self, name: str) -> dict[str, tuple[float, int]]:
        """A robust model's accuracy and number of images, for each attack at 8/255."""
        (pgd,) = self.runs[name].results("pgd20").values()
        (audit,) = self.runs[name].results("audit").values()
        figures = {
            PGD: (pgd["robust_accuracy"], pgd["examples"]),
            "AutoAttack": (audit["autoattack_accuracy"], audit["examples"]),
        }
        if "vote" in audit["attacks"]:
            figures["AutoAttack, then the vote attack"] = (
                audit["robust_accuracy"],
                audit["examples"],
            )
        return figures

    def quotable(self) -> dict[str, dict[str, str]]:
        """The figures that the page's prose quotes, by the model's name."""
        return {"pgd20": {name: _with_interval(*self.attacked(name)[PGD]) for name in ROBUST}}

    def attacks_table(self) -> str:
        """`attacked` for each robust model, with intervals."""
        rows = [
            [f"`{name}`", attack, f"{count:,}", _with_interval(share, count)]
            for name in ROBUST
            for attack, (share, count) in self.attacked(name).items()
        ]
        return table(
            ["name", "attack at 8/255 in L∞", "first test images", "accuracy (95% interval)"], rows
        )


def _on_all_images(run: Run) -> Json:
    results = run.results("eval").values()
    (result,) = (
        result
        for result in results
        if (result["examples"], result["dtype"]) == (TEST_IMAGES, "float32")
    )
    return result


def _with_interval(accuracy: float, examples: int, decimals: int = 1) -> str:
    low, high = wilson(accuracy, examples)
    return f"{accuracy:.{decimals}%} ({100 * low:.1f} to {100 * high:.1f})"
