"""The smallNORB tables and plot of docs/findings.md, from the sweep `viewpoints_smallnorb`."""

import collections
import itertools
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from markdown_table import signed, signed_interval, table
from sr_jax import intervals
from sr_jax.config.model_names import model_name
from sr_jax.data.splits import FAMILIAR
from sr_jax.evaluation import pictures
from sr_jax.report import paper
from sr_jax.report.averages import Stat
from sr_jax.runs import Run, SweepFolder
from sr_jax.types import Json

HEADS = ("AvgPool", "Conv", "DR-1", "EM-1", "SR-1", "Uniform-1")
EXPERIMENTS = ("azimuth", "elevation")
CLASSES = OBJECTS_OF_A_CLASS = 5
LEARNING_RATE, EPOCHS = 0.1, 100


class Cell(NamedTuple):
    """One head's runs of one experiment.

    Attributes:
      wrong, images: counts, [seeds, epochs, objects, views]. The objects are sorted by class.
      degrees: [views], the angle from each view to the nearest familiar one.
    """

    wrong: np.ndarray
    images: np.ndarray
    degrees: np.ndarray

    def errors(self, views: np.ndarray, epochs: int | slice = slice(None)) -> np.ndarray:
        """Percent wrong among some `views`, a mask: [seeds, epochs, objects].

        With one index as `epochs`, that axis is left out.
        """
        wrong = self.wrong[:, epochs][..., views].sum(axis=-1)
        images = self.images[:, epochs][..., views].sum(axis=-1)
        return 100 * wrong / images

    def final(self, is_novel: bool) -> np.ndarray:
        """The last epoch's error, [seeds, objects]."""
        return self.errors((self.degrees > 0) == is_novel, epochs=-1)

    def matched(self, level: float) -> np.ndarray:
        """The novel error at a familiar error of `level`, [seeds, objects].

        Each run's last epoch is moved to that level along the line that fits its kept epochs best.
        """
        familiar = self.errors(self.degrees == 0).mean(axis=-1)
        novel = self.errors(self.degrees > 0).mean(axis=-1)
        slopes = np.array([np.polyfit(x, y, 1)[0] for x, y in zip(familiar, novel, strict=True)])
        return self.final(is_novel=True) + slopes[:, None] * (level - self.final(is_novel=False))


def degrees_from_familiar(experiment: str, views: np.ndarray) -> np.ndarray:
    """The angle from each of `views` to the nearest familiar one.

    The files give azimuths in tens of degrees, around a circle, and elevations in steps of five.
    """
    steps = np.abs(views[:, None] - np.array(FAMILIAR[experiment]))
    if experiment == "azimuth":
        return 10 * np.minimum(steps, 36 - steps).min(axis=1)
    return 5 * steps.min(axis=1)


def difference(first: np.ndarray, second: np.ndarray) -> tuple[float, float, float]:
    """The mean of `first` − `second`, each [seeds, objects], and its 95% interval.

    The interval is Student's, over both the test objects and each head's seeds, with
    Satterthwaite's degrees of freedom. A bootstrap of so few seeds and objects is too narrow.
    """
    by_object = first.mean(axis=0) - second.mean(axis=0)
    variance = _variance_over_objects(by_object)
    # This is Σ v² / df over the variances v that are estimated.
    uncertainty = variance**2 / (CLASSES * (OBJECTS_OF_A_CLASS - 1))
    for errors in (first, second):
        seeds = len(errors)
        if seeds == 1:
            continue
        over_seeds = errors.mean(axis=1).var(ddof=1) / seeds
        # Both variances hold each seed's noise on each object, and it must count only once.
        noise = _variance_over_objects(errors - errors.mean(axis=0)) / (seeds - 1)
        variance += max(over_seeds - noise, 0)
        uncertainty += over_seeds**2 / (seeds - 1)

    mean = float(by_object.mean())
    if not variance:
        return mean, mean, mean
    half = intervals.student(variance**2 / uncertainty) * math.sqrt(variance)
    return mean, mean - half, mean + half


def _variance_over_objects(errors: np.ndarray) -> float:
    """The variance of a mean over the last axis, had each class other objects: [..., objects]."""
    by_class = errors.reshape(-1, CLASSES, OBJECTS_OF_A_CLASS)
    return float(by_class.var(axis=-1, ddof=1).mean()) / (CLASSES * OBJECTS_OF_A_CLASS)


class SmallNorb:
    """A folder of results.

    A cell is known by its experiment and its head's name, as in ("azimuth", "SR-1").

    Attributes:
      checks: the runs with another learning rate or number of epochs, which belong to no cell.
    """

    def __init__(self, folder: Path) -> None:
        self.runs: dict[tuple[str, str], list[Run]] = collections.defaultdict(list)
        self.checks: list[Run] = []
        runs = SweepFolder(folder).named_runs().values()
        for run in sorted(runs, key=lambda run: run.config().seed):
            config = run.config()
            if (config.train.learning_rate, config.train.epochs) == (LEARNING_RATE, EPOCHS):
                self.runs[config.data.viewpoints, model_name(config.model)].append(run)
            else:
                self.checks.append(run)
        self.cells = {
            (experiment, head): _cell(experiment, seeds)
            for (experiment, head), seeds in self.runs.items()
        }

    def table(self) -> str:
        """Our errors beside the paper's: each is a mean, with the standard deviation over seeds."""
        published = {key: "{:.2f} ± {:.2f}".format(*figure) for key, figure in _published().items()}
        rows = []
        for experiment, head in itertools.product(EXPERIMENTS, HEADS):
            cell = self.cells.get((experiment, head))
            if cell:
                figures = []
                for views in ("familiar", "novel"):
                    figures.append(_with_deviation(cell.final(views == "novel").mean(axis=1)))
                    figures.append(published.get((experiment, views, head), ""))
                rows.append([experiment, head, *figures, str(len(cell.wrong))])
        columns = [
            "new views in",
            "head",
            "familiar, ours",
            "familiar, paper",
            "novel, ours",
            "novel, paper",
            "our seeds",
        ]
        return table(columns, rows)

    def gaps(self) -> dict[tuple[str, str], dict[str, str]]:
        """SR-1's error minus each other head's: `familiar`, `novel`, and `matched` novel."""
        gaps = {}
        for experiment, head in itertools.product(EXPERIMENTS, HEADS):
            pair = [self.cells.get((experiment, name)) for name in ("SR-1", head)]
            if head == "SR-1" or not all(pair):
                continue
            level = max(cell.final(is_novel=False).mean() for cell in pair)
            errors = {
                "familiar": [cell.final(is_novel=False) for cell in pair],
                "novel": [cell.final(is_novel=True) for cell in pair],
                "matched": [cell.matched(level) for cell in pair],
            }
            gaps[experiment, head] = {
                name: signed_interval(*difference(*both)) for name, both in errors.items()
            }
        return gaps

    def novel_gaps_table(self) -> str:
        """SR-1's error on novel views minus each other head's, in the paper and here."""
        gaps = self.gaps()
        published = _published()
        rows = []
        for head in dict.fromkeys(head for _, head in gaps):
            row = [head]
            for experiment in EXPERIMENTS:
                pair = [published.get((experiment, "novel", name)) for name in ("SR-1", head)]
                row.append(signed(pair[0].mean - pair[1].mean) if all(pair) else "")
                row.append(gaps.get((experiment, head), {}).get("novel", ""))
            rows.append(row)
        columns = [f"{name}, {source}" for name in EXPERIMENTS for source in ("paper", "ours")]
        return table(["SR-1's novel error minus", *columns], rows)

    def matched_gaps_table(self) -> str:
        """The gaps on familiar views, and those on novel views at the same familiar error."""
        rows = [[*cell, gaps["familiar"], gaps["matched"]] for cell, gaps in self.gaps().items()]
        columns = ["new views in", "SR-1 minus", "familiar", "novel, at matched familiar error"]
        return table(columns, rows)

    def picking_table(self) -> str:
        """Seed 0's errors at its last epoch, and at its best epoch on the novel test views."""
        rows = []
        for head in HEADS:
            for run in self.runs.get(("elevation", head), ()):
                picked = run.result("picked_on_novel_views")
                if picked:
                    errors = [*_last_errors(run), picked["familiar_error"], picked["novel_error"]]
                    percentages = [f"{100 * error:.2f}" for error in errors]
                    rows.append([head, *percentages, str(picked["epoch"])])
        columns = [
            "head",
            "last: familiar",
            "last: novel",
            "picked: familiar",
            "picked: novel",
            "picked epoch",
        ]
        return table(columns, rows)

    def checks_table(self) -> str:
        """Conv's seed 0 on `elevation`, and the same run with one setting changed."""
        rows = []
        for run in (self.runs["elevation", "Conv"][0], *self.checks):
            train = run.config().train
            loss = run.metrics()[-1]["train_loss"]
            errors = (f"{100 * error:.2f}" for error in _last_errors(run))
            rows.append([f"{train.learning_rate:g}", str(train.epochs), f"{loss:.4f}", *errors])
        return table(["learning rate", "epochs", "last training loss", "familiar", "novel"], rows)

    def quotable(self) -> Json:
        """Figures for the prose: how many errors are near the paper's, and their mean excess."""
        excess = [
            self.cells[experiment, head].final(views == "novel").mean() - error
            for (experiment, views, head), (error, _) in _published().items()
        ]
        return {
            "norb_close": int(np.sum(np.abs(excess) <= 2)),
            "norb_excess": f"{np.mean(excess):.1f}",
        }

    def plot(self) -> bytes:
        """The error against the angle from the nearest familiar view, as a PNG."""
        present = {experiment for experiment, _ in self.cells}
        experiments = [name for name in EXPERIMENTS if name in present]
        figure = Figure((5.5 * len(experiments), 4), layout="constrained")
        (panels,) = figure.subplots(1, len(experiments), squeeze=False)
        for experiment, axes in zip(experiments, panels, strict=True):
            self._draw(axes, experiment)
        return pictures.render(figure)

    def _draw(self, axes: Axes, experiment: str) -> None:
        """A line for each head's mean, in a band from its best seed to its worst."""
        for index, head in enumerate(HEADS):
            cell = self.cells.get((experiment, head))
            if not cell:
                continue
            angles = np.unique(cell.degrees)
            by_object = [cell.errors(cell.degrees == angle, epochs=-1) for angle in angles]
            by_seed = np.mean(by_object, axis=-1)  # [angles, seeds]
            colour = pictures.COLOURS[index]
            marker = pictures.MARKERS[index]
            axes.plot(angles, by_seed.mean(axis=1), color=colour, marker=marker, label=head)
            axes.fill_between(
                angles, by_seed.min(axis=1), by_seed.max(axis=1), color=colour, alpha=0.15, lw=0
            )
        axes.set(
            title=f"smallNORB, new views in {experiment}",
            xlabel="degrees from the nearest familiar view",
            ylabel="test error, %",
            xticks=angles,
            ylim=0,
        )
        axes.grid(alpha=0.25)
        axes.legend(frameon=False)


def _cell(experiment: str, runs: list[Run]) -> Cell:
    by_seed = [run.arrays("errors_by_view") for run in runs]
    return Cell(
        wrong=np.stack([arrays["wrong"] for arrays in by_seed]),
        images=np.stack([arrays["examples"] for arrays in by_seed]),
        degrees=degrees_from_familiar(experiment, by_seed[0]["views"]),
    )


def _published() -> dict[tuple[str, str, str], Stat]:
    """The paper's errors, by experiment, views and head."""
    errors = {}
    for cell, figure, _ in paper.errors():
        data_set, _, experiment = cell["data"].partition(" ")
        if data_set == "smallnorb":
            views = cell["split"].removeprefix("test_")
            errors[experiment, views, cell["model"]] = figure
    return errors


def _last_errors(run: Run) -> list[float]:
    splits = run.status()["result"]["splits"]
    return [1 - splits[f"test_{views}"]["accuracy"] for views in ("familiar", "novel")]


def _with_deviation(values: np.ndarray) -> str:
    if len(values) == 1:
        return f"{values.mean():.2f}"
    return f"{values.mean():.2f} ± {values.std(ddof=1):.2f}"
