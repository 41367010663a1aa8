"""The transfer of attacks between the models of a sweep, and how a report shows it."""

import dataclasses
from collections.abc import Iterator
from typing import Any, ClassVar

from sr_jax.attacks import norms
from sr_jax.attacks.checks import check_counts, checked_radii
from sr_jax.data.types import LARGEST_SIDE
from sr_jax.evaluation import Summary, transferred_attacks
from sr_jax.evaluation.protocol import as_tuple
from sr_jax.evaluation.summary import in_percent, interval_in_percent
from sr_jax.loading import LoadedRun
from sr_jax.runs import Run
from sr_jax.runtime.devices import Devices
from sr_jax.types import Json


def _note(result: Json) -> str:
    faults = {"NaN": result["nan_gradients"], "0": result.get("zero_gradients")}
    values = " or ".join(value for value, count in faults.items() if count)
    return f"The source's gradient was {values} for some images." if values else ""


def _rows(result: Json) -> Iterator[Json]:
    yield {
        "eps": norms.NORMS[result["norm"]].describe(result["eps"]),
        "limit": result["limit"],
        "source": f"{result['transfer_from']} (weights {result['transfer_weights'][:6]})",
        "success_percent": in_percent(result["success_rate"]),
        "interval": interval_in_percent(result["interval"]),
        "clean_percent": 100 * result["clean_accuracy"],
        "attacked_percent": 100 * result["accuracy"],
        "note": _note(result),
    }


@dataclasses.dataclass(unsafe_hash=True)
class Transfer:
    """Attacks each model of a sweep with PGD, and tries those images on every other model.

    It runs after training, between the runs that have this evaluation and the same data, seed and
    fold.

    Attributes:
      eps: one bound or several, in pixel units. The default is 8/255 in L∞ and 0.5 in L2.
      limit: use the first N test images.
      norm: `linf` or `l2`.
    """

    eps: tuple[float, ...] | None = None
    limit: int = 256
    norm: str = "linf"

    summary: ClassVar[Summary] = Summary(
        kind="transfer",
        name="transfer",
        title="Transfer of attacks",
        introduction=(
            "PGD makes adversarial images for the source, and each model is then scored on them. "
            "Success is the share of the model's correct images that turn wrong. “Clean” and "
            "“attacked” are its accuracies."
        ),
        rows=_rows,
        figures=("success_percent", "clean_percent", "attacked_percent"),
        columns=("source", "images", "success_percent", "clean_percent", "attacked_percent"),
        sections=("eps",),
    )

    def __post_init__(self) -> None:
        # A mistake is refused before anything is trained.
        norm = norms.named(self.norm)
        eps = norm.usual_eps if self.eps is None else self.eps
        largest_image = (1, LARGEST_SIDE, LARGEST_SIDE, 3)
        self.eps = tuple(checked_radii(eps, norm, largest_image))
        check_counts(limit=self.limit)

    def result_names(self) -> list[str]:
        """None, because one run alone has nothing to measure.

        The sweep later makes a `FromSources` of this.
        """
        return []

    def run(self, opened: LoadedRun, devices: Devices) -> None:
        """Does nothing; see `result_names`."""


@dataclasses.dataclass
class FromSources:
    """The evaluation that tries the attacks on `sources` on a run.

    Each source is attacked only once.
    """

    settings: Transfer
    sources: list[Run]
    _attacks: dict[Any, Any] = dataclasses.field(default_factory=dict)

    def result_names(self) -> list[str]:
        """One name for each ε and source."""
        norm, limit = self.settings.norm, self.settings.limit
        return [
            transferred_attacks.result_name(eps, norm, limit, str(source.weights()))
            for eps in as_tuple(self.settings.eps)
            for source in self.sources
        ]

    def run(self, opened: LoadedRun, devices: Devices) -> None:
        """Measures what is missing."""
        norm, limit = self.settings.norm, self.settings.limit
        paths = [run.path for run in self.sources]
        for eps in as_tuple(self.settings.eps):
            transferred_attacks.measure(
                opened, paths, eps, norm=norm, limit=limit, devices=devices, memo=self._attacks
            )


def family(run: Run) -> object:
    """A key that two runs share if they can be compared.

    They then have the same data, seed and fold, and so the same test images.
    """
    config = run.config()
    info = run.data_info()
    is_custom = config.data.name == "custom"
    source = (info.digest,) if is_custom else (config.data.name, config.data.viewpoints)
    return (
        source,
        config.seed,
        config.data.fold,
        info.shape,
        info.classes,
        info.fingerprints.get("test"),
    )
