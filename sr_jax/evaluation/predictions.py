"""Writes each image's probabilities as a CSV file that is safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from etils import epath

from sr_jax.errors import UserError
from sr_jax.runtime import console, storage

_BYTE_ORDER_MARK = "\ufeff"
# In many countries a spreadsheet starts a new cell at a semicolon.
_BEFORE_FORMULA = re.compile(r"""(^|[;\t\n])(?=[\s"]*[=+\-@])""")
_OUR_HEADER = re.compile(rb'(\xef\xbb\xbf)?(split,)?(file|index),label,prediction,"?probability_|$')


class Predictions(NamedTuple):
    """For N images: their files or indices [N], their labels [N], and their probabilities [N,
    classes].
    """

    names: np.ndarray
    labels: np.ndarray
    probabilities: np.ndarray


def spreadsheet_text(text: str) -> str:
    """`text` for a CSV file: control characters are written out, and an apostrophe precedes what
    may be a formula.
    """
    return _BEFORE_FORMULA.sub(r"\1'", console.printable(text))


def checked_file(path: storage.PathLike) -> epath.Path:
    """Where the predictions go.

    They replace only earlier predictions, and so never a table of labels.
    """
    file = storage.locate(path)
    if file.suffix.lower() != ".csv":
        raise UserError(
            f"The predictions are written as CSV, so the file's name must end in .csv, not {path}."
        )
    if storage.exists(file) and not _OUR_HEADER.match(storage.read(file)):
        raise UserError(f"{path} exists, and it is not a file of predictions. Choose another name.")
    return file


def write_csv(file: epath.Path, splits: Mapping[str, Predictions], classes: Sequence[str]) -> None:
    """One row for each image, with probabilities that are not rounded.

    Several splits add a column, `split`.
    """
    out, shown = io.StringIO(), [spreadsheet_text(name) for name in classes]
    writer, several = csv.writer(out, lineterminator="\n"), len(splits) > 1
    kind = "index" if all(split.names.dtype.kind in "iu" for split in splits.values()) else "file"
    scores = [spreadsheet_text(f"probability_{name}") for name in classes]
    writer.writerow([*["split"] * several, kind, "label", "prediction", *scores])
    for split, (names, labels, probabilities) in splits.items():
        for index in np.argsort(names, kind="stable"):
            row = probabilities[index]
            cells = [
                spreadsheet_text(str(names[index])),
                shown[labels[index]],
                shown[row.argmax()],
                *row.tolist(),
            ]
            writer.writerow([*[split] * several, *cells])
    text = out.getvalue()
    # Without it, Excel does not read UTF-8.
    storage.write(file, text if text.isascii() else _BYTE_ORDER_MARK + text)
