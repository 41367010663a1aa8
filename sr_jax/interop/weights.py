"""Converts the names and layouts of the weights in the authors' code to ours."""

import re
from collections.abc import Mapping

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from sr_jax.errors import UserError
from sr_jax.layers import POSE_SIZE
from sr_jax.models import Classifier
from sr_jax.models.classifier import class_layer_children, variable_shapes
from sr_jax.types import PyTree

State = Mapping[str, np.ndarray]

_BN_NAMES = {"scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}
_CONV_NAMES = {
    "backbone/stem": ("conv1", "bn1"),
    "head/primary/pose": ("conv_pose", "bn_pose"),
    "head/primary/activation": ("conv_a", "bn_a"),
    "head/conv": ("conv_", "bn_"),
}
_HEAD_OF_ARRAY = {
    "fc.W2": "self",
    "fc.beta_u": "em",
    "fc.W": "dynamic",
    "conv_.weight": "conv",
    "fc.weight": "avgpool",
}
"""The first of these arrays that a checkpoint has shows its head."""


def to_variables(state: State, network: Classifier, image_shape: tuple[int, ...]) -> PyTree:
    """Flax variables for `network`, in the state's own float type.

    Raises a `UserError` that says what does not fit.
    """
    variables = {}
    problems = []
    used = set()
    for path, wanted in flatten_dict(variable_shapes(network, image_shape), sep="/").items():
        _collection, _, path_in_collection = path.partition("/")
        name = _their_name(path_in_collection)
        used.add(name)
        shape = _their_shape(name, wanted.shape, str(network.head))
        if name not in state:
            problems.append(f"{name} is missing")
        elif state[name].shape != shape:
            problems.append(
                f"{name} is {list(state[name].shape)}, where the config needs {list(shape)}"
            )
        else:
            variables[path] = _convert(name, state[name], wanted.shape, network)
    for name in state:
        if name not in used and not _may_be_ignored(name, network):
            problems.append(f"{name} has no place in the model")
    if problems:
        raise _misfit(problems, state, network)
    return unflatten_dict(variables, sep="/")


def _may_be_ignored(name: str, network: Classifier) -> bool:
    if re.fullmatch(r".*num_batches_tracked", name):
        return True
    # The authors' code gives DR's ConvCaps a BN that it never applies.
    return network.head == "dynamic" and bool(re.fullmatch(r"norm_layers\..*", name))


def _misfit(problems: list[str], state: State, network: Classifier) -> UserError:
    """The error that lists the first problems, and the flags that may mend them."""
    flags = []
    for field, value in guess_fields(state).items():
        if getattr(network, field) != value:
            flags.append(f"--config.model.{field}={value}")
    if flags:
        advice = f"It looks like another model. Try: {' '.join(flags)}"
    else:
        advice = "Was it trained on another data set?"
    listed = "".join(f"  {problem}\n" for problem in problems[:4])
    return UserError(
        f"The checkpoint does not fit the config, in {len(problems)} array(s):\n{listed}{advice}"
    )


def guess_fields(state: State) -> dict[str, str | int]:
    """The `model` fields that the names and shapes give away."""
    fields: dict[str, str | int] = {}
    blocks = sum(bool(re.fullmatch(r"layer1\.\d+\.conv1\.weight", name)) for name in state)
    if blocks:
        fields["backbone"] = f"resnet{6 * blocks + 2}"
    elif "layers.0.weight" in state:
        fields["backbone"] = "convnet"
    for name, field, unit in (
        ("conv1.weight", "channels", 1),
        ("layers.0.weight", "channels", 1),
        ("conv_pose.weight", "capsules", POSE_SIZE),
        ("conv_.weight", "capsules", POSE_SIZE),
    ):
        if name in state and state[name].ndim:
            fields[field] = len(state[name]) // unit
    heads = [head for name, head in _HEAD_OF_ARRAY.items() if name in state]
    if heads:
        fields["head"] = heads[0]
    if "conv_pose.weight" in state:
        conv_caps = {name.split(".")[1] for name in state if name.startswith("conv_layers.")}
        fields["depth"] = 1 + len(conv_caps)
    return fields


def first_stride(state: State, network: Classifier, image_shape: tuple[int, ...]) -> int:
    """The stride of the checkpoint's first ConvCaps.

    The authors' `convnet` has stride 1 there. The number of the class layer's children shows which
    stride a checkpoint has.
    """
    weights = state.get("fc.W2", state.get("fc.W"))
    for stride in (network.first_stride, 1, 2):
        children = class_layer_children(network.clone(first_stride=stride), image_shape)
        if weights is not None and weights.shape[:1] == (children,):
            return stride
    return network.first_stride


def _their_name(path: str) -> str:
    """The authors' name for the array at `path`, such as `backbone/stem/kernel`."""
    module, _, leaf = path.rpartition("/")
    if module.startswith("head/classes"):
        return "fc.weight" if leaf == "kernel" else f"fc.{leaf}"
    in_conv_caps = re.fullmatch(r"head/conv_caps(\d+)/(routing|norm)", module)
    if in_conv_caps:
        layer, part = in_conv_caps.groups()
        if part == "routing":
            return f"conv_layers.{layer}.{leaf}"
        return f"norm_layers.{layer}.{_BN_NAMES.get(leaf)}"
    conv, norm = _their_conv_and_norm(module.removesuffix("/norm"))
    return f"{conv}.weight" if leaf == "kernel" else f"{norm}.{_BN_NAMES.get(leaf)}"


def _their_conv_and_norm(module: str) -> tuple[str, str]:
    """The authors' names for one of our convolutions and for its BN."""
    in_resnet = re.fullmatch(r"backbone/stage(\d)_block(\d+)/conv(\d)", module)
    if in_resnet:
        stage, block, number = in_resnet.groups()
        return f"layer{stage}.{block}.conv{number}", f"layer{stage}.{block}.bn{number}"
    in_convnet = re.fullmatch(r"backbone/conv(\d)", module)
    if in_convnet:
        # Their network is one list, with a convolution, a BN and a ReLU for each of ours.
        place = 3 * int(in_convnet[1])
        return f"layers.{place}", f"layers.{place + 1}"
    return _CONV_NAMES.get(module, (module, module))


def _their_shape(name: str, shape: tuple[int, ...], head: str) -> tuple[int, ...]:
    """The shape of the authors' array `name`, if ours has `shape`."""
    leaf = name.rpartition(".")[2]
    if leaf == "weight" and len(shape) == 4:
        height, width, inputs, outputs = shape
        return (outputs, inputs, height, width)
    if leaf == "weight":
        return shape[::-1]
    if leaf == "W1" or (leaf == "W" and head != "em"):
        return (shape[0], shape[1] * shape[2], shape[3])
    if leaf in ("b2", "beta_a"):
        return (1, 1, *shape)
    if leaf == "beta_u":
        return (1, 1, *shape, 1)
    return shape


def _convert(
    name: str, value: np.ndarray, shape: tuple[int, ...], network: Classifier
) -> np.ndarray:
    """The authors' array `name` in our layout, which has `shape`."""
    if name == "fc.weight" and network.head == "conv":
        # Their input is (channel, row, column); ours has channels last.
        channels = network.capsules * POSE_SIZE
        channels_first = value.reshape(len(value), channels, -1)
        value = channels_first.swapaxes(1, 2).reshape(value.shape)
    if name.endswith(".weight"):
        return value.transpose(2, 3, 1, 0) if value.ndim == 4 else value.T
    return value.reshape(shape)
