"""Every config field: its default, the values it takes, and whether it affects results."""

import dataclasses
import json
import math
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from ml_collections import ConfigDict

from sr_jax.config.parts import BUILT_IN, TIMM, stored_name
from sr_jax.errors import UserError

DATA_SETS = ("digits", "cifar10", "svhn", "smallnorb", "mnist", "custom")
BACKBONES = tuple(BUILT_IN["model.backbone"])
POOLING_HEADS = ("avgpool", "maxpool")
CNN_HEADS = (*POOLING_HEADS, "conv")
HEADS = (*BUILT_IN["model.head"], *CNN_HEADS)
PRECISIONS = ("default", "high", "highest", "bfloat16", "tensorfloat32", "float32")


@dataclasses.dataclass(frozen=True)
class FieldType:
    """The values that a field takes.

    `wanted` describes them. `read` converts one, or raises if it is bad.
    """

    wanted: str
    read: Callable[[Any], Any]


@dataclasses.dataclass(frozen=True)
class Field:
    """One field.

    A default of None means "off" or "chosen from other fields". A `neutral` field changes no
    result.
    """

    default: Any
    kind: FieldType
    neutral: bool = False

    def read(self, name: str, value: Any) -> Any:
        """`value` in its proper type, or a `UserError` that says what the field takes."""
        if self.default is None and (
            value is None or (isinstance(value, str) and value.lower() in _UNSET)
        ):
            return None
        try:
            return self.kind.read(
                stored_name(name, value) if name in BUILT_IN and callable(value) else value
            )
        except UserError:
            raise
        except (ValueError, TypeError, KeyError, OverflowError, ZeroDivisionError):
            raise UserError(f"{name} must be {self.kind.wanted}, not {value!r}.") from None


_UNSET = ("", "none", "auto")
_TRUTH = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


def _require(value: Any, holds: bool) -> Any:
    if not holds:
        raise ValueError(value)
    return value


def read_number(value: Any) -> float:
    """A finite float from a number, or from text such as `0.1` or `8/255`."""
    top, slash, bottom = str(value).partition("/")
    number = float(top) / (float(bottom) if slash else 1)
    return float(_require(number, math.isfinite(number)))


def _whole(least: int, most: int = 2**31 - 1) -> FieldType:
    wanted = f"a whole number from {least:,}" + (
        f" to {most:,}" if most < 2**31 - 1 else " up (below 2^31)"
    )
    return FieldType(wanted, lambda v: _require(int(str(v)), least <= int(str(v)) <= most))


def _number(wanted: str, holds: Callable[[float], bool]) -> FieldType:
    return FieldType(wanted, lambda v: _require(read_number(v), holds(read_number(v))))


def _one_of(*names: str, pattern: str = "(?!)", also: str = "") -> FieldType:
    wanted = "one of " + ", ".join(names) + (f", or {also}" if also else "")
    return FieldType(wanted, lambda v: _require(v, v in names or bool(re.fullmatch(pattern, v))))


def _several(wanted: str, each: FieldType) -> FieldType:
    def read(value: Any) -> tuple[Any, ...]:
        items = re.findall(r"[^\s,x()\[\]]+", value) if isinstance(value, str) else value
        return tuple(
            each.read(item) for item in (items if isinstance(items, list | tuple) else [items])
        )

    return FieldType(wanted, read)


def _size(value: Any) -> tuple[int, ...]:
    sides = _several("", _whole(1, 1024)).read(value)
    return tuple(_require(sides * 2 if len(sides) == 1 else sides, len(sides) in (1, 2)))


def _per_channel(wanted: str, each: FieldType) -> FieldType:
    numbers = _several("", each)
    return FieldType(
        f"{wanted}, or one for each channel",
        lambda v: _require(numbers.read(v), bool(numbers.read(v))),
    )


def _class_weights(value: Any) -> str | tuple[float, ...]:
    if isinstance(value, str) and value == "balanced":
        return value
    weights = _several("", _NOT_NEGATIVE).read(value)
    return tuple(_require(weights, any(weights)))


def _part(*names: str, own: str) -> FieldType:
    return _one_of(*names, pattern=_OWN_PART, also=f"package.module:{own}")


def _keywords(value: Any) -> dict[str, Any]:
    """A copy of a mapping from names to JSON values, or of such a mapping as JSON."""
    value = json.loads(value) if isinstance(value, str) else value
    values = ConfigDict(_require(value, isinstance(value, Mapping | ConfigDict))).to_dict()
    return dict(
        json.loads(
            json.dumps(
                _require(values, all(map(str.isidentifier, values))),
                allow_nan=False,
                sort_keys=True,
            )
        )
    )


def _words(value: Any) -> tuple[str, ...]:
    items = value.split(",") if isinstance(value, str) else value
    return tuple(word for item in items if (word := str.strip(item)))


_OWN_PART = r"\w[\w.]*:\w+"
_KEYWORDS = FieldType(
    "keyword arguments whose values are JSON, such as numbers and text", _keywords
)
_NOT_NEGATIVE = _number("a number from 0 up", lambda x: x >= 0)
_FLAG = FieldType("true or false", lambda v: _TRUTH[str(v).lower()])
_TEXT = FieldType("a path or an address", os.fspath)
_NAME = FieldType("the header of a column", str.strip)
_SHARE = _number("a number from 0 to below 1", lambda x: 0 <= x < 1)
_INNER_SHARE = _number("a number between 0 and 1", lambda x: 0 < x < 1)
_POSITIVE = _number("a number above 0", lambda x: x > 0)
_DROPS = _several(
    "fractions of the run above 0 and up to 1, such as 0.5,0.75", _number("", lambda x: 0 < x <= 1)
)

_LAYER_KEYS = {
    "capsules": _whole(1, 4096),
    "pose_size": _whole(1, 1024),
    "kernel": _whole(1, 64),
    "stride": _whole(1, 64),
    "padding": _whole(0, 64),
    "routing": _part(*BUILT_IN["model.head"], own="Class"),
    "iterations": _whole(1, 100),
    "norm": _one_of("batch", "capsule", "layer", "none"),
    **dict.fromkeys(("bias", "depthwise", "shared"), _FLAG),
}
_WINDOW_KEYS = ("capsules", "pose_size", "kernel", "stride", "padding", "norm")
_KEYS_OF = {
    "PrimaryCaps": (*_WINDOW_KEYS, "bias", "depthwise"),
    "a ConvCaps layer": (*_WINDOW_KEYS, "routing", "iterations"),
    "the class layer": ("capsules", "pose_size", "routing", "iterations", "shared"),
}


def _layers(value: Any) -> tuple[dict[str, Any], ...]:
    """`model.layers`, from a list of mappings or from its JSON."""
    given = json.loads(value) if isinstance(value, str) else value
    is_list = isinstance(given, list | tuple) and all(
        isinstance(layer, Mapping | ConfigDict) for layer in given
    )
    layers: list[dict[str, Any]] = []
    for index, layer in enumerate(
        _require(given, is_list and len(given) != 1 and len(given) <= 65)
    ):
        kind = (
            "PrimaryCaps"
            if index == 0
            else "a ConvCaps layer"
            if index < len(given) - 1
            else "the class layer"
        )
        layers.append({})
        for key, item in sorted(layer.items()):
            if key not in _KEYS_OF[kind]:
                raise UserError(
                    f"model.layers[{index}] is {kind}, which has no {key}. It has: "
                    f"{', '.join(_KEYS_OF[kind])}."
                )
            named = stored_name("model.head", item) if key == "routing" and callable(item) else item
            layers[-1][key] = Field("", _LAYER_KEYS[key]).read(
                f"model.layers[{index}].{key}", named
            )
    return tuple(layers)


FIELDS: dict[str, Field] = {
    "seed": Field(0, _whole(0)),
    "data.name": Field("digits", _one_of(*DATA_SETS, pattern=r"tfds:\S+", also="tfds:NAME")),
    "data.path": Field(None, _TEXT, neutral=True),
    "data.cache": Field(None, _TEXT, neutral=True),
    "data.mirror": Field(None, _TEXT, neutral=True),
    "data.placement": Field(None, _one_of("device", "host"), neutral=True),
    "data.limit": Field(None, _whole(2)),
    "data.sample": Field(None, _whole(2)),
    "data.labels": Field(None, _TEXT, neutral=True),
    "data.file_column": Field(None, _NAME),
    "data.label_column": Field(None, _NAME),
    "data.groups": Field(
        None, FieldType("a column of the label table, or a regular expression", _NAME.read)
    ),
    "data.exclude": Field(
        (), FieldType("patterns such as masks or *_old.png, split by commas", _words)
    ),
    "data.validation_fraction": Field(0.1, _SHARE),
    "data.test_fraction": Field(0.2, _INNER_SHARE),
    "data.folds": Field(None, _whole(2)),
    "data.fold": Field(None, _whole(0)),
    "data.viewpoints": Field("all", _one_of("all", "azimuth", "elevation")),
    "data.stereo": Field(False, _FLAG),
    "data.image_size": Field(
        None, FieldType("a side, or height,width, each from 1 to 1,024", _size)
    ),
    "data.canvas": Field(None, _whole(1, 1024)),
    "data.layout": Field(None, _one_of("channels_last", "channels_first")),
    "data.pixel_max": Field(None, _POSITIVE),
    "data.mean": Field(
        None, _per_channel("a number from 0 to 1", _number("", lambda x: 0 <= x <= 1))
    ),
    "data.std": Field(
        None, _per_channel("a number above 0 and up to 1", _number("", lambda x: 0 < x <= 1))
    ),
    "data.pad": Field(None, _whole(0, 256)),
    "data.reflect": Field(None, _FLAG),
    "data.flip": Field(None, _FLAG),
    "data.alternate_flips": Field(None, _FLAG),
    "data.brightness": Field(None, _SHARE),
    "data.contrast": Field(None, _SHARE),
    "data.rotate": Field(0.0, _number("degrees from 0 to 180", lambda x: 0 <= x <= 180)),
    "data.scale": Field(0.0, _SHARE),
    "data.shear": Field(0.0, _number("degrees from 0 to below 90", lambda x: 0 <= x < 90)),
    "model.backbone": Field(
        "resnet20",
        _one_of(
            *BACKBONES,
            pattern=f"{TIMM}.+|{_OWN_PART}",
            also="timm:NAME, timm:FOLDER, or package.module:Class",
        ),
    ),
    "model.backbone_args": Field({}, _KEYWORDS),
    "model.channels": Field(16, _whole(1, 4096)),
    "model.head": Field("self", _part(*HEADS, own="Class")),
    "model.head_args": Field({}, _KEYWORDS),
    "model.layers": Field(
        (), FieldType("a list with a mapping for each capsule layer, at least two", _layers)
    ),
    # A run stores a depth of 0 for the user's own head, so that a report can tell it from a routing
    # without its code.
    "model.depth": Field(1, FieldType(_whole(1, 64).wanted, _whole(0, 64).read)),
    "model.capsules": Field(32, _LAYER_KEYS["capsules"]),
    "model.pose_size": Field(16, _LAYER_KEYS["pose_size"]),
    "model.iterations": Field(3, _LAYER_KEYS["iterations"]),
    "model.first_stride": Field(2, _whole(1, 2)),
    "model.init_scheme": Field(None, _one_of("he", "convnet", "quick")),
    "model.logit_scale": Field(None, _POSITIVE),
    "model.implementation": Field("auto", _one_of("auto", "fast", "plain", "pallas"), neutral=True),
    "model.dtype": Field("float32", _one_of("float32", "bfloat16")),
    "model.precision": Field("default", _one_of(*PRECISIONS)),
    "train.recipe": Field("quick", _one_of("paper", "quick", "modern")),
    "train.epochs": Field(30, _whole(1, 999_999)),
    "train.batch_size": Field(64, _whole(1)),
    "train.optimizer": Field(
        None,
        _one_of(
            *BUILT_IN["train.optimizer"],
            pattern=rf"(contrib\.)?[a-z]\w*|{_OWN_PART}",
            also="a name in Optax, or package.module:function",
        ),
    ),
    "train.optimizer_args": Field({}, _KEYWORDS),
    "train.schedule": Field(None, _part(*BUILT_IN["train.schedule"], own="function")),
    "train.learning_rate": Field(None, _POSITIVE),
    "train.class_rate": Field(None, _POSITIVE),
    "train.lr_drops": Field((0.5, 0.75), _DROPS),
    "train.momentum": Field(0.9, _SHARE),
    "train.weight_decay": Field(1e-4, _NOT_NEGATIVE),
    "train.loss": Field(None, _part(*BUILT_IN["train.loss"], own="function")),
    "train.label_smoothing": Field(None, _SHARE),
    "train.class_weights": Field(
        None,
        FieldType("balanced, or a number from 0 up for each class, such as 1,5", _class_weights),
    ),
    "train.reconstruction": Field(0.0, _NOT_NEGATIVE),
    "train.init_from": Field(None, _TEXT),
    "train.freeze": Field(
        (), FieldType("parts such as backbone or head/primary, split by commas", _words)
    ),
    "train.deterministic": Field(False, _FLAG, neutral=True),
    "train.keep_every": Field(None, _whole(1), neutral=True),
    "train.select_on": Field("validation", _one_of("validation", "test_novel")),
    "train.select_by": Field(None, _one_of("accuracy", "balanced_accuracy")),
    "adversary.eps": Field(None, _POSITIVE),
    "adversary.norm": Field("linf", _one_of("linf", "l2")),
    "adversary.steps": Field(10, _whole(1, 1000)),
    "adversary.step_size": Field(None, _POSITIVE),
    "log.tensorboard": Field(True, _FLAG, neutral=True),
    "log.progress": Field(True, _FLAG, neutral=True),
    "log.profile": Field(False, _FLAG, neutral=True),
}

KEYWORD_FIELDS = tuple(name for name, field in FIELDS.items() if field.kind is _KEYWORDS)
