"""What can be read from the record of a search.

A record has `trials`, each with its run's `name`, the `values` that it tried, and its validation
figures. `picked_values` are the winner's, and `picked` is its learning rate. Both are None until
the search has ended.
"""

import json
from collections.abc import Mapping
from typing import Any

from sr_jax.types import Json


def key_of(values: Mapping[str, Any]) -> str:
    """Text that tells one trial's values from the others'."""
    return ", ".join(json.dumps(value, sort_keys=True) for value in values.values())


def tried_values(record: Json) -> dict[str, list[Any]]:
    """The values that were tried for each field."""
    tried: dict[str, list[Any]] = {}
    for trial in record["trials"]:
        for field, value in trial["values"].items():
            if value not in tried.setdefault(field, []):
                tried[field].append(value)
    return tried


def edges(record: Json) -> list[str]:
    """A sentence for each field whose winner is the least or the greatest number that was tried."""
    sentences = []
    for field, winner in (record["picked_values"] or {}).items():
        tried = tried_values(record)[field]
        has_order = len(tried) > 1 and all(type(value) in (int, float) for value in tried)
        # No field has anything to try below 0.
        if has_order and winner != 0 and winner in (min(tried), max(tried)):
            side, beyond = ("least", "lower") if winner == min(tried) else ("greatest", "higher")
            sentences.append(
                f"The search picked {field}={winner:g}, the {side} that it tried, so a {beyond} "
                "one may be better."
            )
    return sentences
