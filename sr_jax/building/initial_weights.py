"""Starts a run from a pretrained backbone, or from the best weights of another run, its source."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from sr_jax import parts
from sr_jax.building import other_channels, timm_files
from sr_jax.building.dataset import with_given_statistics
from sr_jax.config import Config
from sr_jax.data import DataInfo
from sr_jax.errors import UserError
from sr_jax.learning.freezing import is_within
from sr_jax.models.classifier import Classifier, variable_shapes
from sr_jax.models.layer_plan import CLASS_LAYER
from sr_jax.runs import pretrained
from sr_jax.runs.best_weights import best_variables
from sr_jax.runtime import console, phrases
from sr_jax.types import PyTree

Path = tuple[str, ...]
"""Of a layer, such as (backbone, stem), or of an array: (params, backbone, stem, kernel)."""


class _Source(NamedTuple):
    """The run that fine-tuning starts from: its `model` section, its data, and its arrays."""

    name: str
    model: Config
    info: DataInfo
    arrays: dict[Path, np.ndarray]


def start_from(
    config: Config, network: Classifier, info: DataInfo, may_download: bool = True
) -> tuple[PyTree, DataInfo]:
    """The variables that do not start at random, and `info` with the statistics to standardise by.

    Those are the statistics that the weights were trained with. An entry that is NaN starts at
    random too. Unless it `may_download`, a backbone's weights on Hugging Face are left out.
    """
    network = network.clone(
        mean=(0.0,), std=(1.0,), decoded_shape=network.decoded_shape and info.shape
    )
    variables: PyTree = {}
    if config.train.init_from:
        source = _open_source(config)
        variables = _from_run(config, network, info, source)
        info = _with_statistics(info, source.info.mean, source.info.std)
    elif parts.is_timm(config.model.backbone):
        variables, info = _from_timm(config, network, info, may_download)
    return variables, with_given_statistics(config, info)


def require_source(name: str) -> None:
    """Refuses a `train.init_from` that is neither a run nor a pretrained model."""
    with _naming(name):
        pretrained.for_reading(name)


def _from_timm(
    config: Config, network: Classifier, info: DataInfo, may_download: bool
) -> tuple[PyTree, DataInfo]:
    name, described = config.model.backbone, config.model.backbone_args.to_dict()
    paths = flatten_dict(variable_shapes(network, info.shape))
    unfilled = {path[1:]: "it is only a backbone" for path in paths if path[1] != "backbone"}
    _require_filled(config.train.freeze, unfilled, name)
    if not (may_download or described):  # Only a folder is described.
        return {}, info
    variables, mean, std = timm_files.read(name, described)
    first_layer = variables["params"]["backbone"]["conv1"]
    first_layer["kernel"] = other_channels.kernel_for(first_layer["kernel"], info.shape[2])
    return variables, _with_statistics(info, mean, std)


def _open_source(config: Config) -> _Source:
    name = config.train.init_from
    with _naming(name):
        run = pretrained.for_reading(name)
        _, variables = best_variables(run)
        source = _Source(name, run.config().model, run.data_info(), flatten_dict(variables))

    def identity(model: Config) -> object:
        """The description of a folder's weights, or the name of those on Hugging Face."""
        return model.backbone_args.to_dict() or model.backbone

    if parts.is_timm(config.model.backbone) and identity(source.model) != identity(config.model):
        raise UserError(
            f"train.init_from={name} would replace the weights of "
            f"model.backbone={config.model.backbone}. That run began with another backbone, "
            f"{source.model.backbone}. Name that one, or leave out train.init_from."
        )
    return source


def _from_run(config: Config, network: Classifier, info: DataInfo, source: _Source) -> PyTree:
    """The source's variables that fit the new network. A layer is taken whole or not at all."""
    shapes = flatten_dict(variable_shapes(network, info.shape))
    class_axes = _class_axes(network, info.shape) if source.info.classes != info.classes else {}
    layers: dict[Path, list[Path]] = collections.defaultdict(list)
    for path in shapes:
        layers[path[1:3]].append(path)

    taken: dict[Path, np.ndarray] = {}
    afresh: dict[Path, str] = {}  # The reason for each layer that is not taken.
    for layer, paths in layers.items():
        arrays = {
            path: _fitted(path, shapes[path].shape, class_axes.get(path), source, info)
            for path in paths
        }
        fitted = {path: array for path, array in arrays.items() if array is not None}
        has_classes = any(path in class_axes for path in paths)
        has_no_known_class = has_classes and set(info.classes).isdisjoint(source.info.classes)
        part, name = layer[0], layer[-1]
        if not any(path in source.arrays for path in paths):
            afresh[layer] = "it has no such layer"
        elif has_no_known_class:
            afresh[layer] = "other classes"
        elif part == "head" and _head_of(source.model, name) != _head_of(config.model, name):
            afresh[layer] = "another head"
        elif len(fitted) < len(paths):
            afresh[layer] = "other shapes"
        else:
            taken |= fitted

    of_backbone = [layer for layer in layers if layer[0] == "backbone"]
    if not taken or (of_backbone and all(layer in afresh for layer in of_backbone)):
        raise UserError(
            f"train.init_from={source.name}: none of its backbone's weights fit this backbone. It "
            f"has model.backbone={source.model.backbone} and "
            f"model.channels={source.model.channels}."
        )
    unfilled = {path[1:]: afresh[path[1:3]] for path in shapes if path not in taken}
    unfilled |= {
        path[1:]: "it lacks some of the classes"
        for path, array in taken.items()
        if np.isnan(array).any()
    }
    _require_filled(config.train.freeze, unfilled, source.name)
    _say_what_is_taken(
        source, info, list(layers), afresh, keeps_classes=any(path in taken for path in class_axes)
    )
    return unflatten_dict(taken)


def _class_axes(network: Classifier, image_shape: tuple[int, ...]) -> dict[Path, int]:
    """For each array that has entries for each class, the axis of the classes.

    One more class shows which that is.
    """
    shapes = flatten_dict(variable_shapes(network, image_shape))
    with_one_more = flatten_dict(
        variable_shapes(network.clone(classes=network.classes + 1), image_shape)
    )
    axes = {}
    for path in shapes.keys() & with_one_more.keys():
        grown = np.flatnonzero(np.not_equal(shapes[path].shape, with_one_more[path].shape))
        if len(grown):
            axes[path] = int(grown[0])
    return axes


def _fitted(
    path: Path, shape: tuple[int, ...], class_axis: int | None, source: _Source, info: DataInfo
) -> np.ndarray | None:
    """The source's array, arranged for the new classes and channels.

    None if it cannot have the `shape`.
    """
    if path not in source.arrays:
        return None
    array = np.asarray(source.arrays[path])
    before, now = source.info.shape[2], info.shape[2]
    reads_images = (
        path[1] == "backbone"
        and array.ndim == len(shape) == 4
        and (array.shape[2], shape[2]) == (before, now)
    )
    if reads_images:
        array = other_channels.kernel_for(array, now)
    if class_axis is not None:
        entries_each, left_over = (
            divmod(array.shape[class_axis], len(source.info.classes))
            if class_axis < array.ndim
            else (0, 1)
        )
        # Only for the decoder do we know how several entries of one class lie along the axis.
        if left_over or (entries_each > 1 and path[1] != "decoder"):
            return None
        array = _by_class_name(array, class_axis, source.info.classes, info.classes)
    return array if array.shape == shape else None


def _by_class_name(
    array: np.ndarray, axis: int, before: Sequence[str], now: Sequence[str]
) -> np.ndarray:
    """`array`, whose `axis` has the classes `before`, for the classes `now`.

    A new class gets NaN.
    """
    blocks = dict(zip(before, np.split(array, len(before), axis), strict=True))
    unknown = np.full_like(blocks[before[0]], np.nan)
    return np.concatenate([blocks.get(name, unknown) for name in now], axis)


def _head_of(model: Config, layer: str) -> str | None:
    """The head or routing that gives a layer's weights their meaning.

    Any routing can use another's PrimaryCaps.
    """
    if layer == "primary" and model.depth:
        return None
    names = [*(f"conv_caps{index}" for index in range(model.depth - 1)), CLASS_LAYER]
    described = dict(zip(names, model.layers[1:], strict=False))
    return described.get(layer, {}).get("routing", model.head)


def _say_what_is_taken(
    source: _Source,
    info: DataInfo,
    layers: list[Path],
    afresh: dict[Path, str],
    keeps_classes: bool,
) -> None:
    console.say(
        f"Taking from {source.name}: "
        f"{_listed([layer for layer in layers if layer not in afresh], layers)}."
    )
    if source.info.shape[2] != info.shape[2]:
        console.say(f"Adapting to {info.shape[2]} channel(s): the first convolution.")
    if keeps_classes:
        new = [name for name in info.classes if name not in source.info.classes]
        console.say(
            "Each class keeps its weights, by name."
            + (f" These are new: {phrases.listed(new)}." if new else "")
        )
    for reason in dict.fromkeys(afresh.values()):
        console.say(
            f"Starting afresh ({reason}): "
            f"{_listed([layer for layer in afresh if afresh[layer] == reason], layers)}."
        )
    theirs = list(dict.fromkeys(path[1:3] for path in source.arrays))
    left_out = [layer for layer in theirs if layer not in layers]
    if left_out:
        console.say(
            f"Leaving out, since this network has no place for it: {_listed(left_out, theirs)}."
        )


def _listed(some: Sequence[Path], layers: Iterable[Path]) -> str:
    """The names of some of the layers. A part whose layers are all among them is named once."""
    incomplete = {layer[0] for layer in layers if layer not in some}
    names = ["/".join(layer) if layer[0] in incomplete else layer[0] for layer in some]
    return ", ".join(dict.fromkeys(names))


def _require_filled(frozen: Sequence[str], unfilled: dict[Path, str], source: str) -> None:
    for path, reason in unfilled.items():
        if is_within(path, frozen):
            raise UserError(
                f"train.freeze would keep random weights in {'/'.join(path[:2])}, because "
                f"{source} cannot fill that layer ({reason}). Freeze only layers that it fills."
            )


def _with_statistics(info: DataInfo, mean: tuple[float, ...], std: tuple[float, ...]) -> DataInfo:
    channels = info.shape[2]
    return dataclasses.replace(
        info,
        mean=other_channels.statistic_for(mean, channels),
        std=other_channels.statistic_for(std, channels),
    )


@contextlib.contextmanager
def _naming(source: str) -> Iterator[Any]:
    try:
        yield
    except UserError as error:
        raise UserError(f"train.init_from={source}: {error}") from error
