"""Predictions for image files, and for the held-out images of many runs."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sr_jax.building.dataset import splitter_of
from sr_jax.data.custom.decoding import read_unchecked, unclear_scales
from sr_jax.data.custom.folder_tree import list_images
from sr_jax.errors import UserError
from sr_jax.evaluation import accuracy, prediction_files
from sr_jax.evaluation.chosen_images import Selection
from sr_jax.evaluation.prediction_files import Predictions
from sr_jax.loading import Model, open_run
from sr_jax.runs import Run
from sr_jax.runtime import console, storage
from sr_jax.runtime.batches import in_batches, prefetched
from sr_jax.types import Json

_BYTES_AT_ONCE = 16 << 20
"""About so many bytes of pictures are decoded at a time, however many there are."""


def predict(
    model: Model,
    paths: Sequence[storage.PathLike],
    top: int | None = None,
    predictions: storage.PathLike | None = None,
) -> Json:
    """The likeliest class of each image file, and of each image in each folder.

    Args:
      model: from `sr_jax.load`.
      paths: files and folders.
      top: also give so many of the likeliest classes, or all if there are fewer.
      predictions: a CSV file to write, with each image's prediction and probabilities.

    Returns:
      `predictions`, with each image's `file`, `label` and `probability`, and with `top` a list of
      that name. `refused` has a message for each file that could not be read, or that training
      would refuse.
    """
    if top is not None and top < 1:
        raise UserError(f"top must be 1 or more, not {top}.")
    csv_file = None if predictions is None else prediction_files.checked(predictions)
    files = _image_files(paths)
    log_probs, refused = _outputs(model, files)
    usable = [row for row in range(len(files)) if row not in refused]
    names = np.array([str(files[row]) for row in usable], object)
    log_probs = log_probs[usable]
    if csv_file:
        block = Predictions(names, None, log_probs, context={})
        prediction_files.write(csv_file, [block], model.classes)

    entries = []
    for name, outputs in zip(names, log_probs, strict=True):
        likeliest = _likeliest(outputs, model.classes, top or 1)
        entry = {"file": name, **likeliest[0]}
        if top:
            entry["top"] = likeliest
        entries.append(entry)
    return {"predictions": entries, "refused": [refused[row] for row in sorted(refused)]}


def _likeliest(log_probs: np.ndarray, classes: Sequence[str], count: int) -> list[Json]:
    """The `label` and `probability` of one image's `count` likeliest classes."""
    labels = np.argsort(-log_probs, kind="stable")[:count]
    return [
        {"label": classes[label], "probability": float(np.exp(log_probs[label]))}
        for label in labels
    ]


def _image_files(paths: Sequence[storage.PathLike]) -> list[Path]:
    files = []
    for given in paths:
        path = Path(given).expanduser()
        if not path.exists():
            raise UserError(f"There is no file or folder {path}.")
        images = list_images(path) if path.is_dir() else [path]
        if not images:
            raise UserError(f"There are no images in {path}.")
        files += images
    return files


def _outputs(model: Model, files: list[Path]) -> tuple[np.ndarray, dict[int, str]]:
    """The log-probabilities [N, classes], and a message for each row that means nothing."""
    info = model.data_info
    batch_size = min(model.batch_size, len(files))
    bytes_per_batch = batch_size * math.prod(info.stored_shape)
    at_once = batch_size * max(1, _BYTES_AT_ONCE // bytes_per_batch)

    def decode(start: int) -> tuple[np.ndarray, dict[int, str], dict[int, float]]:
        return read_unchecked(files[start : start + at_once], info)

    starts = range(0, len(files), at_once)
    decoded = prefetched(decode, starts, threads=1)

    log_probs = np.empty((len(files), len(model.classes)), np.float32)
    refused: dict[int, str] = {}
    peaks: dict[int, float] = {}
    with console.progress(len(files), "classifying", "image") as bar:
        for start, (images, broken, new_peaks) in zip(starts, decoded, strict=True):
            log_probs[start : start + at_once] = in_batches(
                Model.__call__, model, [images], batch_size, on_rows=bar.update
            )
            refused |= {start + row: message for row, message in broken.items()}
            peaks |= {start + row: peak for row, peak in new_peaks.items()}
    refused = unclear_scales(peaks, files) | refused
    for row in np.flatnonzero(np.isnan(log_probs).any(axis=1)).tolist():
        if row not in refused:
            raise UserError(f"The model gives NaN for {files[row]}, so its weights are unusable.")
    return log_probs, refused


def of_held_out(
    models: Mapping[str, Sequence[Run]], predictions: storage.PathLike, changes: Mapping[str, Any]
) -> Json:
    """Writes each test image's prediction by each run.

    After cross-validation, those are all images for each seed.

    Args:
      models: the finished runs of each model, by the model's name.
      predictions: the CSV file.
      changes: as for `open_run`.

    Returns:
      The `file`, and the numbers of `runs` and of `rows`.
    """
    file = prediction_files.checked(predictions)
    runs = [(name, run) for name, model_runs in models.items() for run in model_runs]
    classes = {run.data_info().classes for _, run in runs}
    if len(classes) != 1:
        if runs:
            cause = "have different classes, so one file cannot hold them"
        else:
            cause = "have not finished"
        raise UserError(f"These runs {cause}. Give a folder of finished runs on one data set.")
    has_several_splits = any(len(splitter_of(run.config()).test_splits) > 1 for _, run in runs)

    blocks = []
    for name, run in runs:
        opened = open_run(run.path, changes)
        for split in splitter_of(opened.config).test_splits:
            context = {"model": name, "seed": opened.config.seed, "fold": opened.config.data.fold}
            if has_several_splits:
                context["split"] = split
            _, predicted = accuracy.measure(opened, Selection(split))
            blocks.append(predicted._replace(context=context))
    prediction_files.write(file, blocks, classes.pop())
    return {"file": str(file), "runs": len(runs), "rows": sum(len(block.names) for block in blocks)}
