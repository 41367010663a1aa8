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


def to_variables(state: State, network: Classifier, image_shape: tuple[int, ...]) -> PyTree:
    """Flax variables for `network`, in the state's own float type, or a `UserError` that says what
    does not fit.
    """
    variables, problems, used = {}, [], set()
    for path, wanted in flatten_dict(variable_shapes(network, image_shape), sep="/").items():
        name = _their_name(path.partition("/")[2])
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
    # The authors' code gives DR's ConvCaps a BN that it never applies.
    unused = r".*num_batches_tracked" + (r"|norm_layers\..*" if network.head == "dynamic" else "")
    problems += [
        f"{name} has no place in the model"
        for name in state
        if name not in used and not re.fullmatch(unused, name)
    ]
    if problems:
        given = {
            field: value
            for field, value in guess_fields(state).items()
            if getattr(network, field) != value
        }
        flags = " ".join(f"--config.model.{field}={value}" for field, value in given.items())
        raise UserError(
            f"The checkpoint does not fit the config, in {len(problems)} array(s):\n  "
            + "\n  ".join(problems[:4])
            + (
                f"\nIt looks like another model. Try: {flags}"
                if flags
                else "\nWas it trained on another data set?"
            )
        )
    return unflatten_dict(variables, sep="/")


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
    marks = {
        "fc.W2": "self",
        "fc.beta_u": "em",
        "fc.W": "dynamic",
        "conv_.weight": "conv",
        "fc.weight": "avgpool",
    }
    heads = [head for name, head in marks.items() if name in state]
    if heads:
        fields["head"] = heads[0]
    if "conv_pose.weight" in state:
        fields["depth"] = 1 + len(
            {name.split(".")[1] for name in state if name.startswith("conv_layers.")}
        )
    return fields


def first_stride(state: State, network: Classifier, image_shape: tuple[int, ...]) -> int:
    """The authors' `convnet` has stride 1 in its first ConvCaps.

    The class layer's children show which it is.
    """
    weights = state.get("fc.W2", state.get("fc.W"))
    for stride in (network.first_stride, 1, 2):
        children = class_layer_children(network.clone(first_stride=stride), image_shape)
        if weights is not None and weights.shape[:1] == (children,):
            return stride
    return network.first_stride


def _their_name(path: str) -> str:
    module, _, leaf = path.rpartition("/")
    if module.startswith("head/classes"):
        return "fc." + {"kernel": "weight"}.get(leaf, leaf)
    in_conv_caps = re.fullmatch(r"head/conv_caps(\d+)/(routing|norm)", module)
    if in_conv_caps:
        layer, part = in_conv_caps.groups()
        return (
            f"conv_layers.{layer}.{leaf}"
            if part == "routing"
            else f"norm_layers.{layer}.{_BN_NAMES.get(leaf)}"
        )

    unit = module.removesuffix("/norm")
    in_resnet = re.fullmatch(r"backbone/stage(\d)_block(\d+)/conv(\d)", unit)
    in_convnet = re.fullmatch(r"backbone/conv(\d)", unit)
    if in_resnet:
        stage, block, number = in_resnet.groups()
        conv, norm = f"layer{stage}.{block}.conv{number}", f"layer{stage}.{block}.bn{number}"
    # Their network is one list, with a convolution, a BN and a ReLU for each of ours.
    elif in_convnet:
        place = 3 * int(in_convnet[1])
        conv, norm = f"layers.{place}", f"layers.{place + 1}"
    else:
        conv, norm = _CONV_NAMES.get(unit, (unit, unit))
    return f"{conv}.weight" if leaf == "kernel" else f"{norm}.{_BN_NAMES.get(leaf)}"


def _their_shape(name: str, shape: tuple[int, ...], head: str) -> tuple[int, ...]:
    leaf = name.rpartition(".")[2]
    if leaf == "weight":
        return (shape[3], shape[2], *shape[:2]) if len(shape) == 4 else shape[::-1]
    if leaf == "W1" or (leaf == "W" and head != "em"):
        return (shape[0], shape[1] * shape[2], shape[3])
    return {"b2": (1, 1, *shape), "beta_a": (1, 1, *shape), "beta_u": (1, 1, *shape, 1)}.get(
        leaf, shape
    )


def _convert(
    name: str, value: np.ndarray, shape: tuple[int, ...], network: Classifier
) -> np.ndarray:
    # Their input is (channel, row, column); ours has channels last.
    if name == "fc.weight" and network.head == "conv":
        value = (
            value.reshape(len(value), network.capsules * POSE_SIZE, -1)
            .swapaxes(1, 2)
            .reshape(value.shape)
        )
    if name.endswith(".weight"):
        return value.transpose(2, 3, 1, 0) if value.ndim == 4 else value.T
    return value.reshape(shape)
