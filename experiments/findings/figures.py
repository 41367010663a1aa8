"""The tables and the plot on attacks in docs/findings.md, from what `sr-jax report` computes."""

import itertools
import math
from collections.abc import Iterable
from pathlib import Path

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
        self.pairs = sorted(
            (row for row in pairs.pairs(self.variants).rows if row["attack"] != pairs.NO_ATTACK),
            key=lambda row: (labels.index(row["model"]), labels.index(row["against"])),
        )

    def quotable(self) -> dict[str, dict[str, str]]:
        """Figures for the prose, such as `success["SR-1/30 bim untargeted corrected 0.1"]`."""

        def key(label: str) -> str:
            return f"{self.by_label[label].model}/{self.by_label[label].config.train.epochs}"

        def setting(row: Json) -> str:
            what = (
                ("attack", "eps")
                if row["attack"] == "audit"
                else ("attack", "aim", "protocol", "eps")
            )
            return " ".join(str(row[part]) for part in what)

        return {
            "clean": {
                key(label): f"{self._result(variant)['accuracy']:.1%}"
                for label, variant in self.by_label.items()
            },
            "success": {
                f"{key(r['label'])} {setting(r)}": f"{r['success_percent'].mean:.0f}%"
                for r in self.attacks
            },
            "robust": {
                f"{key(r['label'])} {r['eps']}": f"{r['robust_percent'].mean:.1f}%"
                for r in self.audits
            },
            "gap": {
                f"{key(r['model'])} {key(r['against'])} {setting(r)}": _gap(r) for r in self.pairs
            },
        }

    def models_table(self) -> str:
        """Accuracy, and the search that chose each learning rate."""
        rows = []
        for variant in self.variants:
            result = self._result(variant)
            start = variant.entries[0].name.partition("_lr")[0]
            error = 100 * math.sqrt(
                result["accuracy"] * (1 - result["accuracy"]) / result["examples"]
            )
            trials = [
                t
                for name, s in self.searches.items()
                if name.startswith(f"{start}_")
                for t in s["trials"]
            ]
            tried = ", ".join(
                f"{t['learning_rate']:g}: "
                + (f"{t['validation_accuracy']:.1%}" if t["validation_accuracy"] else "diverged")
                for t in sorted(trials, key=lambda t: t["learning_rate"])
            )
            rows.append(
                [
                    variant.model,
                    str(variant.config.train.epochs),
                    str(variant.optimiser),
                    f"{result['validation_accuracy']:.1%}",
                    f"{result['accuracy']:.1%} ± {error:.1f}",
                    tried or "none",
                ]
            )
        return table(
            [
                "model",
                "epochs",
                "optimiser",
                "validation",
                "test ± standard error",
                "learning rates tried",
            ],
            rows,
        )

    def pairs_table(self, aim: str) -> str:
        """Differences in success at the paper's smallest ε and, if untargeted, in the audit."""
        columns = {
            f"{attack.upper()}, {protocol}": {
                "attack": attack,
                "protocol": protocol,
                "aim": aim,
                "eps": EPS,
            }
            for protocol in PROTOCOLS
            for attack in ATTACKS
        }
        if aim == "untargeted":
            columns["audit, 2/255"] = {"attack": "audit", "eps": "2/255"}
        rows = []
        for (ours, theirs), found in tables.sections(self.pairs, ["model", "against"]).items():
            cells = [
                " ".join(_gap(row, bold=True) for row in _where(found, **c))
                for c in columns.values()
            ]
            names = [self._caption(self.by_label[label]) for label in (ours, theirs)]
            rows.append([str(self.by_label[ours].config.train.epochs), *names, *cells])
        return table(["epochs", "model", "against", *columns], rows)

    def audits_table(self) -> str:
        """Accuracy on the audited images, as the attacks get stronger."""
        rows = []
        for row in self.audits:
            variant = self.by_label[row["label"]]
            (result,) = _where(
                variant.entries[0].results("audit").values(), eps=row["eps_levels"] / 255
            )
            left = [
                result["clean_accuracy"],
                *(result["attacks"][name] for name in ("fgsm", "pgd")),
            ]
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
        models = list(dict.fromkeys(variant.model for variant in self.variants))
        for row, protocol in zip(grid, PROTOCOLS, strict=True):
            row[0].set_ylabel(f"{protocol} protocol\nsuccess, %")
            for axes, (aim, attack) in zip(row, itertools.product(AIMS, ATTACKS), strict=True):
                for label, variant in self.by_label.items():
                    found = _where(
                        self.attacks, label=label, attack=attack, aim=aim, protocol=protocol
                    )
                    style = models.index(variant.model)
                    epochs = variant.config.train.epochs
                    is_long = epochs > self.variants[0].config.train.epochs
                    axes.plot(
                        [r["eps"] for r in found],
                        [r["success_percent"].mean for r in found],
                        "--" if is_long else "-",
                        color=pictures.COLOURS[style],
                        marker=pictures.MARKERS[style],
                        mfc="white" if is_long else None,
                        ms=5,
                        lw=1.3,
                        label=f"{self._caption(variant)}, {epochs} epochs",
                    )
                axes.set(
                    title=f"{attack.upper()}, {aim}", xticks=(0, 0.1, 0.2, 0.3), ylim=(-3, 103)
                )
                axes.grid(alpha=0.25)
        for axes in grid[-1]:
            axes.set_xlabel("ε, standardised")
        figure.legend(
            *grid[0, 0].get_legend_handles_labels(),
            loc="outside lower center",
            ncols=3,
            frameon=False,
        )
        return pictures.render(figure)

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
