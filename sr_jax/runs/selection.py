"""Which epoch of a run is the best."""

import math

from sr_jax.types import Json


def merit(record: Json, ties_by_loss: bool = True) -> tuple[float, float]:
    """The validation accuracy, and then minus the loss, so that higher is better.

    Under adversarial training, these are the robust figures.

    If the record's `selected_by` is `balanced_accuracy`, that takes the place of the accuracy.
    """
    kind = "validation" if record.get("validation_robust_accuracy") is None else "validation_robust"
    accuracy = record[f"{kind}_{record.get('selected_by', 'accuracy')}"]
    loss = record.get(f"{kind}_loss")
    return accuracy, -loss if ties_by_loss and loss is not None else -math.inf


def balanced_figures(record: Json) -> Json:
    """The entries that `merit` also needs if a run selects its epoch by balanced accuracy."""
    if "selected_by" not in record:
        return {}
    names = ("selected_by", "validation_balanced_accuracy", "validation_robust_balanced_accuracy")
    return {name: record[name] for name in names if name in record}


def best_epoch(records: list[Json], ties_by_loss: bool = False) -> int:
    """The first epoch with the best `merit`, or the latest if there is no validation split.

    Args:
      records: of the epochs. Where they have `validation_robust_accuracy`, that decides.
      ties_by_loss: of epochs with equal accuracy, take the one with the lowest validation loss.

    >>> accuracies = {1: 0.5, 2: 0.9, 3: 0.9}
    >>> best_epoch([{"epoch": e, "validation_accuracy": a} for e, a in accuracies.items()])
    2
    """
    scored = [record for record in records if record["validation_accuracy"] is not None]
    if not scored:
        return int(max(record["epoch"] for record in records))
    return int(max(scored, key=lambda record: merit(record, ties_by_loss))["epoch"])
