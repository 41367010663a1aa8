"""Reads a pretrained backbone in timm's format, from a folder or from Hugging Face.

The format has two files, config.json and model.safetensors.
"""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from sr_jax import parts
from sr_jax.config.fields import FIELDS
from sr_jax.errors import UserError
from sr_jax.models import Classifier, imagenet
from sr_jax.models.classifier import variable_shapes
from sr_jax.runtime import console, phrases, storage
from sr_jax.types import Json, PyTree

_CONFIG, _WEIGHTS = "config.json", "model.safetensors"
_NORM_ARRAYS = {"scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}
_UNUSED = r"fc\.(weight|bias)|.*\.num_batches_tracked"
"""The ImageNet classifier, and PyTorch's counters."""
_HARMLESS_ARGUMENTS = (
    "num_classes",
    "global_pool",
    "drop_rate",
    "drop_path_rate",
    "zero_init_last",
    "in_chans",
)
"""The `model_args` that need no check.

They concern only timm's classifier or its training, or the tensors' shapes show them anyway.
"""


class TimmWeights(NamedTuple):
    """A backbone's variables, and the mean and standard deviation that they expect of images."""

    variables: PyTree
    mean: tuple[float, ...]
    std: tuple[float, ...]


def describe(name: str, recorded: Mapping[str, Any]) -> Json:
    """The `model.backbone_args` from which the backbone `name` can be built without any file.

    Nothing is downloaded: a name on Hugging Face says what the architecture is, and needs no
    arguments.

    Args:
      name: `timm:NAME` or `timm:PATH`.
      recorded: what this function gave earlier for the same backbone. It is used if the folder is
          gone.
    """
    if _folder(name).is_dir():
        with _file(name, _WEIGHTS).open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:16]
        architecture, _, _ = _read_config(name)
        return {**architecture, "weights": digest}
    if "weights" in recorded:
        return dict(recorded)

    source = name.removeprefix(parts.TIMM)
    if not re.fullmatch(r"\w[\w-]*\.[\w.-]+", source):
        raise UserError(
            f"model.backbone={name}: there is no folder {source}, and it is not the full name of "
            "one of timm's models. A full name has the architecture and the weights' tag, such "
            "as timm:resnet18.a1_in1k."
        )
    imagenet.attributes(name, {})  # This refuses an architecture that we cannot run.
    return {}


def read(name: str, described: Mapping[str, Any]) -> TimmWeights:
    """The weights of `model.backbone=name`. `described` is the result of `describe`."""
    if described and not _folder(name).is_dir():
        raise UserError(
            f"model.backbone={name}: there is no folder {_folder(name)} to take the first weights "
            "from."
        )
    architecture, mean, std = _read_config(name)
    expected = imagenet.attributes(name, parts.hashable(described))
    if imagenet.attributes(name, architecture) != expected:
        raise UserError(
            f"model.backbone={name}: its {_CONFIG} describes another architecture: {architecture}."
        )
    file = _file(name, _WEIGHTS)
    try:
        tensors = safetensors.numpy.load_file(file)
    except (safetensors.SafetensorError, OSError, TypeError) as error:
        raise UserError(
            f"model.backbone={name}: {file} is not a safetensors file that can be read: {error}"
        ) from error

    network = Classifier(2, backbone=name, backbone_args=architecture, head="avgpool")
    shapes = flatten_dict(variable_shapes(network, (32, 32, len(mean))))
    variables, problems = {}, []
    for path in (path for path in shapes if path[1] == "backbone"):
        their_name = _their_name(path[2:])
        try:
            variables[path] = _converted(tensors.pop(their_name, None), shapes[path].shape)
        except ValueError as error:
            problems.append(f"{their_name} {error}")
    problems += [
        f"{their_name} has no place in the network"
        for their_name in tensors
        if not re.fullmatch(_UNUSED, their_name)
    ]
    if problems:
        lines = "".join(f"\n  {problem}" for problem in problems[:4])
        raise UserError(
            f"model.backbone={name}: {file} does not hold a {architecture['architecture']}. "
            f"{len(problems)} tensor(s) do not fit:{lines}"
        )
    return TimmWeights(unflatten_dict(variables), mean, std)


def _converted(tensor: np.ndarray | None, shape: tuple[int, ...]) -> np.ndarray:
    """PyTorch's tensor as our array of `shape`.

    A kernel is [F, C, H, W] there, and [H, W, C, F] here.
    """
    is_kernel = len(shape) == 4
    their_shape = (shape[3], shape[2], shape[0], shape[1]) if is_kernel else shape
    if tensor is None:
        raise ValueError("is missing")
    if tensor.shape != their_shape:
        raise ValueError(f"has the shape {list(tensor.shape)} in place of {list(their_shape)}")
    if tensor.dtype.kind in "biu" or not np.isfinite(tensor).all():
        raise ValueError("has values that are not finite floating-point numbers")
    return (tensor.transpose(2, 3, 1, 0) if is_kernel else tensor).astype(np.float32)


def _their_name(path: tuple[str, ...]) -> str:
    """For example, (layer2_0, conv1, norm, scale) is layer2.0.bn1.weight."""
    *modules, array = path
    unit = ".".join(module for module in modules if module != "norm").replace("_", ".")
    if array == "kernel":
        return unit.replace("downsample", "downsample.0") + ".weight"
    norm = unit.replace("downsample", "downsample.1").replace("conv", "bn")
    return f"{norm}.{_NORM_ARRAYS[array]}"


def _read_config(name: str) -> tuple[Json, tuple[float, ...], tuple[float, ...]]:
    """The `architecture` with any changed sizes, and the images' mean and standard deviation."""
    file = _file(name, _CONFIG)
    values = storage.read_json(storage.locate(file))
    try:
        architecture = _architecture(name, values)
        # Before timm 0.8, these were at the top level.
        preprocessing = values.get("pretrained_cfg", values)
        mean = FIELDS["data.mean"].kind.convert(preprocessing["mean"])
        std = FIELDS["data.std"].kind.convert(preprocessing["std"])
    except UserError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"model.backbone={name}: {file} is not a config.json of timm's. It needs an "
            "`architecture`, and a `pretrained_cfg` with `mean` and `std`."
        ) from error
    return architecture, mean, std


def _architecture(name: str, values: Json) -> Json:
    found = {"architecture": values["architecture"]}
    imagenet.attributes(name, found)  # This refuses an architecture that we cannot run.
    for key, value in sorted(dict(values.get("model_args") or {}).items()):
        if key in ("layers", "channels"):
            found[key] = tuple(map(int, value))
        elif key in imagenet.SIZES:
            found[key] = int(value)
        elif key not in _HARMLESS_ARGUMENTS:
            raise UserError(
                f"model.backbone={name}: sr_jax cannot run a ResNet whose model_args set {key}."
            )
    four_stages = range(4)
    if len(found.get("layers", four_stages)) != len(found.get("channels", four_stages)):
        raise UserError(
            f"model.backbone={name}: the model_args need as many `channels` as `layers`."
        )
    return found


def _folder(name: str) -> Path:
    return Path(name.removeprefix(parts.TIMM)).expanduser()


def _file(name: str, file: str) -> Path:
    """The file in the backbone's folder, or else in Hugging Face's cache, after a download."""
    folder = _folder(name)
    if folder.is_dir():
        if not (folder / file).is_file():
            raise UserError(
                f"model.backbone={name}: the folder has no {file}. It needs {_CONFIG} and "
                f"{_WEIGHTS}."
            )
        return folder / file
    import huggingface_hub  # noqa: PLC0415  Only a new run with a pretrained backbone needs it.

    repository = f"timm/{name.removeprefix(parts.TIMM)}"
    if file == _WEIGHTS:
        console.say(f"Getting the weights of {repository} from Hugging Face, or from its cache.")
    try:
        return Path(huggingface_hub.hf_hub_download(repository, file))
    except Exception as error:  # The client raises the errors of several libraries.
        raise UserError(
            f"model.backbone={name}: cannot get {file} from https://huggingface.co/{repository} "
            f"({phrases.first_line(error)}). Check the name. Without a network, put {_CONFIG} and "
            f"{_WEIGHTS} in a folder, and give model.backbone=timm:FOLDER."
        ) from error
