"""Defaults that can be told from the same value when the user has asked for it.

Fine-tuning takes a network's sizes from the run that it starts from, unless others are asked for.
So `model.backbone=resnet20` must differ from saying nothing, although that is the default.
"""

from typing import Any

import yaml


class Unasked:
    """A default that nobody has asked for. In every other way it is a plain value."""


class UnaskedText(str, Unasked):
    """Such a default that is text."""


class UnaskedNumber(int, Unasked):
    """Such a default that is a whole number."""


def plain(value: Any) -> Any:
    """`value` as if it had been asked for."""
    if not isinstance(value, Unasked):
        return value
    return str(value) if isinstance(value, str) else int(str(value))


# A config prints itself as YAML.
yaml.add_multi_representer(Unasked, lambda dumper, value: dumper.represent_data(plain(value)))
