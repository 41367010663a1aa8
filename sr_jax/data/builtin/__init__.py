"""The built-in data sets.

To add one, write a module here that defines `SET`, and add it to `SETS`.
"""

from typing import Any

from sr_jax.data.builtin import cifar10, digits, mnist, smallnorb, svhn
from sr_jax.data.builtin.base import BuiltIn

SETS: dict[str, BuiltIn] = {
    "digits": digits.SET,
    "cifar10": cifar10.SET,
    "svhn": svhn.SET,
    "smallnorb": smallnorb.SET,
    "mnist": mnist.SET,
}


def augmentation(name: str) -> dict[str, Any]:
    """The default `pad`, `flip`, `brightness` and `contrast` of a data set."""
    own = SETS[name].augmentation if name in SETS else {}
    return {"pad": 0, "flip": False, "brightness": 0.0, "contrast": 0.0, **own}
