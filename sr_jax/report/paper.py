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
    path = Path(__file__).parent / "paper_figures" / f"{table}.csv"
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def errors() -> list[Published]:
    """The paper's test errors."""
    published = []
    for row in rows("errors"):
        experiment, _, views = row["split"].rpartition("_")
        identity = {
            "data": f"{row['data']} {experiment}".strip(),
            "split": f"test_{views}" if experiment else "test",
            "model": row["model"],
            "capsules": None if row["model"] == "AvgPool" else 32,
        }
        figure = Stat(float(row["error_percent"]), float(row["deviation"]))
        published.append(Published(identity, figure))
    return published


def attacks() -> list[Published]:
    """The paper's success rates. They were presumably measured with the `released` protocol."""
    published = []
    for row in rows("attacks"):
        identity = {
            "data": row["data"],
            "attack": row["attack"],
            "model": row["model"],
            "aim": targeting(row["targeted"] == "true"),
            "protocol": "released",
            "split": "test",
            "capsules": int(row["capsules"]) if row["capsules"] else None,
            "eps": float(row["eps"]),
        }
        figure = Stat(float(row["success_percent"])) if row["success_percent"] else None
        note = f"the paper's cell: {row['note']}" if row["note"] else ""
        published.append(Published(identity, figure, note))
    return published


def departures(config: Config) -> list[str]:
    """The fields in which a resolved config differs from the paper's method, as `name=value`."""
    fields = configs.essentials(config)
    paper_fields = configs.essentials(_paper_config(config, fields))
    ignored = ["model.head"]
    if fields["train.recipe"] != paper_fields["train.recipe"]:
        ignored += _FROM_RECIPE
    differing = [name for name in fields if fields[name] != paper_fields[name]]
    return [f"{name}={fields[name]}" for name in differing if name not in ignored]


def _paper_config(config: Config, fields: Json) -> Config:
    """The paper's config for a run's data set, with the run's values wherever the paper varies."""
    changes = {name: fields[name] for name in _VARIED}
    # A report never imports the user's code, so a built-in head stands in for the user's own.
    changes["model.head"] = config.model.head if config.model.head in HEADS else "self"
    changes["model.depth"] = max(config.model.depth, 1)
    if config.train.learning_rate in LEARNING_RATES:
        changes["train.learning_rate"] = config.train.learning_rate
    file = shipped_folder("configs") / f"{config.data.name}_sr.py"
    return resolve(configs.load(file, changes))
