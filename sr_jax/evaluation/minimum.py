"""Each image's least perturbation, their median, and from them the accuracy at every ε."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import ClassVar

import jax
import numpy as np
import scipy.stats

from sr_jax import intervals
from sr_jax.attacks import minimum_norm, norms
from sr_jax.attacks.checks import checked_radii
from sr_jax.evaluation import masking
from sr_jax.evaluation.attack_pool import Pool
from sr_jax.evaluation.chosen_images import Selection
from sr_jax.evaluation.protocol import as_tuple
from sr_jax.evaluation.summary import Curve, Summary
from sr_jax.loading import LoadedRun
from sr_jax.numerics import to_unit
from sr_jax.runs import ResultFiles
from sr_jax.runtime import console
from sr_jax.runtime.devices import Devices
from sr_jax.types import Json


def result_name(norm: str, selection: Selection) -> str:
    """The name of its files in a run's folder."""
    return f"minimum_{norm}_{selection.name}"


def measure(
    opened: LoadedRun,
    norm: str,
    selection: Selection,
    radii: Sequence[float] = (),
    save_images: bool = False,
    devices: Devices = None,
) -> Json:
    """Finds and stores what is missing.

    The result also has the accuracy at each of `radii`, as `accuracy_at`.
    """
    from sr_jax.evaluation import pictures  # noqa: PLC0415  It loads matplotlib.

    opened = opened.with_full_precision()
    chosen = selection.take(opened)
    radii = checked_radii(radii, norms.named(norm), chosen.images.shape) if len(radii) else []
    pool = Pool(opened.model, chosen.images, chosen.labels, devices)
    files = opened.result_files(result_name(norm, selection), selection.split)
    arrays = files.read_arrays()
    if arrays is None or (save_images and "images" not in arrays):
        arrays = _before_searching(pool, save_images)
    _search(pool, norms.named(norm), arrays, files, opened.config.log.progress)

    figures = _figures(arrays, chosen.clusters)
    result = files.write({"norm": norm, **chosen.description, **figures})
    plot = files.write_picture(pictures.accuracy_curve(result))
    distances = arrays["distances"]
    accuracy_at = [{"eps": eps, "accuracy": float(np.mean(distances > eps))} for eps in radii]
    return {**result, "accuracy_at": accuracy_at, "plot": str(plot) if plot else None}


def _before_searching(pool: Pool, save_images: bool) -> dict[str, np.ndarray]:
    arrays = {
        "labels": pool.labels,
        "correct": pool.correct,
        "distances": np.where(pool.correct, np.inf, 0),
    }
    arrays |= {name: np.zeros_like(pool.correct) for name in ("tried", "nan", "fools_rounded")}
    if save_images:
        arrays["images"] = to_unit(pool.images).copy()
    return arrays


def _search(
    pool: Pool, norm: norms.Norm, arrays: dict[str, np.ndarray], files: ResultFiles, show_bar: bool
) -> None:
    """Fills in `arrays`, and stores them whenever each device has done a batch."""
    if not arrays["correct"].any():
        files.write_arrays(arrays)
    to_do = np.flatnonzero(arrays["correct"] & ~arrays["tried"])
    if not len(to_do):
        return
    problem = pool.problem(norm, 0.0, jax.random.key(0))
    at_once = pool.size * len(pool.devices or jax.local_devices())
    label = f"least perturbations in {norm.symbol}"
    with console.progress(len(to_do), label, "image", show_bar) as bar:
        for start in range(0, len(to_do), at_once):
            numbers = to_do[start : start + at_once]
            outcome, distances = pool.apply(minimum_norm.run, problem, numbers, on_rows=bar.update)
            # A search that failed after a NaN does not show that the image is robust.
            is_spoiled = outcome.met_nan & ~outcome.succeeded
            arrays["distances"][numbers] = np.where(is_spoiled, 0, distances)
            fools_rounded = pool.fools_in_8_bits(numbers, outcome.images)
            arrays["fools_rounded"][numbers] = outcome.succeeded & fools_rounded
            arrays["nan"][numbers] = outcome.met_nan
            arrays["tried"][numbers] = True
            if "images" in arrays:
                arrays["images"][numbers] = outcome.images
            files.write_arrays(arrays)
    found = np.isfinite(arrays["distances"][to_do]).sum()
    console.say(f"{label}: found {found:,} of {len(to_do):,}")


def _figures(arrays: dict[str, np.ndarray], clusters: np.ndarray) -> Json:
    """The figures that docs/attacks.md describes."""
    distances = arrays["distances"]
    correct = arrays["correct"]
    count = len(distances)
    ordered = np.sort(distances)
    radii = np.unique([0, *ordered[np.isfinite(ordered)]])
    accuracy = (count - np.searchsorted(ordered, radii, "right")) / count

    warnings = []
    not_found = int(np.isinf(distances).sum())
    if not_found:
        warnings.append(
            f"no perturbation was found for {not_found} image(s), however large. {masking.MASKED}."
        )
    met_nan = int(arrays["nan"].sum())
    if met_nan:
        warnings.append(
            f"the output or gradient was NaN for {met_nan} image(s). Where none was found, it "
            "counts as 0."
        )
    return {
        "examples": count,
        "clean_accuracy": float(correct.mean()),
        "median": _if_found(np.median(distances)),
        "interval": [_if_found(end) for end in _interval_of_median(distances, clusters)],
        "median_of_correct": _if_found(np.median(distances[correct])) if correct.any() else None,
        "adversarial": int((np.isfinite(distances) & (distances > 0)).sum()),
        "adversarial_after_rounding": int(arrays["fools_rounded"].sum()),
        "distances": [_if_found(distance) for distance in distances],
        "curve": {"eps": radii.tolist(), "accuracy": accuracy.tolist()},
        "warnings": warnings,
    }


def _interval_of_median(distances: np.ndarray, clusters: np.ndarray) -> tuple[float, float]:
    """The two order statistics that hold the median at 95%.

    With fewer than six independent images, not even the least and the greatest do.
    """
    count = len(distances)
    ordered = np.sort(distances)
    is_in_lower_half = distances <= np.median(distances)
    independent = max(1, round(intervals.effective_size(is_in_lower_half, clusters)))
    share_below = scipy.stats.binom.ppf(0.025, independent, 0.5) / independent
    if not share_below:
        return 0.0, math.inf
    rank = round(share_below * count)
    return ordered[rank - 1], ordered[count - rank]


def _if_found(distance: float) -> float | None:
    """JSON has no infinity, so a distance that was not found is None."""
    return float(distance) if math.isfinite(distance) else None


def _rows(result: Json) -> Iterator[Json]:
    norm = norms.NORMS[result["norm"]]
    median = result["median"]
    interval = result["interval"]
    has_interval = interval and None not in interval
    yield {
        "norm": norm.symbol,
        "unit": norm.unit,
        "median_distance": None if median is None else norm.scale * median,
        "clean_percent": 100 * result["clean_accuracy"],
        "interval": tuple(norm.scale * end for end in interval) if has_interval else None,
        "note": " ".join(result["warnings"]),
    }


def _points(result: Json) -> Iterator[Json]:
    norm = norms.NORMS[result["norm"]]
    for eps, accuracy in zip(result["curve"]["eps"], result["curve"]["accuracy"], strict=True):
        yield {
            "norm": norm.symbol,
            "unit": norm.unit,
            "eps": norm.scale * eps,
            "robust_percent": 100 * accuracy,
        }


_CURVE = Curve(
    name="least_perturbations",
    caption="accuracy at every ε in {norm}, from each image's least perturbation.",
    x="eps",
    y="robust_percent",
    x_label="ε, {unit}",
    y_label="robust accuracy, %",
    split_by=("norm", "unit"),
    points=_points,
    steps=True,
)


@dataclasses.dataclass(unsafe_hash=True)
class Minimum:
    """Each image's least perturbation in each `norm`.

    The images are the first `limit` test images, or a `sample`.
    """

    norm: str | tuple[str, ...] = "linf"
    limit: int | None = None
    sample: int | None = None

    summary: ClassVar[Summary] = Summary(
        kind="minimum",
        name="least_perturbations",
        title="Least perturbations",
        introduction=(
            "The median distance from an image to the nearest one found that the model "
            "misclassifies; larger is more robust. An image that is misclassified already counts "
            "as 0."
        ),
        rows=_rows,
        figures=("median_distance", "clean_percent"),
        columns=("images", "clean_percent", "median_distance", "unit"),
        sections=("norm",),
        curves=(_CURVE,),
    )

    def __post_init__(self) -> None:
        self.norm = tuple(norms.named(name).name for name in as_tuple(self.norm))
        self.result_names()  # A mistake is refused before anything is trained.

    def result_names(self) -> list[str]:
        """The names of its results in a run's folder."""
        return [result_name(norm, Selection("test", self.limit, self.sample)) for norm in self.norm]

    def run(self, opened: LoadedRun, devices: Devices) -> None:
        """Measures what is missing."""
        for norm in self.norm:
            measure(opened, norm, Selection("test", self.limit, self.sample), devices=devices)
