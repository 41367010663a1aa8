"""What an evaluation tells a report.

A report never runs an evaluation. It reads the stored results through the evaluation's `Summary`,
averages them over seeds, and draws them.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sr_jax.types import Json

Arrays = Mapping[str, np.ndarray]


class Curve(NamedTuple):
    """A plot of a figure against a setting, with a line for each model.

    Attributes:
      name: the start of its files' names.
      caption: may have the rows' values of `split_by` in braces.
      x, y: keys of the rows. `y` is averaged over seeds.
      x_label, y_label: of the axes. `x_label` may have the values of `panels` and `split_by` in
          braces.
      panels: keys whose values each get a panel.
      split_by: keys whose values each get a plot, as each data set does.
      lines: keys whose values each get a line, for a model that has several.
      points: a stored result -> rows with these keys. By default, the rows of the table.
      steps: whether `y` holds its value up to the next `x`. Each seed may then have its own values
          of `x`.
    """

    name: str
    caption: str
    x: str
    y: str
    x_label: str
    y_label: str
    panels: tuple[str, ...] = ()
    split_by: tuple[str, ...] = ()
    points: Callable[[Json], Iterable[Json]] | None = None
    steps: bool = False
    lines: tuple[str, ...] = ()


class AttackSetting(NamedTuple):
    """One attack on one set of images. Two models are compared only in the same setting.

    `eps` is in the attack's own units, and `eps_label` is what a table shows in its place. `effort`
    holds any other settings. Of an attack that `has_many_sizes`, the page shows only the smallest ε
    above 0.
    """

    split: str
    attack: str
    aim: str
    protocol: str
    eps: float
    images: int
    fingerprint: str
    effort: str = ""
    eps_label: str = ""
    has_many_sizes: bool = False
    measured_on: str = ""  # The report fills it in.


class ImageOutcomes(NamedTuple):
    """What an attack did to each image.

    Attributes:
      correct: whether the model classified the clean image correctly.
      turned: whether the attack then fooled the model.
    """

    correct: np.ndarray
    turned: np.ndarray


class Summary(NamedTuple):
    """How a report shows the stored results of one evaluation.

    Attributes:
      kind: what the names of its results start with.
      name: of its table's files.
      title, introduction: of its chapter.
      rows: a stored result -> its rows of the table. A row has `figures`, and may have a `note` and
        an `interval`, the (low, high) of the first figure over images. Every other key is a
        setting: rows of several seeds are averaged only if all their settings are the same. The
        report adds `split`, `images` and the model.
      figures: the keys that are averaged over seeds, the main one first. One that ends in
          `_percent` lies in [0, 100].
      columns: the settings and figures to show, in order.
      sections: settings whose values each get a table of their own on the page, as each data set
          and split does.
      curves: its plots.
      outcomes: (a stored result, its arrays) -> (`AttackSetting`, `ImageOutcomes`), to compare
          models in pairs.
      bounds: (least, most) of other figures, which their intervals and bands stay within. By
          default, from 0 up.
      details: the `Summary`s of further tables of the same results, which the page shows folded.
      confusion: a stored result -> its counts [true class, predicted class], or None. The report
          draws their sum.
      pool: the results of a cross-validation's folds, each with its arrays or None -> one result of
          all their images.
    """

    kind: str
    name: str
    title: str
    introduction: str
    rows: Callable[[Json], Iterable[Json]]
    figures: tuple[str, ...]
    columns: tuple[str, ...]
    sections: tuple[str, ...] = ()
    curves: tuple[Curve, ...] = ()
    outcomes: Callable[[Json, Arrays], tuple[AttackSetting, ImageOutcomes]] | None = None
    bounds: Mapping[str, tuple[float, float]] = {}
    details: tuple[Any, ...] = ()
    confusion: Callable[[Json], Sequence[Sequence[int]] | None] | None = None
    pool: Callable[[Sequence[tuple[Json, Arrays | None]]], Json | None] | None = None


def in_percent(share: float | None) -> float | None:
    """A share that may be unknown, in percent."""
    return None if share is None else 100 * share


def interval_in_percent(interval: Sequence[float] | None) -> tuple[float, float] | None:
    """The interval of a share, which may be unknown, in percent."""
    return None if interval is None else (100 * interval[0], 100 * interval[1])
