"""The tables and the plot on CIFAR-10, from the results of the sweep `headline`.

    python headline_figures.py FOLDER

This prints the tables, and writes the plot to FOLDER/headline.png.
"""

import argparse
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.stats
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from markdown_table import percent_interval, signed, signed_interval, table
from sr_jax import intervals
from sr_jax.config.model_names import model_name
from sr_jax.evaluation import pictures
from sr_jax.evaluation.summary import ImageOutcomes
from sr_jax.report import paper
from sr_jax.runs import Run, SweepFolder
from sr_jax.types import Json

HEADS = ("SR-1", "AvgPool")
RECIPES = ("paper", "modern")
ATTACKS = ("fgsm", "bim")
AIMS = ("untargeted", "targeted")
PROTOCOLS = ("released", "corrected")
RADII = (0.1, 0.2, 0.3)
LEVELS = 255
AUDITED_LEVELS = (1, 2)
AUDIT_STEPS = {"fgsm": "after FGSM", "pgd": "after PGD"}
MEDIAN = "median least perturbation, in 1/255"


class Results:
    """What the sweep has stored of one model, image by image."""

    def __init__(self, run: Run) -> None:
        self.run = run

    def error(self) -> str:
        """The test error in percent, with its interval."""
        # An attack scores all clean images in float32, also if the run scored itself in bfloat16.
        is_wrong = ~self.attack("fgsm", "untargeted", "corrected", RADII[0]).correct
        return percent_interval(is_wrong.mean(), *intervals.of_share(is_wrong), decimals=2)

    def attack(self, attack: str, aim: str, protocol: str, eps: float) -> ImageOutcomes:
        """FGSM or BIM on all the images of its protocol."""
        is_targeted = aim == "targeted"
        arrays = self._arrays(
            "attack", attack=attack, targeted=is_targeted, protocol=protocol, eps=eps
        )
        return ImageOutcomes(arrays["attacked"], arrays["succeeded"])

    def attack_on_the_authors_images(self, attack: str, protocol: str, eps: float) -> ImageOutcomes:
        """An untargeted attack on only those first images that the authors' code attacks.

        Two protocols then differ in nothing but the attack.
        """
        count = len(self.attack(attack, "untargeted", "released", eps).correct)
        correct, turned = self.attack(attack, "untargeted", protocol, eps)
        return ImageOutcomes(correct[:count], turned[:count])

    def audit(self, levels: int) -> ImageOutcomes:
        """The audit at `levels`/255."""
        arrays = self._arrays("audit", eps=levels / LEVELS)
        return ImageOutcomes(arrays["correct"], arrays["correct"] & ~arrays["robust"])

    def audit_figures(self, levels: int) -> Json:
        """The accuracies of the audit at `levels`/255, as its attacks add up."""
        return self.run.results("audit")[self._name("audit", eps=levels / LEVELS)]

    def transfer(self, source: "Results") -> ImageOutcomes:
        """The images that PGD made for `source`."""
        arrays = self._arrays("transfer", transfer_weights=source.run.weights())
        correct = arrays["clean_predictions"] == arrays["labels"]
        is_wrong = arrays["adversarial_predictions"] != arrays["labels"]
        return ImageOutcomes(correct, correct & is_wrong)

    def least_perturbations(self) -> np.ndarray:
        """Each image's least perturbation in L∞, in levels. It is 0 for a misclassified one."""
        return LEVELS * self._arrays("minimum", norm="linf")["distances"]

    def by_epoch(self) -> dict[str, np.ndarray]:
        """The arrays of the sweep's `AttacksByEpoch`."""
        return self._arrays("by_epoch")

    def warnings(self) -> list[str]:
        """The signs of masked gradients that the audits and the least perturbations gave."""
        results = self.run.results("audit") | self.run.results("minimum")
        return [warning for result in results.values() for warning in result["warnings"]]

    def _arrays(self, kind: str, **wanted: object) -> dict[str, np.ndarray]:
        return self.run.arrays(self._name(kind, **wanted))

    def _name(self, kind: str, **wanted: object) -> str:
        """The name of the one result of this kind that has the `wanted` values."""
        results = self.run.results(kind)
        names = [name for name, result in results.items() if wanted.items() <= result.items()]
        if len(names) != 1:
            raise LookupError(f"{self.run.path} has {len(names)} results of {kind} with {wanted}.")
        return names[0]


class Comparison(NamedTuple):
    """Two models' figures on the same images, and the first minus the second with its interval."""

    images: int
    first: float
    second: float
    low: float
    high: float
    decimals: int = 1

    @property
    def cells(self) -> list[str]:
        """Both figures and their gap, for a table."""
        return [f"{self.first:.{self.decimals}f}", f"{self.second:.{self.decimals}f}", self.gap]

    @property
    def gap(self) -> str:
        """The difference and its 95% interval."""
        return signed_interval(self.first - self.second, self.low, self.high, self.decimals)


def compare_success(first: ImageOutcomes, second: ImageOutcomes) -> Comparison:
    """An attack's success in percent, on the images that both models classify correctly."""
    shared = first.correct & second.correct
    count = int(shared.sum())
    first_turned = first.turned[shared]
    second_turned = second.turned[shared]
    differences = first_turned.astype(int) - second_turned
    # Each image is independent of the others, and there is one seed.
    low, high = intervals.of_difference(differences, np.arange(count), np.zeros(count, int))
    shares = first_turned.mean(), second_turned.mean(), low, high
    return Comparison(count, *(100 * float(share) for share in shares))


def compare_medians(first: np.ndarray, second: np.ndarray) -> Comparison:
    """The median least perturbation, on the images that both models classify correctly.

    The interval is from a bootstrap that draws the same images for both.
    """

    def difference(one: np.ndarray, other: np.ndarray, axis: int) -> np.ndarray:
        return np.median(one, axis) - np.median(other, axis)

    shared = (first > 0) & (second > 0)
    pair = first[shared], second[shared]
    bootstrap = scipy.stats.bootstrap(pair, difference, paired=True, method="percentile", rng=0)
    low, high = bootstrap.confidence_interval
    medians = np.median(pair[0]), np.median(pair[1])
    return Comparison(int(shared.sum()), *medians, low, high, decimals=2)


class Headline:
    """A folder of results. A model is known by its recipe and head, as in ("paper", "SR-1")."""

    def __init__(self, folder: Path) -> None:
        self.models: dict[tuple[str, str], Results] = {}
        for run in SweepFolder(folder).runs():
            config = run.config()
            self.models[config.train.recipe, model_name(config.model)] = Results(run)

    def errors_table(self) -> str:
        """Our test errors beside the paper's."""
        published = {
            cell["model"]: figure for cell, figure, _ in paper.errors() if cell["data"] == "cifar10"
        }
        rows = []
        for head in HEADS:
            mean, deviation = published[head]
            ours = [self.models[recipe, head].error() for recipe in RECIPES]
            rows.append([head, f"{mean:.2f} ± {deviation:.2f}", *ours])
        columns = [f"ours, recipe `{recipe}`" for recipe in RECIPES]
        return table(["head", "in the paper", *columns], rows)

    def cells_table(self) -> str:
        """The paper's 24 success rates, each beside ours under both protocols."""
        rows = []
        for attack, aim, eps in itertools.product(ATTACKS, AIMS, RADII):
            row = [attack.upper(), aim, f"{eps:g}"]
            for head in HEADS:
                row.append(f"{_published_success(head, attack, aim, eps):.1f}")
                for protocol in PROTOCOLS:
                    outcomes = self.models["paper", head].attack(attack, aim, protocol, eps)
                    row.append(f"{_success(outcomes):.1f}")
            rows.append(row)
        columns = [f"{head}, {source}" for head in HEADS for source in ("paper", *PROTOCOLS)]
        return table(["attack", "aim", "ε", *columns], rows)

    def comparisons(self, recipe: str) -> dict[str, Comparison]:
        """SR-1 beside AvgPool, from the weakest test of robustness to the strongest."""
        capsules, cnn = (self.models[recipe, head] for head in HEADS)

        def success(measure: Callable[..., ImageOutcomes], *settings: object) -> Comparison:
            return compare_success(measure(capsules, *settings), measure(cnn, *settings))

        attack = Results.attack_on_the_authors_images
        rows = {"the authors' clamp alone": success(attack, "fgsm", "released", 0.0)}
        for name, protocol in itertools.product(ATTACKS, PROTOCOLS):
            rows[f"{name.upper()} at ε = 0.1, {protocol}"] = success(attack, name, protocol, 0.1)

        # Neither of the two is the source, so both face the same images.
        (other_recipe,) = set(RECIPES) - {recipe}
        for head in HEADS:
            source = self.models[other_recipe, head]
            rows[f"transfer from {head}, `{other_recipe}`"] = success(Results.transfer, source)

        for levels in AUDITED_LEVELS:
            rows[f"audit at {levels}/255"] = success(Results.audit, levels)
        rows[MEDIAN] = compare_medians(capsules.least_perturbations(), cnn.least_perturbations())
        return rows

    def comparisons_by_epoch(self) -> dict[int, Comparison]:
        """SR-1 beside AvgPool under BIM with the authors' protocol, at each kept epoch."""
        both = [self.models["paper", head].by_epoch() for head in HEADS]
        comparisons = {}
        for row, epoch in enumerate(both[0]["epochs"].tolist()):
            pair = [ImageOutcomes(one["correct"][row], one["bim_released"][row]) for one in both]
            comparisons[epoch] = compare_success(*pair)
        return comparisons

    def worst_miss(self, protocol: str) -> float:
        """The largest distance, in points, between one of the paper's 24 success rates and ours."""
        misses = []
        for head, attack, aim, eps in itertools.product(HEADS, ATTACKS, AIMS, RADII):
            ours = _success(self.models["paper", head].attack(attack, aim, protocol, eps))
            misses.append(abs(ours - _published_success(head, attack, aim, eps)))
        return max(misses)

    def quotable(self) -> Json:
        """Figures for the prose, such as `paper["audit at 1/255"].gap`."""
        return {
            "paper": self.comparisons("paper"),
            "at_epoch": self.comparisons_by_epoch(),
            "worst_miss": {protocol: self.worst_miss(protocol) for protocol in PROTOCOLS},
            "warnings": len(self.warnings()),
        }

    def gaps_table(self, recipe: str) -> str:
        """`comparisons` as a table."""
        pairs = self.comparisons(recipe)
        rows = [[name, f"{pair.images:,}", *pair.cells] for name, pair in pairs.items()]
        return table([f"recipe `{recipe}`", "images", *HEADS, "gap (95% interval)"], rows)

    def summary_table(self) -> str:
        """The paper's attacks at its smallest ε, beside ours and the audit."""
        pairs = self.comparisons("paper")
        rows = []
        for attack in ATTACKS:
            capsules, cnn = (_published_success(head, attack, "untargeted", 0.1) for head in HEADS)
            name = f"{attack.upper()} at ε = 0.1"
            published = [f"{capsules:.1f}", f"{cnn:.1f}", signed(capsules - cnn)]
            rows.append([f"{name}, in the paper", *published])
            for protocol in PROTOCOLS:
                rows.append([f"{name}, {protocol}", *pairs[f"{name}, {protocol}"].cells])
        strong = [*(f"audit at {levels}/255" for levels in AUDITED_LEVELS), MEDIAN]
        rows += [[name, *pairs[name].cells] for name in strong]
        return table(["untargeted attack", *HEADS, "gap (95% interval)"], rows)

    def audits_table(self) -> str:
        """Each model's accuracy in percent, as the audit's attacks add up."""
        rows = []
        for levels, recipe, head in itertools.product(AUDITED_LEVELS, RECIPES, HEADS):
            figures = self.models[recipe, head].audit_figures(levels)
            steps = [figures["attacks"][attack] for attack in AUDIT_STEPS]
            cells = [f"{100 * share:.1f}" for share in (figures["clean_accuracy"], *steps)]
            last = percent_interval(figures["robust_accuracy"], *figures["interval"])
            rows.append([f"{levels}/255", f"{head}, `{recipe}`", *cells, last])
        return table(["ε", "model", "clean", *AUDIT_STEPS.values(), "after all"], rows)

    def transfer_table(self) -> str:
        """How often PGD's images for each row's model fool each column's model, in percent.

        A column whose highest figure is not on the diagonal shows masked gradients.
        """
        models = {
            f"{head}, `{recipe}`": self.models[recipe, head]
            for recipe, head in itertools.product(RECIPES, HEADS)
        }
        rows = []
        for name, source in models.items():
            rates = [_success(target.transfer(source)) for target in models.values()]
            rows.append([name, *(f"{rate:.1f}" for rate in rates)])
        return table(["made for", *models], rows)

    def warnings(self) -> list[str]:
        """Every model's signs of masked gradients."""
        return [
            f"{head}, `{recipe}`: {warning}"
            for (recipe, head), model in self.models.items()
            for warning in model.warnings()
        ]

    def plot(self) -> bytes:
        """When the gap opens under each attack, and the accuracy at every ε, as a PNG."""
        figure = Figure((12, 3.8), layout="constrained")
        *of_attacks, of_radii = figure.subplots(1, len(ATTACKS) + 1)
        for attack, axes in zip(ATTACKS, of_attacks, strict=True):
            self._draw_epochs(axes, attack)
        self._draw_accuracy(of_radii)
        for axes in figure.axes:
            axes.set_ylim(0, 102)
            axes.grid(alpha=0.25)
            axes.legend(frameon=False)
        return pictures.render(figure)

    def _draw_epochs(self, axes: Axes, attack: str) -> None:
        for index, head in enumerate(HEADS):
            arrays = self.models["paper", head].by_epoch()
            for protocol, line in zip(PROTOCOLS, ("--", "-"), strict=True):
                turned = arrays[f"{attack}_{protocol}"].sum(axis=1)
                axes.plot(
                    arrays["epochs"],
                    100 * turned / arrays["correct"].sum(axis=1),
                    line,
                    color=pictures.COLOURS[index],
                    marker=pictures.MARKERS[index],
                    label=f"{head}, {protocol}",
                )
        axes.set(title=f"{attack.upper()} at ε = 0.1", xlabel="epoch", ylabel="success, %")

    def _draw_accuracy(self, axes: Axes) -> None:
        levels = np.linspace(0, 4, 201)
        for index, head in enumerate(HEADS):
            for recipe, line in zip(RECIPES, ("-", ":"), strict=True):
                distances = self.models[recipe, head].least_perturbations()
                accuracy = 100 * np.mean(distances > levels[:, None], axis=1)
                colour = pictures.COLOURS[index]
                axes.plot(levels, accuracy, line, color=colour, label=f"{head}, {recipe} recipe")
        axes.set(title="Least perturbations", xlabel="ε in L∞, 1/255", ylabel="accuracy, %")


def _success(outcomes: ImageOutcomes) -> float:
    """The percentage of a model's own correct images that an attack turned, as the paper counts."""
    return float(100 * outcomes.turned.sum() / outcomes.correct.sum())


def _published_success(head: str, attack: str, aim: str, eps: float) -> float:
    capsules = None if head == "AvgPool" else 32
    wanted = {"data": "cifar10", "model": head, "capsules": capsules}
    wanted |= {"attack": attack, "aim": aim, "eps": eps}
    (figure,) = [figure for cell, figure, _ in paper.attacks() if wanted.items() <= cell.items()]
    return figure.mean


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder

    study = Headline(folder)
    gaps = [study.gaps_table(recipe) for recipe in RECIPES]
    reproduced = [study.summary_table(), study.errors_table(), study.cells_table()]
    explained = [*gaps, study.audits_table(), study.transfer_table()]
    print(*reproduced, *explained, *study.warnings(), sep="\n\n")
    (folder / "headline.png").write_bytes(study.plot())


if __name__ == "__main__":
    main()
