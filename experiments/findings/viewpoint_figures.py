"""The viewpoint table and plot of docs/findings.md, from the results of the sweep
`viewpoints_mnist`.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.stats
from matplotlib.figure import Figure

from markdown_table import table
from sr_jax.evaluation import pictures
from sr_jax.report.collect import Variant, collect
from sr_jax.runs import SweepFolder
from sr_jax.types import Json

ANGLES = (-60, -40, -20, 0, 20, 40, 60)


class Head(NamedTuple):
    """One head's runs of the two lengths. Every figure below is an array with one value a seed."""

    full: Variant
    short: Variant

    def rotated(self, *angles: int) -> np.ndarray:
        """The mean accuracy over `angles`."""
        return np.mean(
            [_figure(self.full, f"shift_rotate{angle}_test2000") for angle in angles], axis=0
        )

    def matched(self, level: float) -> np.ndarray:
        """Affine accuracy at a familiar accuracy of `level`, between each seed's short run and its
        full one.
        """
        ends = [(_familiar(variant), _affine(variant)) for variant in (self.short, self.full)]
        return interpolated(level, *np.transpose(ends, (1, 0, 2)))


def interpolated(level: float, familiar: np.ndarray, novel: np.ndarray) -> np.ndarray:
    """`novel` [2, seeds] where `familiar` [2, seeds] is `level`, on the straight line between their
    probits.
    """
    if not np.all((familiar[0] <= level) & (level <= familiar[1])):
        raise ValueError(
            f"{level} is not between {familiar[0]} and {familiar[1]}, so it would be extrapolated."
        )
    x, y = scipy.stats.norm.ppf(familiar), scipy.stats.norm.ppf(novel)
    return scipy.stats.norm.cdf(
        y[0] + (y[1] - y[0]) * (scipy.stats.norm.ppf(level) - x[0]) / (x[1] - x[0])
    )


class Viewpoints:
    """A folder of results. A head is known by its name, as in `SR-1`."""

    def __init__(self, folder: Path) -> None:
        variants = collect(SweepFolder(folder))[1]
        short = {variant.model: variant for variant in variants if variant.config.data.limit}
        self.heads = {v.model: Head(v, short[v.model]) for v in variants if not v.config.data.limit}
        # The highest familiar accuracy that every run reaches.
        self.level = min(float(_familiar(head.full).min()) for head in self.heads.values())

    def quotable(self) -> Json:
        """Figures for the prose, such as `affine["SR-1"]` and `affine_gap["SR-1 AvgPool"]`."""
        affine = {name: _affine(head.full) for name, head in self.heads.items()}
        return {
            "level": f"{self.level:.1%}",
            "affine": {name: f"{values.mean():.1%}" for name, values in affine.items()},
            "affine_gap": _gaps(affine),
            "turned_gap": _gaps({name: head.rotated(-40, 40) for name, head in self.heads.items()}),
        }

    def table(self) -> str:
        """Means over the seeds, each with half the width of its 95% interval."""
        rows = []
        for name, head in self.heads.items():
            accuracies = (
                _familiar(head.full),
                _affine(head.full),
                head.matched(self.level),
                head.rotated(-40, 40),
            )
            following = [
                _affine(head.full, f"{vector}_equivariance") for vector in ("pose", "feature")
            ]
            rows.append(
                [
                    name,
                    f"{head.full.size['parameters']:,}",
                    *(_with_interval(100 * x, 1) for x in accuracies),
                    *("no pose" if None in x else _with_interval(x, 2) for x in following),
                ]
            )
        columns = [
            "head",
            "parameters",
            "familiar, %",
            "affine, %",
            "affine at matched accuracy, %",
            "turned ±40°, %",
            "equivariance of the pose",
            "of the features",
        ]
        return table(columns, rows)

    def plot(self) -> bytes:
        """Accuracy against the angle, and affine against familiar accuracy, as a PNG."""
        figure = Figure((11, 4.6), layout="constrained")
        turned, paired = figure.subplots(1, 2)
        for index, (name, head) in enumerate(self.heads.items()):
            style = {"color": pictures.COLOURS[index], "marker": pictures.MARKERS[index], "ms": 5}
            curves = 100 * np.array([head.rotated(angle) for angle in ANGLES])
            turned.plot(ANGLES, curves.mean(axis=1), lw=1.3, label=name, **style)
            turned.fill_between(
                ANGLES,
                curves.min(axis=1),
                curves.max(axis=1),
                color=style["color"],
                alpha=0.15,
                lw=0,
            )
            familiar, novel = (
                100 * np.array([of(head.short), of(head.full)]) for of in (_familiar, _affine)
            )
            paired.plot(familiar, novel, ls="", alpha=0.3, **style)
            paired.plot(familiar.mean(axis=1), novel.mean(axis=1), lw=1.3, **style)
        probit = (
            lambda percent: scipy.stats.norm.ppf(percent / 100),
            lambda z: 100 * scipy.stats.norm.cdf(z),
        )
        paired.set(xlim=(70, 99.2), ylim=(50, 96.5))
        paired.set_xscale("function", functions=probit)
        paired.set_yscale("function", functions=probit)
        paired.set(xticks=(70, 80, 90, 95, 98, 99), yticks=(50, 60, 70, 80, 90, 95))
        paired.axvline(100 * self.level, color="grey", ls=":", lw=1)
        turned.set(
            title="Rotation: the mean and range of the seeds",
            xlabel="degrees",
            ylabel="accuracy, %",
        )
        paired.set(
            title="Affine maps: short and full runs, on probit axes",
            xlabel="familiar accuracy, %; dotted where it is matched",
            ylabel="affine accuracy, %",
        )
        for axes in (turned, paired):
            axes.grid(alpha=0.25)
        figure.legend(loc="outside lower center", ncols=len(self.heads), frameon=False)
        return pictures.render(figure)


def _figure(variant: Variant, result: str, key: str = "accuracy") -> np.ndarray:
    return np.array([entry.results("shift")[result][key] for entry in variant.entries])


def _affine(variant: Variant, key: str = "accuracy") -> np.ndarray:
    return _figure(variant, "shift_affine1_test", key)


def _familiar(variant: Variant) -> np.ndarray:
    return np.array([entry.status["result"]["accuracy"] for entry in variant.entries])


def _with_interval(values: np.ndarray, decimals: int) -> str:
    half = scipy.stats.t.ppf(0.975, len(values) - 1) * scipy.stats.sem(values)
    return f"{values.mean():.{decimals}f} ± {half:.{decimals}f}"


def _gaps(accuracies: dict[str, np.ndarray]) -> dict[str, str]:
    """The difference of each pair in points, with Welch's 95% interval."""

    def gap(first: np.ndarray, second: np.ndarray) -> str:
        low, high = 100 * np.array(
            scipy.stats.ttest_ind(first, second, equal_var=False).confidence_interval()
        )
        return f"{(low + high) / 2:+.1f} ({low:+.1f} to {high:+.1f})".replace("-", "−")

    return {
        f"{a} {b}": gap(accuracies[a], accuracies[b])
        for a in accuracies
        for b in accuracies
        if a != b
    }
