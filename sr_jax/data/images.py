"""Decodes one picture as an image viewer shows it. Training and `predict` both use this."""

import collections
import contextlib
import functools
import io
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps

from sr_jax.data import files
from sr_jax.data.disk_images import DiskImages
from sr_jax.data.types import image_key
from sr_jax.errors import UserError
from sr_jax.runtime import console

Picture = Path | IO[bytes] | np.ndarray

SUFFIXES = frozenset(
    {
        ".png",
        ".jpg",
        ".jpeg",
        ".jpe",
        ".jfif",
        ".bmp",
        ".gif",
        ".tif",
        ".tiff",
        ".webp",
        ".avif",
        ".ppm",
        ".pgm",
        ".pbm",
        ".pnm",
        ".jp2",
        ".tga",
    }
)
# Not every format that Pillow knows: it would hand PostScript to Ghostscript, which runs it.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM", "JPEG2000", "TGA")
LARGEST_DEFAULT_SIDE = 64


class Header(NamedTuple):
    """What is known of a picture without decoding it. `size` is (H, W) once it is upright."""

    size: tuple[int, int]
    is_grey: bool


class Decoded(NamedTuple):
    """A picture's pixels, its `image_key` at its own size, and its highest value on the scale of
    its `bits`.
    """

    pixels: np.ndarray
    key: int
    bits: int
    peak: float
    is_transparent: bool
    has_more_frames: bool


class Unreadable(UserError):
    """A picture cannot be decoded. The original error, `__cause__`, is put in words in `reason`."""

    reason = ""


def header(picture: Picture) -> Header:
    """Reads a picture's header only."""
    with _opened(picture) as image:
        # A PNG's EXIF may follow its pixels, and looking for it there would decode them.
        exif = image.getexif() if image.format != "PNG" or "exif" in image.info else {}
        turned = image.format != "TIFF" and exif.get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return Header(image.size if turned else image.size[::-1], _is_grey(image))


def usual_size(headers: Sequence[Header]) -> tuple[int, int]:
    """The commonest size, the smallest in a tie, scaled down so that no side is over 64."""
    counts = collections.Counter(h.size for h in headers)
    height, width = min(counts, key=lambda size: (-counts[size], size[0] * size[1], size))
    scale = min(1.0, LARGEST_DEFAULT_SIDE / max(height, width))
    size = max(1, round(height * scale)), max(1, round(width * scale))
    if resized := len(headers) - counts[size]:
        console.say(
            f"{resized:,} of {len(headers):,} images are resized to {size[0]}×{size[1]}; "
            "data.image_size sets that."
        )
    return size


def read(picture: Picture, shape: Sequence[int]) -> np.ndarray:
    """The pixels of a picture in a published data set, as uint8 `shape`.

    Like TFDS, this applies no ICC profile.
    """
    return decode(picture, shape, follow_tags=False).pixels


def decode(
    picture: Picture, shape: Sequence[int], white: float | None = None, follow_tags: bool = True
) -> Decoded:
    """A picture as uint8 `shape`, (H, W, 1 or 3): upright, on white where it is transparent, and
    stretched to fit.

    Args:
      picture: a file, its bytes, or its pixels.
      shape: of the result.
      white: the value of white, if that is not the highest value that the file can hold.
      follow_tags: whether to follow an ICC profile, a 16-bit transparent level, and the tags on a
        TIFF's bands.
    """
    with _opened(picture) as opened:
        tags = getattr(opened, "tag_v2", {}) if follow_tags else {}
        if 0 in tags.get(ExifTags.Base.ExtraSamples, ()):
            raise ValueError(
                "it has an extra band that is not transparency. Save all its bands in an .npz"
            )
        image, bits, peak = _eight_bit(opened, white, follow_tags)
        own_mode = "L" if _is_grey(image) else "CMYK" if image.mode == "CMYK" else "RGB"
        is_transparent = False
        if image.has_transparency_data:
            image = image.convert("RGBA")
            is_transparent = bool(np.asarray(image)[..., 3].min() < 255)
            if (
                is_transparent
                and tags.get(ExifTags.Base.SamplesPerPixel) == 4
                and ExifTags.Base.ExtraSamples not in tags
            ):
                raise ValueError(
                    "its fourth band is not marked as transparency. Save all its bands in an .npz"
                )
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
        plain = image.convert("L" if own_mode == "L" else "RGB")
        if bits == 8 and white and white < 255 and (peak := np.asarray(plain).max()) <= white:
            image = plain = plain.point(lambda level: min(255, round(level * 255 / white)))
        # The key is taken before the profile is applied, so a copy that has lost its profile has
        # the same key.
        key = image_key(np.atleast_3d(plain))
        profile = opened.info.get("icc_profile") if follow_tags else None
        if profile and (transform := _to_srgb(profile, own_mode)):
            plain = transform.apply(image.convert(own_mode))
        # An MPO's is a preview.
        has_more_frames = opened.format != "MPO" and getattr(opened, "is_animated", False)
        return Decoded(
            stretched(plain, shape), key, bits, float(peak), is_transparent, has_more_frames
        )


def stretched(image: Image.Image, shape: Sequence[int]) -> np.ndarray:
    """An 8-bit image as uint8 `shape`, (H, W, 1 or 3)."""
    image = image.convert("L" if shape[2] == 1 else "RGB")
    return np.atleast_3d(image.resize((shape[1], shape[0]), Image.Resampling.BILINEAR))


def centre_crop(images: Any, size: Sequence[int]) -> Any:
    """[N, H, W, C] -> [N, size[0], size[1], C]. Images that are smaller are centred on black."""
    if isinstance(images, DiskImages):
        notes = Path(f"{images.notes}-{images.shape[1]}x{images.shape[2]}")
        return DiskImages(lambda rows: centre_crop(images.read(rows), size), images.rows, notes)
    if images.shape[1] < size[0] or images.shape[2] < size[1]:
        images = np.pad(images, [(0, 0), *margins(images.shape[1:3], size), (0, 0)])
    top, left = (images.shape[1] - size[0]) // 2, (images.shape[2] - size[1]) // 2
    return np.ascontiguousarray(images[:, top : top + size[0], left : left + size[1]])


def margins(picture: Sequence[int], canvas: Sequence[int]) -> list[tuple[int, int]]:
    """How many rows and columns to add before and after a picture, so that it is centred on a
    canvas.
    """
    spare = [max(0, canvas[axis] - picture[axis]) for axis in (0, 1)]
    return [(total // 2, total - total // 2) for total in spare]


def _is_grey(image: Image.Image) -> bool:
    return image.mode[0] in "1LIF" and image.mode != "LAB"


def _eight_bit(
    opened: Image.Image, white: float | None, follow_tags: bool
) -> tuple[Image.Image, int, float]:
    """The upright image with 8 bits a value, and the bits and the peak that it had.

    Pillow's conversion would clip.
    """
    # How the file is stored. Pillow forgets it after decoding.
    tile = next(iter(getattr(opened, "tile", ())), None)
    image = ImageOps.exif_transpose(opened)
    # Pillow has kept only each value's high byte.
    if tile and re.search(r"(RGB.?|LA);16[BLN]", str(tile.args)):
        if white and white != 65535:
            raise ValueError(
                "data.pixel_max cannot be applied to 16-bit colour. Save it with 8 bits, or in "
                "an .npz"
            )
        return image, 16, 256.0 * np.asarray(image.convert("RGB")).max()
    if image.mode[0] not in "IF":
        return image, 8, 0
    pixels, top = np.asarray(image), white or (1 if image.mode == "F" else 65535)
    if tile and tile.codec_name.startswith("ppm") and image.mode == "I":
        # Pillow has stretched a PGM's own range, such as 10 bits, to 16.
        top = 65535 * min(1, top / tile.args[-1])
    if not (pixels.min() >= 0 and pixels.max() <= top):
        raise ValueError(
            f"its pixels span {pixels.min():g} to {pixels.max():g}, not 0 to {top:g}. "
            "Set data.pixel_max to the value of white"
        )
    scaled = np.rint(pixels * (255 / top)).astype(np.uint8)
    if (
        follow_tags
        and getattr(opened, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0
    ):
        # In this TIFF zero is white. Pillow inverts only those of up to 8 bits.
        scaled = 255 - scaled
    if follow_tags and "transparency" in image.info:
        scaled = np.dstack([scaled, (pixels != image.info["transparency"]) * np.uint8(255)])
    return Image.fromarray(scaled), 32 if image.mode == "F" else 16, pixels.max()


@functools.lru_cache(maxsize=32)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """The transform from an ICC profile to sRGB.

    There is none if the profile is sRGB, is damaged or does not fit.
    """
    try:
        transform = ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB"
        )
    except ImageCms.PyCMSError:
        return None
    # The many versions of the sRGB profile differ by rounding, which should not change any pixel.
    colours = np.stack(np.meshgrid(*[np.arange(0, 256, 17, dtype=np.uint8)] * 3), axis=-1).reshape(
        1, -1, 3
    )
    probe = Image.fromarray(colours).convert(mode)
    return (
        transform
        if np.abs(np.asarray(transform.apply(probe), int) - probe.convert("RGB")).max() > 1
        else None
    )


@contextlib.contextmanager
def _opened(picture: Picture) -> Iterator[Image.Image]:
    if isinstance(picture, np.ndarray):
        yield Image.fromarray(picture[..., 0] if picture.shape[2:] == (1,) else picture)
        return
    try:
        with warnings.catch_warnings():
            # Pillow warns of odd metadata, but the pixels are still good.
            warnings.simplefilter("ignore")
            Image.init()
            with Image.open(
                picture, formats=[name for name in _FORMATS if name in Image.OPEN]
            ) as image:
                yield image
    except Exception as error:  # Pillow's decoders raise many kinds of error.
        name = picture if isinstance(picture, Path) else "A stored picture"
        reason = _reason(picture, error)
        unreadable = Unreadable(
            f"{name} cannot be read as an image: {reason}. Fix it or remove it."
        )
        unreadable.reason = reason
        raise unreadable from error


def _reason(picture: Path | IO[bytes], error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError):
        return (
            f"its header promises more pixels than the limit, {2 * (Image.MAX_IMAGE_PIXELS or 0):,}"
        )
    if not isinstance(error, Image.UnidentifiedImageError):
        return str(error).rstrip(".") or type(error).__name__
    if isinstance(picture, Path):
        what = files.other_format(picture)
    else:
        picture.seek(0)
        what = files.format_by_content(picture.read(512))
    return f"it is {what}" if what else "it is damaged, or in no known image format"
