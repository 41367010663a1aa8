"""The paper's figures, and whether a run can be compared with them."""

import csv
import functools
from pathlib import Path
from typing import NamedTuple

from sr_jax import config as configs
from sr_jax.building.defaults import resolve
from sr_jax.config import Config
from sr_jax.config.fields import HEADS
from sr_jax.config.files import shipped_folder
from sr_jax.report.averages import Stat
from sr_jax.runtime.phrases import targeting
from sr_jax.sweep.study import LEARNING_RATES
from sr_jax.types import Json

DATA_SETS = ("cifar10", "svhn", "smallnorb")
_VARIED = ("seed", "data.viewpoints", "model.depth", "model.capsules", "model.precision")
"""A run may have any value in these fields, and still follow the paper's method."""
_FROM_RECIPE = ("model.init_scheme", "train.optimizer", "train.learning_rate")


class Published(NamedTuple):
    """One figure of the paper. It belongs to our row whose cells have the values in `identity`."""

    identity: Json
    figure: Stat | None
    note: str = ""


@functools.cache
def rows(table: str) -> list[dict[str, str]]:
    """The rows of the paper's table `errors` or `attacks`, as text."""
    with (Path(__file__).parent / "paper_figures" / f"{table}.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def errors() -> list[Published]:
    """The paper's test errors."""
    found = []
    for row in rows("errors"):
        experiment, _, views = row["split"].rpartition("_")
        identity = {
            "data": f"{row['data']} {experiment}".strip(),
            "split": f"test_{views}" if experiment else "test",
            "model": row["model"],
            "capsules": None if row["model"] == "AvgPool" else 32,
        }
        found.append(
            Published(identity, Stat(float(row["error_percent"]), float(row["deviation"])))
        )
    return found


def attacks() -> list[Published]:
    """The paper's success rates. They were presumably measured with the `released` protocol."""
    found = []
    for row in rows("attacks"):
        identity = {
            **{key: row[key] for key in ("data", "attack", "model")},
            "aim": targeting(row["targeted"] == "true"),
            "protocol": "released",
            "split": "test",
            "capsules": int(row["capsules"]) if row["capsules"] else None,
            "eps": float(row["eps"]),
        }
        figure = Stat(float(row["success_percent"])) if row["success_percent"] else None
        found.append(
            Published(identity, figure, row["note"] and f"the paper's cell: {row['note']}")
        )
    return found


def departures(config: Config) -> list[str]:
    """The fields in which a resolved config differs from the paper's method, as `name=value`."""
    ours = configs.essentials(config)
    same = {name: ours[name] for name in _VARIED}
    # Never import the user's code.
    same["model.head"] = config.model.head if config.model.head in HEADS else "self"
    same["model.depth"] = max(config.model.depth, 1)
    if config.train.learning_rate in LEARNING_RATES:
        same["train.learning_rate"] = config.train.learning_rate
    file = shipped_folder("configs") / f"{config.data.name}_sr.py"
    theirs = configs.essentials(resolve(configs.load(file, same)))
    ignored = (
        "model.head",
        *(_FROM_RECIPE if ours["train.recipe"] != theirs["train.recipe"] else ()),
    )
    return [
        f"{name}={value}"
        for name, value in ours.items()
        if value != theirs[name] and name not in ignored
    ]
