"""Each image's least perturbation, their median, and from them the accuracy at every ε."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import ClassVar, NamedTuple

import jax
import numpy as np
import scipy.stats

from sr_jax.attacks import minimum_norm, norms
from sr_jax.attacks.checks import checked_radii
from sr_jax.evaluation import masking
from sr_jax.evaluation.attack_pool import Pool
from sr_jax.evaluation.protocol import Curve, Selection, Summary, as_tuple
from sr_jax.numerics import to_unit
from sr_jax.runs.loading import LoadedRun
from sr_jax.runs.result_files import ResultFiles
from sr_jax.runtime import console
from sr_jax.runtime.parallel import Devices
from sr_jax.types import Json


class LeastPerturbations(NamedTuple):
    """The figures that docs/attacks.md describes.

    JSON has no infinity, so a distance that was not found is None.
    """

    examples: int
    clean_accuracy: float
    median: float | None
    interval: list[float | None]
    median_of_correct: float | None
    adversarial: int
    adversarial_after_rounding: int
    distances: list[float | None]
    curve: dict[str, list[float]]
    warnings: list[str]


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

    opened, measured_in = opened.with_full_precision(), norms.named(norm)
    pool = Pool(opened.model, *selection.take(opened), devices)
    radii = checked_radii(radii, measured_in, pool.images.shape) if len(radii) else []
    files = opened.result_files(result_name(norm, selection), selection.split)
    arrays = files.read_arrays()
    if arrays is None or (save_images and "images" not in arrays):
        arrays = _begin(pool, save_images)
    _search(pool, measured_in, arrays, files, opened.config.log.progress)
    result = files.write({"norm": norm, **selection.to_json(opened), **_figures(arrays)._asdict()})
    plot = files.write_picture(pictures.accuracy_curve(result))
    accuracy_at = [
        {"eps": eps, "accuracy": float(np.mean(arrays["distances"] > eps))} for eps in radii
    ]
    return {**result, "accuracy_at": accuracy_at, "plot": plot and str(plot)}


def _begin(pool: Pool, save_images: bool) -> dict[str, np.ndarray]:
    return {
        "labels": pool.labels,
        "correct": pool.correct,
        "distances": np.where(pool.correct, np.inf, 0),
        **{name: np.zeros_like(pool.correct) for name in ("tried", "nan", "fools_rounded")},
        **({"images": to_unit(pool.images).copy()} if save_images else {}),
    }


def _search(
    pool: Pool, norm: norms.Norm, arrays: dict[str, np.ndarray], files: ResultFiles, show_bar: bool
) -> None:
    """Fills in `arrays`, and stores them whenever each device has done a batch."""
    todo = np.flatnonzero(arrays["correct"] & ~arrays["tried"])
    problem, at_once = (
        pool.problem(norm, 0.0, jax.random.key(0)),
        pool.size * len(pool.devices or jax.local_devices()),
    )
    with console.progress(
        len(todo), f"least perturbations in {norm.symbol}", "image", show_bar
    ) as bar:
        for start in range(0, len(todo), at_once):
            numbers = todo[start : start + at_once]
            outcome, distances = pool.apply(minimum_norm.run, problem, numbers, on_rows=bar.update)
            # A search that failed after a NaN does not show that the image is robust.
            arrays["distances"][numbers] = np.where(
                outcome.met_nan & ~outcome.succeeded, 0, distances
            )
            arrays["fools_rounded"][numbers] = outcome.succeeded & pool.fools_in_8_bits(
                numbers, outcome.images
            )
            arrays["nan"][numbers], arrays["tried"][numbers] = outcome.met_nan, True
            if "images" in arrays:
                arrays["images"][numbers] = outcome.images
            files.write_arrays(arrays)
    if len(todo):
        found = np.isfinite(arrays["distances"][todo]).sum()
        console.say(f"least perturbations in {norm.symbol}: found {found:,} of {len(todo):,}")
    elif not arrays["correct"].any():
        files.write_arrays(arrays)


def _figures(arrays: dict[str, np.ndarray]) -> LeastPerturbations:
    def finite(value: float) -> float | None:
        return float(value) if math.isfinite(value) else None

    distances, correct = arrays["distances"], arrays["correct"]
    ordered, count = np.sort(distances), len(distances)
    radii = np.unique([0, *ordered[np.isfinite(ordered)]])
    # These order statistics hold the median at 95%.
    rank = max(int(scipy.stats.binom.ppf(0.025, count, 0.5)), 1)
    warnings = []
    if missing := int(np.isinf(distances).sum()):
        warnings.append(
            f"no perturbation was found for {missing} image(s), however large. {masking.MASKED}."
        )
    if met_nan := int(arrays["nan"].sum()):
        warnings.append(
            f"the output or gradient was NaN for {met_nan} image(s). Where none was found, it "
            "counts as 0."
        )
    accuracy = (count - np.searchsorted(ordered, radii, "right")) / count
    return LeastPerturbations(
        examples=count,
        clean_accuracy=float(correct.mean()),
        median=finite(np.median(distances)),
        interval=[finite(ordered[rank - 1]), finite(ordered[count - rank])],
        median_of_correct=finite(np.median(distances[correct])) if correct.any() else None,
        adversarial=int((np.isfinite(distances) & (distances > 0)).sum()),
        adversarial_after_rounding=int(arrays["fools_rounded"].sum()),
        distances=[finite(distance) for distance in distances],
        curve={"eps": radii.tolist(), "accuracy": accuracy.tolist()},
        warnings=warnings,
    )


def _settings(result: Json) -> Json:
    norm = norms.NORMS[result["norm"]]
    return {"norm": norm.symbol, "unit": norm.unit}


def _rows(result: Json) -> Iterator[Json]:
    def scaled(distance: float | None) -> float | None:
        return None if distance is None else norms.NORMS[result["norm"]].scale * distance

    yield {
        **_settings(result),
        "median_distance": scaled(result["median"]),
        "clean_percent": 100 * result["clean_accuracy"],
        **(
            {}
            if None in result["interval"]
            else {"interval": tuple(map(scaled, result["interval"]))}
        ),
        "note": " ".join(result["warnings"]),
    }


def _points(result: Json) -> Iterator[Json]:
    scale = norms.NORMS[result["norm"]].scale
    for eps, accuracy in zip(result["curve"]["eps"], result["curve"]["accuracy"], strict=True):
        yield {**_settings(result), "eps": scale * eps, "robust_percent": 100 * accuracy}


@dataclasses.dataclass(unsafe_hash=True)
class Minimum:
    """Each image's least perturbation in each `norm`, on the first `limit` test images or a
    `sample`.
    """

    norm: str | tuple[str, ...] = "linf"
    limit: int | None = None
    sample: int | None = None

    summary: ClassVar[Summary] = Summary(
        kind="minimum",
        name="least_perturbations",
        title="Least perturbations",
        introduction="The median distance from an image to the nearest one found that the model misclassifies; larger "
        "is more robust. An image that is misclassified already counts as 0.",
        rows=_rows,
        figures=("median_distance", "clean_percent"),
        columns=("images", "clean_percent", "median_distance", "unit"),
        sections=("norm",),
        curves=(
            Curve(
                "least_perturbations",
                "accuracy at every ε in {norm}, from each image's least perturbation.",
                "eps",
                "robust_percent",
                "ε, {unit}",
                "robust accuracy, %",
                split_by=("norm", "unit"),
                points=_points,
                steps=True,
            ),
        ),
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
