"""The audit of a run.

It is stored in the run's folder as it goes, and it takes part in sweeps and reports.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import ClassVar

import numpy as np

from sr_jax.attacks import norms
from sr_jax.attacks.checks import checked_radii
from sr_jax.attacks.table import AUTOATTACK, Settings
from sr_jax.evaluation.audit import Auditor
from sr_jax.evaluation.chosen_images import Selection
from sr_jax.evaluation.ledgers import Ledger, keeping_images
from sr_jax.evaluation.protocol import as_tuple
from sr_jax.evaluation.summary import (
    Arrays,
    AttackSetting,
    Curve,
    ImageOutcomes,
    Summary,
    interval_in_percent,
)
from sr_jax.evaluation.transferred_attacks import load_source
from sr_jax.loading import LoadedRun
from sr_jax.runs import ResultFiles
from sr_jax.runtime import digests, phrases, storage
from sr_jax.runtime.devices import Devices
from sr_jax.types import Json


def result_name(
    eps: float | None, settings: Settings, selection: Selection, source: str | None = None
) -> str:
    """The name of the files of one ε, or with None the name of the plot.

    `source` is the digest of a second model.
    """
    if eps is None:
        radius = "plot"
    elif settings.norm == "linf":
        radius = f"eps{eps * 255:.8g}of255"
    else:
        radius = f"eps{eps:.8g}"
    if settings.norm != "linf":
        radius = f"{settings.norm}_{radius}"
    name = f"audit_{radius}_{selection.name}"
    if source or settings != Settings(norm=settings.norm):
        name += "_" + digests.of_json([settings.to_json(), source])[:6]
    return name


def audit(
    opened: LoadedRun,
    radii: Sequence[float],
    settings: Settings,
    selection: Selection,
    transfer_from: storage.PathLike | None = None,
    save_images: bool = False,
    devices: Devices = None,
) -> Json:
    """Audits a run at each ε, and goes on from what its folder holds.

    The stored audits with the same settings at other radii take part too, and are brought up to
    date. So robust accuracy never rises with ε, in whatever order the radii are asked for.
    """
    from sr_jax.evaluation import pictures  # noqa: PLC0415  It loads matplotlib.

    opened = opened.with_full_precision()
    chosen = selection.take(opened)
    radii = checked_radii(radii, norms.named(settings.norm), chosen.images.shape)
    asked = {"settings": settings.to_json(), **chosen.description}
    source = None
    rests_on: Json = {"transfer_weights": None}
    if transfer_from:
        source, rests_on = load_source(transfer_from, opened.model)
        asked["transfer_from"] = PurePath(str(transfer_from)).name
    auditor = Auditor(
        opened.model,
        chosen.images,
        chosen.labels,
        settings,
        source,
        devices,
        show_bars=opened.config.log.progress,
        clusters=chosen.clusters,
    )

    def name_of(eps: float | None) -> str:
        return result_name(eps, settings, selection, rests_on["transfer_weights"])

    def files_of(eps: float | None) -> ResultFiles:
        return opened.result_files(name_of(eps), selection.split, **rests_on)

    # Two radii that differ only in their last digits have one name, and count as one.
    eps_by_name = {}
    for name, result in opened.run.results("audit_").items():
        eps = result.get("eps")
        if not isinstance(eps, float):
            continue
        has_same_settings = name.startswith(name_of(eps))
        if has_same_settings and files_of(eps).read(with_arrays=True):
            eps_by_name[name_of(eps)] = eps
    eps_by_name |= {name_of(eps): eps for eps in radii}
    radii = list(dict.fromkeys(eps_by_name[name_of(eps)] for eps in radii))
    files = {eps: files_of(eps) for eps in eps_by_name.values()}
    ledgers = _read_ledgers(files, chosen.images, save_images_at=radii if save_images else ())

    measured = auditor.run(ledgers, save=lambda eps, ledger: files[eps].write_arrays(ledger))
    general_warnings = auditor.general_warnings()
    results = {}
    # The largest ε is written first, so that after an interruption accuracy still never rises
    # with ε.
    for eps, robustness in reversed(measured.items()):
        figures = robustness.to_json() | {"warnings": robustness.warnings + general_warnings}
        results[eps] = files[eps].write(asked | figures)
    plot = files_of(None).write_picture(pictures.accuracy_against_eps(list(results.values())))
    warnings = [warning for eps in radii for warning in measured[eps].warnings]
    return {
        "results": [results[eps] for eps in radii],
        "warnings": warnings + general_warnings,
        "plot": str(plot) if plot else None,
    }


def _read_ledgers(
    files: Mapping[float, ResultFiles], clean: np.ndarray, save_images_at: Sequence[float]
) -> dict[float, Ledger]:
    """The stored ledger of each ε, or an empty one. Those at `save_images_at` keep images."""
    ledgers = {eps: files[eps].read_arrays() or {} for eps in files}
    with_images = [eps for eps in files if "images" in ledgers[eps] or eps in save_images_at]
    # A ledger that keeps images gets some of them from the smaller radii, so those must keep images
    # too.
    largest = max(with_images, default=-1)
    for eps in files:
        if eps <= largest:
            ledgers[eps] = keeping_images(ledgers[eps], clean)
    return ledgers


def _attacks(result: Json) -> str:
    """The attacks that ran.

    The name AutoAttack stands for its four, if they had its published settings.
    """
    if "autoattack_accuracy" in result:
        others = [name for name in result["attacks"] if name not in AUTOATTACK]
        return ", ".join(["AutoAttack", *others])
    names = ", ".join(result["attacks"])
    asked_for = result["settings"]["attacks"] or ()
    return f"{names} (autoattack, altered)" if "autoattack" in asked_for else names


def _rows(result: Json) -> Iterator[Json]:
    norm = norms.NORMS[result["norm"]]
    settings = result["settings"]
    adversarial = result["adversarial"]
    after_rounding = result["adversarial_after_rounding"]
    fool_in_8_bits_percent = None
    if adversarial and after_rounding is not None:
        fool_in_8_bits_percent = 100 * after_rounding / adversarial
    yield {
        "norm": norm.symbol,
        "unit": norm.unit,
        "eps_levels": norm.scale * result["eps"],
        "eps": norm.describe(result["eps"]),
        "attacks": _attacks(result),
        "transfer_from": (result["transfer_weights"] or "")[:6],
        "attack_seed": settings["seed"],
        "fool_in_8_bits_percent": fool_in_8_bits_percent,
        "restarts": settings["restarts"],
        "queries": settings["queries"],
        "clean_percent": 100 * result["clean_accuracy"],
        "robust_percent": 100 * result["robust_accuracy"],
        "interval": interval_in_percent(result["interval"]),
        "note": " ".join(result["warnings"]),
    }


def _points(result: Json) -> Iterator[Json]:
    for row in _rows(result):
        yield {**row, "eps_levels": 0, "robust_percent": row["clean_percent"]}
        yield row


def _outcomes(result: Json, arrays: Arrays) -> tuple[AttackSetting, ImageOutcomes]:
    effort = (sorted(result["settings"].items()), result["transfer_weights"], result.get("sample"))
    setting = AttackSetting(
        split=result["split"],
        attack="audit",
        aim=phrases.targeting(False),
        protocol=", ".join(result["settings"]["attacks"] or ()),
        eps=result["eps"],
        images=result["examples"],
        fingerprint=result["fingerprint"],
        effort=repr(effort),
        eps_label=norms.NORMS[result["norm"]].describe(result["eps"]),
    )
    return setting, ImageOutcomes(arrays["correct"], arrays["correct"] & ~arrays["robust"])


_CURVE = Curve(
    name="robust_accuracy",
    caption="accuracy under every attack of the audit, in {norm}.",
    x="eps_levels",
    y="robust_percent",
    x_label="ε, {unit}",
    y_label="robust accuracy, %",
    split_by=("norm", "unit"),
    points=_points,
    lines=("attacks",),
)


@dataclasses.dataclass(unsafe_hash=True)
class Audit:
    """The audit at each ε, on the first `limit` test images or a `sample`.

    Attributes:
      eps: in pixel units. The default is 8/255 in L∞ and 0.5 in L2.
      attacks, queries, norm, restarts: as for `sr-jax audit`.
      transfer_from: the folder of a trained run, or the name of a pretrained model. It adds the
          transfer attack.
    """

    eps: tuple[float, ...] | None = None
    limit: int | None = None
    attacks: tuple[str, ...] | None = None
    queries: int = Settings.queries
    norm: str = Settings.norm
    sample: int | None = None
    restarts: int = Settings.restarts
    transfer_from: storage.PathLike | None = None

    summary: ClassVar[Summary] = Summary(
        kind="audit",
        name="audits",
        title="Audits",
        introduction=(
            "The share of all images that stay correct under every attack listed. ε is in pixel "
            "units. The table also gives the share of adversarial images that still fool the "
            "model after rounding to 8 bits."
        ),
        rows=_rows,
        figures=("robust_percent", "clean_percent", "fool_in_8_bits_percent"),
        columns=(
            "eps",
            "images",
            "clean_percent",
            "robust_percent",
            "fool_in_8_bits_percent",
            "attacks",
        ),
        curves=(_CURVE,),
        outcomes=_outcomes,
    )

    def __post_init__(self) -> None:
        if self.eps is None:
            self.eps = as_tuple(norms.named(self.norm).usual_eps)
        else:
            self.eps = as_tuple(self.eps)
        if self.attacks is not None:
            self.attacks = as_tuple(self.attacks)
        # A mistake is refused before anything is trained.
        self._settings().chosen(has_source=self.reads_other_data)
        self.result_names()

    @property
    def reads_other_data(self) -> bool:
        """Whether only `run` can tell if a stored result is up to date.

        That is so when the result depends on a second model.
        """
        return bool(self.transfer_from)

    def result_names(self) -> list[str]:
        """The names of its results.

        With `transfer_from`, `run` ends them with a digest of that model's weights.
        """
        return [result_name(eps, self._settings(), self._selection()) for eps in as_tuple(self.eps)]

    def run(self, opened: LoadedRun, devices: Devices) -> None:
        """Measures what is missing."""
        audit(
            opened,
            as_tuple(self.eps),
            self._settings(),
            self._selection(),
            self.transfer_from,
            devices=devices,
        )

    def _settings(self) -> Settings:
        return Settings(self.attacks, restarts=self.restarts, queries=self.queries, norm=self.norm)

    def _selection(self) -> Selection:
        return Selection("test", self.limit, self.sample)
