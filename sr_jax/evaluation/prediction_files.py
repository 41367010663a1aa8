"""Writes each image's probabilities as a CSV file that is safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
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
_PREDICTIONS_HEADER = re.compile(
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
    """`text` as it is safe to put in a CSV file.

    Control characters are written out, and an apostrophe precedes what may be a formula.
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
    if content and not _PREDICTIONS_HEADER.match(content):
        raise UserError(f"{path} exists, and it is not a file of predictions. Choose another name.")
    return file


def write(file: epath.Path, blocks: Sequence[Predictions], classes: Sequence[str]) -> None:
    """One row for each image, with probabilities that are not rounded.

    All blocks must have the same columns.
    """
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(_header(blocks, classes))
    class_names = [spreadsheet_text(name) for name in classes]
    for block in blocks:
        writer.writerows(_rows(block, class_names))

    text = out.getvalue()
    if not text.isascii():
        text = _BYTE_ORDER_MARK + text  # Without it, Excel does not read UTF-8.
    storage.write(file, text)
    console.say(f"Wrote the predictions to {file}")


def _header(blocks: Sequence[Predictions], classes: Sequence[str]) -> list[str]:
    are_indices = all(block.names.dtype.kind in "iu" for block in blocks)
    header = [*blocks[0].context, "index" if are_indices else "file"]
    if blocks[0].labels is not None:
        header.append("label")
    header.append("prediction")
    header += [spreadsheet_text(f"probability_{name}") for name in classes]
    return header


def _rows(block: Predictions, class_names: Sequence[str]) -> Iterator[list[object]]:
    """The cells of each image, in the order of the images' names."""
    context = [_cell(value) for value in block.context.values()]
    probabilities = metrics.probabilities(block.log_probs)
    for row in np.argsort(block.names, kind="stable"):
        cells = [*context, spreadsheet_text(str(block.names[row]))]
        if block.labels is not None:
            cells.append(class_names[block.labels[row]])
        cells.append(class_names[block.log_probs[row].argmax()])
        yield cells + probabilities[row].tolist()


def _cell(value: object) -> object:
    return spreadsheet_text(value) if isinstance(value, str) else value
