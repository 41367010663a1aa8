"""Starts a run from a pretrained backbone, or from the best weights of another run, its source."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from sr_jax.config import Config, parts
from sr_jax.data import DataInfo
from sr_jax.errors import UserError
from sr_jax.models.classifier import variable_shapes
from sr_jax.models.layer_plan import CLASS_LAYER
from sr_jax.runs import best_weights, pretrained, timm_files
from sr_jax.runs.resolve import network_of, with_given_statistics
from sr_jax.runtime import console
from sr_jax.training.freezing import is_within
from sr_jax.types import PyTree

Path = tuple[str, ...]
"""Of an array, such as (params, backbone, stem, kernel), or of a layer, such as (backbone, stem).
"""


def start_from(
    config: Config, info: DataInfo, may_download: bool = True
) -> tuple[PyTree, DataInfo]:
    """The variables that do not start at random, and `info` with the statistics to standardise by.

    Unless it `may_download`, a backbone's weights on Hugging Face are left out.
    """
    model, variables = config.model, dict[str, Any]()
    if config.train.init_from:
        variables, info = _from_run(config, info)
    elif parts.is_timm(model.backbone):
        shapes = flatten_dict(variable_shapes(network_of(config, info), info.shape))
        unfilled = {path[1:]: "it is only a backbone" for path in shapes if path[1] != "backbone"}
        _require_filled(config.train.freeze, unfilled, model.backbone)
        if may_download or model.backbone_args:  # Only a folder has arguments.
            variables, mean, std = timm_files.read(model.backbone, model.backbone_args.to_dict())
            first = variables["params"]["backbone"]["conv1"]
            shape = shapes["params", "backbone", "conv1", "kernel"].shape
            first["kernel"] = _for_channels(first["kernel"], shape, len(mean), info.shape[2])
            info = _with_statistics(info, mean, std)
    return variables, with_given_statistics(config, info)


def _from_run(config: Config, info: DataInfo) -> tuple[PyTree, DataInfo]:
    """The variables that fit the new network, from `train.init_from`.

    It says which layers those are.

    If any part is frozen, the statistics are the source's, because a frozen layer cannot adapt to
    inputs of another scale. A pretrained backbone keeps them too.
    """
    name, frozen, is_timm = (
        config.train.init_from,
        config.train.freeze,
        parts.is_timm(config.model.backbone),
    )
    with _naming(name):
        run = pretrained.for_reading(name)
        source, before, (_, weights) = (
            run.config().model,
            run.data_info(),
            best_weights.best_state(run),
        )
    if is_timm and _identity(source) != _identity(config.model):
        raise UserError(
            f"train.init_from={name} would replace the weights of "
            f"model.backbone={config.model.backbone}. That run began with another backbone, "
            f"{source.backbone}. Name that one, or leave out train.init_from."
        )
    theirs = flatten_dict(
        {collection: weights.get(collection, {}) for collection in ("params", "batch_stats")}
    )
    ours = flatten_dict(variable_shapes(network_of(config, info), info.shape))
    layers: dict[Path, list[Path]] = collections.defaultdict(list)
    for path in ours:
        layers[path[1:3]].append(path)

    taken: dict[Path, np.ndarray] = {}
    afresh: dict[Path, str] = {}
    # Any of its layers may be the one that scores the classes.
    is_own_head = not config.model.depth
    for layer, paths in layers.items():
        arrays = {path: np.asarray(theirs[path]) for path in paths if path in theirs}
        if layer[0] == "backbone":
            arrays = {
                p: _for_channels(x, ours[p].shape, before.shape[2], info.shape[2])
                for p, x in arrays.items()
            }
        if not arrays:
            afresh[layer] = "it has no such layer"
        elif (
            layer[0] == "head"
            and (layer[1] == CLASS_LAYER or is_own_head)
            and before.classes != info.classes
        ):
            afresh[layer] = "other classes"
        elif layer[0] == "decoder" and (before.classes, before.shape) != (info.classes, info.shape):
            afresh[layer] = "other classes or images"
        elif layer[0] == "head" and _head_of(source, layer[1]) != _head_of(config.model, layer[1]):
            afresh[layer] = "another head"
        elif any(path not in arrays or arrays[path].shape != ours[path].shape for path in paths):
            afresh[layer] = "other shapes"
        else:
            taken |= arrays

    has_backbone = any(layer[0] == "backbone" for layer in layers)
    if not any(path[1] == "backbone" or not has_backbone for path in taken):
        raise UserError(
            f"train.init_from={name}: none of its backbone's weights fit this backbone. It has "
            f"model.backbone={source.backbone} and model.channels={source.channels}."
        )
    _require_filled(
        frozen, {path[1:]: afresh[path[1:3]] for path in ours if path not in taken}, name
    )
    console.say(
        f"Taking from {name}: "
        f"{_listed((layer for layer in layers if layer not in afresh), layers)}."
    )
    if adapted := [path[1:3] for path, x in taken.items() if x.shape != theirs[path].shape]:
        console.say(f"Adapting to {info.shape[2]} channel(s): {_listed(adapted, layers)}.")
    for reason in dict.fromkeys(afresh.values()):
        console.say(
            f"Starting afresh ({reason}): "
            f"{_listed((x for x in afresh if afresh[x] == reason), layers)}."
        )
    return unflatten_dict(taken), _with_statistics(
        info, before.mean, before.std
    ) if frozen or is_timm else info


def _head_of(model: Config, layer: str) -> str | None:
    """The head or routing that gives a layer's weights their meaning.

    Any routing can use another's PrimaryCaps.
    """
    if layer == "primary" and model.depth:
        return None
    names = [*(f"conv_caps{index}" for index in range(model.depth - 1)), CLASS_LAYER]
    return (
        dict(zip(names, model.layers[1:], strict=False)).get(layer, {}).get("routing", model.head)
    )


def _identity(model: Config) -> object:
    """Identifies a pretrained backbone: by its description and digest if it is a folder, and
    otherwise by name.
    """
    return model.backbone_args.to_dict() or model.backbone


def require_source(name: str) -> None:
    """Refuses a `train.init_from` that is neither a run nor a pretrained model."""
    with _naming(name):
        pretrained.for_reading(name)


@contextlib.contextmanager
def _naming(source: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"train.init_from={source}: {error}") from error


def _require_filled(frozen: Sequence[str], unfilled: dict[Path, str], source: str) -> None:
    for path, reason in unfilled.items():
        if is_within(path, frozen):
            raise UserError(
                f"train.freeze would keep random weights in {'/'.join(path[:2])}, because "
                f"{source} cannot fill that layer ({reason}). Freeze only layers that it fills."
            )


def _with_statistics(info: DataInfo, mean: tuple[float, ...], std: tuple[float, ...]) -> DataInfo:
    """For images with other channels, every channel gets the average of the source's channels."""
    channels = info.shape[2]
    mean, std = (x if len(x) == channels else (float(np.mean(x)),) * channels for x in (mean, std))
    return dataclasses.replace(info, mean=mean, std=std)


def _for_channels(kernel: np.ndarray, shape: tuple[int, ...], before: int, now: int) -> np.ndarray:
    """A first convolution's kernel for images with other channels.

    It gives the same result for a grey image.
    """
    reads_images = (
        kernel.ndim == 4
        and (*kernel.shape[:2], now, kernel.shape[3]) == shape
        and kernel.shape[2] == before
    )
    return (
        np.repeat(kernel.sum(axis=2, keepdims=True) / now, now, axis=2)
        if reads_images and before != now
        else kernel
    )


def _listed(some: Iterable[Path], layers: Iterable[Path]) -> str:
    """The names of some of the layers. A part whose layers are all among them is named once."""
    some = list(some)
    partial = {layer[0] for layer in layers if layer not in some}
    return ", ".join(
        dict.fromkeys("/".join(layer) if layer[0] in partial else layer[0] for layer in some)
    )
