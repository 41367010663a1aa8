"""SVHN's cropped digits: two MATLAB files."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sr_jax.data.builtin.base import DIGITS, BuiltIn, Columns, checked
from sr_jax.data.download import Download
from sr_jax.data.files import parsing, read_bytes
from sr_jax.data.types import DataInfo

_HOME = "http://ufldl.stanford.edu/housenumbers/"


def parse(files: Sequence[Path]) -> dict[str, Columns]:
    """Reads train_32x32.mat and test_32x32.mat, where the digit 0 has the label 10."""
    import scipy.io  # noqa: PLC0415  Only SVHN needs it.

    splits = {}
    for split, file in zip(("train", "test"), files, strict=True):
        with parsing(file):
            content = scipy.io.loadmat(io.BytesIO(read_bytes(file)), variable_names=("X", "y"))
            labels = content["y"].ravel()
            labels = np.where(labels == 10, 0, labels)
            pixels = content["X"]
            pixels = pixels.reshape(*pixels.shape[:3], -1)  # [H, W, C, N]
            splits[split] = checked(np.moveaxis(pixels, -1, 0), labels, (32, 32, 3), 10)
    return splits


SET = BuiltIn(
    credit='SVHN\'s cropped digits (Netzer et al., 2011), without the "extra" split.',
    info=DataInfo(
        (32, 32, 3),
        DIGITS,
        mean=(109.9 / 255, 109.7 / 255, 113.8 / 255),
        std=(50.1 / 255, 50.6 / 255, 50.8 / 255),
        examples={"train": 73_257, "test": 26_032},
    ),
    parse=parse,
    downloads=(
        Download(
            f"{_HOME}train_32x32.mat",
            182_040_794,
            "435e94d69a87fde4fd4d7f3dd208dfc32cb6ae8af2240d066de1df7508d083b8",
        ),
        Download(
            f"{_HOME}test_32x32.mat",
            64_275_384,
            "cdce80dfb2a2c4c6160906d0bd7c68ec5a99d7ca4831afa54f09182025b6a75b",
        ),
    ),
    augmentation={"pad": 4},
    stock_name="svhn_cropped",
)
