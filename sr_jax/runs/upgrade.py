"""Brings what an earlier release stored up to date, as it is read. No file is changed.

This is the only module that knows of earlier releases:

| release | commit  | what it lacked                                                        |
|---------|---------|-----------------------------------------------------------------------|
| 0.1.0   | 85ec4b2 | as 0.2.0, and also metrics for each class, sizes, and norms but L∞    |
| 0.2.0   | c24e6d2 | as 0.3.0, and also fair splits, and a record of the training images   |
| 0.3.0   | 1c7989a | its version in config.json, groups in that record, and some intervals |

A run that goes on is written in the present format, but keeps the conventions of its `release`.
"""

import contextlib
import math
import re
from collections.abc import Callable, Mapping

import numpy as np

from sr_jax import intervals
from sr_jax.config import Config
from sr_jax.data.rules import Rules
from sr_jax.data.trained_images import TrainedImages
from sr_jax.runs.conventions import CURRENT, Conventions
from sr_jax.types import Json

FORMAT_VERSION = 2

_RULES_2 = Rules(
    2, keeps_variants_together=False, follows_hub_tables=False, takes_typical_size=False
)
_RULES_1 = _RULES_2._replace(version=1, follows_tags=False, keeps_copies_together=False)
_OF_0_3 = Conventions("0.3.0", _RULES_2, fits_optimizer_to_loss=False, follows_source_network=False)
_OF_0_2 = _OF_0_3._replace(release="0.2.0", data_rules=_RULES_1, has_defaults_for_optax=False)
EARLIER_CONVENTIONS = (_OF_0_3, _OF_0_2)
"""Newest first. 0.1.0 had those of 0.2.0."""

_DECODER_WIDTHS = (512, 1024)
_FIRST_REPORT_FILES = re.compile(r"index\.html|(errors|attacks|audits|pairs|runs)\.(md|csv|tex)")


def conventions(release: str | None, read_data_json: Callable[[], Json]) -> Conventions | None:
    """Those of the `release` in a run's config.json. None if it is a later release."""
    if release is None:  # Format 1 names no release, but its rule for splits shows which it was.
        return _OF_0_3 if read_data_json().get("split_rule") == 2 else _OF_0_2
    return next(
        (known for known in (CURRENT, *EARLIER_CONVENTIONS) if known.release == release), None
    )


def data_json(values: Json, read_config: Callable[[], Config]) -> Json:
    """The content of data.json."""
    if "pixel_max" not in values:
        values = {**values, "pixel_max": read_config().data.pixel_max}
    return {"split_rule": 1, **values}


def environment(values: Json) -> Json:
    """The content of environment.json."""
    return {"implementation": "fast", "ties": "first", **values}


def trained_images(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The arrays of seen.npz.

    Those for groups and near copies may be missing, and are then empty.
    """
    empty = TrainedImages().as_arrays()
    return {
        name: empty[name] for name in empty if name.endswith(("_groups", "_signatures"))
    } | dict(arrays)


def search(record: Json) -> Json:
    """The record of a search, which could once try only learning rates."""
    if "picked_values" in record:
        return record
    trials = [
        {**trial, "values": {"train.learning_rate": trial["learning_rate"]}}
        for trial in record["trials"]
    ]
    picked = record["picked"] and {"train.learning_rate": record["picked"]}
    return {"apart": False, **record, "trials": trials, "picked_values": picked}


def files_of_report(page: bytes, names: list[str]) -> list[str]:
    """Which files beside a `page` belong to it, for a report that has no record of them."""
    is_ours = b": sr_jax report</title>" in page
    return [name for name in names if is_ours and _FIRST_REPORT_FILES.fullmatch(name)]


def status(
    values: Json, read_config: Callable[[], Config], read_data_json: Callable[[], Json]
) -> Json:
    """The content of status.json."""
    final = values.get("result")
    if final is None or "groups" in final:
        return values
    config = read_config()
    splits = {
        split: result("eval", score, lambda: config) for split, score in final["splits"].items()
    }
    final = {**result("eval", final, lambda: config), "splits": splits}
    if config.train.reconstruction and "parameters" in final:
        final["parameters"] -= _decoder_parameters(config, read_data_json())
    return {**values, "result": final}


def _decoder_parameters(config: Config, data: Json) -> int:
    """A run's size once included these."""
    class_layer = config.model.layers[-1] if config.model.layers else {}
    inputs = len(data["classes"]) * class_layer.get("pose_size", config.model.pose_size)
    total = 0
    for outputs in (*_DECODER_WIDTHS, math.prod(data["shape"])):
        total += (inputs + 1) * outputs
        inputs = outputs
    return total


def result(name: str, values: Json, read_config: Callable[[], Config]) -> Json:
    """The stored result of an evaluation. A figure that it could not have is None."""
    complete = _BY_KIND.get(name.partition("_")[0])
    if complete is None or "groups" in values:
        return values
    data = read_config().data
    # Its reader reports the damage.
    with contextlib.suppress(LookupError, TypeError, ValueError, ArithmeticError):
        values = {**complete(values), "groups": None}
        if data.groups or data.name == "smallnorb":
            # The intervals took the images of one group for independent ones, so they were too
            # narrow.
            values |= {key: None for key in ("interval", "class_intervals") if key in values}
    return values


def _accuracy(values: Json) -> Json:
    unknown = (
        "balanced_accuracy",
        "macro_f1",
        "auc",
        "calibration_error",
        "per_class",
        "by_class",
        "confusion",
        "class_examples",
        "class_intervals",
    )
    added: Json = dict.fromkeys(unknown)
    added["interval"] = intervals.wilson(values["accuracy"], values["examples"])
    added["absent_classes"] = []
    if "per_class" in values:
        shares = values["per_class"]
        sizes = values.get("class_examples") or [sum(row) for row in values["confusion"]]
        added["class_examples"] = sizes
        added["absent_classes"] = [name for name, share in shares.items() if share is None]
        added["class_intervals"] = [
            intervals.wilson(share, size) if size else None
            for share, size in zip(shares.values(), sizes, strict=True)
        ]
    return added | values


def _attack(values: Json) -> Json:
    attacked = values["attacked"]
    interval = intervals.wilson(values["success_rate"], attacked) if attacked else None
    return {"interval": interval, "zero_gradients": None, **values}


def _transfer(values: Json) -> Json:
    correct = round(values["clean_accuracy"] * values["examples"])
    return {
        "interval": intervals.wilson(values["success_rate"], correct) if correct else None,
        **values,
    }


def _audit(values: Json) -> Json:
    return {"norm": "linf", "adversarial": None, "adversarial_after_rounding": None, **values}


def _shift(values: Json) -> Json:
    # Before 0.3.0, `affine` composed its maps in another order.
    is_old_order = values["shift"] == "affine" and not values.get("affnist_order")
    return {**values, "shift": "affine, old order"} if is_old_order else values


_BY_KIND: dict[str, Callable[[Json], Json]] = {
    "eval": _accuracy,
    "attack": _attack,
    "transfer": _transfer,
    "audit": _audit,
    "shift": _shift,
    "minimum": dict,
}
