"""Self-Routing Capsule Networks (Hahn, Pyeon and Kim, NeurIPS 2019) in JAX and Flax.

Names are imported on first use, so importing the package is quick and changes no setting.
"""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from sr_jax.errors import UserError
    from sr_jax.loading.model import Model
    from sr_jax.loading.opening import load
    from sr_jax.training.loop import train
    from sr_jax.types import Capsules

__version__ = "0.4.0"
__all__ = ["Capsules", "Model", "UserError", "load", "train"]

__getattr__, __dir__, _ = lazy_loader.attach(
    __name__,
    submodules=[
        "attacks",
        "config",
        "data",
        "errors",
        "evaluation",
        "initializers",
        "interop",
        "layers",
        "losses",
        "models",
        "numerics",
        "report",
        "routing",
        "runs",
        "runtime",
        "sweep",
        "training",
    ],
    submod_attrs={
        "errors": ["UserError"],
        "loading.model": ["Model"],
        "loading.opening": ["load"],
        "training.loop": ["train"],
        "types": ["Capsules"],
    },
)
