"""Types shared by the whole package."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

Array = jax.Array
PyTree = Any
Json = dict[str, Any]

LogProbFn = Callable[[Array], Array]
"""Images [B, H, W, C] in [0, 1] -> log-probabilities [B, classes]."""


class Capsules(NamedTuple):
    """The one value that moves between capsule layers.

    Attributes:
      pose: [..., capsules, entries]. A class layer's pose may have no entries.
      activation: [..., capsules], in [0, 1].
    """

    pose: Array
    activation: Array
