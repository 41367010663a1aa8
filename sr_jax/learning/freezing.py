"""Frozen parts of a network, which training leaves alone.

A part is a path in `params`, such as `head/primary`.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
from flax.traverse_util import flatten_dict, unflatten_dict

from sr_jax.errors import UserError
from sr_jax.layers import BatchNorm
from sr_jax.types import PyTree

_FOR_INFERENCE = {"train": False, "use_running_average": True, "deterministic": True}


def is_within(path: Sequence[str], parts: Sequence[str]) -> bool:
    """Whether `path` is one of `parts`, or lies in one."""
    joined = "/".join(path) + "/"
    return any(joined.startswith(f"{part}/") for part in parts)


def without(tree: PyTree, parts: Sequence[str]) -> PyTree:
    """What `tree` has outside `parts`."""
    outside = {path: x for path, x in flatten_dict(tree).items() if not is_within(path, parts)}
    return unflatten_dict(outside)


def updated(tree: PyTree, changes: PyTree) -> PyTree:
    """`tree`, with the arrays that `changes` has."""
    return unflatten_dict(flatten_dict(tree) | flatten_dict(changes))


def require_parts(params: PyTree, parts: Sequence[str]) -> None:
    """Refuses a part that the network lacks, and parts that leave nothing to train."""
    paths = list(flatten_dict(params))
    for part in parts:
        if not any(is_within(path, [part]) for path in paths):
            known = dict.fromkeys("/".join(path[:depth]) for depth in (1, 2) for path in paths)
            raise UserError(
                f"train.freeze={part}: the network has no such part. It has: {', '.join(known)}."
            )
    if not without(params, parts):
        raise UserError(f"train.freeze={','.join(parts)} leaves nothing to train.")


def interceptor(parts: Sequence[str], axis_name: str | None) -> Callable[..., Any]:
    """An interceptor for `nn.intercept_methods` that runs `parts` in inference mode.

    It also makes every BatchNorm share its statistics over `axis_name`.

    The user's modules know nothing of freezing or of devices, so this is the only way to reach the
    layers inside them.
    """

    def intercept(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        if context.method_name == "setup" or module.scope is None:
            return method(*args, **kwargs)

        attributes: dict[str, Any] = {}
        if isinstance(module, nn.BatchNorm | BatchNorm) and axis_name and module.axis_name is None:
            attributes["axis_name"] = axis_name
        if is_within(module.path, parts):
            # Flax's layers take their mode either as an argument or as an attribute.
            call = inspect.signature(getattr(module, context.method_name)).bind(*args, **kwargs)
            for name, value in _FOR_INFERENCE.items():
                if call.arguments.get(name) is not None:
                    call.arguments[name] = value
                elif name != "train" and getattr(module, name, None) is False:
                    attributes[name] = value
            args, kwargs = call.args, call.kwargs

        if attributes:
            on_same_variables = module.clone(parent=module.scope.rewound(), **attributes)
            method = getattr(on_same_variables, context.method_name)
        return method(*args, **kwargs)

    return intercept
