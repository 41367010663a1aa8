"""Self-Routing Capsule Networks (Hahn, Pyeon and Kim, NeurIPS 2019) in JAX and Flax.

Names are imported on first use, so importing the package costs nothing and changes no setting.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sr_jax.errors import UserError
    from sr_jax.trained import Model, load
    from sr_jax.training.loop import train
    from sr_jax.types import Capsules

__version__ = "0.1.0"
__all__ = ["Capsules", "Model", "UserError", "load", "train"]

_HOMES = {"Capsules": "types", "Model": "trained", "UserError": "errors", "load": "trained", "train": "training.loop"}
_MODULES = ("attacks", "config", "data", "layers", "losses", "models", "pictures", "routing")


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"sr_jax.{_HOMES[name]}"), name)
    if name in _MODULES:
        return importlib.import_module(f"sr_jax.{name}")
    raise AttributeError(f"module 'sr_jax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, *_MODULES])
