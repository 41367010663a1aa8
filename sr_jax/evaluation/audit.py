"""The audit: the share of all images that a model classifies correctly under every attack."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.stats

from sr_jax.attacks import norms
from sr_jax.attacks.checks import check_images, checked_radii
from sr_jax.attacks.core import Outcome
from sr_jax.attacks.table import ATTACKS, AUTOATTACK, Attack, Settings
from sr_jax.data.disk_images import DiskImages
from sr_jax.errors import UserError
from sr_jax.evaluation import masking
from sr_jax.evaluation.attack_pool import Pending, Pool
from sr_jax.numerics import to_unit
from sr_jax.runtime import console
from sr_jax.runtime.parallel import Devices
from sr_jax.types import Json, LogProbFn

Ledger = dict[str, np.ndarray]
"""The outcomes at one ε. Each array has a row for each image.

Each attack has `NAME_tried`, `NAME_broke` (it fooled the model), `NAME_nan`, and `NAME_searches`,
the number of its searches that are done. `rounded` says whether an adversarial image was rounded to
8 bits, and `fools_rounded` whether it then still fooled the model. `images` is optional. `robust`
and `images` also take account of the smaller radii. The state of a search under way is under
`pending_...`.
"""

_SECONDS_BETWEEN_SAVES = 30.0


class Robustness(NamedTuple):
    """The audit's figures at one ε.

    Attributes:
      attacks: the accuracy after each attack and those before it.
      alone: the accuracy under each attack alone, if every attack ran on all images.
      autoattack_accuracy: the accuracy after that suite, if it ran with its published settings.
      adversarial: the number of adversarial images found.
      adversarial_after_rounding: how many of those fool the model in 8 bits. The first release did
        not count them.
      outcomes: for each image, `correct`, `robust` and `fooled_by`. A run stores the ledger
        instead.
    """

    eps: float
    norm: str
    examples: int
    clean_accuracy: float
    robust_accuracy: float
    interval: list[float]
    attacks: dict[str, float]
    alone: dict[str, float] | None
    autoattack_accuracy: float | None
    adversarial: int
    adversarial_after_rounding: int | None
    warnings: list[str]
    outcomes: Json

    def to_json(self) -> Json:
        """The figures as a result holds them."""
        optional = ("alone", "autoattack_accuracy")
        figures = {key: value for key, value in self._asdict().items() if key != "outcomes"}
        return {
            key: value for key, value in figures.items() if value is not None or key not in optional
        }


class Auditor:
    """Audits a function from images to logits or log-probabilities, with the weights that it has
    now.

    The `images` are uint8, or float in [0, 1]. `source` is a second model, for the transfer attack.

    Attributes:
      attacks: the attacks that it runs, by name and in order.
    """

    def __init__(
        self,
        model: LogProbFn,
        images: np.ndarray,
        labels: Any,
        settings: Settings,
        source: LogProbFn | None = None,
        devices: Devices = None,
        show_bars: bool = True,
    ) -> None:
        self._settings, self._show_bars, self._norm = (
            settings,
            show_bars,
            norms.named(settings.norm),
        )
        self.attacks, self._surrogates = settings.chosen(source is not None), {}
        self._model, self._pool = model, Pool(model, images, labels, devices)
        for name, attack in list(self.attacks.items()):
            if attack.surrogate is None:
                continue
            if (function := attack.surrogate(model, source)) is not None:
                self._surrogates[name] = self._pool.surrogate(function)
                continue
            del self.attacks[name]
            if not self.attacks:
                raise UserError(f"The {name} attack needs {attack.needs}.")
            if settings.attacks:
                console.say(f"Leaving out the {name} attack, which needs {attack.needs}.")
        for field, reason in settings.without_effect(source is not None).items():
            if getattr(settings, field) != getattr(Settings, field):
                console.warn(f"{field} has no effect: {reason}.")

    def run(
        self,
        ledgers: Mapping[float, Ledger],
        save: Callable[[float, Ledger], None] = lambda eps, ledger: None,
    ) -> dict[float, Robustness]:
        """Audits each ε of `ledgers`, from the smallest up, and fills in its ledger.

        Work that it records is skipped.

        An image that is fooled at one ε counts as fooled at every larger one, so robust accuracy
        never rises with ε. `save` is called after each attack, twice a minute within one, and on an
        interrupt.
        """
        results, smaller = {}, None
        for eps, ledger in sorted(ledgers.items()):
            warnings = self._attack_all(eps, ledger, functools.partial(save, eps))
            if smaller is not None:
                warnings += masking.between_radii(smaller["robust"], ledger["robust"])
            smaller = _combined(ledger, smaller or ledger)
            ledger.update({key: smaller[key] for key in ("robust", "images") if key in ledger})
            save(eps, ledger)
            results[eps] = self._figures(eps, smaller, warnings)
        return results

    def general_warnings(self) -> list[str]:
        """The warnings that hold for every ε."""
        warnings, correct = [], self._pool.correct
        if self._settings.has_autoattack and not self._settings.is_standard_autoattack:
            warnings.append(
                "these are not autoattack's published settings, so do not give the figure that "
                "name."
            )
        if any(attack.kind == "iterated" for attack in self.attacks.values()):
            rows, ledger = correct & (np.cumsum(correct) <= masking.PROBED), Ledger()
            self._attack(
                "pgd", ATTACKS["pgd"], norms.NORMS["linf"], 1.0, rows, ledger, lambda ledger: None
            )
            if left := int((rows & ~ledger["pgd_broke"]).sum()):
                warnings.append(
                    f"PGD at ε = 1 in L∞, which may change every pixel freely, failed on {left} "
                    f"of {rows.sum()} images. {masking.MASKED}."
                )
        return warnings

    def _attack_all(self, eps: float, ledger: Ledger, save: Callable[[Ledger], None]) -> list[str]:
        """Runs every attack at one ε, and returns the signs of masked gradients."""
        correct, on_all = self._pool.correct, self._settings.all_images

        def fooled(name: str, rows: np.ndarray) -> np.ndarray:
            self._attack(name, self.attacks[name], self._norm, eps, rows, ledger, save)
            return np.asarray(rows & _lost(ledger, name))

        robust = correct
        for name in self.attacks:
            robust = robust & ~fooled(name, correct if on_all else robust)
        ledger.update(labels=self._pool.labels, correct=correct, robust=robust)
        return list(
            masking.between_attacks(
                self.attacks, correct, fooled, len(correct) if on_all else masking.PROBED
            )
        )

    def _figures(self, eps: float, ledger: Ledger, warnings: list[str]) -> Robustness:
        correct = robust = self._pool.correct
        after, alone, fooled_by = {}, {}, np.full(len(correct), None)
        for name in self.attacks:
            fooled_by[robust & _lost(ledger, name)] = name
            robust = robust & ~_lost(ledger, name)
            after[name], alone[name] = (
                float(robust.mean()),
                float((correct & ~_lost(ledger, name)).mean()),
            )
        if met_nan := int(np.any([ledger[f"{name}_nan"] for name in self.attacks], axis=0).sum()):
            warnings.insert(
                0,
                f"the output or gradient was NaN for {met_nan} image(s). They do not count as "
                "robust.",
            )
        adversarial = _has_adversarial(ledger)
        is_counted = np.array_equal(adversarial, ledger["rounded"])
        # `protocol.wilson` differs in the last bit, which would change the audits that are stored.
        interval = scipy.stats.binomtest(int(robust.sum()), len(correct)).proportion_ci(
            method="wilson"
        )
        return Robustness(
            eps=eps,
            norm=self._norm.name,
            examples=len(correct),
            clean_accuracy=float(correct.mean()),
            robust_accuracy=float(robust.mean()),
            interval=[float(interval.low), float(interval.high)],
            attacks=after,
            alone=alone if self._settings.all_images else None,
            autoattack_accuracy=after[list(AUTOATTACK)[-1]]
            if self._settings.is_standard_autoattack
            else None,
            adversarial=int(adversarial.sum()),
            adversarial_after_rounding=int(ledger["fools_rounded"].sum()) if is_counted else None,
            warnings=[f"at ε = {self._norm.describe(eps)}, {warning}" for warning in warnings],
            outcomes={
                "correct": correct.tolist(),
                "robust": robust.tolist(),
                "fooled_by": fooled_by.tolist(),
            },
        )

    def _attack(
        self,
        name: str,
        attack: Attack,
        norm: norms.Norm,
        eps: float,
        rows: np.ndarray,
        ledger: Ledger,
        save: Callable[[Ledger], None],
    ) -> None:
        """Attacks those of `rows` that this attack has not yet tried, and enters their outcomes."""
        for column in (f"{name}_tried", f"{name}_broke", f"{name}_nan", "rounded", "fools_rounded"):
            ledger.setdefault(column, np.zeros_like(rows))
        if not (todo := rows & ~ledger[f"{name}_tried"]).any():
            return
        ledger.setdefault(f"{name}_searches", np.zeros(len(rows), np.int32))
        key = jax.random.fold_in(jax.random.key(self._settings.seed), attack.stream or 0)
        problem = self._pool.problem(norm, eps, key, self._surrogates.get(name))
        offered = {**vars(self._settings), "model": self._model, "eps": eps}
        searches = attack.searches(
            self._pool.classes, **{field: offered[field] for field in attack.settings}
        )
        saved_at = time.monotonic()
        for index, search in enumerate(searches if eps else ()):
            numbers = np.flatnonzero(
                todo & ~ledger[f"{name}_broke"] & (ledger[f"{name}_searches"] <= index)
            )
            if not len(numbers):
                continue
            part = f", {index + 1} of {len(searches)}," if len(searches) > 1 else ""
            label, prefix = f"{name}{part} at {norm.describe(eps)}", f"pending_{name}{index}_"
            with console.progress(
                len(numbers) * search.steps, label, "step", self._show_bars, unit_scale=True
            ) as bar:
                stored = Pending.from_arrays(ledger, prefix)
                try:
                    for ended, outcome, pending in self._pool.search(
                        search, problem, numbers, stored, bar.update
                    ):
                        ledger.update(self._entries(name, ended, outcome, ledger))
                        _replace_pending(
                            ledger, pending.as_arrays(prefix) if len(pending.numbers) else {}
                        )
                        if time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                            save(ledger)
                            saved_at = time.monotonic()
                except KeyboardInterrupt:
                    save(ledger)
                    raise
            console.say(
                f"{label}: succeeded on {ledger[f'{name}_broke'][numbers].sum():,} of "
                f"{len(numbers):,} images"
            )
        ledger[f"{name}_tried"] |= todo
        save(ledger)

    def _entries(self, name: str, numbers: np.ndarray, outcome: Outcome, ledger: Ledger) -> Ledger:
        """The ledger's arrays after a search has finished these images.

        They are copies, so all change at once.
        """
        keys = (f"{name}_broke", f"{name}_nan", f"{name}_searches", "rounded", "fools_rounded")
        entries = {key: ledger[key].copy() for key in keys}
        is_first = np.asarray(outcome.succeeded) & ~_has_adversarial(ledger)[numbers]
        if len(firsts := numbers[is_first]):
            adversarial = np.asarray(outcome.images)[is_first]
            entries["rounded"][firsts] = True
            entries["fools_rounded"][firsts] = self._pool.fools_in_8_bits(firsts, adversarial)
            if "images" in ledger:
                ledger["images"][firsts] = adversarial
        entries[f"{name}_broke"][numbers] |= outcome.succeeded
        entries[f"{name}_nan"][numbers] |= outcome.met_nan
        entries[f"{name}_searches"][numbers] += 1
        return entries


def audit(
    model: LogProbFn,
    images: Any,
    labels: Any,
    eps: float | Sequence[float],
    source: LogProbFn | None = None,
    **settings: Any,
) -> Json:
    """The share of all images that are classified correctly, and stay so under every attack.

    It stores nothing.

    Args:
      model: float [B, H, W, C] in [0, 1] -> logits or log-probabilities [B, classes], in inference
        mode.
      images: [N, H, W, C], uint8 or float in [0, 1].
      labels: int [N].
      eps: a bound in pixel units, or several.
      source: a second model, for the transfer attack.
      **settings: `attacks`, `norm`, `all_images`, `restarts`, `queries` and `seed`, as for `sr-jax
        audit`. Among the `attacks` may be functions of your own, `(model, images, labels, eps, key)
        -> images`.

    Returns:
      `warnings`, and `results` with one entry for each ε. An entry has `robust_accuracy`,
      `interval`, `clean_accuracy`, the accuracy after each of the `attacks`, and the counts
      `adversarial` and `adversarial_after_rounding`. It also has three lists with an item for each
      image: whether it is `correct` before the attacks, whether it is `robust`, and `fooled_by`,
      the name of the first attack that succeeded on it, or None.

    Example:
      >>> brightest = lambda x: x.reshape(len(x), -1)
      >>> images = np.array([[[[0.9], [0.1]]], [[[0.6], [0.4]]]], np.float32)
      >>> audit(brightest, images, [0, 0], 0.2, attacks=("fgsm",))["results"][0]["robust_accuracy"]
      0.5

    Reference:
      Carlini et al., On evaluating adversarial robustness, 2019.
    """
    chosen = Settings(**settings)
    if not isinstance(images, DiskImages):  # Those are valid pixels, and may not fit in memory.
        images = np.asarray(images)
        check_images(to_unit(images), model)
    radii = checked_radii(eps, norms.named(chosen.norm), images.shape)
    auditor = Auditor(model, images, labels, chosen, source)
    results = auditor.run({radius: {} for radius in radii})
    warnings = [
        warning for result in results.values() for warning in result.warnings
    ] + auditor.general_warnings()
    entries = [results[radius].to_json() | results[radius].outcomes for radius in radii]
    return {"results": entries, "warnings": warnings}


def keeping_images(ledger: Ledger, clean: np.ndarray) -> Ledger:
    """The ledger, changed to keep adversarial images.

    If it kept none before, those images are attacked again.
    """
    if "images" in ledger:
        return ledger
    columns = {
        key: x
        for key, x in ledger.items()
        if key.endswith(("_tried", "_broke", "_nan", "_searches"))
    }
    return {
        **{key: x * ~_has_adversarial(ledger) for key, x in columns.items()},
        "images": to_unit(clean).copy(),
    }


def _combined(ledger: Ledger, smaller: Ledger) -> Ledger:
    """The outcomes in `ledger` together with those at a smaller ε, whose adversarial images lie
    within this ε too.
    """
    combined = {
        key: ledger[key] | smaller[key] for key in ledger if key.endswith(("_broke", "_nan"))
    }
    is_inherited = _has_adversarial(smaller) & ~_has_adversarial(ledger)
    for key in ledger.keys() & {"rounded", "fools_rounded", "images"}:
        combined[key] = ledger[key].copy()
        combined[key][is_inherited] = smaller[key][is_inherited]
    return {**combined, "robust": ledger["robust"] & smaller["robust"]}


def _lost(ledger: Ledger, name: str) -> np.ndarray:
    return np.asarray(ledger[f"{name}_broke"] | ledger[f"{name}_nan"])


def _has_adversarial(ledger: Ledger) -> np.ndarray:
    return np.asarray(np.any([ledger[key] for key in ledger if key.endswith("_broke")], axis=0))


def _replace_pending(ledger: Ledger, arrays: Ledger) -> None:
    for key in [key for key in ledger if key.startswith("pending_")]:
        del ledger[key]
    ledger.update(arrays)
