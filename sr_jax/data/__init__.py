"""Data sets, as uint8 images and their labels.

`builtin/` has a module for each built-in set, `custom/` reads the user's own images, and `tfds/` is
all that touches TensorFlow Datasets. Each gives a `Source`, from which `splits` makes a run's
splits. `image_cache` decodes large sets once, and `disk_images` reads them from there. `augment`
works on the device.
"""

from typing import TYPE_CHECKING, Any

from sr_jax.data.affine import affine_matrix, warp
from sr_jax.data.augment import Augmentation
from sr_jax.data.custom.decoding import read_pictures
from sr_jax.data.custom.own_images import load_test_set
from sr_jax.data.summaries import summary
from sr_jax.data.types import DataInfo, Dataset, Examples

if TYPE_CHECKING:
    from sr_jax.building.dataset import load, open_source

__all__ = [
    "Augmentation",
    "DataInfo",
    "Dataset",
    "Examples",
    "affine_matrix",
    "load",
    "load_test_set",
    "open_source",
    "read_pictures",
    "summary",
    "warp",
]


def __getattr__(name: str) -> Any:
    """Gives `load` and `open_source`, because users look for them here.

    They are defined elsewhere, since they take a config, which this package knows nothing of.
    """
    if name not in ("load", "open_source"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from sr_jax.building import dataset  # noqa: PLC0415

    return getattr(dataset, name)
