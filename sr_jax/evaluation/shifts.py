"""Accuracy on shifted test images, and how well a model's poses and features follow the shift."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np

from sr_jax.attacks import checks
from sr_jax.config.field_types import read_number
from sr_jax.errors import UserError
from sr_jax.evaluation.chosen_images import Selection
from sr_jax.evaluation.protocol import as_tuple
from sr_jax.evaluation.shift_scores import ShiftScorer, ShiftScores, as_pytree
from sr_jax.evaluation.summary import Curve, Summary, interval_in_percent
from sr_jax.evaluation.transforms import SHIFTS, Transform, checked_images, find, shifted
from sr_jax.loading import LoadedRun
from sr_jax.runtime.devices import Devices
from sr_jax.types import Array, Json, LogProbFn

_VECTOR_FIGURES = ("pose_equivariance", "feature_equivariance", "pose_change", "feature_change")


def apply(images: Any, shift: str | Transform, severity: float, seed: int = 0) -> Array:
    """Shifts a batch of images, on the device.

    Args:
      images: [B, H, W, C], uint8 or float in [0, 1].
      shift: `rotate`, `translate`, `scale`, `shear`, `affine`, `noise`, `blur` or `contrast`; or
        your own JAX function, (image [H, W, C], severity, key) -> image.
      severity: in the shift's own unit; see docs/shifts.md. A positive angle is anticlockwise.
      seed: the seed of the random shifts. An image's shift depends only on this and on its place in
          `images`.

    Returns:
      float32 [B, H, W, C] in [0, 1].

    Example:
      >>> images = np.array([[0.25, 0.5], [0.75, 1.0]]).reshape(1, 2, 2, 1)
      >>> apply(images, "rotate", 90)[0, ..., 0].tolist()
      [[0.5, 1.0], [0.25, 0.75]]
    """
    images = checked_images(images)
    checks.check_counts(0, seed=seed)
    definition = find(shift, [severity])
    moved, _ = shifted(definition, images, float(severity), seed, jnp.arange(len(images)))
    return moved


def measure(
    model: LogProbFn,
    images: Any,
    labels: Any,
    shift: str | Transform,
    severities: Sequence[float] | float,
    seed: int = 0,
) -> list[Json]:
    """Any model's accuracy under a shift, at each severity. It stores nothing.

    Args:
      model: images [B, H, W, C] in [0, 1] -> logits or log-probabilities [B, classes].
      images, shift, seed: as for `apply`.
      labels: integers [B].
      severities: one or several.

    Returns:
      For each severity: `shift`, `severity`, `examples`, `accuracy` and its 95% `interval`. Under a
      geometric shift, a model from `sr_jax.load` also gets `pose_equivariance`,
      `feature_equivariance`, `pose_change` and `feature_change`, which are otherwise None.
      docs/shifts.md defines them.

    Example:
      >>> brighter_half = lambda x: jnp.stack([x[:, 0].sum((1, 2)), x[:, 1].sum((1, 2))], axis=1)
      >>> images = np.array([[1.0, 1.0], [0.0, 0.0]]).reshape(1, 2, 2, 1)
      >>> [r["accuracy"] for r in measure(brighter_half, images, [0], "rotate", [0, 180])]
      [1.0, 0.0]
    """
    images = checked_images(images, model)
    labels = np.asarray(labels)
    find(shift, as_tuple(severities))  # This refuses an unknown shift, or a bad severity.
    checks.check_counts(0, seed=seed)
    classes = checks.count_classes(as_pytree(model), images[:1])
    checks.check_labels(labels, len(images), classes)
    score = ShiftScorer(model, images, labels, np.arange(len(labels)), seed)
    return [score(shift, float(severity))._asdict() for severity in as_tuple(severities)]


def _rows(result: Json) -> Iterator[Json]:
    name, _, _ = result["shift"].partition(",")  # A remark may follow it.
    note = ""
    if result["nan_outputs"]:
        note = "The output was NaN for some images, which count as wrong."
    yield {
        "shift": result["shift"],
        "severity": result["severity"],
        "unit": SHIFTS[name].unit,
        "shift_seed": result["seed"],
        "accuracy_percent": 100 * result["accuracy"],
        "interval": interval_in_percent(result["interval"]),
        "note": note,
        **{figure: result[figure] for figure in _VECTOR_FIGURES},
    }


def _equivariances(result: Json) -> Iterator[Json]:
    for row, vector in itertools.product(_rows(result), ("pose", "feature")):
        yield {**row, "vector": vector, "equivariance": row[f"{vector}_equivariance"]}


_ACCURACY_CURVE = Curve(
    name="shifts",
    caption="accuracy under each shift.",
    x="severity",
    y="accuracy_percent",
    x_label="{unit}",
    y_label="accuracy, %",
    panels=("shift",),
    lines=("shift_seed",),
)
_EQUIVARIANCE_CURVE = _ACCURACY_CURVE._replace(
    name="equivariance",
    caption="how well class poses and backbone features follow a shift. A CNN has only features.",
    y="equivariance",
    y_label="equivariance",
    points=_equivariances,
    lines=("vector", "shift_seed"),
)


@dataclasses.dataclass(unsafe_hash=True)
class Shifts:
    """Accuracy and equivariance under each of `shifts`.

    Attributes:
      shifts: such as `rotate:0,15,30`, or `noise` for its default severities; or {"rotate": (0, 15,
          30)}.
      limit, sample: use the first N images of the split, or a seeded sample of N in the classes'
          proportions.
      seed: the seed of the random shifts. Every run gets the same images.
      split: the split whose images are shifted.
    """

    shifts: Sequence[str] | Mapping[str, Sequence[float]] = tuple(SHIFTS)
    limit: int | None = None
    sample: int | None = None
    seed: int = 0
    split: str = "test"

    summary: ClassVar[Summary] = Summary(
        kind="shift",
        name="shifts",
        title="Shifts",
        introduction=(
            "Accuracy on transformed test images. Equivariance is the share of the variance of a "
            "transformed image's vector, within its class, that an affine function of the "
            "original's vector predicts: 1 if the vector follows the transformation, or ignores "
            "it. Change is how far it moves, relative to its length. The pose is the true "
            "class's, and the features are the backbone's, averaged over positions."
        ),
        rows=_rows,
        figures=("accuracy_percent", *_VECTOR_FIGURES),
        columns=("severity", "images", "accuracy_percent", *_VECTOR_FIGURES),
        sections=("shift", "unit"),
        curves=(_ACCURACY_CURVE, _EQUIVARIANCE_CURVE),
        bounds=dict.fromkeys(("equivariance", "pose_equivariance", "feature_equivariance"), (0, 1)),
    )

    def __post_init__(self) -> None:
        if isinstance(self.shifts, Mapping):
            self.shifts = [_as_text(name, severities) for name, severities in self.shifts.items()]
        self.shifts = as_tuple(self.shifts)
        checks.check_counts(0, seed=self.seed)
        if not self.result_names():
            raise UserError(f"Name at least one shift: {', '.join(SHIFTS)}.")

    def result_names(self) -> list[str]:
        """The names of its results in a run's folder, one for each shift and severity."""
        images = Selection(self.split, self.limit, self.sample).name
        if self.seed:
            images += f"_seed{self.seed}"
        # The files of `affine` are named after the order in which it composes its maps.
        return [
            f"shift_{name.replace('affine', 'affnist')}{severity:.8g}_{images}"
            for name, severity in self._cases()
        ]

    def run(self, opened: LoadedRun, devices: Devices = None) -> Json:
        """Measures what is missing, and stores each result as it is made.

        Returns all of them as `results`.
        """
        chosen = Selection(self.split, self.limit, self.sample).take(opened)
        score = ShiftScorer(
            opened.model,
            chosen.images,
            chosen.labels,
            numbers=chosen.rows,
            seed=self.seed,
            clusters=chosen.clusters,
            devices=devices,
            show_bars=opened.config.log.progress,
        )
        asked = {**chosen.description, "seed": self.seed}
        results = []
        is_stored = True
        for name, (shift, severity) in zip(self.result_names(), self._cases(), strict=True):
            files = opened.result_files(name, self.split)
            result = files.read("seed", *ShiftScores._fields)
            if not (result and result["interval"]):
                result = files.write(asked | score(shift, severity)._asdict())
            results.append(asked | result)
            is_stored &= files.is_stored
        folder = str(opened.run.result_file("").parent) if is_stored else None
        return {"results": results, "folder": folder}

    def _cases(self) -> list[tuple[str, float]]:
        """Each shift's name, with each of its severities."""
        cases = []
        for given in map(str, self.shifts):
            # After a colon, commas separate severities. Without one, they separate shifts.
            texts = [given] if ":" in given else given.split(",")
            for text in texts:
                cases += _parse(text)
        return list(dict.fromkeys(cases))


def _as_text(name: str, severities: Sequence[float]) -> str:
    """A shift and its severities, as in `rotate:0,15,30`."""
    listed = ",".join(str(severity) for severity in as_tuple(severities))
    return f"{name}:{listed}"


def _parse(text: str) -> list[tuple[str, float]]:
    """The name with each severity, from a text such as `rotate:0,15,30` or `rotate`."""
    name, colon, listed = text.strip().partition(":")
    severities: Sequence[float] = find(name, ()).severities
    if colon:
        try:
            severities = [read_number(number) for number in listed.split(",")]
        except (ValueError, ZeroDivisionError):
            raise UserError(
                f"A shift is NAME or NAME:SEVERITIES, as in rotate:0,15,30, not {text!r}."
            ) from None
    find(name, severities)  # This refuses one that is out of range.
    # A severity is rounded as in the result's name. Adding 0 turns −0 into 0.
    return [(name, float(f"{severity:.8g}") + 0.0) for severity in severities]
