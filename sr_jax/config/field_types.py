"""The kinds of value that a config field takes.

Each reads a Python value, or a command line's text.
"""

import dataclasses
import json
import math
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from ml_collections import ConfigDict

from sr_jax import parts
from sr_jax.errors import UserError

OWN_PART = r"\w[\w.]*:\w+"
"""The pattern of `package.module:attribute`."""
_LARGEST_INTEGER = 2**31 - 1
_TRUTH = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


@dataclasses.dataclass(frozen=True)
class FieldType:
    """The values that a field takes.

    Attributes:
      wanted: describes them, for a message.
      convert: gives a value its proper type, or raises one of Python's own errors if it is bad.
      takes_objects: whether a class or a function may stand in for its import path.
    """

    wanted: str
    convert: Callable[[Any], Any]
    takes_objects: bool = False

    def read(self, name: str, value: Any) -> Any:
        """`value` in its proper type, or a `UserError` that says what the field `name` takes."""
        if self.takes_objects and callable(value):
            value = parts.import_path(value, name)
        try:
            return self.convert(value)
        except UserError:
            raise
        except (ValueError, TypeError, KeyError, OverflowError, ZeroDivisionError):
            raise UserError(f"{name} must be {self.wanted}, not {value!r}.") from None


def require(holds: object) -> None:
    """Rejects the value that is being converted, unless the condition `holds`."""
    if not holds:
        raise ValueError


def read_number(value: Any) -> float:
    """A finite float from a number, or from text such as `0.1` or `8/255`."""
    top, slash, bottom = str(value).partition("/")
    result = float(top) / float(bottom) if slash else float(top)
    require(math.isfinite(result))
    return result


def whole(least: int, most: int = _LARGEST_INTEGER) -> FieldType:
    """Whole numbers from `least` to `most`."""

    def convert(value: Any) -> int:
        result = int(str(value))  # By way of text, so that 1.5 and True are refused.
        require(least <= result <= most)
        return result

    end = f"to {most:,}" if most < _LARGEST_INTEGER else "up (below 2^31)"
    return FieldType(f"a whole number from {least:,} {end}", convert)


def number(wanted: str, holds: Callable[[float], bool]) -> FieldType:
    """Finite numbers for which a condition `holds`."""

    def convert(value: Any) -> float:
        result = read_number(value)
        require(holds(result))
        return result

    return FieldType(wanted, convert)


def one_of(*names: str, pattern: str | None = None, also: str = "") -> FieldType:
    """One of `names`, or text that matches `pattern`, which `also` describes."""

    def convert(value: Any) -> Any:
        require(value in names or (pattern and re.fullmatch(pattern, value)))
        return value

    wanted = "one of " + ", ".join(names)
    return FieldType(f"{wanted}, or {also}" if also else wanted, convert)


def part(*names: str, also: str, pattern: str = OWN_PART) -> FieldType:
    """The name of a built-in part, or the user's own part, as an object or as its import path."""
    return dataclasses.replace(one_of(*names, pattern=pattern, also=also), takes_objects=True)


def several(wanted: str, each: FieldType, least: int = 0) -> FieldType:
    """A tuple of at `least` so many values.

    They may be given as one value, as a list, or as text such as `1,2` or `32x32`.
    """

    def convert(value: Any) -> tuple[Any, ...]:
        items = re.findall(r"[^\s,x()\[\]]+", value) if isinstance(value, str) else value
        if not isinstance(items, list | tuple):
            items = [items]
        require(len(items) >= least)
        return tuple(each.convert(item) for item in items)

    return FieldType(wanted, convert)


def per_channel(each: FieldType) -> FieldType:
    """One number for all the channels of an image, or one for each."""
    return several(f"{each.wanted}, or one for each channel", each, least=1)


def words(wanted: str) -> FieldType:
    """A tuple of words, from a list or from text with commas."""

    def convert(value: Any) -> tuple[str, ...]:
        items = value.split(",") if isinstance(value, str) else value
        stripped = [str.strip(item) for item in items]
        return tuple(word for word in stripped if word)

    return FieldType(f"{wanted}, split by commas", convert)


def _image_size(value: Any) -> tuple[int, ...]:
    sides = several("", whole(1, 1024)).convert(value)
    require(len(sides) in (1, 2))
    return tuple(sides * 2 if len(sides) == 1 else sides)


def _class_weights(value: Any) -> str | tuple[float, ...]:
    """`balanced`, a number for each class, or text such as `common:1,rare:5` in sorted order."""
    if isinstance(value, Mapping):
        value = ",".join(f"{name}:{weight}" for name, weight in value.items())
    if isinstance(value, str) and ":" in value:
        weights = sorted(weights_by_name(value).items())
        return ",".join(f"{name}:{weight:.12g}" for name, weight in weights)
    if isinstance(value, str) and value == "balanced":
        return value
    numbers = several("", NOT_NEGATIVE).convert(value)
    require(any(numbers))
    return tuple(numbers)


def weights_by_name(text: str) -> dict[str, float]:
    """Reads `rare:5,common:1`.

    A name may have commas and colons, unless it looks like a weight there.
    """
    entry = r"\s*(.+?)\s*:\s*([\d.][\d./eE+-]*)\s*(?:,|$)"
    require(re.fullmatch(f"(?:{entry})+", text))
    entries = re.findall(entry, text)
    weights = {name: NOT_NEGATIVE.convert(weight) for name, weight in entries}
    require(len(weights) == len(entries))
    return weights


def _keywords(value: Any) -> dict[str, Any]:
    """A copy of a mapping from names to JSON values, or of such a mapping as JSON."""
    if isinstance(value, str):
        value = json.loads(value)
    require(isinstance(value, Mapping | ConfigDict))
    keywords = ConfigDict(value).to_dict()
    require(all(str.isidentifier(name) for name in keywords))
    # By way of JSON, so that the values are exactly those that a stored run reads back.
    return dict(json.loads(json.dumps(keywords, allow_nan=False, sort_keys=True)))


FLAG = FieldType("true or false", lambda value: _TRUTH[str(value).lower()])
PATH = FieldType("a path or an address", os.fspath)
COLUMN = FieldType("the header of a column", str.strip)
POSITIVE = number("a number above 0", lambda x: x > 0)
NOT_NEGATIVE = number("a number from 0 up", lambda x: x >= 0)
SHARE = number("a number from 0 to below 1", lambda x: 0 <= x < 1)
IMAGE_SIZE = FieldType("a side, or height,width, each from 1 to 1,024", _image_size)
CLASS_WEIGHTS = FieldType(
    "balanced, weights by name such as rare:5,common:1, or a number from 0 up for each class",
    _class_weights,
)
KEYWORDS = FieldType("keyword arguments whose values are JSON, such as numbers and text", _keywords)
