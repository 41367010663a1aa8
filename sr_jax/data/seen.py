"""The record of the images that a run's weights have trained on.

It holds a hash of each image, and nothing else.
"""

import io
from pathlib import Path
from typing import NamedTuple

import numpy as np
from etils import epath

from sr_jax.data.disk_images import blocks, remembered
from sr_jax.data.types import Table, image_key
from sr_jax.errors import UserError
from sr_jax.runtime import storage
from sr_jax.runtime.wording import PRETRAINED_MODELS

FILE = "seen.npz"
_NO_KEYS = np.zeros(0, np.uint64)


class Seen(NamedTuple):
    """The keys of images, uint64 [N], sorted.

    Attributes:
      own: of the run's training split, apart from those that are inherited.
      inherited: of the images that the weights had seen before the run began, through
        `train.init_from`.
      is_complete: false if the training images of one of those earlier runs are unknown.
    """

    own: np.ndarray = _NO_KEYS
    inherited: np.ndarray = _NO_KEYS
    is_complete: bool = True

    def handed_on(self) -> "Seen":
        """The record that a run inherits if it starts from these weights."""
        return Seen(_NO_KEYS, np.union1d(self.own, self.inherited), self.is_complete)


def keys_of(table: Table) -> np.ndarray:
    """[N, 2]: the key of each image as the run stores it, and its key before it was resized."""
    each = (image_key(image) for block in blocks(table.images) for image in block)
    keys = remembered(table.images, "keys", lambda: np.fromiter(each, np.uint64))
    return np.stack([keys, keys if table.keys is None else table.keys], axis=1)


def is_among(keys: np.ndarray, known: np.ndarray) -> np.ndarray:
    """[N]: whether either of an image's `keys` [N, 2] is `known`."""
    return np.isin(keys, known).any(axis=1)


def folder_of(run: str) -> epath.Path:
    """The folder of a run or of a pretrained model.

    A run of the user's own with a model's name comes first.
    """
    if run in PRETRAINED_MODELS and not storage.exists(storage.locate(run) / "config.json"):
        return storage.locate(Path(__file__).parents[1] / "runs" / "pretrained" / run)
    return storage.locate(run)


def write(folder: epath.Path, seen: Seen) -> None:
    """Stores the record in a run's folder."""
    buffer = io.BytesIO()
    np.savez(buffer, own=seen.own, inherited=seen.inherited, is_complete=seen.is_complete)
    storage.write(folder / FILE, buffer.getvalue())


def read(folder: epath.Path) -> Seen | None:
    """The record in a run's folder. None if the run is from a release that kept no record."""
    if not storage.exists(folder / FILE):
        return None
    arrays = storage.read_arrays(folder / FILE)
    try:
        return Seen(arrays["own"], arrays["inherited"], bool(arrays["is_complete"]))
    except (KeyError, ValueError) as error:
        raise UserError(f"{folder / FILE} is damaged: {error}.") from error
