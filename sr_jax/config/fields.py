"""Every config field: its default, the values it takes, and whether it affects results."""

import dataclasses
import math
import os
import re
from collections.abc import Callable
from typing import Any

from sr_jax.errors import UserError

DATA_SETS = ("digits", "cifar10", "svhn", "smallnorb", "custom")
BACKBONES = ("resnet20", "resnet32", "resnet44", "resnet56", "resnet110", "convnet")
POOLING_HEADS = ("avgpool", "maxpool")
CNN_HEADS = (*POOLING_HEADS, "conv")
HEADS = ("self", "dynamic", "em", "uniform", *CNN_HEADS)
PRECISIONS = ("default", "high", "highest", "bfloat16", "tensorfloat32", "float32")


@dataclasses.dataclass(frozen=True)
class Kind:
    """A set of values. `read` takes one as Python or as text, and raises if it is not in the set."""

    wanted: str
    read: Callable[[Any], Any]


@dataclasses.dataclass(frozen=True)
class Field:
    """One field. A default of None means "off" or "worked out". A `neutral` field leaves results alone."""

    default: Any
    kind: Kind
    neutral: bool = False

    def read(self, name: str, value: Any) -> Any:
        """`value` in its proper type, or a `UserError` that says what the field takes."""
        if self.default is None and (value is None or (isinstance(value, str) and value.lower() in _UNSET)):
            return None
        try:
            return self.kind.read(value)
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


def _whole(least: int, most: int = 2**31 - 1) -> Kind:
    wanted = f"a whole number from {least:,}" + (f" to {most:,}" if most < 2**31 - 1 else " up (below 2^31)")
    return Kind(wanted, lambda v: _require(int(str(v)), least <= int(str(v)) <= most))


def _number(wanted: str, holds: Callable[[float], bool]) -> Kind:
    return Kind(wanted, lambda v: _require(read_number(v), holds(read_number(v))))


def _one_of(*names: str, pattern: str = "(?!)", also: str = "") -> Kind:
    wanted = "one of " + ", ".join(names) + (f", or {also}" if also else "")
    return Kind(wanted, lambda v: _require(v, v in names or bool(re.fullmatch(pattern, v))))


def _several(wanted: str, each: Kind) -> Kind:
    def read(value: Any) -> tuple[Any, ...]:
        items = re.findall(r"[^\s,x()\[\]]+", value) if isinstance(value, str) else value
        return tuple(each.read(item) for item in (items if isinstance(items, list | tuple) else [items]))

    return Kind(wanted, read)


def _size(value: Any) -> tuple[int, ...]:
    sides = _several("", _whole(1, 1024)).read(value)
    return tuple(_require(sides * 2 if len(sides) == 1 else sides, len(sides) in (1, 2)))


_FLAG = Kind("true or false", lambda v: _TRUTH[str(v).lower()])
_TEXT = Kind("a path or an address", os.fspath)
_SHARE = _number("a number from 0 to below 1", lambda x: 0 <= x < 1)
_INNER_SHARE = _number("a number between 0 and 1", lambda x: 0 < x < 1)
_POSITIVE = _number("a number above 0", lambda x: x > 0)
_DROPS = _several("fractions of the run above 0 and up to 1, such as 0.5,0.75", _number("", lambda x: 0 < x <= 1))

FIELDS: dict[str, Field] = {
    "seed": Field(0, _whole(0)),
    "data.name": Field("digits", _one_of(*DATA_SETS, pattern=r"tfds:\S+", also="tfds:NAME")),
    "data.path": Field(None, _TEXT, neutral=True),
    "data.cache": Field(None, _TEXT, neutral=True),
    "data.mirror": Field(None, _TEXT, neutral=True),
    "data.placement": Field(None, _one_of("device", "host"), neutral=True),
    "data.limit": Field(None, _whole(2)),
    "data.validation_fraction": Field(0.1, _SHARE),
    "data.test_fraction": Field(0.2, _INNER_SHARE),
    "data.viewpoints": Field("all", _one_of("all", "azimuth", "elevation")),
    "data.image_size": Field(None, Kind("a side, or height,width, each from 1 to 1,024", _size)),
    "data.layout": Field(None, _one_of("channels_last", "channels_first")),
    "data.pixel_max": Field(None, _POSITIVE),
    "data.pad": Field(None, _whole(0, 256)),
    "data.flip": Field(None, _FLAG),
    "data.brightness": Field(None, _SHARE),
    "data.contrast": Field(None, _SHARE),
    "model.backbone": Field("resnet20", _one_of(*BACKBONES)),
    "model.channels": Field(16, _whole(1, 4096)),
    "model.head": Field("self", _one_of(*HEADS, pattern=r"\w[\w.]*:\w+", also="package.module:Class")),
    "model.depth": Field(1, _whole(1, 64)),
    "model.capsules": Field(32, _whole(1, 4096)),
    "model.iterations": Field(3, _whole(1, 100)),
    "model.first_stride": Field(2, _whole(1, 2)),
    "model.init_scheme": Field(None, _one_of("he", "convnet", "quick")),
    "model.implementation": Field("fast", _one_of("fast", "plain", "pallas"), neutral=True),
    "model.dtype": Field("float32", _one_of("float32", "bfloat16")),
    "model.precision": Field("default", _one_of(*PRECISIONS)),
    "train.recipe": Field("quick", _one_of("paper", "quick")),
    "train.epochs": Field(30, _whole(1, 999_999)),
    "train.batch_size": Field(64, _whole(1)),
    "train.optimizer": Field(None, _one_of("sgd", "adamw")),
    "train.learning_rate": Field(None, _POSITIVE),
    "train.class_rate": Field(None, _POSITIVE),
    "train.lr_drops": Field((0.5, 0.75), _DROPS),
    "train.momentum": Field(0.9, _SHARE),
    "train.weight_decay": Field(1e-4, _number("a number from 0 up", lambda x: x >= 0)),
    "train.loss": Field(None, _one_of("cross_entropy", "margin", "spread")),
    "train.select_on": Field("validation", _one_of("validation", "test_novel")),
    "log.tensorboard": Field(True, _FLAG, neutral=True),
    "log.progress": Field(True, _FLAG, neutral=True),
    "log.profile": Field(False, _FLAG, neutral=True),
}
