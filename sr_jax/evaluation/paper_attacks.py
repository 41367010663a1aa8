"""The paper's evaluation: how often FGSM or BIM succeeds on a correctly classified image.

Its ε is in standardised units: a pixel may move by ε times the standard deviation of its channel.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sr_jax.attacks import checks, gradient_sign
from sr_jax.attacks.core import Goal, Outcome, Problem, log_odds
from sr_jax.attacks.norms import NORMS
from sr_jax.attacks.projected_gradient import written_cross_entropy
from sr_jax.attacks.tracing import predict
from sr_jax.data.disk_images import select
from sr_jax.errors import UserError
from sr_jax.evaluation.protocol import (
    ImageOutcomes,
    Selection,
    Summary,
    Trial,
    as_tuple,
    wilson_percent,
)
from sr_jax.numerics import to_unit
from sr_jax.runs.loading import LoadedRun
from sr_jax.runs.model import Model
from sr_jax.runs.result_files import ResultFiles
from sr_jax.runtime import console
from sr_jax.runtime.parallel import Devices, in_batches
from sr_jax.runtime.wording import targeting
from sr_jax.types import Array, Json

_STEPS = {"fgsm": 1, "bim": 10}
_PROTOCOLS = ("corrected", "released")
_RELEASED_IMAGES = 1344
_SHOWN = 8


@dataclasses.dataclass(frozen=True)
class PaperAttack:
    """One of the paper's attacks, under one protocol, on a selection of images."""

    attack: str = "fgsm"
    protocol: str = "corrected"
    targeted: bool = False
    selection: Selection = dataclasses.field(default_factory=Selection)

    def __post_init__(self) -> None:
        for kind, name, names in (
            ("attack", self.attack, _STEPS),
            ("protocol", self.protocol, _PROTOCOLS),
        ):
            if name not in names:
                raise UserError(
                    f"The paper's evaluation has no {kind} {name!r}. Choose from: "
                    f"{', '.join(names)}."
                )

    def result_name(self, eps: float) -> str:
        """The name of its files in a run's folder."""
        return f"attack_{self.attack}_{self.protocol}_{targeting(self.targeted)}_eps{eps:.8g}_{self.selection.name}"

    def radii_run(self, radii: Sequence[float]) -> list[float]:
        """Every ε that gets a result.

        The released protocol adds 0, to show what its clamp does alone.
        """
        return list(dict.fromkeys([*radii, *([0.0] if self.protocol == "released" else [])]))


class Successes(NamedTuple):
    """The figures at one ε. `attacked` counts the images that are classified correctly."""

    eps: float
    eps_pixel_levels: list[float]
    examples: int
    attacked: int
    succeeded: int
    success_rate: float | None
    nan_gradients: int
    has_images: bool


def checked_radii(eps: Sequence[float]) -> list[float]:
    """Refuses an ε such as 8 / 255, which is meant in pixel levels but would be read in
    standardised units.
    """
    radii = checks.checked_radii(eps, NORMS["linf"], (1, 1), math.inf)
    for radius in radii:
        levels = round(255 * radius, 2)
        if math.isclose(255 * radius, levels, rel_tol=1e-7) and not math.isclose(
            radius, round(radius, 5), rel_tol=1e-7
        ):
            raise UserError(
                "The paper's attacks count ε in standard deviations of the data, so "
                f"{levels:g}/255 would not be {levels:g} pixel levels. Give an ε such as 0.1. For "
                f"pixel levels, use the audit: sr-jax audit RUN --eps={levels:g}/255."
            )
    return radii


def perturb(
    model: Model, images: Array, labels: Array, eps: float, spec: PaperAttack
) -> tuple[Outcome, Array]:
    """Attacks a batch under the protocol.

    Returns the outcome, and the label that each attacked image is given.
    """
    mean, std = (
        jnp.asarray(x, images.dtype).reshape(1, 1, 1, -1)
        for x in (model.network.mean, model.network.std)
    )
    is_released = spec.protocol == "released"
    problem = Problem(
        jax.tree_util.Partial(_normalised_once, model)
        if is_released and not model.has_capsules
        else model,
        images,
        jnp.asarray((labels + 1) % len(model.classes) if spec.targeted else labels, jnp.int32),
        jnp.broadcast_to(eps * std, images.shape),
        jax.random.key(0),  # FGSM and BIM use no random numbers.
        Goal(spec.targeted, NORMS["linf"], written_cross_entropy if is_released else log_odds),
    )
    found = problem.untouched()
    if eps:
        found = gradient_sign.iterate(problem, _STEPS[spec.attack], valid_pixels=not is_released)
    x = found.images.clip(mean - std, mean + std) if is_released else found.images
    log_probs = predict(model, x)
    return problem.visit(found, x, log_probs), log_probs.argmax(axis=1)


def _normalised_once(model: Model, images: Array) -> Array:
    """A CNN head's own output, as the authors' code differentiates it.

    Where a probability rounds to 1 in float32, that class's term of the gradient is lost.
    `model(images)` has the same values, and a second log-softmax that restores the term.
    """
    return jnp.asarray(model.network.apply(model.variables, images, method="log_scores"))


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
    opened, radii, selection = opened.with_full_precision(), checked_radii(radii), spec.selection
    if spec.protocol == "released" and not selection.sample:
        selection = dataclasses.replace(
            selection, limit=min(selection.limit or _RELEASED_IMAGES, _RELEASED_IMAGES)
        )
    model, (images, labels) = opened.model, selection.take(opened)
    asked = {"attack": spec.attack, "protocol": spec.protocol, "targeted": spec.targeted}
    asked |= spec.selection.to_json(opened)

    @functools.cache
    def predictions() -> np.ndarray:
        size = min(model.batch_size, len(labels))
        checks.check_behaviour(model, model, jnp.asarray(to_unit(images[:size])))
        return np.asarray(in_batches(predict, model, [images], size, devices).argmax(axis=1))

    results, is_stored = {}, True
    for eps in spec.radii_run(radii):
        files = opened.result_files(spec.result_name(eps), selection.split)
        stored = files.read("has_images", "nan_gradients", "success_rate", with_arrays=True)
        if not stored or (save_images and not stored["has_images"]):
            successes = _measure(
                opened, files, spec, eps, images, labels, predictions(), save_images, devices
            )
            stored = files.write({**asked, **successes._asdict()})
        results[eps], is_stored = {**asked, **stored}, is_stored and files.is_stored
    return {
        "results": [results[eps] for eps in dict.fromkeys(radii)],
        **({"at_zero": results[0.0]} if spec.protocol == "released" else {}),
        "warnings": [
            f"at ε = {eps:g} the gradient was NaN for {result['nan_gradients']} image(s). They "
            "count as successes."
            for eps, result in results.items()
            if result["nan_gradients"]
        ],
        "folder": str(opened.run.result_file("").parent) if is_stored else None,
    }


def _shown(labels: np.ndarray) -> np.ndarray:
    """The rows in the picture: the first of each class, and then others.

    Every model's picture has the same ones.
    """
    firsts = np.sort(np.unique(labels, return_index=True)[1])
    return np.concatenate([firsts, np.setdiff1d(np.arange(len(labels)), firsts)])[:_SHOWN]


def _measure(
    opened: LoadedRun,
    files: ResultFiles,
    spec: PaperAttack,
    eps: float,
    images: np.ndarray,
    labels: np.ndarray,
    clean: np.ndarray,
    save_images: bool,
    devices: Devices,
) -> Successes:
    """Attacks the images whose `clean` prediction is right, and stores each outcome and the
    picture.
    """
    from sr_jax.evaluation import pictures  # noqa: PLC0415  It loads matplotlib.

    model, attacked = opened.model, clean == labels
    shown = _shown(labels)
    rows = np.union1d(np.flatnonzero(attacked), shown)
    with console.progress(
        len(rows), f"{spec.attack} at ε = {eps:g}", "image", opened.config.log.progress
    ) as bar:
        found, given = in_batches(
            functools.partial(perturb, eps=eps, spec=spec),
            model,
            [select(images, rows), labels[rows]],
            min(model.batch_size, len(labels)),
            devices,
            bar.update,
        )

    def for_all(values: np.ndarray, others: np.ndarray) -> np.ndarray:
        others = others.copy()
        others[rows] = values
        return others

    met_nan = attacked & for_all(found.met_nan, np.zeros_like(attacked))
    succeeded = met_nan | (attacked & for_all(found.succeeded, np.zeros_like(attacked)))
    arrays = {
        "labels": labels,
        "clean_predictions": clean,
        "adversarial_predictions": for_all(given, clean),
        "attacked": attacked,
        "succeeded": succeeded,
        "nan_gradient": met_nan,
        "shown": shown,
        "shown_clean": to_unit(images[shown]),
        "shown_adversarial": found.images[np.searchsorted(rows, shown)],
    }
    files.write_arrays(
        {**arrays, **({"images": for_all(found.images, to_unit(images))} if save_images else {})}
    )
    title = (
        f"{targeting(spec.targeted).capitalize()} {spec.attack.upper()}, ε "
        f"= {eps:g}, {spec.protocol} protocol"
    )
    files.write_picture(pictures.perturbations(arrays, model.classes, title))
    console.say(f"{title}: succeeded on {succeeded.sum():,} of {attacked.sum():,} images")
    return Successes(
        eps=eps,
        eps_pixel_levels=[eps * deviation * 255 for deviation in model.network.std],
        examples=len(labels),
        attacked=int(attacked.sum()),
        succeeded=int(succeeded.sum()),
        success_rate=float(succeeded.sum() / attacked.sum()) if attacked.any() else None,
        nan_gradients=int(met_nan.sum()),
        has_images=save_images,
    )


def _rows(result: Json) -> Iterator[Json]:
    if result["success_rate"] is None:
        return
    most = _RELEASED_IMAGES
    is_partial = result["protocol"] == "released" and (
        (result["limit"] or most) < most or result.get("sample")
    )
    yield {
        "attack": result["attack"],
        "aim": targeting(result["targeted"]),
        "protocol": result["protocol"],
        "eps": result["eps"],
        "clean_percent": 100 * result["attacked"] / result["examples"],
        "success_percent": 100 * result["success_rate"],
        "interval": wilson_percent(result["success_rate"], result["attacked"]),
        # From the paper's method.
        "departure": f"only {result['examples']} images" if is_partial else "",
    }


def _outcomes(result: Json, arrays: Mapping[str, np.ndarray]) -> tuple[Trial, ImageOutcomes]:
    trial = Trial(
        result["split"],
        result["attack"],
        targeting(result["targeted"]),
        result["protocol"],
        result["eps"],
        result["examples"],
        result["fingerprint"],
        "a sample" if result.get("sample") else "",
        has_many_sizes=True,
    )
    return trial, ImageOutcomes(arrays["attacked"], arrays["succeeded"])


@dataclasses.dataclass(unsafe_hash=True)
class Attacks:
    """The paper's evaluation for every combination of these fields, on the first `limit` test
    images or a `sample`.

    `eps` is in standardised units, as for `sr-jax attack`.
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
        title="The paper's attacks",
        introduction="The share of correctly classified images on which the attack succeeds; lower is more robust. "
        "ε is in standardised units. The paper's figures stand beside the released protocol "
        "only, since they were presumably made with it.",
        rows=_rows,
        figures=("success_percent", "clean_percent"),
        columns=("eps", "images", "clean_percent", "success_percent"),
        sections=("attack", "aim", "protocol"),
        outcomes=_outcomes,
    )

    def __post_init__(self) -> None:
        self.attacks, self.protocols, self.targeted = map(
            as_tuple, (self.attacks, self.protocols, self.targeted)
        )
        self.eps = tuple(checked_radii(self.eps))
        self.specs()  # A mistake is refused before anything is trained.

    def specs(self) -> list[PaperAttack]:
        """The combinations."""
        combinations = itertools.product(self.attacks, self.protocols, self.targeted)
        return [
            PaperAttack(*combination, Selection("test", self.limit, self.sample))
            for combination in combinations
        ]

    def result_names(self) -> list[str]:
        """The names of its results in a run's folder."""
        return [spec.result_name(eps) for spec in self.specs() for eps in spec.radii_run(self.eps)]

    def run(self, opened: LoadedRun, devices: Devices) -> None:
        """Measures what is missing."""
        for spec in self.specs():
            attack(opened, spec, self.eps, devices=devices)
