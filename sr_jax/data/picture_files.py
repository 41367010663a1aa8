"""Decodes one picture as an image viewer shows it. Training and `predict` both use this."""

import contextlib
import functools
import io
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps

from sr_jax.data import files, identity, near_copies, resizing
from sr_jax.errors import UserError

Picture = Path | IO[bytes] | np.ndarray

SUFFIXES = frozenset(
    [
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
    ]
)
# Not every format that Pillow knows: it would hand PostScript to Ghostscript, which runs it.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM", "JPEG2000", "TGA")
_QUARTER_TURNS = (5, 6, 7, 8)
"""The EXIF orientations that swap the height and the width."""
_MOST_COLOURS_OF_A_MASK = 6


class Header(NamedTuple):
    """What is known of a picture without decoding it.

    The sides are those of the upright picture.
    """

    height: int
    width: int
    is_grey: bool


class Reading(NamedTuple):
    """How pictures are turned into pixels.

    Attributes:
      shape: (H, W, 1 or 3) of the result.
      white: the value of white, if that is not the highest value that a file can hold.
      resize: as for `resizing.fitted`.
      follows_tags: whether to follow an ICC profile, a 16-bit transparent level, and the tags on a
          TIFF's bands.
    """

    shape: tuple[int, ...]
    white: float | None = None
    resize: str = "stretch"
    follows_tags: bool = True


FACTS = np.dtype(
    [
        ("key", "<u8"),  # At the picture's own size, as is its signature.
        ("signature", "i1", near_copies.SIZE),
        ("bits", "u1"),
        ("peak", "<f8"),  # Its highest value, on the scale of its bits.
        ("is_blank", "?"),  # It is transparent, and nothing shows on white.
        ("has_more_frames", "?"),
        ("is_grey", "?"),
        ("is_like_a_mask", "?"),
    ]
)
"""What decoding finds out about a picture."""


class Unreadable(UserError):
    """A picture cannot be decoded. The original error, `__cause__`, is put in words in `reason`."""

    reason = ""


def header(picture: Picture) -> Header:
    """Reads a picture's header only."""
    with _opened(picture) as image:
        # A PNG's EXIF may follow its pixels, and looking for it there would decode them.
        is_exif_at_hand = image.format != "PNG" or "exif" in image.info
        exif = image.getexif() if is_exif_at_hand else {}
        width, height = image.size
        # Pillow gives a TIFF's size after turning it.
        if image.format != "TIFF" and exif.get(ExifTags.Base.Orientation) in _QUARTER_TURNS:
            width, height = height, width
        return Header(height, width, _has_grey_mode(image))


def read_published(picture: Picture, shape: Sequence[int], resize: str = "stretch") -> np.ndarray:
    """The pixels of a picture in a published data set, as uint8 `shape`.

    Like TFDS, this applies no ICC profile.
    """
    pixels, _ = decode(picture, Reading(tuple(shape), resize=resize, follows_tags=False))
    return pixels


def decode(picture: Picture, reading: Reading) -> tuple[np.ndarray, tuple[Any, ...]]:
    """A picture as uint8 `reading.shape`, and its `FACTS`.

    The picture is upright, and on white where it is transparent.
    """
    with _opened(picture) as opened:
        tags = getattr(opened, "tag_v2", {}) if reading.follows_tags else {}
        if 0 in tags.get(ExifTags.Base.ExtraSamples, ()):
            raise ValueError(
                "it has an extra band that is not transparency. Save all its bands in an .npz"
            )
        image, bits, peak = _eight_bit(opened, reading)
        mode = "L" if _has_grey_mode(image) else "RGB"
        profile_mode = "CMYK" if image.mode == "CMYK" else mode
        image, is_transparent = _on_white(image, tags)

        plain = image.convert(mode)
        if bits == 8 and reading.white and reading.white < 255:
            white = reading.white
            peak = np.asarray(plain).max()
            if peak <= white:
                plain = plain.point(lambda level: min(255, round(level * 255 / white)))
                image = plain

        # These come before the profile is applied, so that a copy that has lost its profile has the
        # same ones.
        key = identity.image_key(np.atleast_3d(plain))
        signature = near_copies.signature_of(plain)
        is_like_a_mask = _is_like_a_mask(plain)

        profile = opened.info.get("icc_profile") if reading.follows_tags else None
        transform = _to_srgb(profile, profile_mode) if profile else None
        if transform:
            plain = transform.apply(image.convert(profile_mode))
        pixels = resizing.fitted(plain, reading.shape, reading.resize)
        is_blank = is_transparent and pixels.min() == 255
        has_more_frames = _has_more_frames(opened)
        is_grey = identity.is_grey(pixels)
        facts = (key, signature, bits, peak, is_blank, has_more_frames, is_grey, is_like_a_mask)
        return pixels, facts


def _has_grey_mode(image: Image.Image) -> bool:
    return image.mode[0] in "1LIF" and image.mode != "LAB"


def _has_more_frames(opened: Image.Image) -> bool:
    """Whether the file is a stack or an animation. A smaller second picture is only a preview."""
    if opened.format == "MPO" or not getattr(opened, "is_animated", False):
        return False
    first_size = opened.size
    opened.seek(1)
    return opened.size == first_size


def _is_like_a_mask(image: Image.Image) -> bool:
    """Whether an image has few colours, or is black and white but for the ringing of a JPEG."""
    if image.getcolors(_MOST_COLOURS_OF_A_MASK):
        return True
    levels = image.histogram() if image.mode == "L" else image.convert("L").histogram()
    black_or_white = sum(levels[:24]) + sum(levels[-24:])
    return black_or_white >= 0.98 * sum(levels)


def _on_white(image: Image.Image, tags: Mapping[int, Any]) -> tuple[Image.Image, bool]:
    """The image on a white background, and whether any of it was transparent."""
    if not image.has_transparency_data:
        return image, False
    image = image.convert("RGBA")
    is_transparent = bool(np.asarray(image)[..., 3].min() < 255)
    has_four_bands = tags.get(ExifTags.Base.SamplesPerPixel) == 4
    if is_transparent and has_four_bands and ExifTags.Base.ExtraSamples not in tags:
        raise ValueError(
            "its fourth band is not marked as transparency. Save all its bands in an .npz"
        )
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image), is_transparent


def _eight_bit(opened: Image.Image, reading: Reading) -> tuple[Image.Image, int, float]:
    """The upright image with 8 bits a value, and the bits and the peak that it had.

    Pillow's own conversion to 8 bits would clip the values.
    """
    # The tile says how the file is stored. Pillow forgets it after decoding.
    tile = next(iter(getattr(opened, "tile", ())), None)
    image = ImageOps.exif_transpose(opened)
    is_16_bit_colour = tile and re.search(r"(RGB.?|LA);16[BLN]", str(tile.args))
    if is_16_bit_colour:  # Pillow has kept only each value's high byte.
        if reading.white and reading.white != 65535:
            raise ValueError(
                "data.pixel_max cannot be applied to 16-bit colour. Save it with 8 bits, or in "
                "an .npz"
            )
        return image, 16, 256.0 * np.asarray(image.convert("RGB")).max()
    if image.mode[0] not in "IF":
        return image, 8, 0

    pixels = np.asarray(image)
    is_float = image.mode == "F"
    white = reading.white or (1 if is_float else 65535)
    if tile and tile.codec_name.startswith("ppm") and image.mode == "I":
        # Pillow has stretched a PGM's own range, such as 10 bits, to 16.
        white = 65535 * min(1, white / tile.args[-1])
    if not (pixels.min() >= 0 and pixels.max() <= white):
        raise ValueError(
            f"its pixels span {pixels.min():g} to {pixels.max():g}, not 0 to {white:g}. "
            "Set data.pixel_max to the value of white"
        )
    scaled = np.rint(pixels * (255 / white)).astype(np.uint8)
    if reading.follows_tags:
        tags = getattr(opened, "tag_v2", {})
        if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:
            # In this TIFF zero is white. Pillow inverts only those of up to 8 bits.
            scaled = 255 - scaled
        if "transparency" in image.info:
            alpha = (pixels != image.info["transparency"]) * np.uint8(255)
            scaled = np.dstack([scaled, alpha])
    bits = 32 if is_float else 16
    return Image.fromarray(scaled), bits, pixels.max()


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
    levels = np.arange(0, 256, 17, dtype=np.uint8)
    colours = np.stack(np.meshgrid(levels, levels, levels), axis=-1).reshape(1, -1, 3)
    probe = Image.fromarray(colours).convert(mode)
    change = np.asarray(transform.apply(probe), int) - probe.convert("RGB")
    return transform if np.abs(change).max() > 1 else None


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
            formats = [name for name in _FORMATS if name in Image.OPEN]
            with Image.open(picture, formats=formats) as image:
                yield image
    except Exception as error:
        # Pillow's decoders raise many kinds of error.
        name = picture if isinstance(picture, Path) else "A stored picture"
        reason = _reason(picture, error)
        unreadable = Unreadable(
            f"{name} cannot be read as an image: {reason}. Fix it or remove it."
        )
        unreadable.reason = reason
        raise unreadable from error


def _reason(picture: Path | IO[bytes], error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError):
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        return f"its header promises more pixels than the limit, {limit:,}"
    if not isinstance(error, Image.UnidentifiedImageError):
        return str(error).rstrip(".") or type(error).__name__
    if isinstance(picture, Path):
        what = files.other_format(picture)
    else:
        picture.seek(0)
        what = files.format_by_content(picture.read(512))
    return f"it is {what}" if what else "it is damaged, or in no known image format"
