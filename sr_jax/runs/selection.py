"""Which epoch of a run is the best."""

import math

from sr_jax.types import Json


def merit(record: Json, ties_by_loss: bool = True) -> tuple[float, float]:
    """Higher is better: the validation accuracy, then minus the loss.

    Under adversarial training, the robust ones.

    If the record's `selected_by` is `balanced_accuracy`, that takes the place of the accuracy.
    """
    kind = "validation" if record.get("validation_robust_accuracy") is None else "validation_robust"
    loss = record.get(f"{kind}_loss") if ties_by_loss else None
    return record[
        f"{kind}_{record.get('selected_by', 'accuracy')}"
    ], -math.inf if loss is None else -loss


def balanced_figures(record: Json) -> Json:
    """The entries that `merit` also needs if a run selects its epoch by balanced accuracy."""
    names = ("selected_by", "validation_balanced_accuracy", "validation_robust_balanced_accuracy")
    return (
        {name: record[name] for name in names if name in record} if "selected_by" in record else {}
    )


def best_epoch(history: list[Json], ties_by_loss: bool = False) -> int:
    """The first epoch with the best `merit`, or the last epoch if there is no validation split.

    Args:
      history: the epochs' records. Where they have `validation_robust_accuracy`, that decides.
      ties_by_loss: of epochs with equal accuracy, take the one with the lowest validation loss.

    >>> best_epoch([{"epoch": e, "validation_accuracy": a} for e, a in [(1, 0.5), (2, 0.9), (3, 0.9)]])
    2
    """
    scored = [row for row in history if row["validation_accuracy"] is not None]
    return int(
        (max(scored, key=lambda row: merit(row, ties_by_loss)) if scored else history[-1])["epoch"]
    )
