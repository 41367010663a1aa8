"""The tables and the plot on attacks in docs/findings.md, from what `sr-jax report` computes."""

import itertools
import math
from collections.abc import Iterable
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from markdown_table import table
from sr_jax.evaluation import Audit, pictures
from sr_jax.report import pairs, tables
from sr_jax.report.collect import Variant, collect
from sr_jax.runs import SweepFolder
from sr_jax.types import Json

PROTOCOLS = ("released", "corrected")
ATTACKS = ("fgsm", "bim")
AIMS = ("untargeted", "targeted")
EPS = 0.1


class Study:
    """A folder of results. A model is known by its name and epochs, as in `SR-1/6`.

    `whole_test_set` has the scores of the models that have one on all test images, by the digest of
    their weights.
    """

    def __init__(self, folder: Path, whole_test_set: dict[str, Json]) -> None:
        self.whole_test_set = whole_test_set
        variants = collect(SweepFolder(folder))[1]
        self.variants = sorted(variants, key=lambda variant: variant.config.train.epochs)
        self.by_label = {variant.label: variant for variant in self.variants}
        self.searches = SweepFolder(folder).searches()
        self.attacks = [row for row in tables.attacks(self.variants).rows if "label" in row]
        self.audits = tables.of_summary(Audit.summary, self.variants).rows
        labels = list(self.by_label)
        attacked = [
            row for row in pairs.pairs(self.variants).rows if row["attack"] != pairs.NO_ATTACK
        ]
        self.pairs = sorted(
            attacked, key=lambda row: (labels.index(row["model"]), labels.index(row["against"]))
        )

    def quotable(self) -> dict[str, dict[str, str]]:
        """Figures for the prose, such as `success["SR-1/30 bim untargeted corrected 0.1"]`."""

        def key(label: str) -> str:
            return f"{self.by_label[label].model}/{self.by_label[label].config.train.epochs}"

        def setting(row: Json) -> str:
            if row["attack"] == "audit":
                return f"audit {row['eps']}"
            return "{attack} {aim} {protocol} {eps}".format(**row)

        clean = {
            key(label): f"{self._result(variant)['accuracy']:.1%}"
            for label, variant in self.by_label.items()
        }
        success = {
            f"{key(row['label'])} {setting(row)}": f"{row['success_percent'].mean:.0f}%"
            for row in self.attacks
        }
        robust = {
            f"{key(row['label'])} {row['eps']}": f"{row['robust_percent'].mean:.1f}%"
            for row in self.audits
        }
        gap = {
            f"{key(row['model'])} {key(row['against'])} {setting(row)}": _gap(row)
            for row in self.pairs
        }
        return {"clean": clean, "success": success, "robust": robust, "gap": gap}

    def models_table(self) -> str:
        """Accuracy, and the search that chose each learning rate."""
        rows = []
        for variant in self.variants:
            result = self._result(variant)
            accuracy = result["accuracy"]
            standard_error = math.sqrt(accuracy * (1 - accuracy) / result["examples"])
            row = [
                variant.model,
                str(variant.config.train.epochs),
                str(variant.optimiser),
                f"{result['validation_accuracy']:.1%}",
                f"{accuracy:.1%} ± {100 * standard_error:.1f}",
                self._rates_tried(variant) or "none",
            ]
            rows.append(row)
        columns = [
            "model",
            "epochs",
            "optimiser",
            "validation",
            "test ± standard error",
            "learning rates tried",
        ]
        return table(columns, rows)

    def _rates_tried(self, variant: Variant) -> str:
        """Each learning rate of a model's search, with its validation accuracy."""
        model_part_of_name = variant.entries[0].name.partition("_lr")[0]
        trials = []
        for name, search in self.searches.items():
            if name.startswith(f"{model_part_of_name}_"):
                trials += search["trials"]
        texts = []
        for trial in sorted(trials, key=lambda trial: trial["learning_rate"]):
            accuracy = trial["validation_accuracy"]
            outcome = f"{accuracy:.1%}" if accuracy else "diverged"
            texts.append(f"{trial['learning_rate']:g}: {outcome}")
        return ", ".join(texts)

    def pairs_table(self, aim: str) -> str:
        """Differences in success at the paper's smallest ε and, if untargeted, in the audit."""
        columns = {}
        for protocol, attack in itertools.product(PROTOCOLS, ATTACKS):
            setting = {"attack": attack, "protocol": protocol, "aim": aim, "eps": EPS}
            columns[f"{attack.upper()}, {protocol}"] = setting
        if aim == "untargeted":
            columns["audit, 2/255"] = {"attack": "audit", "eps": "2/255"}
        rows = []
        for labels, of_pair in tables.sections(self.pairs, ["model", "against"]).items():
            variants = [self.by_label[label] for label in labels]
            cells = [str(variants[0].config.train.epochs), *map(self._caption, variants)]
            for setting in columns.values():
                gaps = [_gap(row, bold=True) for row in _where(of_pair, **setting)]
                cells.append(" ".join(gaps))
            rows.append(cells)
        return table(["epochs", "model", "against", *columns], rows)

    def audits_table(self) -> str:
        """Accuracy on the audited images, as the attacks get stronger."""
        rows = []
        for row in self.audits:
            variant = self.by_label[row["label"]]
            audits = variant.entries[0].results("audit").values()
            (result,) = _where(audits, eps=row["eps_levels"] / 255)
            left = [result["clean_accuracy"], result["attacks"]["fgsm"], result["attacks"]["pgd"]]
            rows.append(
                [
                    str(variant.config.train.epochs),
                    self._caption(variant),
                    row["eps"],
                    *(f"{share:.1%}" for share in left),
                    f"**{result['robust_accuracy']:.1%}** ({row['interval']})",
                    " ".join(result["warnings"]) or "none",
                ]
            )
        return table(
            ["epochs", "model", "ε", "clean", "after FGSM", "after PGD", "after all", "warnings"],
            rows,
        )

    def plot(self) -> bytes:
        """Success against ε, as a PNG, with a row for each protocol."""
        figure = Figure((11, 6.4), layout="constrained")
        grid = figure.subplots(2, 4, sharex=True, sharey=True)
        for row, protocol in zip(grid, PROTOCOLS, strict=True):
            row[0].set_ylabel(f"{protocol} protocol\nsuccess, %")
            for axes, (aim, attack) in zip(row, itertools.product(AIMS, ATTACKS), strict=True):
                self._draw(axes, attack, aim, protocol)
        for axes in grid[-1]:
            axes.set_xlabel("ε, standardised")
        figure.legend(
            *grid[0, 0].get_legend_handles_labels(),
            loc="outside lower center",
            ncols=3,
            frameon=False,
        )
        return pictures.render(figure)

    def _draw(self, axes: Axes, attack: str, aim: str, protocol: str) -> None:
        """A line for each model. It is dashed for those that trained longer."""
        heads = list(dict.fromkeys(variant.model for variant in self.variants))
        for label, variant in self.by_label.items():
            rows = _where(self.attacks, label=label, attack=attack, aim=aim, protocol=protocol)
            style = heads.index(variant.model)
            epochs = variant.config.train.epochs
            is_long = epochs > self.variants[0].config.train.epochs
            axes.plot(
                [row["eps"] for row in rows],
                [row["success_percent"].mean for row in rows],
                "--" if is_long else "-",
                color=pictures.COLOURS[style],
                marker=pictures.MARKERS[style],
                mfc="white" if is_long else None,
                ms=5,
                lw=1.3,
                label=f"{self._caption(variant)}, {epochs} epochs",
            )
        axes.set(title=f"{attack.upper()}, {aim}", xticks=(0, 0.1, 0.2, 0.3), ylim=(-3, 103))
        axes.grid(alpha=0.25)

    def _result(self, variant: Variant) -> Json:
        first = variant.entries[0]
        return {**first.status["result"], **self.whole_test_set.get(first.weights, {})}

    def _caption(self, variant: Variant) -> str:
        return f"{variant.model} ({self._result(variant)['accuracy']:.1%}, {variant.optimiser})"


def _gap(row: Json, bold: bool = False) -> str:
    mark = "**" if bold and row["low"] * row["high"] > 0 else ""
    return f"{mark}{row['difference'].mean:+.1f}{mark} ({row['interval']})".replace("-", "−")


def _where(rows: Iterable[Json], **wanted: object) -> list[Json]:
    return [row for row in rows if wanted.items() <= row.items()]
