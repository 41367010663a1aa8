"""What all evaluations share: how they choose images, what a sweep asks of them, and what they tell
a report.

A sweep asks an evaluation which results it stores, and has it make those that are missing. A report
never runs an evaluation. It reads the stored results through the evaluation's `Summary`, averages
them over seeds, and draws them.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from sr_jax.attacks.checks import check_counts
from sr_jax.data import Examples
from sr_jax.data.sampling import choose_rows
from sr_jax.errors import UserError
from sr_jax.runs.loading import LoadedRun
from sr_jax.runtime.parallel import Devices
from sr_jax.types import Json

_Z = 1.959963984540054  # 95% of a normal distribution lies within this many standard deviations.


@dataclasses.dataclass(frozen=True)
class Selection:
    """The images that an evaluation uses: a whole split, its first `limit` images, or a `sample` of
    them.

    A sample has the classes' proportions, and is the same for every model, so models can be
    compared image by image.
    """

    split: str = "test"
    limit: int | None = None
    sample: int | None = None

    def __post_init__(self) -> None:
        check_counts(
            **{
                name: n
                for name, n in (("limit", self.limit), ("sample", self.sample))
                if n is not None
            }
        )
        if self.limit and self.sample:
            raise UserError("Give a limit or a sample, not both.")

    @property
    def name(self) -> str:
        """The part of a result's name that describes these images."""
        return (
            f"{self.split}_sample{self.sample}"
            if self.sample
            else f"{self.split}{self.limit or ''}"
        )

    def rows(self, labels: np.ndarray) -> np.ndarray:
        """The chosen rows of a split with these labels."""
        return choose_rows(labels, self.limit, self.sample, what=f"the {self.split} split")

    def take(self, opened: LoadedRun) -> Examples:
        """The chosen images and their labels."""
        examples = opened.split(self.split)
        return examples.take(self.rows(examples.labels)) if self.limit or self.sample else examples

    def to_json(self, opened: LoadedRun) -> Json:
        """What a result says of its images.

        `seen` counts those left out because the weights trained on them.
        """
        return {"limit": self.limit, "sample": self.sample, "seen": opened.seen(self.split)}


@runtime_checkable
class Evaluation(Protocol):
    """Something that is measured of a trained run, and stored in its folder.

    A sweep accepts any object with these two methods. If the object is a dataclass with a field
    `limit`, then `sweep --limit` sets that field. If its attribute `reads_other_data` is true,
    every sweep runs it, because the names of its results cannot show that they are up to date. The
    built-in evaluations also have a `Summary`, as `summary`.
    """

    def result_names(self) -> list[str]:
        """The names of the results that it stores.

        A sweep runs it if one is missing or out of date.
        """

    def run(self, opened: LoadedRun, devices: Devices) -> object:
        """Measures what is missing, and stores it in the run's folder."""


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


class Trial(NamedTuple):
    """One attack on one set of images. Two models are compared only on the same trial.

    `eps` is in the attack's own units, and `eps_label` is what a table shows in its place. `effort`
    holds any other settings. Of the trials of an attack that `has_many_sizes`, the page shows only
    the smallest ε above 0.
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
    """For each image, whether the model classified it correctly, and whether the attack then fooled
    the model.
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
      outcomes: (a stored result, its arrays) -> (`Trial`, `ImageOutcomes`), to compare models in
        pairs.
      bounds: (least, most) of other figures, which their intervals and bands stay within. By
        default, from 0 up.
      details: the `Summary`s of further tables of the same results, which the page shows folded.
      confusion: a stored result -> its counts [true class, predicted class], or None. The report
        draws their sum.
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
    outcomes: Callable[[Json, Mapping[str, np.ndarray]], tuple[Trial, ImageOutcomes]] | None = None
    bounds: Mapping[str, tuple[float, float]] = {}
    details: tuple[Any, ...] = ()
    confusion: Callable[[Json], Sequence[Sequence[int]] | None] | None = None


def limited(evaluation: Any, limit: int | None) -> Evaluation:
    """Checks that `evaluation` follows the protocol, and sets its `limit`, or its `sample` if it
    uses one.
    """
    if isinstance(evaluation, type):
        raise UserError(
            f"A sweep takes an evaluation, not its class. Write {evaluation.__name__}()."
        )
    if not isinstance(evaluation, Evaluation):
        raise UserError(
            f"{evaluation!r} is not an evaluation: it needs result_names() and run(opened, "
            "devices)."
        )
    if not limit or not dataclasses.is_dataclass(evaluation):
        return evaluation
    fields = [field.name for field in dataclasses.fields(evaluation)]
    name = "sample" if "sample" in fields and getattr(evaluation, "sample", None) else "limit"
    return dataclasses.replace(evaluation, **{name: limit}) if name in fields else evaluation


def as_tuple(values: Any) -> tuple[Any, ...]:
    """A list, or one value, as a tuple."""
    return tuple(np.atleast_1d(values).tolist())


def wilson(share: float, examples: int) -> list[float]:
    """Wilson's 95% interval for a share of `examples` images.

    SciPy's is too slow to call for each of many classes.
    """
    hits = round(share * examples)
    middle, half = hits + _Z**2 / 2, _Z * math.sqrt(hits * (examples - hits) / examples + _Z**2 / 4)
    low, high = (middle - half) / (examples + _Z**2), (middle + half) / (examples + _Z**2)
    return [low if hits else 0.0, high if hits < examples else 1.0]


def wilson_percent(share: float, examples: int) -> tuple[float, float]:
    """`wilson`, in percent."""
    low, high = wilson(share, examples)
    return 100 * low, 100 * high
