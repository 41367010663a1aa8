"""The paper's evaluation: how often FGSM or BIM succeeds on a correctly classified image."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from sr_jax import intervals
from sr_jax.attacks import checks
from sr_jax.attacks.tracing import predict
from sr_jax.evaluation.chosen_images import Chosen, Selection
from sr_jax.evaluation.paper_protocols import RELEASED_IMAGES, PaperAttack, checked_radii, perturb
from sr_jax.evaluation.protocol import as_tuple
from sr_jax.evaluation.summary import (
    Arrays,
    AttackSetting,
    ImageOutcomes,
    Summary,
    interval_in_percent,
)
from sr_jax.loading import LoadedRun, Model
from sr_jax.numerics import to_unit
from sr_jax.runs import ResultFiles
from sr_jax.runtime import console, phrases
from sr_jax.runtime.batches import in_batches
from sr_jax.runtime.devices import Devices
from sr_jax.types import Json

_SHOWN = 8
_BATCHES_AT_ONCE = 4
"""Only so many batches of adversarial images are held per device, unless they are to be saved."""


def attack(
    opened: LoadedRun,
    spec: PaperAttack,
    radii: Sequence[float],
    save_images: bool = False,
    devices: Devices = None,
) -> Json:
    """Evaluates each ε in `radii`, or reads its stored result.

    The released protocol adds ε = 0 as `at_zero`.
    """
    opened = opened.with_full_precision()
    model = opened.model
    radii = checked_radii(radii)
    chosen = spec.images_attacked().take(opened)
    asked = {"attack": spec.attack, "protocol": spec.protocol, "targeted": spec.targeted}
    asked |= {**chosen.description, "limit": spec.selection.limit}
    show_bar = opened.config.log.progress
    clean_predictions = functools.cache(lambda: _clean_predictions(model, chosen.images, devices))

    results = {}
    is_stored = True
    for eps in spec.radii_run(radii):
        files = opened.result_files(spec.result_name(eps), spec.selection.split)
        result = files.read("has_images", "nan_gradients", "success_rate", with_arrays=True)
        if not result or (save_images and not result["has_images"]):
            label = f"{spec.attack} at ε = {eps:g}"
            with console.progress(len(chosen.labels), label, "image", show_bar) as bar:
                arrays = _attack_all(
                    model, spec, eps, chosen, clean_predictions(), save_images, devices, bar.update
                )
            result = _store(files, model, spec, eps, arrays, asked)
        results[eps] = asked | result
        is_stored &= files.is_stored

    warnings = []
    for eps, result in results.items():
        warnings += [f"at ε = {eps:g} {warning}" for warning in _warnings(result)]
    outcome: Json = {
        "results": [results[eps] for eps in dict.fromkeys(radii)],
        "warnings": warnings,
        "folder": str(opened.run.result_file("").parent) if is_stored else None,
    }
    if spec.protocol == "released":
        outcome["at_zero"] = results[0.0]
    return outcome


def _clean_predictions(model: Model, images: np.ndarray, devices: Devices) -> np.ndarray:
    size = min(model.batch_size, len(images))
    checks.check_behaviour(model, model, jnp.asarray(to_unit(images[:size])))
    return np.asarray(in_batches(predict, model, [images], size, devices).argmax(axis=1))


def _shown(labels: np.ndarray) -> np.ndarray:
    """The rows in the picture: the first of each class, and then others.

    Every model's picture has the same ones.
    """
    _, firsts = np.unique(labels, return_index=True)
    others = np.setdiff1d(np.arange(len(labels)), firsts)
    return np.concatenate([np.sort(firsts), others])[:_SHOWN]


def _before_attacking(
    chosen: Chosen, clean_predictions: np.ndarray, save_images: bool
) -> dict[str, np.ndarray]:
    attacked = clean_predictions == chosen.labels
    shown = _shown(chosen.labels)
    arrays = {
        "labels": chosen.labels,
        "clusters": chosen.clusters,
        "clean_predictions": clean_predictions,
        "adversarial_predictions": clean_predictions.copy(),
        "attacked": attacked,
        "succeeded": np.zeros_like(attacked),
        "nan_gradient": np.zeros_like(attacked),
        "zero_gradient": np.zeros_like(attacked),
        "shown": shown,
        "shown_clean": to_unit(chosen.images[shown]),
        "shown_adversarial": to_unit(chosen.images[shown]).copy(),
    }
    if save_images:
        arrays["images"] = to_unit(chosen.images).copy()
    return arrays


def _attack_all(
    model: Model,
    spec: PaperAttack,
    eps: float,
    chosen: Chosen,
    clean_predictions: np.ndarray,
    save_images: bool,
    devices: Devices,
    on_rows: Callable[[int], object],
) -> dict[str, np.ndarray]:
    """Attacks the images whose clean prediction is right, and those in the picture.

    Returns the arrays to store.
    """
    images, labels = chosen.images, chosen.labels
    arrays = _before_attacking(chosen, clean_predictions, save_images)
    attacked = arrays["attacked"]
    shown = arrays["shown"]

    to_do = np.union1d(np.flatnonzero(attacked), shown)
    on_rows(len(labels) - len(to_do))
    size = min(model.batch_size, len(labels))
    at_once = _BATCHES_AT_ONCE * size * len(devices or jax.local_devices())
    perturb_batch = functools.partial(perturb, eps=eps, spec=spec)
    for start in range(0, len(to_do), at_once):
        rows = to_do[start : start + at_once]
        outcome, predictions, is_stuck = in_batches(
            perturb_batch, model, [images[rows], labels[rows]], size, devices, on_rows
        )
        arrays["adversarial_predictions"][rows] = predictions
        arrays["succeeded"][rows] = attacked[rows] & (outcome.succeeded | outcome.met_nan)
        arrays["nan_gradient"][rows] = attacked[rows] & outcome.met_nan
        arrays["zero_gradient"][rows] = attacked[rows] & is_stuck & ~outcome.met_nan
        is_among_rows = np.isin(shown, rows)
        places = np.searchsorted(rows, shown[is_among_rows])
        arrays["shown_adversarial"][is_among_rows] = outcome.images[places]
        if save_images:
            arrays["images"][rows] = outcome.images
    return arrays


def _store(
    files: ResultFiles, model: Model, spec: PaperAttack, eps: float, arrays: Arrays, asked: Json
) -> Json:
    from sr_jax.evaluation import pictures  # noqa: PLC0415  It loads matplotlib.

    attacked = arrays["attacked"]
    successes = arrays["succeeded"][attacked]
    aim = phrases.targeting(spec.targeted).capitalize()
    title = f"{aim} {spec.attack.upper()}, ε = {eps:g}, {spec.protocol} protocol"
    files.write_arrays(arrays)
    files.write_picture(pictures.perturbations(arrays, model.classes, title))
    console.say(f"{title}: succeeded on {successes.sum():,} of {len(successes):,} images")

    success_rate = interval = None
    if len(successes):
        success_rate = float(successes.mean())
        interval = intervals.of_share(successes, arrays["clusters"][attacked])
    figures = {
        "eps": eps,
        "eps_pixel_levels": [eps * deviation * 255 for deviation in model.network.std],
        "examples": len(attacked),
        "attacked": len(successes),
        "succeeded": int(successes.sum()),
        "success_rate": success_rate,
        "interval": interval,
        "nan_gradients": int(arrays["nan_gradient"].sum()),
        "zero_gradients": int(arrays["zero_gradient"].sum()),
        "has_images": "images" in arrays,
    }
    return files.write(asked | figures)


def _warnings(result: Json) -> Iterator[str]:
    if result["nan_gradients"]:
        yield (
            f"the gradient was NaN for {result['nan_gradients']} image(s). They count as successes."
        )
    if result["zero_gradients"]:
        yield (
            f"the gradient was exactly 0 for {result['zero_gradients']} image(s), so the attack "
            "could not move them."
        )


def _rows(result: Json) -> Iterator[Json]:
    if result["success_rate"] is None:
        return
    limit = result["limit"] or RELEASED_IMAGES
    has_fewer_images = limit < RELEASED_IMAGES or bool(result.get("sample"))
    departs_from_paper = result["protocol"] == "released" and has_fewer_images
    yield {
        "attack": result["attack"],
        "aim": phrases.targeting(result["targeted"]),
        "protocol": result["protocol"],
        "eps": result["eps"],
        "clean_percent": 100 * result["attacked"] / result["examples"],
        "success_percent": 100 * result["success_rate"],
        "interval": interval_in_percent(result["interval"]),
        "departure": f"only {result['examples']} images" if departs_from_paper else "",
        "note": " ".join(warning.replace("the", "The", 1) for warning in _warnings(result)),
    }


def _outcomes(result: Json, arrays: Arrays) -> tuple[AttackSetting, ImageOutcomes]:
    setting = AttackSetting(
        split=result["split"],
        attack=result["attack"],
        aim=phrases.targeting(result["targeted"]),
        protocol=result["protocol"],
        eps=result["eps"],
        images=result["examples"],
        fingerprint=result["fingerprint"],
        effort="a sample" if result.get("sample") else "",
        has_many_sizes=True,
    )
    return setting, ImageOutcomes(arrays["attacked"], arrays["succeeded"])


@dataclasses.dataclass(unsafe_hash=True)
class Attacks:
    """The paper's evaluation for every combination of these fields.

    The images are the first `limit` test images, or a `sample`. `eps` is in standardised units, as
    for `sr-jax attack`.
    """

    attacks: tuple[str, ...] = ("fgsm", "bim")
    eps: tuple[float, ...] = (0.1, 0.2, 0.3)
    protocols: tuple[str, ...] = ("corrected", "released")
    targeted: tuple[bool, ...] = (False, True)
    limit: int | None = None
    sample: int | None = None

    summary: ClassVar[Summary] = Summary(
        kind="attack",
        name="attacks",
        title="FGSM and BIM",
        introduction=(
            "The share of correctly classified images on which the attack succeeds; lower is "
            "more robust. ε is in standardised units."
        ),
        rows=_rows,
        figures=("success_percent", "clean_percent"),
        columns=("eps", "images", "clean_percent", "success_percent"),
        sections=("attack", "aim", "protocol"),
        outcomes=_outcomes,
    )

    def __post_init__(self) -> None:
        self.attacks = as_tuple(self.attacks)
        self.protocols = as_tuple(self.protocols)
        self.targeted = as_tuple(self.targeted)
        self.eps = tuple(checked_radii(self.eps))
        self.specs()  # A mistake is refused before anything is trained.

    def specs(self) -> list[PaperAttack]:
        """The combinations."""
        selection = Selection("test", self.limit, self.sample)
        combinations = itertools.product(self.attacks, self.protocols, self.targeted)
        return [PaperAttack(*combination, selection) for combination in combinations]

    def result_names(self) -> list[str]:
        """The names of its results in a run's folder."""
        return [spec.result_name(eps) for spec in self.specs() for eps in spec.radii_run(self.eps)]

    def run(self, opened: LoadedRun, devices: Devices) -> None:
        """Measures what is missing."""
        for spec in self.specs():
            attack(opened, spec, self.eps, devices=devices)
