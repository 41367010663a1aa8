"""The audit: the share of all images that a model classifies correctly under every attack."""

import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from sr_jax import intervals
from sr_jax.attacks import norms
from sr_jax.attacks.checks import check_images, checked_radii
from sr_jax.attacks.core import Outcome, Problem, Search, has_no_gradient
from sr_jax.attacks.table import ATTACKS, AUTOATTACK, Attack, Settings
from sr_jax.data.disk_images import DiskImages
from sr_jax.errors import UserError
from sr_jax.evaluation import ledgers, masking
from sr_jax.evaluation.attack_pool import Pending, Pool
from sr_jax.evaluation.ledgers import Ledger
from sr_jax.numerics import to_unit
from sr_jax.runtime import console
from sr_jax.runtime.devices import Devices
from sr_jax.types import Array, Json, LogProbFn

_SECONDS_BETWEEN_SAVES = 30.0
_Save = Callable[[Ledger], None]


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
        to_check = to_unit(_brightest(images)) if images.dtype == np.uint8 else images
        check_images(to_check, model)
    radii = checked_radii(eps, norms.named(chosen.norm), images.shape)
    auditor = Auditor(model, images, labels, chosen, source)
    results = auditor.run({radius: {} for radius in radii})
    warnings = [warning for result in results.values() for warning in result.warnings]
    return {
        "results": [results[radius].to_json() | results[radius].outcomes for radius in radii],
        "warnings": warnings + auditor.general_warnings(),
    }


def _brightest(images: np.ndarray) -> np.ndarray:
    """A batch of the one image that has the highest pixel.

    A copy of all the images as floats might not fit.
    """
    if images.ndim < 2 or not images.size:
        return images
    highest_pixels = images.reshape(len(images), -1).max(axis=1)
    return images[[highest_pixels.argmax()]]


class Robustness(NamedTuple):
    """The audit's figures at one ε.

    Attributes:
      attacks: the accuracy after each attack and those before it.
      alone: the accuracy under each attack alone, if every attack ran on all images.
      autoattack_accuracy: the accuracy after that suite, if it ran with its published settings.
      adversarial: the number of adversarial images found.
      adversarial_after_rounding: how many of those fool the model in 8 bits, if the ledger has that
          for all of them.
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
        figures = self._asdict()
        del figures["outcomes"]
        for optional in ("alone", "autoattack_accuracy"):
            if figures[optional] is None:
                del figures[optional]
        return figures


class Auditor:
    """Audits a model, with the weights that it has now.

    The model is a function from images to logits or log-probabilities. The `images` are uint8, or
    float in [0, 1]. `source` is a second model, for the transfer attack. Images with the same
    number in `clusters` are not independent.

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
        clusters: np.ndarray | None = None,
    ) -> None:
        self._model = model
        self._settings = settings
        self._show_bars = show_bars
        self._clusters = clusters
        self._norm = norms.named(settings.norm)
        self.attacks = settings.chosen(has_source=source is not None)
        self._pool = Pool(model, images, labels, devices)
        self._ever_robust = np.zeros_like(self._pool.correct)
        self._surrogates: dict[str, LogProbFn] = {}
        for name, attack in list(self.attacks.items()):
            if attack.surrogate:
                self._use_surrogate(name, attack.surrogate(model, source))
        for field, reason in settings.without_effect(has_source=source is not None).items():
            if getattr(settings, field) != getattr(Settings, field):
                console.warn(f"{field} has no effect: {reason}.")

    def _use_surrogate(self, name: str, function: LogProbFn | None) -> None:
        """Keeps an attack's surrogate, or leaves the attack out if it has none."""
        if function is not None:
            self._surrogates[name] = self._pool.surrogate(function)
            return
        attack = self.attacks.pop(name)
        if not self.attacks:
            raise UserError(f"The {name} attack needs {attack.needs}.")
        if self._settings.attacks:
            console.say(f"Leaving out the {name} attack, which needs {attack.needs}.")

    def run(
        self,
        by_eps: Mapping[float, Ledger],
        save: Callable[[float, Ledger], None] = lambda eps, ledger: None,
    ) -> dict[float, Robustness]:
        """Audits each ε, from the smallest up, and fills in its ledger.

        Work that the ledger records is skipped. An image that is fooled at one ε counts as fooled
        at every larger one, so robust accuracy never rises with ε. `save` is called after each
        attack, twice a minute within one, and on an interrupt.
        """
        results = {}
        so_far: Ledger | None = None
        for eps, ledger in sorted(by_eps.items()):
            warnings = self._attack_all(eps, ledger, functools.partial(save, eps))
            if so_far is None:
                so_far = ledger
            else:
                warnings += masking.between_radii(so_far["robust"], ledger["robust"])
            so_far = ledgers.combined(ledger, so_far)
            ledger.update({key: so_far[key] for key in ("robust", "images") if key in ledger})
            save(eps, ledger)
            self._ever_robust |= ledger["robust"]
            results[eps] = self._figures(eps, so_far, warnings)
        return results

    def general_warnings(self) -> list[str]:
        """The warnings that hold for every ε. Call it after `run`."""
        warnings = []
        if self._settings.has_autoattack and not self._settings.is_standard_autoattack:
            warnings.append(
                "these are not autoattack's published settings, so do not give the figure that "
                "name."
            )
        kinds = {attack.kind for attack in self.attacks.values()}
        if "iterated" in kinds:
            warnings += self._probe_without_bound()
        if kinds & {"one step", "iterated", "white box"}:
            warnings += self._probe_for_zero_gradients()
        return warnings

    def _probe_without_bound(self) -> Iterator[str]:
        """A warning if PGD fails even when it may change every pixel freely."""
        rows = masking.first_to_probe(self._pool.correct)
        ledger: Ledger = {}
        linf = norms.NORMS["linf"]
        console.say("As a check of the gradients, PGD may now change every pixel freely.")
        self._attack("pgd", ATTACKS["pgd"], linf, 1.0, rows, ledger, save=lambda ledger: None)
        failures = int((rows & ~ledger["pgd_broke"]).sum())
        if failures:
            yield (
                f"PGD at ε = 1 in L∞, which may change every pixel freely, failed on {failures} "
                f"of {rows.sum()} images. {masking.MASKED}."
            )

    def _probe_for_zero_gradients(self) -> Iterator[str]:
        """A warning if the gradient is 0 at images that the attacks left."""
        survivors = np.flatnonzero(masking.first_to_probe(self._ever_robust))
        if not len(survivors):
            return
        problem = self._pool.problem(self._norm, 0.0, jax.random.key(0))
        is_flat = self._pool.apply(_is_flat_at_clean_images, problem, survivors)
        if is_flat.any():
            yield (
                f"the gradient is exactly 0 for {is_flat.sum()} of {len(survivors)} images that "
                f"were left. {masking.MASKED}."
            )

    def _attack_all(self, eps: float, ledger: Ledger, save: _Save) -> list[str]:
        """Runs every attack at one ε, and returns the signs of masked gradients."""
        correct = self._pool.correct
        on_all = self._settings.all_images

        def fooled(name: str, rows: np.ndarray) -> np.ndarray:
            self._attack(name, self.attacks[name], self._norm, eps, rows, ledger, save)
            return np.asarray(rows & ledgers.lost_to(ledger, name))

        robust = correct
        for name in self.attacks:
            to_attack = correct if on_all else robust
            robust = robust & ~fooled(name, to_attack)
        ledger.update(labels=self._pool.labels, correct=correct, robust=robust)
        if self._clusters is not None:
            ledger["clusters"] = self._clusters
        probed = len(correct) if on_all else masking.PROBED
        return list(masking.between_attacks(self.attacks, correct, fooled, probed))

    def _figures(self, eps: float, ledger: Ledger, warnings: list[str]) -> Robustness:
        correct = self._pool.correct
        robust = correct
        after = {}
        alone = {}
        fooled_by = np.full(len(correct), None)
        for name in self.attacks:
            lost = ledgers.lost_to(ledger, name)
            fooled_by[robust & lost] = name
            robust = robust & ~lost
            after[name] = float(robust.mean())
            alone[name] = float((correct & ~lost).mean())

        nan_by_attack = [ledger[f"{name}_nan"] for name in self.attacks]
        met_nan = int(np.any(nan_by_attack, axis=0).sum())
        if met_nan:
            nan_warning = (
                f"the output or gradient was NaN for {met_nan} image(s). They do not count as "
                "robust."
            )
            warnings = [nan_warning, *warnings]

        autoattack_accuracy = None
        if self._settings.is_standard_autoattack:
            last_of_suite = list(AUTOATTACK)[-1]
            autoattack_accuracy = after[last_of_suite]

        adversarial = ledgers.has_adversarial(ledger)
        were_all_rounded = np.array_equal(adversarial, ledger["rounded"])
        after_rounding = int(ledger["fools_rounded"].sum()) if were_all_rounded else None
        return Robustness(
            eps=eps,
            norm=self._norm.name,
            examples=len(correct),
            clean_accuracy=float(correct.mean()),
            robust_accuracy=float(robust.mean()),
            interval=intervals.of_share(robust, self._clusters),
            attacks=after,
            alone=alone if self._settings.all_images else None,
            autoattack_accuracy=autoattack_accuracy,
            adversarial=int(adversarial.sum()),
            adversarial_after_rounding=after_rounding,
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
        save: _Save,
    ) -> None:
        """Attacks those of `rows` that this attack has not yet tried, and enters their outcomes."""
        for column in (f"{name}_tried", f"{name}_broke", f"{name}_nan", "rounded", "fools_rounded"):
            ledger.setdefault(column, np.zeros_like(rows))
        to_do = rows & ~ledger[f"{name}_tried"]
        if not to_do.any():
            return
        ledger.setdefault(f"{name}_searches", np.zeros(len(rows), np.int32))

        key = jax.random.fold_in(jax.random.key(self._settings.seed), attack.stream or 0)
        problem = self._pool.problem(norm, eps, key, self._surrogates.get(name))
        offered = {**vars(self._settings), "model": self._model, "eps": eps}
        options = {field: offered[field] for field in attack.settings}
        searches = attack.searches(self._pool.classes, **options)
        if eps == 0:
            searches = []  # No image can move.
        for index, search in enumerate(searches):
            needs_search = ledger[f"{name}_searches"] <= index
            numbers = np.flatnonzero(to_do & ~ledger[f"{name}_broke"] & needs_search)
            if not len(numbers):
                continue
            which = f", {index + 1} of {len(searches)}," if len(searches) > 1 else ""
            label = f"{name}{which} at {norm.describe(eps)}"
            prefix = f"pending_{name}{index}_"
            self._search(name, search, problem, numbers, ledger, save, label, prefix)
            successes = ledger[f"{name}_broke"][numbers].sum()
            console.say(f"{label}: succeeded on {successes:,} of {len(numbers):,} images")
        ledger[f"{name}_tried"] |= to_do
        save(ledger)

    def _search(
        self,
        name: str,
        search: Search,
        problem: Problem,
        numbers: np.ndarray,
        ledger: Ledger,
        save: _Save,
        label: str,
        prefix: str,
    ) -> None:
        """Runs one search of an attack.

        While it is under way, the ledger has its state under `prefix`.
        """
        stored = Pending.from_arrays(ledger, prefix)
        saved_at = time.monotonic()
        steps = len(numbers) * search.steps
        with console.progress(steps, label, "step", self._show_bars, unit_scale=True) as bar:
            try:
                stretches = self._pool.search(search, problem, numbers, stored, bar.update)
                for finished, outcome, pending in stretches:
                    ledger.update(self._entries(name, finished, outcome, ledger))
                    state = pending.as_arrays(prefix) if len(pending.numbers) else {}
                    ledgers.replace_pending(ledger, state)
                    if time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                        save(ledger)
                        saved_at = time.monotonic()
            except KeyboardInterrupt:
                save(ledger)
                raise

    def _entries(self, name: str, numbers: np.ndarray, outcome: Outcome, ledger: Ledger) -> Ledger:
        """The ledger's arrays after a search has finished these images.

        They are copies, so all change at once.
        """
        keys = (f"{name}_broke", f"{name}_nan", f"{name}_searches", "rounded", "fools_rounded")
        entries = {key: ledger[key].copy() for key in keys}
        is_first_success = np.asarray(outcome.succeeded) & ~ledgers.has_adversarial(ledger)[numbers]
        if is_first_success.any():
            rows = numbers[is_first_success]
            adversarial = np.asarray(outcome.images)[is_first_success]
            entries["rounded"][rows] = True
            entries["fools_rounded"][rows] = self._pool.fools_in_8_bits(rows, adversarial)
            if "images" in ledger:
                ledger["images"][rows] = adversarial
        entries[f"{name}_broke"][numbers] |= outcome.succeeded
        entries[f"{name}_nan"][numbers] |= outcome.met_nan
        entries[f"{name}_searches"][numbers] += 1
        return entries


def _is_flat_at_clean_images(problem: Problem) -> Array:
    return has_no_gradient(problem, problem.clean)
