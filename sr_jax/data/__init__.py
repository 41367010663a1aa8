"""Data sets, as uint8 images and their labels.

`builtin/` has a module for each built-in set, `custom/` reads the user's own images, and `tfds/` is
all that touches TensorFlow Datasets. Each gives a `Source`, from which `splits` makes a run's
splits. `cache` decodes large sets once, and `disk_images` reads them from there. `augment` works on
the device.
"""

from sr_jax.data.affine import affine_matrix, warp
from sr_jax.data.augment import Augmentation
from sr_jax.data.custom.pictures import read_pictures
from sr_jax.data.custom.reading import load_test_set
from sr_jax.data.data_checks import summary
from sr_jax.data.loading import load, open_source
from sr_jax.data.types import DataInfo, Dataset, Examples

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
