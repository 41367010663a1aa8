"""The attacks that an audit can run, and the settings that choose among them.

A new attack is a file beside this one, and an entry in `ATTACKS`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from sr_jax.attacks import (
    auto_pgd,
    fast_adaptive_boundary,
    gradient_sign,
    norms,
    own_attack,
    projected_gradient,
    square_attack,
)
from sr_jax.attacks.checks import check_counts
from sr_jax.attacks.core import Search
from sr_jax.attacks.surrogate_attacks import votes_of
from sr_jax.errors import UserError
from sr_jax.types import Json, LogProbFn


class Attack(NamedTuple):
    """What the audit knows of an attack.

    Attributes:
      searches: (number of classes, **settings) -> its searches. Each gets the images that those
        before it left.
      kind: its part in the checks for masked gradients. A `white box` attack uses the model's own
        gradients. An `iterated` one does so in many steps, and so it should beat `one step`. The
        user's `own` attacks take no part.
      stream: the number of its stream of random numbers, or None if it uses none. Stored audits
        depend on it.
      settings: the fields of `Settings` that it takes. It may also ask for the `model` and `eps`.
      surrogate: (model, source model) -> the function whose gradients it follows, or None if there
        is none.
      needs: what is missing when there is no surrogate.
      by_default: whether it runs when no attacks are named. Stored audits depend on this too.
    """

    searches: Callable[..., list[Search]]
    kind: Literal["one step", "iterated", "white box", "black box", "own"]
    stream: int | None
    settings: tuple[str, ...] = ()
    surrogate: Callable[[Any, LogProbFn | None], LogProbFn | None] | None = None
    needs: str = ""
    by_default: bool = False


ATTACKS = {
    "fgsm": Attack(gradient_sign.searches, "one step", None, by_default=True),
    "pgd": Attack(projected_gradient.searches, "iterated", 1, ("restarts",), by_default=True),
    "transfer": Attack(
        projected_gradient.searches,
        "black box",
        2,
        surrogate=lambda model, source: source,
        needs=(
            "a second model: --transfer-from=RUN, or "
            "in a sweep Audit(transfer_from=RUN), or audit(source=MODEL)"
        ),
    ),
    "vote": Attack(
        projected_gradient.searches,
        "white box",
        3,
        surrogate=lambda model, source: votes_of(model),
        needs="a capsule head whose routing has vote_logits",
        by_default=True,
    ),
    "apgd_ce": Attack(auto_pgd.searches_ce, "iterated", 4, by_default=True),
    "apgd_t": Attack(auto_pgd.searches_t, "iterated", 5, by_default=True),
    "fab": Attack(fast_adaptive_boundary.searches, "white box", None),
    "square": Attack(square_attack.searches, "black box", 6, ("queries",), by_default=True),
}
"""The attacks run in this order, the cheapest first."""

AUTOATTACK = {
    **{name: ATTACKS[name] for name in ("apgd_ce", "apgd_t", "fab")},
    "square": ATTACKS["square"]._replace(
        searches=functools.partial(square_attack.searches, rescale_schedule=False)
    ),
}
"""The standard suite of Croce and Hein (2020).

It runs before any other attack, so that its own figure is known.
"""

_FIRST_OWN_STREAM = 100


@dataclasses.dataclass
class Settings:
    """What an audit does.

    Attributes:
      attacks: names from `ATTACKS`, or `autoattack` for that suite. By default, all but `fab` that
        apply to the model. A function is an attack of the user's own. Those run last, in the order
        given.
      all_images: run each attack on every correctly classified image, not only on those that the
        others left.
      restarts: the number of PGD's starts.
      queries: the number of Square's queries.
      seed: the seed of the random starts.
      norm: `linf` or `l2`.
    """

    attacks: Sequence[str | own_attack.OwnAttack] | None = None
    all_images: bool = False
    restarts: int = 1
    queries: int = 5000
    seed: int = 0
    norm: str = "linf"

    def __post_init__(self) -> None:
        if self.attacks is not None:
            given = self.attacks.split(",") if isinstance(self.attacks, str) else self.attacks
            self.attacks = (given,) if callable(given) else tuple(given)
        unknown = [name for name in self._names if name not in (*ATTACKS, "autoattack")]
        if unknown:
            raise UserError(
                f"There is no attack {unknown[0]!r}. Choose from: {', '.join(ATTACKS)}, autoattack."
            )
        check_counts(restarts=self.restarts, queries=self.queries)
        check_counts(0, seed=self.seed)
        norms.named(self.norm)

    @property
    def _names(self) -> list[str]:
        return [attack for attack in self.attacks or () if not callable(attack)]

    @property
    def has_autoattack(self) -> bool:
        """Whether the suite is among the attacks."""
        return "autoattack" in (self.attacks or ())

    @property
    def is_standard_autoattack(self) -> bool:
        """Whether the suite has its published settings, so that its result is AutoAttack's."""
        return self.has_autoattack and self.queries == Settings.queries

    def chosen(self, has_source: bool) -> dict[str, Attack]:
        """The attacks, in the order in which they run. A source model adds the transfer attack."""
        usual = [name for name, attack in ATTACKS.items() if attack.by_default]
        names = set(self._names if self.attacks else usual)
        if has_source:
            names.add("transfer")
        elif "transfer" in names:
            raise UserError(f"The transfer attack needs {ATTACKS['transfer'].needs}.")
        chosen = dict(AUTOATTACK) if self.has_autoattack else {}
        for name, attack in ATTACKS.items():
            if name in names:
                chosen.setdefault(name, attack)
        own_attacks = [attack for attack in self.attacks or () if callable(attack)]
        for index, function in enumerate(own_attacks):
            name = own_attack.name_of(function)
            searches = functools.partial(own_attack.searches, function)
            while name in ATTACKS or name in chosen:
                name = f"own_{name}"
            chosen[name] = Attack(searches, "own", _FIRST_OWN_STREAM + index, ("model", "eps"))
        return chosen

    def without_effect(self, has_source: bool) -> dict[str, str]:
        """The fields that none of the chosen attacks takes, each with the reason."""
        takers: dict[str, list[str]] = {}
        chosen = self.chosen(has_source)
        for name, attack in (ATTACKS | chosen).items():
            fields = attack.settings if attack.stream is None else (*attack.settings, "seed")
            for field in fields:
                takers.setdefault(field, []).append(name)
        return {
            field: f"it is for {', '.join(names)}, and the attacks are {', '.join(chosen)}"
            for field, names in takers.items()
            if chosen.keys().isdisjoint(names)
        }

    def to_json(self) -> Json:
        """The settings as results store them and are named by.

        The usual norm, L∞, is left out.
        """
        if len(self._names) < len(self.attacks or ()):
            raise UserError(
                "A stored audit takes only built-in attacks. Give yours to "
                "sr_jax.evaluation.audit.audit."
            )
        return {
            key: value
            for key, value in dataclasses.asdict(self).items()
            if (key, value) != ("norm", "linf")
        }
