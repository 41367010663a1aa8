"""Brings images to the size that a model takes."""

import collections
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from sr_jax.data.disk_images import DiskImages
from sr_jax.data.rules import Rules
from sr_jax.runtime import console

LARGEST_DEFAULT_SIDE = 64
_FILTER = Image.Resampling.BILINEAR


def default_size(sizes: Sequence[tuple[int, int]], rules: Rules) -> tuple[int, int]:
    """The (H, W) to train at, for images of these sizes.

    It is their usual size, scaled down so that no side is over 64.
    """

    def by_area(size: tuple[int, int]) -> tuple[int, ...]:
        return (size[0] * size[1], *size)

    counts = collections.Counter(sizes)
    height, width = min(counts, key=lambda size: (-counts[size], by_area(size)))
    is_common = 2 * counts[height, width] >= len(sizes)
    if rules.takes_typical_size and not is_common:
        height, width = sorted(sizes, key=by_area)[len(sizes) // 2]

    scale = min(1.0, LARGEST_DEFAULT_SIDE / max(height, width))
    height, width = max(1, round(height * scale)), max(1, round(width * scale))
    resized = len(sizes) - counts[height, width]
    if resized:
        console.say(
            f"{resized:,} of {len(sizes):,} images are resized to {height}×{width}; "
            "data.image_size sets that."
        )
    return height, width


def fitted(image: Image.Image, shape: Sequence[int], resize: str = "stretch") -> np.ndarray:
    """An 8-bit image as uint8 `shape`, (H, W, 1 or 3).

    Args:
      image: of any size.
      shape: of the result.
      resize: `stretch` changes the aspect ratio. `crop` keeps the middle of the image, and `pad`
          centres all of it on black.
    """
    height, width, channels = shape
    image = image.convert("L" if channels == 1 else "RGB")
    if resize == "crop":
        image = ImageOps.fit(image, (width, height), _FILTER)
    elif resize == "pad":
        image = _padded(image, width, height)
    else:
        image = image.resize((width, height), _FILTER)
    return np.atleast_3d(image)


def _padded(image: Image.Image, width: int, height: int) -> Image.Image:
    # ImageOps.pad would round the short side of a very thin image down to nothing.
    scale = min(width / image.width, height / image.height)
    size = (max(1, round(scale * image.width)), max(1, round(scale * image.height)))
    corner = ((width - size[0]) // 2, (height - size[1]) // 2)
    canvas = Image.new(image.mode, (width, height))
    canvas.paste(image.resize(size, _FILTER), corner)
    return canvas


def centre_crop(images: Any, size: Sequence[int]) -> Any:
    """[N, H, W, C] -> [N, size[0], size[1], C]. Images that are smaller are centred on black."""
    height, width = size[:2]
    if isinstance(images, DiskImages):
        notes = Path(f"{images.notes}-{images.shape[1]}x{images.shape[2]}")
        return DiskImages(lambda rows: centre_crop(images.read(rows), size), images.rows, notes)
    if images.shape[1] < height or images.shape[2] < width:
        images = np.pad(images, [(0, 0), *margins(images.shape[1:3], size), (0, 0)])
    top = (images.shape[1] - height) // 2
    left = (images.shape[2] - width) // 2
    return np.ascontiguousarray(images[:, top : top + height, left : left + width])


def margins(picture: Sequence[int], canvas: Sequence[int]) -> list[tuple[int, int]]:
    """The rows and the columns to add before and after a picture, to centre it on a canvas."""
    spare = [max(0, canvas[axis] - picture[axis]) for axis in (0, 1)]
    return [(total // 2, total - total // 2) for total in spare]
