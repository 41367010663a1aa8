"""Images and labels that are stored as arrays, in an .npz or in IDX files.

What is ambiguous is refused.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from sr_jax.data import decoding_jobs, image_cache, near_copies, resizing
from sr_jax.data.custom import groups, labels
from sr_jax.data.custom.found_images import FoundImages
from sr_jax.data.custom.options import Options
from sr_jax.data.custom.survey import Survey
from sr_jax.data.identity import image_key
from sr_jax.errors import UserError

_FACTS = np.dtype([("key", "<u8"), ("signature", "i1", near_copies.SIZE), ("white", "<f8")])
_AXES = {"channels_last": (0, 1, 2, 3), "channels_first": (0, 2, 3, 1)}
"""For each layout, the order of axes that makes the images [N, H, W, C]."""
_MOST_CHANNELS = 4
"""If the layout is not given, the axis with at most this many entries has the channels."""


class Stored(NamedTuple):
    """An array that has not been loaded yet.

    `load` gives all of it, and `blocks` gives some rows at a time.
    """

    name: str
    shape: tuple[int, ...]
    load: Callable[[], np.ndarray]
    blocks: Callable[[], Iterable[np.ndarray]]
    file: Path


class Split(NamedTuple):
    """The arrays of one split."""

    images: Stored
    labels: Stored
    groups: Stored | None = None


def find(splits: dict[str, Split], options: Options, survey: Survey) -> FoundImages:
    """Loads the labels and groups. The splits' images must agree in their shape and their scale."""
    label_values = [label for split in splits.values() for label in _labels(split, survey)]
    classes, numbers = labels.numbered(label_values)
    images = {name: split.images for name, split in splits.items()}
    first = images["train"] if "train" in images else next(iter(images.values()))
    for array in images.values():
        if array.shape[1:] != first.shape[1:]:
            raise UserError(
                f"{array.name} has images of shape {array.shape[1:]}, but those of {first.name} "
                f"are {first.shape[1:]}."
            )
    axes = _axes(first, options, survey)
    height, width, channels = _image_shape(first, axes)
    split_of_row = np.repeat(list(splits), [array.shape[0] for array in images.values()])

    def where(row: int) -> str:
        split = split_of_row[row]
        first_row = int((split_of_row == split).argmax())
        return f"row {row - first_row} of {images[split].name}"

    def decode(wanted: Sequence[str], shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        if channels != shape[2] and {channels, shape[2]} != {1, 3}:
            raise UserError(
                f"{first.name} has {channels} channels, and the model takes {shape[2]}."
            )
        results = []
        white = None
        for split in wanted:
            results.append(_decoded(images[split], axes, shape, white, options))
            white = float(results[-1].facts["white"][0])
        return decoding_jobs.joined(results)

    group_values = []
    for split in splits.values():
        if split.groups:
            group_values += _values(split.groups.load())
    group_names = groups.checked(group_values, where, options)
    origins = {split: array.name for split, array in images.items()}
    size = options.image_size or (height, width)
    shape = (*size, channels)
    return FoundImages(origins, split_of_row, classes, numbers, group_names, lambda: shape, decode)


def _values(array: np.ndarray) -> list[object]:
    if array.dtype.kind == "S":
        array = np.char.decode(array, errors="replace")
    return array.ravel().tolist()


def _labels(split: Split, survey: Survey) -> list[object]:
    """A whole number or a name for each image.

    The labels may have the shape [N], [N, 1] or [1, N], or be one-hot [N, classes].
    """
    name, shape = split.labels.name, split.labels.shape
    count = split.images.shape[0] if split.images.shape else 0
    has_one_for_each = len(shape) <= 2 and (shape[:1] == (count,) or shape == (1, count))
    if not (count and has_one_for_each):
        raise UserError(
            f"{split.images.name} has shape {split.images.shape}, and {name} has shape {shape}. "
            "There must be one label for each image."
        )
    array = split.labels.load()
    if array.size != count:
        if not _is_one_hot(array):
            raise UserError(
                f"{name} has shape {shape}, but its rows are not one-hot. Give each image one "
                "class."
            )
        array = array.argmax(axis=1)
    values = _values(array)
    if "None" in values:
        survey.problem(
            f"{name} has the label 'None', as .astype(str) writes a missing one. Remove or rename "
            "it."
        )
    return labels.checked(values, lambda row: f"row {row} of {name}", survey)


def _is_one_hot(array: np.ndarray) -> bool:
    if array.dtype.kind not in "biuf":
        return False
    return bool(np.isin(array, (0, 1)).all() and (array.sum(axis=1) == 1).all())


def _image_shape(array: Stored, axes: tuple[int, ...]) -> tuple[int, ...]:
    """The (H, W, C) of an array's images, if `axes` is the order that makes it [N, H, W, C]."""
    shape = (*array.shape, 1) if len(array.shape) == 3 else array.shape
    return tuple(shape[axis] for axis in axes[1:])


def _axes(array: Stored, options: Options, survey: Survey) -> tuple[int, ...]:
    """The order of axes that makes the images [N, H, W, C]."""
    name, shape = array.name, array.shape
    if len(shape) not in (3, 4) or 0 in shape:
        raise UserError(
            f"{name} has shape {shape}. Images are [N, H, W], [N, H, W, C] or [N, C, H, W]."
        )
    if len(shape) == 3:
        if options.layout:
            survey.problem(
                f"data.layout={options.layout} would have no effect: {name} has no axis of "
                "channels."
            )
        return _AXES["channels_last"]
    if options.layout:
        return _AXES[options.layout]

    image_shapes = {axes: _image_shape(array, axes) for axes in _AXES.values()}
    shape_of_run = options.run.stored_shape if options.run else None
    fitting = [axes for axes, image_shape in image_shapes.items() if image_shape == shape_of_run]
    if len(fitting) != 1:
        fitting = [axes for axes in image_shapes if image_shapes[axes][2] <= _MOST_CHANNELS]
    if len(fitting) != 1:
        raise UserError(
            f"{name} has shape {shape}, and its channels could be first or last. "
            "Set data.layout to channels_first or channels_last."
        )
    return fitting[0]


def _decoded(
    array: Stored,
    axes: tuple[int, ...],
    shape: tuple[int, ...],
    earlier_white: float | None,
    options: Options,
) -> decoding_jobs.Decoded:
    """An array's images as uint8 `shape`.

    `earlier_white` is the value of white in the splits that were read before.
    """

    def items() -> Iterator[tuple[np.ndarray, float]]:
        # This takes a pass of its own over the array.
        white = _white(array, options, earlier_white)
        for block in array.blocks():
            with_channels = block[..., None] if block.ndim == 3 else block
            for image in with_channels.transpose(axes):
                yield image, white

    def decode(item: tuple[np.ndarray, float]) -> decoding_jobs.Row:
        image, white = item
        if image.dtype != np.uint8 or white != 255:
            image = np.rint(image.astype(np.float32) * (255 / white)).astype(np.uint8)
        facts = image_key(image), near_copies.signatures(image[None])[0], white
        return _resized(image, shape, options.resize), facts

    origins = decoding_jobs.Origins.of_rows([array.file], array.name, np.arange(array.shape[0]))
    job = decoding_jobs.Job(origins, items, decode, shape, _FACTS)
    scale = earlier_white, options.pixel_max, options.pixel_max_of_run
    settings = (
        array.file.resolve(),
        array.name,
        axes,
        scale,
        options.resize,
        options.rules.follows_tags,
    )
    return image_cache.decoded(job, settings, options.cache)


def _white(array: Stored, options: Options, earlier_white: float | None) -> float:
    """The value that stands for full brightness."""
    name = array.name
    low, high, dtype = _extremes(array)
    if not (low >= 0 and math.isfinite(high)):
        raise UserError(
            f"{name} spans {low:g} to {high:g}. Pixels must be finite, from 0 up, and not "
            "standardised."
        )

    given = options.pixel_max
    # A test set may be on its run's scale, or on one of the usual ones.
    if not given and _fits_scale(high, dtype, options.pixel_max_of_run):
        given = options.pixel_max_of_run
    usual = _usual_white(high, dtype)
    white = given or earlier_white or usual
    if white is None:
        raise UserError(
            f"{name} reaches {high:g}, so its scale is unclear. Set data.pixel_max to the value "
            "of white."
        )
    seems_on_other_scale = not given and usual not in (None, white)
    if high > white or seems_on_other_scale:
        raise UserError(
            f"{name} reaches {high:g}, but white is {white:g}. Put all splits on one scale, or "
            "set data.pixel_max."
        )
    return white


def _fits_scale(high: float, dtype: np.dtype, white: float | None) -> bool:
    """Whether pixels of this type and peak can be taken to have this value of white."""
    if not white:
        return False
    is_beyond_type = dtype == np.uint8 and white > 255
    return 1 < high <= white and not is_beyond_type


def _extremes(array: Stored) -> tuple[float, float, np.dtype]:
    """An array's lowest and highest values, which are NaN if it has a NaN, and its type."""
    extremes = []
    for block in array.blocks():
        if block.dtype.kind not in "biuf":
            raise UserError(f"{array.name} holds {block.dtype}, not numbers.")
        extremes += [float(block.min()), float(block.max())]
    return float(np.min(extremes)), float(np.max(extremes)), block.dtype


def _usual_white(high: float, dtype: np.dtype) -> float | None:
    """The usual scale that pixels of this type and peak are on, if that is clear."""
    if high <= 1:
        return 1.0
    if high <= 255 and (dtype == np.uint8 or high >= 64):
        return 255.0
    if dtype == np.uint16 and high >= 16384:
        return 65535.0
    return None


def _resized(image: np.ndarray, shape: tuple[int, ...], resize: str) -> np.ndarray:
    """uint8 [H, W, C] -> `shape`, for any number of channels."""
    if image.shape == shape:
        return image
    if shape[2] == 1 and image.shape[2] == 3:
        return resizing.fitted(Image.fromarray(image), shape, resize)
    planes = [Image.fromarray(channel) for channel in np.moveaxis(image, 2, 0)]
    channels = [resizing.fitted(plane, (*shape[:2], 1), resize) for plane in planes]
    # One grey channel fills all three of a colour model.
    return np.broadcast_to(np.dstack(channels), shape)
