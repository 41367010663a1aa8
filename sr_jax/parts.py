"""Finds a part by name: a built-in one in its table, or the user's `package.module:attribute`.

A part is a backbone, a head, a routing, a loss, an optimiser or a schedule.
"""

import importlib
import sys
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from immutabledict import immutabledict

from sr_jax.errors import UserError

NO_ARGUMENTS: Mapping[str, Any] = immutabledict()
TIMM = "timm:"
"""How the name of a pretrained backbone starts."""


def is_timm(part: Any) -> bool:
    """Whether `part` names a pretrained backbone, as `timm:NAME` or `timm:PATH`."""
    return isinstance(part, str) and part.startswith(TIMM)


def is_own(part: Any) -> bool:
    """Whether `part` is the user's `package.module:attribute`."""
    return isinstance(part, str) and ":" in part and not is_timm(part)


def without_folders(backbone: str) -> str:
    """A backbone's name, with a `timm:PATH` cut down to the last part of the path."""
    if not is_timm(backbone):
        return backbone
    folder = PurePath(backbone.removeprefix(TIMM))
    return TIMM + (folder.name or ".")


def name_of(part: Any) -> str:
    """A built-in name as it is, or the `package.module:attribute` of a class or function."""
    return part if isinstance(part, str) else f"{part.__module__}:{part.__qualname__}"


def import_path(part: Any, what: str) -> str:
    """The `package.module:attribute` by which `find` gets a class or function again."""
    module = getattr(part, "__module__", None) or ""
    name = getattr(part, "__qualname__", "")
    package = module.partition(".")[0]
    # The package comes first, because a library's public name outlasts its private one.
    for home in (package, module):
        is_importable = home.replace(".", "_").isidentifier()
        if is_importable and getattr(sys.modules.get(home), name, None) is part:
            return f"{home}:{name}"
    raise UserError(
        f"{what}: a run stores the import path of a part, and {name or type(part).__name__} has "
        "none. Give a class or function that is defined at the top level of a module, a script "
        "or a notebook, and not in a config or sweep file. Its arguments go in a field such as "
        "model.head_args."
    )


def find(
    name: str, built_in: Mapping[str, Any], what: str, base: type | None = None, base_name: str = ""
) -> Any:
    """The part called `name`.

    Args:
      name: a key of `built_in`, or `package.module:attribute`.
      built_in: the parts of this kind that come with the package.
      what: what messages call the part, such as `model.head`.
      base: the user's part must be a subclass of this. Without one, it must be a function.
      base_name: what messages call `base`.
    """
    if name in built_in:
        return built_in[name]
    if not is_own(name):
        raise UserError(
            f"{what}={name}: there is no such part. Use {', '.join(built_in)}, or "
            "package.module:name."
        )

    module_name, _, attribute = name.partition(":")
    module = _import(module_name, f"{what}={name}")
    found = getattr(module, attribute, None)
    if base is None:
        fits, wanted = callable(found), "function"
    else:
        fits, wanted = (
            isinstance(found, type) and issubclass(found, base),
            f"subclass of {base_name}",
        )
    if not fits:
        raise UserError(f"{what}={name}: {module_name} has no {wanted} named {attribute!r}.")
    return found


def _import(module_name: str, setting: str) -> Any:
    if "__main__" in module_name.split(".")[1:]:
        raise UserError(
            f"{setting}: importing {module_name} would run a program. Put the part in a module."
        )
    try:
        return importlib.import_module(module_name)
    except Exception as error:  # The user's module may raise anything.
        message = f"{setting}: cannot import {module_name!r} ({type(error).__name__}: {error})."
        if isinstance(error, ImportError):
            message += " Put it in the working directory or on PYTHONPATH, or install it."
        raise UserError(message) from error


def hashable(value: Any) -> Any:
    """A part's keyword arguments in a form that JAX's caches can hash.

    Lists become tuples, and dicts become immutable.
    """
    if isinstance(value, Mapping):
        return immutabledict({name: hashable(item) for name, item in value.items()})
    if isinstance(value, list | tuple):
        return tuple(hashable(item) for item in value)
    return value
