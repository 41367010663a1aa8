"""Images and labels that are stored as arrays, in an .npz or in IDX files.

What is ambiguous is refused.
"""

import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from sr_jax.data import cache, idx, images
from sr_jax.data.custom.inventory import Inventory
from sr_jax.data.custom.listing import (
    ROLES,
    SPLITS,
    Listing,
    Options,
    checked_labels,
    numbered,
    numbered_groups,
)
from sr_jax.data.types import image_key
from sr_jax.errors import UserError

_WORDS = "|".join(word for word, role in ROLES.items() if role in SPLITS)
IDX_NAME = re.compile(
    rf"(?:.*[-_])?({_WORDS})[-_](images|labels)[-_.]idx\d[-_.]\w+(\.gz)?", re.IGNORECASE
)
_RECORD = np.dtype([("key", "<u8"), ("white", "<f8")])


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


def idx_listing(files: list[Path], options: Options, inventory: Inventory) -> Listing:
    """Reads the IDX files nearest to the top.

    The others, such as the same files gzipped, are left out.
    """
    options.refuse(
        ["groups"],
        "IDX files have neither columns nor paths. Save the groups as an array in an .npz",
    )
    depth = min(len(file.parts) for file in files)
    parts: dict[tuple[str, str], tuple[Path, Path]] = {}
    for file in files:
        match = IDX_NAME.fullmatch(file.name)
        if match and len(file.parts) == depth:
            prefix = file.with_name(file.name[: match.end(1)])
            first, first_prefix = parts.setdefault(
                (ROLES[match[1].lower()], match[2].lower()), (file, prefix)
            )
            if prefix != first_prefix:
                raise UserError(
                    f"{first} and {file} belong to several data sets. "
                    "Give a folder with one of them, or leave the others out with data.exclude."
                )
            if first == file:
                continue
        inventory.leave_out(file, "another IDX file is read for that split")

    def stored(split: str, part: str) -> Stored:
        if (split, part) not in parts:
            raise UserError(f"{inventory.root} has IDX files, but none for the {split} {part}.")
        file, _ = parts[split, part]
        shape = idx.header(file).shape
        found = Stored(
            file.name,
            shape,
            functools.partial(idx.read, file),
            functools.partial(idx.blocks, file),
            file,
        )
        if (
            len(shape) == 3
            and file.name.lower().startswith("emnist")
            and not options.earlier_release
        ):
            upright = (shape[0], shape[2], shape[1])  # EMNIST stores each image column by column.
            return found._replace(
                shape=upright, blocks=lambda: (x.swapaxes(1, 2) for x in found.blocks())
            )
        return found

    splits = {
        split: Split(stored(split, "images"), stored(split, "labels")) for split, _ in sorted(parts)
    }
    return listing(splits, options, inventory)


def listing(splits: dict[str, Split], options: Options, inventory: Inventory) -> Listing:
    """Loads the labels and groups. The splits' images must agree in their shape and their scale."""
    classes, labels = numbered(
        [label for split in splits.values() for label in _labels(split, inventory)]
    )
    pixels = {name: split.images for name, split in splits.items()}
    first = pixels.get("train") or next(iter(pixels.values()))
    if odd := next(
        (array for array in pixels.values() if array.shape[1:] != first.shape[1:]), None
    ):
        raise UserError(
            f"{odd.name} has images of shape {odd.shape[1:]}, but those of {first.name} are "
            f"{first.shape[1:]}."
        )
    axes = _axes(first, options, inventory)
    own_shape = tuple((*first.shape, 1)[axis] for axis in axes[1:])
    names = np.repeat(list(splits), [array.shape[0] for array in pixels.values()])
    values = [
        value
        for split in splits.values()
        if split.groups
        for value in _values(split.groups.load().ravel())
    ]

    def where(row: int) -> str:
        return f"row {row - int((names == names[row]).argmax())} of {pixels[names[row]].name}"

    def decode(wanted: Sequence[str], shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        if own_shape[2] != shape[2] and {own_shape[2], shape[2]} != {1, 3}:
            raise UserError(
                f"{first.name} has {own_shape[2]} channels, and the model takes {shape[2]}."
            )
        results, white, columns = [], None, (np.dtype((np.uint8, shape)), _RECORD)
        for array in (pixels[split] for split in wanted):
            items = _images(array, axes, options, white)
            job = cache.Job(
                [array.file],
                array.shape[0],
                items,
                lambda item: _prepared(item[0], item[1], shape),
                columns,
            )
            settings = (
                array.file.resolve(),
                array.name,
                axes,
                white,
                options._replace(groups=None).for_cache,
            )
            results.append(cache.decoded(job, settings, options.cache))
            white = float(results[-1].columns[1]["white"][0])
        result, records = cache.joined(results)
        return result, records["key"]

    origins, groups = (
        {split: array.name for split, array in pixels.items()},
        numbered_groups(values, where, options),
    )
    shape = (*(options.image_size or own_shape[:2]), own_shape[2])
    return Listing(origins, names, classes, labels, groups, lambda: shape, decode)


def _values(array: np.ndarray) -> list[object]:
    return (np.char.decode(array, errors="replace") if array.dtype.kind == "S" else array).tolist()


def _labels(split: Split, inventory: Inventory) -> list[object]:
    """A whole number or a name for each image, from labels of shape [N], [N, 1], [1, N], or one-hot
    [N, classes].
    """
    (name, shape, load, *_), count = (
        split.labels,
        split.images.shape[0] if split.images.shape else 0,
    )
    if not count or len(shape) > 2 or (shape[:1] != (count,) and shape != (1, count)):
        raise UserError(
            f"{split.images.name} has shape {split.images.shape}, and {name} has shape {shape}. "
            "There must be one label for each image."
        )
    labels = load()
    if labels.size != count:
        if not (
            labels.dtype.kind in "biuf"
            and np.isin(labels, (0, 1)).all()
            and (labels.sum(axis=1) == 1).all()
        ):
            raise UserError(
                f"{name} has shape {shape}, but its rows are not one-hot. Give each image one "
                "class."
            )
        labels = labels.argmax(axis=1)
    values = _values(labels.ravel())
    if "None" in values:
        inventory.problem(
            f"{name} has the label 'None', as .astype(str) writes a missing one. Remove or rename "
            "it."
        )
    return checked_labels(values, lambda row: f"row {row} of {name}", inventory)


def _axes(array: Stored, options: Options, inventory: Inventory) -> tuple[int, ...]:
    """The order of axes that makes the images [N, H, W, C]."""
    name, shape, *_ = array
    if len(shape) not in (3, 4) or 0 in shape:
        raise UserError(
            f"{name} has shape {shape}. Images are [N, H, W], [N, H, W, C] or [N, C, H, W]."
        )
    orders = {"channels_last": (0, 1, 2, 3), "channels_first": (0, 2, 3, 1)}
    if len(shape) == 3:
        if options.layout:
            inventory.problem(
                f"data.layout={options.layout} would have no effect: {name} has no axis of "
                "channels."
            )
        return orders["channels_last"]
    if options.layout:
        return orders[options.layout]
    of_run = options.run and options.run.stored_shape
    fitting = [
        order for order in orders.values() if tuple(shape[axis] for axis in order[1:]) == of_run
    ]
    if len(fitting) != 1:
        fitting = [order for order in orders.values() if shape[order[3]] <= 4]
    if len(fitting) != 1:
        raise UserError(
            f"{name} has shape {shape}, and its channels could be first or last. "
            "Set data.layout to channels_first or channels_last."
        )
    return fitting[0]


def _white(array: Stored, options: Options, of_train: float | None) -> float:
    """The value that stands for full brightness.

    `of_train` is that of the splits that were read before.
    """
    name, extremes = array.name, []
    for pixels in array.blocks():
        if pixels.dtype.kind not in "biuf":
            raise UserError(f"{name} holds {pixels.dtype}, not numbers.")
        extremes += [float(pixels.min()), float(pixels.max())]
    low, high, is_bytes = float(np.min(extremes)), float(np.max(extremes)), pixels.dtype == np.uint8
    if not (low >= 0 and math.isfinite(high)):
        raise UserError(
            f"{name} spans {low:g} to {high:g}. Pixels must be finite, from 0 up, and not "
            "standardised."
        )
    given, of_run = options.pixel_max, options.pixel_max_of_run
    if not given and of_run and 1 < high <= of_run and not (is_bytes and of_run > 255):
        given = of_run  # A test set may be on its run's scale, or on one of the usual ones.
    guess = None
    if high <= 1:
        guess = 1.0
    elif high <= 255 and (is_bytes or high >= 64):
        guess = 255.0
    elif pixels.dtype == np.uint16 and high >= 16384:
        guess = 65535.0
    white = given or of_train or guess
    if white is None:
        raise UserError(
            f"{name} reaches {high:g}, so its scale is unclear. Set data.pixel_max to the value "
            "of white."
        )
    if high > white or (not given and guess not in (None, white)):
        raise UserError(
            f"{name} reaches {high:g}, but white is {white:g}. Put all splits on one scale, or "
            "set data.pixel_max."
        )
    return white


def _images(
    array: Stored, axes: tuple[int, ...], options: Options, of_train: float | None
) -> Iterator[tuple[np.ndarray, float]]:
    """Each image, [H, W, C], with the value of white.

    A first pass over the array finds that value.
    """
    white = _white(array, options, of_train)
    for block in array.blocks():
        yield from (
            (image, white)
            for image in (block[..., None] if block.ndim == 3 else block).transpose(axes)
        )


def _prepared(
    image: np.ndarray, white: float, shape: tuple[int, ...]
) -> tuple[np.ndarray, tuple[int, float]]:
    """An image as uint8 `shape`, and its `_RECORD`."""
    if image.dtype != np.uint8 or white != 255:
        image = np.rint(image.astype(np.float32) * (255 / white)).astype(np.uint8)
    record = image_key(image), white
    if image.shape == shape:
        return image, record
    if shape[2] == 1 and image.shape[2] == 3:
        return images.stretched(Image.fromarray(image), shape), record
    channels = [
        images.stretched(Image.fromarray(channel), (*shape[:2], 1))
        for channel in np.moveaxis(image, 2, 0)
    ]
    # One grey channel fills all three of a colour model.
    return np.broadcast_to(np.dstack(channels), shape), record
