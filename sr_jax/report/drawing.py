"""Draws the kinds of plot that a report has.

Lines differ in marker and dash as well as colour, to suit print.
"""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from sr_jax.evaluation import pictures
from sr_jax.evaluation.pictures import COLOURS, MARKERS
from sr_jax.report.averages import PERCENT, Interval, Stat

Arrays = Mapping[str, np.ndarray]
Line = list[tuple[float, Stat]]

_PANEL_INCHES = (3.3, 2.4)
"""A panel is as wide as a column of a two-column page, so its text is printed at its true size."""
_SMALL_PANEL_HEIGHT = 1.8
_MOST_LEGEND_CHARACTERS = 40


class Plot(NamedTuple):
    """A rendered figure. The page shows `content`, whose `kind` is `svg` or `png`."""

    name: str
    caption: str
    kind: str
    content: bytes
    pdf: bytes


class Panel(NamedTuple):
    """One pair of axes, with its lines by name. The bands around the lines stay within `bounds`."""

    title: str
    x_label: str
    y_label: str
    lines: dict[str, Line]
    bounds: Interval
    steps: bool = False


class Bar(NamedTuple):
    """One model's error, and the paper's if it has one."""

    model: str
    error: Stat
    paper: Stat | None


class Confusion(NamedTuple):
    """One model's counts, [true class, predicted class]."""

    title: str
    classes: Sequence[str]
    counts: np.ndarray


def rendered(name: str, caption: str, figure: Figure, kind: str = "svg") -> Plot:
    """Renders a figure as `kind` for the page, and as a PDF for a paper."""
    content = pictures.render(figure, kind)
    figure.set_layout_engine("none")  # The layout takes half the time, and is needed only once.
    return Plot(name, caption, kind, content, pictures.render(figure, "pdf"))


def lines(panels: Sequence[Panel], order: Sequence[str]) -> Figure:
    """A grid of panels with one legend below it.

    A line's place in `order` sets its style; other lines come after those.
    """
    drawn = {name for panel in panels for name, line in panel.lines.items() if line}
    in_panels = [name for panel in panels for name in panel.lines]
    order = list(dict.fromkeys([*order, *in_panels]))
    names = [name for name in order if name in drawn]
    captions = [textwrap.fill(name, _MOST_LEGEND_CHARACTERS) for name in names]

    columns = min(len(panels), max(2, math.ceil(math.sqrt(len(panels)))), 4)
    rows = math.ceil(len(panels) / columns)
    width = min(columns, 2.2) * _PANEL_INCHES[0]
    panel_height = _PANEL_INCHES[1] if columns <= 2 else _SMALL_PANEL_HEIGHT
    legend_columns = _legend_columns(names, width)
    caption_lines = sum(1 + caption.count("\n") for caption in captions)
    legend_lines = math.ceil(caption_lines / legend_columns)
    figure = Figure((width, rows * panel_height + 0.19 * legend_lines), layout="constrained")

    handles: dict[str, Line2D] = {}
    for place, panel in enumerate(panels, 1):
        handles |= _draw_panel(figure.add_subplot(rows, columns, place), panel, order)
    legend = figure.legend(
        [handles[name] for name in names],
        captions,
        loc="outside lower center",
        ncols=legend_columns,
        frameon=False,
        fontsize=8,
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _draw_panel(axes: Axes, panel: Panel, order: Sequence[str]) -> dict[str, Line2D]:
    """Returns the lines that it has drawn, by name."""
    axes.set_title(panel.title, fontsize=9, parse_math=False)
    axes.set_xlabel(panel.x_label, fontsize=9, parse_math=False)
    axes.set_ylabel(panel.y_label, fontsize=9, parse_math=False)
    axes.tick_params(labelsize=8)
    axes.grid(alpha=0.25)
    handles = {}
    for name, line in panel.lines.items():
        if line:
            handles[name] = _draw_line(axes, panel, line, style=order.index(name))
    if all(x == round(x) for line in panel.lines.values() for x, _ in line):
        whole_numbers = MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1)
        axes.xaxis.set_major_locator(whole_numbers)
    return handles


def _legend_columns(names: Sequence[str], inches: float) -> int:
    """One for each name if all fit on a line. Otherwise as many as fit of the longest name."""
    widths = [0.55 + 0.065 * min(len(name), _MOST_LEGEND_CHARACTERS) for name in names]
    columns = len(names) if sum(widths) <= inches else int(inches / max(widths))
    return max(columns, 1)


def band(line: Line, bounds: Interval) -> np.ndarray:
    """[2, N]: one standard deviation below and above each mean, cut to `bounds`."""
    mean, spread = np.array([(stat.mean, stat.deviation or 0) for _, stat in line]).T
    return np.clip([mean - spread, mean + spread], *bounds)


def _draw_line(axes: Axes, panel: Panel, line: Line, style: int) -> Line2D:
    x = [x for x, _ in line]
    mean = [stat.mean for _, stat in line]
    colour = COLOURS[style % len(COLOURS)]
    low, high = band(line, panel.bounds)
    step: Literal["post"] | None = "post" if panel.steps else None
    axes.fill_between(x, low, high, color=colour, alpha=0.12, linewidth=0, step=step)
    (handle,) = axes.plot(
        x,
        mean,
        ("-", "--", "-.")[style % 3],
        color=colour,
        marker=MARKERS[style % len(MARKERS)],
        ms=4,
        lw=1.3,
        markevery=max(1, len(x) // 8),
        drawstyle="steps-post" if panel.steps else "default",
    )
    return handle


def paired_bars(sides: Mapping[str, Sequence[Bar]]) -> Figure:
    """For each model, its errors on two sets of images as bars side by side.

    The paper's errors are diamonds.
    """
    models = list(dict.fromkeys(bar.model for bars in sides.values() for bar in bars))
    figure = Figure((7.5, 3.4), layout="constrained")
    axes = figure.subplots()
    paper_places = []
    paper_errors = []
    for side, (name, bars) in enumerate(sides.items()):
        line = [(models.index(bar.model) + 0.4 * side - 0.2, bar.error) for bar in bars]
        places = [x for x, _ in line]
        heights = [bar.error.mean for bar in bars]
        whiskers = np.abs(band(line, PERCENT) - heights)
        axes.bar(
            places,
            heights,
            0.38,
            yerr=whiskers,
            hatch="//" * side,
            color=COLOURS[5 - side],
            label=name,
        )
        for x, bar in zip(places, bars, strict=True):
            if bar.paper:
                paper_places.append(x)
                paper_errors.append(bar.paper.mean)
    if paper_places:
        axes.plot(paper_places, paper_errors, "kD", mfc="white", label="the paper")
    axes.set_xticks(range(len(models)), models, parse_math=False)
    axes.set_ylabel("error, %")
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def confusion_matrices(matrices: Sequence[Confusion]) -> Figure:
    """A grid of matrices with one colour bar. Each row shows shares of its true class."""
    columns = min(len(matrices), 4)
    side = 1.7 + 0.1 * max(len(matrix.counts) for matrix in matrices)
    rows = math.ceil(len(matrices) / columns)
    figure = Figure((side * columns + 1, side * rows), layout="constrained")
    for place, (title, classes, counts) in enumerate(matrices, 1):
        axes = figure.add_subplot(rows, columns, place, aspect=1)
        shares = 100 * counts / counts.sum(axis=1, keepdims=True).clip(1)
        mesh = axes.pcolormesh(shares, cmap="Blues", clim=PERCENT)
        names = pictures.class_captions(classes, 12)
        ticks = np.arange(len(classes)) + 0.5
        rotation = 90 if max(map(len, names)) > 2 else 0
        axes.set_xticks(ticks, names, rotation=rotation, fontsize=8, parse_math=False)
        axes.set_yticks(ticks, names, fontsize=8, parse_math=False)
        axes.set(xlabel="predicted", ylabel="true", ylim=(len(names), 0))
        axes.set_title(title, fontsize=9, parse_math=False)
    bar: Any = figure.colorbar(mesh, ax=figure.axes, label="% of the class", fraction=0.04)
    bar.solids.set(rasterized=False, edgecolor="face")
    return figure


def transfer_matrix(success: Mapping[tuple[str, str], float]) -> Figure:
    """A matrix of percentages by (source, target), with a row for each source.

    A cell that is missing stays empty.
    """
    targets = list(dict.fromkeys(target for _, target in success))
    sources = list(dict.fromkeys([*targets, *(source for source, _ in success)]))
    cells = np.full((len(sources), len(targets)), np.nan)
    for (source, target), percent in success.items():
        cells[sources.index(source), targets.index(target)] = percent

    margin = 0.075 * max(map(len, sources))
    width = 0.55 * len(targets) + margin + 2
    height = 0.45 * len(sources) + 0.5 * margin + 1.2
    figure = Figure((width, height), layout="constrained")
    axes = figure.subplots()
    mesh = axes.pcolormesh(cells, cmap="Blues", clim=PERCENT, edgecolors="white")
    for row, column in np.argwhere(~np.isnan(cells)):
        value = cells[row, column]
        colour = "w" if value > 60 else "k"
        axes.text(column + 0.5, row + 0.5, f"{value:.1f}", ha="center", va="center", color=colour)
    x_ticks = np.arange(len(targets)) + 0.5
    y_ticks = np.arange(len(sources)) + 0.5
    axes.set_xticks(x_ticks, targets, rotation=30, ha="right", parse_math=False)
    axes.set_yticks(y_ticks, sources, parse_math=False)
    axes.set(xlabel="tried on", ylabel="made for", ylim=(len(sources), 0))
    bar: Any = figure.colorbar(mesh, label="success, %")
    bar.solids.set(rasterized=False, edgecolor="face")
    return figure


def image_grids(grids: Mapping[str, Mapping[str, Arrays]], classes: Sequence[str]) -> Figure:
    """Grids of images side by side.

    Each grid has a row of clean images, and a row of attacked images for each model.

    Args:
      grids: title -> model -> the arrays that the attack stored.
      classes: their names.
    """
    models = list(dict.fromkeys(model for grid in grids.values() for model in grid))
    clean = next(arrays for grid in grids.values() for arrays in grid.values())
    names = pictures.class_captions(classes)
    columns = min(5, len(clean["shown_clean"]))
    width = (0.95 * columns + 0.5) * len(grids)
    height = 1.05 * len(models) + 1.4
    figure = Figure((width, height), layout="constrained")

    parts = figure.subfigures(1, len(grids), squeeze=False)[0]
    for part, (title, grid) in zip(parts, grids.items(), strict=True):
        part.suptitle(title)
        top_row, *rows = part.subplots(len(models) + 1, columns, squeeze=False)
        labels = clean["labels"][clean["shown"]]
        for column, axes in enumerate(top_row):
            pictures.show(axes, clean["shown_clean"][column], names[labels[column]])
        top_row[0].set_ylabel("clean", fontsize=8)

        for row, model in zip(rows, models, strict=True):
            has_images = model in grid and np.array_equal(grid[model]["shown"], clean["shown"])
            for column, axes in enumerate(row):
                if has_images:
                    image = grid[model]["shown_adversarial"][column]
                    prediction = grid[model]["adversarial_predictions"][clean["shown"][column]]
                    pictures.show(axes, image, names[prediction], prediction != labels[column])
                else:
                    axes.set(xticks=[], yticks=[], frame_on=False)
            row[0].set_ylabel(model, fontsize=8, parse_math=False)
    return figure
