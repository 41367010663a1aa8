"""Routing algorithms: Flax modules that map N children to M parents."""

import importlib

from sr_jax.errors import UserError
from sr_jax.routing.base import Quick, Routing
from sr_jax.routing.dynamic import DynamicRouting
from sr_jax.routing.em import EMRouting
from sr_jax.routing.self_routing import SelfRouting
from sr_jax.routing.uniform import UniformRouting

__all__ = [
    "BUILT_IN",
    "DynamicRouting",
    "EMRouting",
    "Quick",
    "Routing",
    "SelfRouting",
    "UniformRouting",
    "find",
]

BUILT_IN: dict[str, type[Routing]] = {
    "self": SelfRouting,
    "dynamic": DynamicRouting,
    "em": EMRouting,
    "uniform": UniformRouting,
}


def find(name: str) -> type[Routing]:
    """The routing called `name`: one of `BUILT_IN`, or `package.module:Class`."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    module_name, _, class_name = name.partition(":")
    try:
        module = importlib.import_module(module_name)
    except (ImportError, SyntaxError, ValueError, TypeError) as error:
        raise UserError(
            f"model.head={name}: cannot import {module_name!r} ({error}). "
            "Put it in the working directory or on PYTHONPATH, or install it."
        ) from error
    found = getattr(module, class_name, None)
    if not (isinstance(found, type) and issubclass(found, Routing)):
        raise UserError(
            f"model.head={name}: {module_name} has no subclass of sr_jax.routing.Routing named {class_name!r}."
        )
    return found
