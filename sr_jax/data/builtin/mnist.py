"""MNIST: four IDX files."""

from collections.abc import Sequence
from pathlib import Path

from sr_jax.data import idx
from sr_jax.data.builtin.base import DIGITS, BuiltIn, Columns, checked
from sr_jax.data.download import Download
from sr_jax.data.files import parsing
from sr_jax.data.types import DataInfo

_HOME = "https://storage.googleapis.com/cvdf-datasets/mnist/"
_FILES = {  # The size and SHA-256 of each download, and the MD5 of what it unpacks to.
    "train-images-idx3-ubyte": (
        9_912_422,
        "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        "6bbc9ace898e44ae57da46a324031adb",
    ),
    "train-labels-idx1-ubyte": (
        28_881,
        "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        "a25bea736e30d166cdddb491f175f624",
    ),
    "t10k-images-idx3-ubyte": (
        1_648_877,
        "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        "2646ac647ad5339dbf082846283269ea",
    ),
    "t10k-labels-idx1-ubyte": (
        4_542,
        "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        "27ae3e4e09519cfbb04c329615203637",
    ),
}
_MD5 = {name: md5 for name, (_, _, md5) in _FILES.items()}
# Windows unpacks the files under these names, and Kaggle has them so.
_DOTTED_MD5 = {name.replace("-idx", ".idx"): md5 for name, md5 in _MD5.items()}


def parse(files: Sequence[Path]) -> dict[str, Columns]:
    """Reads the images and labels of the training set, then of the test set."""
    splits = {}
    for split, (pixels, labels) in (("train", files[:2]), ("test", files[2:])):
        with parsing(f"{pixels}, with its labels,"):
            shape = idx.header(pixels).shape
            labels_shape = idx.header(labels).shape
            if shape != (*labels_shape, 28, 28):
                raise ValueError(
                    f"it has images {shape} for labels {labels_shape}, and MNIST's are 28×28"
                )
            splits[split] = checked(idx.read(pixels)[..., None], idx.read(labels), (28, 28, 1), 10)
    return splits


SET = BuiltIn(
    credit="MNIST (LeCun, Cortes and Burges).",
    info=DataInfo(
        (28, 28, 1),
        DIGITS,
        mean=(0.1307,),
        std=(0.3081,),
        examples={"train": 60_000, "test": 10_000},
    ),
    parse=parse,
    downloads=tuple(
        Download(f"{_HOME}{name}.gz", size, sha256) for name, (size, sha256, _) in _FILES.items()
    ),
    forms=(tuple(_MD5), tuple(_DOTTED_MD5)),
    md5=_MD5 | _DOTTED_MD5,
    stock_name="mnist",
)
