"""An audit's record of its outcomes at one ε, from which it can go on after an interruption.

A ledger is a dict of arrays, each with a row for each image. Each attack has `NAME_tried`,
`NAME_broke` (it fooled the model), `NAME_nan`, and `NAME_searches`, the number of its searches that
are done. `rounded` says whether an adversarial image was rounded to 8 bits, and `fools_rounded`
whether it then still fooled the model. `images` is optional. `robust` and `images` also take
account of the smaller radii. The state of a search under way is under `pending_...`.
"""

import numpy as np

from sr_jax.numerics import to_unit

Ledger = dict[str, np.ndarray]


def lost_to(ledger: Ledger, attack: str) -> np.ndarray:
    """bool [N]: whether the attack fooled the model, or met a NaN."""
    return np.asarray(ledger[f"{attack}_broke"] | ledger[f"{attack}_nan"])


def has_adversarial(ledger: Ledger) -> np.ndarray:
    """bool [N]: whether any attack has fooled the model."""
    successes = [ledger[key] for key in ledger if key.endswith("_broke")]
    return np.asarray(np.any(successes, axis=0))


def combined(ledger: Ledger, smaller: Ledger) -> Ledger:
    """The outcomes in `ledger` together with those at a smaller ε.

    The adversarial images of the smaller ε lie within this ε too.
    """
    both = {key: ledger[key] | smaller[key] for key in ledger if key.endswith(("_broke", "_nan"))}
    is_inherited = has_adversarial(smaller) & ~has_adversarial(ledger)
    for key in ledger.keys() & {"rounded", "fools_rounded", "images"}:
        both[key] = ledger[key].copy()
        both[key][is_inherited] = smaller[key][is_inherited]
    both["robust"] = ledger["robust"] & smaller["robust"]
    return both


def keeping_images(ledger: Ledger, clean: np.ndarray) -> Ledger:
    """The ledger, changed to keep adversarial images.

    If it kept none before, those images are attacked again.
    """
    if "images" in ledger:
        return ledger
    of_attacks = [key for key in ledger if key.endswith(("_tried", "_broke", "_nan", "_searches"))]
    without_successes = {key: ledger[key] * ~has_adversarial(ledger) for key in of_attacks}
    return {**without_successes, "images": to_unit(clean).copy()}


def replace_pending(ledger: Ledger, arrays: Ledger) -> None:
    """Makes `arrays` the state of the search that is under way."""
    for key in [key for key in ledger if key.startswith("pending_")]:
        del ledger[key]
    ledger.update(arrays)
