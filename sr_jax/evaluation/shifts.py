"""Accuracy on transformed test images, and how well a model's poses and features follow the
transformation.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sr_jax.attacks import checks
from sr_jax.config.fields import read_number
from sr_jax.errors import UserError
from sr_jax.evaluation import equivariance
from sr_jax.evaluation.protocol import Curve, Selection, Summary, as_tuple, wilson, wilson_percent
from sr_jax.evaluation.transforms import SHIFTS, Transform, checked_images, find, shifted
from sr_jax.runs.loading import LoadedRun
from sr_jax.runs.model import Model
from sr_jax.runtime import console
from sr_jax.runtime.parallel import Devices, in_batches
from sr_jax.types import Array, Json, LogProbFn

_FOLLOWING = ("pose_equivariance", "feature_equivariance", "pose_change", "feature_change")


class ShiftScores(NamedTuple):
    """The figures for one shift at one severity.

    The last four exist for a trained model under a geometric shift.
    """

    shift: str
    severity: float
    examples: int
    accuracy: float
    interval: list[float]
    nan_outputs: int
    pose_equivariance: float | None = None
    feature_equivariance: float | None = None
    pose_change: float | None = None
    feature_change: float | None = None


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
    return shifted(find(shift, [severity]), images, float(severity), seed, jnp.arange(len(images)))[
        0
    ]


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
    images, labels, values = checked_images(images, model), np.asarray(labels), as_tuple(severities)
    find(shift, values)
    checks.check_counts(0, seed=seed)
    checks.check_labels(labels, len(images), checks.count_classes(_as_pytree(model), images[:1]))
    at = _measurer(model, images, labels, np.arange(len(labels)), seed, None, show_bars=False)
    return [at(shift, float(severity))._asdict() for severity in values]


def _rows(result: Json) -> Iterator[Json]:
    is_old = result["shift"] == "affine" and not result.get("affnist_order")
    yield {
        "shift": "affine, old order" if is_old else result["shift"],
        "severity": result["severity"],
        "unit": SHIFTS[result["shift"]].unit,
        "shift_seed": result["seed"],
        "accuracy_percent": 100 * result["accuracy"],
        "interval": wilson_percent(result["accuracy"], result["examples"]),
        "note": "The output was NaN for some images, which count as wrong."
        if result["nan_outputs"]
        else "",
        **{name: result[name] for name in _FOLLOWING},
    }


def _equivariances(result: Json) -> Iterator[Json]:
    for row, vector in itertools.product(_rows(result), ("pose", "feature")):
        yield {**row, "vector": vector, "equivariance": row[f"{vector}_equivariance"]}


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
        introduction="Accuracy on transformed test images. Equivariance is the share of the variance of a transformed "
        "image's vector, within its class, that an affine function of the original's vector "
        "predicts: 1 if the vector follows the transformation, or ignores it. Change is how far "
        "it moves, relative to its length. The pose is the true class's, and the features are "
        "the backbone's, averaged over positions.",
        rows=_rows,
        figures=("accuracy_percent", *_FOLLOWING),
        columns=("severity", "images", "accuracy_percent", *_FOLLOWING),
        sections=("shift", "unit"),
        curves=(
            Curve(
                "shifts",
                "accuracy under each shift.",
                "severity",
                "accuracy_percent",
                "{unit}",
                "accuracy, %",
                panels=("shift",),
                lines=("shift_seed",),
            ),
            Curve(
                "equivariance",
                "how well class poses and backbone features follow a shift. A CNN has only "
                "features.",
                "severity",
                "equivariance",
                "{unit}",
                "equivariance",
                panels=("shift",),
                points=_equivariances,
                lines=("vector", "shift_seed"),
            ),
        ),
        bounds=dict.fromkeys(("equivariance", "pose_equivariance", "feature_equivariance"), (0, 1)),
    )

    def __post_init__(self) -> None:
        if isinstance(self.shifts, Mapping):
            self.shifts = [
                f"{name}:{','.join(map(str, as_tuple(values)))}"
                for name, values in self.shifts.items()
            ]
        self.shifts = as_tuple(self.shifts)
        checks.check_counts(0, seed=self.seed)
        if not self.result_names():
            raise UserError(f"Name at least one shift: {', '.join(SHIFTS)}.")

    def result_names(self) -> list[str]:
        """The names of its results in a run's folder, one for each shift and severity."""
        images = Selection(self.split, self.limit, self.sample).name + (
            f"_seed{self.seed}" if self.seed else ""
        )
        # Earlier releases composed `affine` in another order, and their results have the name
        # `affine`.
        cases = (
            f"{name.replace('affine', 'affnist')}{severity:.8g}" for name, severity in self._cases()
        )
        return [f"shift_{case}_{images}" for case in cases]

    def run(self, opened: LoadedRun, devices: Devices = None) -> Json:
        """Measures what is missing, and stores each result as it is made.

        Returns all of them as `results`.
        """
        selection, examples = (
            Selection(self.split, self.limit, self.sample),
            opened.split(self.split),
        )
        rows = selection.rows(examples.labels)
        at = _measurer(
            opened.model, *examples.take(rows), rows, self.seed, devices, opened.config.log.progress
        )
        results = []
        for name, (shift, severity) in zip(self.result_names(), self._cases(), strict=True):
            files = opened.result_files(name, self.split)
            asked = {**selection.to_json(opened), "seed": self.seed}
            asked |= {"affnist_order": True} if shift == "affine" else {}
            stored = files.read("seed", *ShiftScores._fields) or files.write(
                {**asked, **at(shift, severity)._asdict()}
            )
            results.append({**asked, **stored})
        return {"results": results, "folder": str(opened.run.result_file("").parent)}

    def _cases(self) -> list[tuple[str, float]]:
        cases = []
        for text in (
            part
            for item in map(str, self.shifts)
            for part in ([item] if ":" in item else item.split(","))
        ):
            name, colon, listed = text.strip().partition(":")
            usual = find(name, ()).severities
            try:
                severities = [read_number(x) for x in listed.split(",")] if colon else usual
            except (ValueError, ZeroDivisionError):
                raise UserError(
                    f"A shift is NAME or NAME:SEVERITIES, as in rotate:0,15,30, not {text!r}."
                ) from None
            find(name, severities)
            cases += [(name, float(f"{severity:.8g}") + 0.0) for severity in severities]
        return list(dict.fromkeys(cases))


def _as_pytree(model: LogProbFn) -> LogProbFn:
    """The model in a form that can be put on a device."""
    return (
        model if isinstance(model, Model) else jax.tree_util.Partial(lambda images: model(images))
    )


def _measurer(
    model: LogProbFn,
    images: np.ndarray,
    labels: np.ndarray,
    numbers: np.ndarray,
    seed: int,
    devices: Devices,
    show_bars: bool,
) -> Callable[[str | Transform, float], ShiftScores]:
    """A function from a shift and a severity to the figures.

    `numbers` are the images' places in their split.
    """
    size, function = min(getattr(model, "batch_size", 64), len(labels)), _as_pytree(model)
    arrays = [images, labels.astype(np.int32), numbers.astype(np.int32)]
    is_ours = isinstance(model, Model) and hasattr(model.network, "features")
    some = [values[equivariance.rows_to_use(labels) if is_ours else slice(0)] for values in arrays]
    before = functools.cache(lambda: in_batches(_vectors, function, some[:2], size, devices))

    def at(shift: str | Transform, severity: float) -> ShiftScores:
        found, name = find(shift, [severity]), getattr(shift, "__name__", str(shift))
        follows = found.is_geometric and len(some[0]) > 0

        def outputs(model: LogProbFn, images: Array, labels: Array, numbers: Array) -> Array:
            return model(shifted(found, images, severity, seed, numbers)[0])

        def vectors(
            model: Model, images: Array, labels: Array, numbers: Array
        ) -> tuple[Json, Array]:
            moved, maps = shifted(found, images, severity, seed, numbers)
            return _vectors(model, moved, labels), maps

        figures = {}
        with console.progress(
            len(labels) + follows * len(some[0]), f"{name} {severity:g}", "image", show_bars
        ) as bar:
            scores = in_batches(outputs, function, arrays, size, devices, bar.update)
            after, maps = (
                in_batches(vectors, function, some, size, devices, bar.update)
                if follows
                else ({}, [])
            )
        for part, moved in after.items():
            figures[f"{part}_equivariance"] = equivariance.equivariance(
                before()[part], moved, some[1], np.asarray(maps)
            )
            figures[f"{part}_change"] = equivariance.change(before()[part], moved)
        is_nan = np.isnan(scores).any(axis=1)
        accuracy = float(np.mean((scores.argmax(axis=1) == labels) & ~is_nan))
        interval = wilson(accuracy, len(labels))
        return ShiftScores(
            name, severity, len(labels), accuracy, interval, int(is_nan.sum()), **figures
        )

    return at


@jax.jit
def _vectors(model: Model, images: Array, labels: Array) -> dict[str, Array]:
    vectors = {"feature": model.features(images).astype(jnp.float32).mean(axis=(1, 2))}
    if model.has_capsules:
        vectors["pose"] = model.poses(images)[jnp.arange(len(labels)), labels].astype(jnp.float32)
    return vectors
