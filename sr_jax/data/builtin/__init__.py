"""The built-in data sets.

To add one, write a module here that defines `SET`, and name it in `DATA_SETS`.
"""

import importlib
from typing import Any

from sr_jax.config.fields import DATA_SETS
from sr_jax.data.builtin.base import BuiltIn

SETS: dict[str, BuiltIn] = {
    name: importlib.import_module(f"{__name__}.{name}").SET
    for name in DATA_SETS
    if name != "custom"
}


def augmentation(name: str) -> dict[str, Any]:
    """The default `data.pad`, `flip`, `brightness` and `contrast` of a data set."""
    own = SETS[name].augmentation if name in SETS else {}
    return {"pad": 0, "flip": False, "brightness": 0.0, "contrast": 0.0, **own}
