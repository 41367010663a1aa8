"""Opens the user's files.

If one cannot be read, the error names it, and says what format it has and what to do.
"""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from sr_jax.data import limits
from sr_jax.errors import UserError


class _Format(NamedTuple):
    """A format that is not read.

    It is recognised by its `suffixes`, or by the pattern of its first bytes.
    """

    name: str
    remedy: str
    suffixes: str
    start: bytes = b"(?!)"  # This pattern matches nothing.
    holds_images: bool = True

    def __str__(self) -> str:
        return f"{self.name}, which is not read. {self.remedy}"


_SAVEZ = "np.savez('data.npz', images=..., labels=...)"
_CONVERT = "Convert it to PNG or JPEG"
_AS_CSV = "Save the file names and labels as CSV, and give that file as data.labels"
_USE_CSV = (
    "If it has file names and labels, give it as data.labels, and the images' folder as data.path. "
    f"If its rows are pixels, reshape them to [N, H, W] and use {_SAVEZ}"
)
_FORMATS = (
    _Format(
        "a Git LFS pointer",
        "Fetch the real file with `git lfs pull`",
        "",
        rb"version https://git-lfs",
    ),
    _Format(
        "a web page",
        "Download the real file again",
        "html htm",
        rb"(?i)\s*<(!doctype html|html)",
        holds_images=False,
    ),
    _Format(
        "a HEIC image",
        f"{_CONVERT}, as with pillow-heif",
        "heic heif hif",
        rb"....ftyp(hei|hev|mif1|msf1)",
    ),
    _Format("a JPEG XL image", _CONVERT, "jxl", rb"\xff\x0a|....JXL "),
    _Format("a DICOM image", f"{_CONVERT}, as with pydicom", "dcm dicom", rb".{128}DICM"),
    _Format("a NIfTI volume", "Save its slices as PNG, as with nibabel", "nii"),
    _Format("a camera's raw image", _CONVERT, "cr2 cr3 nef arw dng raf orf rw2"),
    _Format("a vector image", _CONVERT, "svg eps", rb"%!PS"),
    _Format("a kind of image", _CONVERT, "psd exr hdr fits pcx xcf"),
    _Format(
        "a MATLAB file",
        f"Load it with scipy.io.loadmat, and save it with {_SAVEZ}",
        "mat",
        rb"MATLAB",
    ),
    _Format(
        "an HDF5 file", f"Load it with h5py, and save it with {_SAVEZ}", "h5 hdf5 hdf", rb"\x89HDF"
    ),
    _Format(
        "one NumPy array",
        f"Save the images and their labels together, with {_SAVEZ}",
        "npy",
        rb"\x93NUMPY",
    ),
    _Format(
        "a pickle",
        f"Loading one can run code. If you trust it, load it and use {_SAVEZ}",
        "pkl pickle p pt pth",
    ),
    _Format(
        "an Arrow file", "Save each split with `datasets`' to_parquet", "arrow feather", rb"ARROW1"
    ),
    _Format(
        "a TFRecord file",
        "For a set that TFDS prepared, use data.name=tfds:NAME",
        "tfrecord tfrecords",
    ),
    _Format("a spreadsheet", _AS_CSV, "xlsx xls ods numbers", holds_images=False),
    _Format("a JSON file", _AS_CSV, "json", holds_images=False),
    _Format("a table", _USE_CSV, "csv tsv jsonl", holds_images=False),
    _Format(
        "an archive",
        "Unpack it first",
        "zip tar tgz gz bz2 xz 7z rar",
        rb"7z\xbc\xaf|Rar!|.{257}ustar",
    ),
)
_BY_SUFFIX = {f".{suffix}": known for known in _FORMATS for suffix in known.suffixes.split()}


def format_by_name(name: str, images_only: bool = False) -> str | None:
    """What a file is and what to do with it, if its name shows a format that is not read."""
    name = name.lower()
    inner_suffix = Path(name.removesuffix(".gz")).suffix
    known = _BY_SUFFIX.get(inner_suffix) or _BY_SUFFIX.get(Path(name).suffix)
    if known is None or (images_only and not known.holds_images):
        return None
    return str(known)


def format_by_content(start: bytes) -> str | None:
    """What a file is and what to do with it, if its first 512 bytes show an unread format."""
    if not start:
        return "empty. Get it again"
    for known in _FORMATS:
        if re.match(known.start, start, re.DOTALL):
            return str(known)
    return None


def other_format(file: Path) -> str | None:
    """`format_by_content`, or else `format_by_name`."""
    with parsing(file), file.open("rb") as stream:
        return format_by_content(stream.read(512)) or format_by_name(file.name)


def existing(path: str) -> Path:
    """`data.path` as a path that exists."""
    expanded = Path(path).expanduser()
    if not expanded.exists():
        raise UserError(
            f"data.path={path} does not exist. Set --config.data.path to where the data is now."
        )
    return expanded


def visible(folder: Path) -> list[Path]:
    """A folder's entries, in sorted order.

    Hidden files are left out, and so are those that archivers and file servers add.
    """
    with parsing(folder):
        entries = sorted(folder.iterdir())
    return [entry for entry in entries if not _is_hidden(entry.name)]


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


@contextlib.contextmanager
def parsing(name: object) -> Iterator[None]:
    """Names the file in whatever a parser raises."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except PermissionError as error:
        raise UserError(f"{name} cannot be read: {error.strerror}.") from error
    except Exception as error:
        # Damaged bytes make third-party parsers raise anything.
        cause = str(error) or type(error).__name__
        raise UserError(
            f"{name} is damaged, cut short or of another kind: {cause}. Get it again."
        ) from error


def read_bytes(path: Path) -> bytes:
    """A file's content, unpacked if it is gzipped, whatever its name says."""
    size = path.stat().st_size
    with limits.unpacked(path) as stream:
        data = b"".join(limits.chunks(stream, limits.most_bytes(size)))
    limits.require_plausible(path, len(data), size)
    return data
