"""Writes each image's probabilities as a CSV file that is safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from etils import epath

from sr_jax.errors import UserError
from sr_jax.evaluation import metrics
from sr_jax.runtime import console, storage
from sr_jax.types import Json

_BYTE_ORDER_MARK = "\ufeff"
# In many countries a spreadsheet starts a new cell at a semicolon.
_BEFORE_FORMULA = re.compile(r"""(^|[;\t\n])(?=[\s"]*[=+\-@])""")
_OUR_HEADER = re.compile(
    rb"(\xef\xbb\xbf)?(model,seed,fold,)?(split,)?(file|index),(label,)?prediction"
    rb'(,probability_[^,"\r\n]*|,"probability_([^"]|"")*")+\n'
)


class Predictions(NamedTuple):
    """A model's outputs for N images.

    Attributes:
      names: [N], their files or indices.
      labels: [N], or None if they have none.
      log_probs: [N, classes].
      context: more columns, which have one value for all these images.
    """

    names: np.ndarray
    labels: np.ndarray | None
    log_probs: np.ndarray
    context: Json


def spreadsheet_text(text: str) -> str:
    """`text` for a CSV file: control characters are written out, and an apostrophe precedes what
    may be a formula.
    """
    return _BEFORE_FORMULA.sub(r"\1'", console.printable(text))


def checked(path: storage.PathLike) -> epath.Path:
    """Where the predictions go.

    They replace only earlier predictions. So they never replace a table of labels, or predictions
    to which a column was added.
    """
    file = storage.locate(path)
    if file.suffix.lower() != ".csv":
        raise UserError(
            f"The predictions are written as CSV, so the file's name must end in .csv, not {path}."
        )
    if storage.is_folder(file):
        raise UserError(f"{path} is a folder. Choose another name for the predictions.")
    content = storage.read(file) if storage.exists(file) else b""
    if content and not _OUR_HEADER.match(content):
        raise UserError(f"{path} exists, and it is not a file of predictions. Choose another name.")
    return file


def write(file: epath.Path, blocks: Sequence[Predictions], classes: Sequence[str]) -> None:
    """One row for each image, with probabilities that are not rounded.

    All blocks must have the same columns.
    """
    shown = [spreadsheet_text(name) for name in classes]
    are_indices = all(block.names.dtype.kind in "iu" for block in blocks)
    header = [*blocks[0].context, "index" if are_indices else "file"]
    if blocks[0].labels is not None:
        header.append("label")
    header += ["prediction", *(spreadsheet_text(f"probability_{name}") for name in classes)]

    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(header)
    for names, labels, log_probs, context in blocks:
        shared = [
            spreadsheet_text(value) if isinstance(value, str) else value
            for value in context.values()
        ]
        shares = metrics.probabilities(log_probs)
        for row in np.argsort(names, kind="stable"):
            label = [] if labels is None else [shown[labels[row]]]
            prediction = shown[log_probs[row].argmax()]
            writer.writerow(
                [
                    *shared,
                    spreadsheet_text(str(names[row])),
                    *label,
                    prediction,
                    *shares[row].tolist(),
                ]
            )

    text = out.getvalue()
    # Without it, Excel does not read UTF-8.
    storage.write(file, text if text.isascii() else _BYTE_ORDER_MARK + text)
    console.say(f"Wrote the predictions to {file}")
