"""Finds the part that a config names: a built-in one from its table, or the user's
`package.module:attribute`.
"""

import importlib
import sys
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

from immutabledict import immutabledict

from sr_jax.errors import UserError

BUILT_IN: dict[str, dict[str, str]] = {
    "model.backbone": {
        **{
            f"resnet{layers}": f"models.backbones:resnet{layers}"
            for layers in (20, 32, 44, 56, 110)
        },
        "convnet": "models.backbones:ConvNet",
        "one_conv": "models.backbones:OneConv",
        "efficient": "models.backbones:EfficientConvs",
    },
    "model.head": {
        "self": "routing.self_routing:SelfRouting",
        "dynamic": "routing.dynamic:DynamicRouting",
        "em": "routing.em:EMRouting",
        "uniform": "routing.uniform:UniformRouting",
        "variational": "routing.variational:VariationalRouting",
        "inverted_attention": "routing.inverted_attention:InvertedAttentionRouting",
        "self_attention": "routing.self_attention:SelfAttentionRouting",
    },
    "train.loss": {
        name: f"losses.classification:{name}_loss" for name in ("cross_entropy", "margin", "spread")
    },
    "train.optimizer": {
        name: f"training.transformations:{name}" for name in ("sgd", "adamw", "sgd_muon")
    },
    "train.schedule": {
        name: f"training.optimizer:{name}" for name in ("steps", "linear", "cosine", "constant")
    },
}
"""For each field, the built-in names and where in `sr_jax` their parts are.

A part is imported on first use.
"""
NETWORK_FIELDS = ("model.backbone", "model.head", "model.layers")
"""The fields of the only parts that opening a run builds. All must be Linen modules."""
TRAINING_FIELDS = ("train.loss", "train.optimizer", "train.schedule")
"""These are functions. Only training imports them, and never from a stored config."""
NO_ARGUMENTS: Mapping[str, Any] = immutabledict()
TIMM = "timm:"
"""How the name of a pretrained backbone starts."""


def is_own(name: str | None) -> bool:
    """Whether `name` is the user's `package.module:attribute`."""
    return ":" in (name or "") and not is_timm(name)


def own_parts(
    config: Any, fields: Sequence[str] = (*NETWORK_FIELDS, *TRAINING_FIELDS)
) -> dict[str, str]:
    """The user's parts among `fields`, as {field: name}.

    A layer's is under a key such as `model.layers[1].routing`.
    """
    names = {field: config[field] for field in fields if field != "model.layers"}
    for index, layer in enumerate(config["model.layers"] if "model.layers" in fields else ()):
        names[f"model.layers[{index}].routing"] = layer.get("routing")
    return {field: name for field, name in names.items() if is_own(name)}


def is_timm(part: Any) -> bool:
    """Whether `part` names a pretrained backbone, as `timm:NAME` or `timm:PATH`."""
    return isinstance(part, str) and part.startswith(TIMM)


def without_folders(backbone: str) -> str:
    """`model.backbone`, with a `timm:PATH` cut down to its last part.

    `model.backbone_args` identifies its weights.
    """
    return (
        TIMM + (PurePath(backbone.removeprefix(TIMM)).name or ".")
        if is_timm(backbone)
        else backbone
    )


def name_of(part: Any) -> str:
    """A built-in name as it is, or the `package.module:attribute` of a class or function."""
    return part if isinstance(part, str) else f"{part.__module__}:{part.__qualname__}"


def stored_name(field: str, part: Any) -> str:
    """The name by which a run finds a class or function again: a built-in name, or its import path."""
    module, name = getattr(part, "__module__", None) or "", getattr(part, "__qualname__", "")
    if built_in := [
        key for key, path in BUILT_IN[field].items() if f"sr_jax.{path}" == f"{module}:{name}"
    ]:
        return built_in[0]
    # A library's public name outlasts its private one.
    for home in (module.partition(".")[0], module):
        if (
            home.replace(".", "_").isidentifier()
            and getattr(sys.modules.get(home), name, None) is part
        ):
            return f"{home}:{name}"
    raise UserError(
        f"{field}: a run stores the import path of a part, and {name or type(part).__name__} has "
        "none. Give a class or function that is defined at the top level of a module, a script "
        "or a notebook, and not in a config or sweep file. Its arguments go in a field such as "
        "model.head_args."
    )


def find(
    field: str, name: str, base: type | None = None, base_name: str = "", shown_as: str = ""
) -> Any:
    """The part that `field` calls `name`.

    Args:
      field: a key of `BUILT_IN`.
      name: a built-in one, or `package.module:attribute`.
      base: the user's part must be a subclass of this. Without one, it must be a function.
      base_name: what messages call `base`.
      shown_as: what messages call `field`.
    """
    table, field = BUILT_IN[field], shown_as or field
    module_name, _, attribute = table.get(name, name).partition(":")
    if name in table:
        return getattr(importlib.import_module(f"sr_jax.{module_name}"), attribute)
    if not is_own(name):
        raise UserError(
            f"{field}={name}: there is no such part. Use {', '.join(table)}, or "
            "package.module:name."
        )
    if "__main__" in module_name.split(".")[1:]:
        raise UserError(
            f"{field}={name}: importing {module_name} would run a program. Put the part in a "
            "module."
        )
    try:
        module = importlib.import_module(module_name)
    except Exception as error:  # The user's module may raise anything.
        advice = " Put it in the working directory or on PYTHONPATH, or install it." * isinstance(
            error, ImportError
        )
        raise UserError(
            f"{field}={name}: cannot import {module_name!r} ({type(error).__name__}: "
            f"{error}).{advice}"
        ) from error
    found = getattr(module, attribute, None)
    if not (
        callable(found) if base is None else isinstance(found, type) and issubclass(found, base)
    ):
        wanted = "function" if base is None else f"subclass of {base_name}"
        raise UserError(f"{field}={name}: {module_name} has no {wanted} named {attribute!r}.")
    return found


def hashable(value: Any) -> Any:
    """A part's keyword arguments in a form that JAX's caches can hash: lists become tuples, and
    dicts immutable.
    """
    if isinstance(value, Mapping):
        return immutabledict({name: hashable(item) for name, item in value.items()})
    return tuple(map(hashable, value)) if isinstance(value, list | tuple) else value
