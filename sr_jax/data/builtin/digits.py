"""The 8×8 digits that ship with scikit-learn. Every fifth image is in the test set."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sr_jax.data.builtin.base import DIGITS, BuiltIn, Columns
from sr_jax.data.types import DataInfo


def parse(files: Sequence[Path]) -> dict[str, Columns]:
    """Reads the digits from scikit-learn, so `files` is empty."""
    from sklearn.datasets import load_digits  # noqa: PLC0415  It takes a second to import.

    digits = load_digits()
    pixels = np.rint(digits.images[..., None] * (255 / 16)).astype(np.uint8)
    labels = digits.target.astype(np.int32)
    is_test = np.arange(len(labels)) % 5 == 0
    return {
        "train": {"image": pixels[~is_test], "label": labels[~is_test]},
        "test": {"image": pixels[is_test], "label": labels[is_test]},
    }


SET = BuiltIn(
    credit="Handwritten digits (Alpaydin and Kaynak, UCI).",
    info=DataInfo((8, 8, 1), DIGITS, examples={"train": 1_437, "test": 360}),
    parse=parse,
)
