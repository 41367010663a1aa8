"""Reads and writes that work alike on a disk and in a bucket. A file is always replaced whole."""

import contextlib
import io
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from etils import epath

from sr_jax.errors import UserError
from sr_jax.runtime import buckets

PathLike = str | os.PathLike[str]


def is_remote(path: PathLike) -> bool:
    """Whether `path` is in a bucket."""
    return "://" in os.fspath(path)


def locate(path: PathLike) -> epath.Path:
    """`path` as an absolute path, on a disk or in a bucket."""
    if is_remote(path):
        try:
            return epath.Path(path)
        except KeyError:  # etils does not know the scheme.
            raise UserError(
                f"{path} is neither a folder nor a bucket's address, such as gs://BUCKET/run."
            ) from None
    local = os.path.abspath(os.path.expanduser(path))
    if is_remote(epath.Path(local)):  # etils takes /gs/x for gs://x, but not //gs/x.
        local = f"/{local}"
    return epath.Path(local)


def cache_folder(name: str) -> Path:
    """A folder for files that can be made again.

    On Linux it is `~/.cache/sr_jax/NAME`, or under `$XDG_CACHE_HOME`.
    """
    return platformdirs.user_cache_path("sr_jax", appauthor=False) / name


def writable_cache_folder(name: str) -> Path | None:
    """`cache_folder`, which is made if need be. None if nothing can be written there."""
    folder = cache_folder(name)
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else None


def exists(path: epath.Path) -> bool:
    """Whether there is such a file or folder.

    A bucket that does not answer raises `buckets.Unreachable`.
    """
    return buckets.kind(path) is not None if is_remote(path) else os.path.exists(path)


def is_folder(path: epath.Path) -> bool:
    """Whether `path` is a folder."""
    return buckets.kind(path) == "directory" if is_remote(path) else os.path.isdir(path)


def entries(folder: epath.Path) -> list[epath.Path]:
    """The files and folders in `folder`, sorted by name. There are none if it is not a folder."""
    with _reading(folder), contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if is_remote(folder):
            return sorted(buckets.entries(folder))
        return sorted(folder / name for name in os.listdir(folder))
    return []


def read(path: epath.Path) -> bytes:
    """A file's content. A failure is a `UserError` that names the file."""
    with _reading(path):
        return buckets.read(path) if is_remote(path) else Path(path).read_bytes()


def read_arrays(path: epath.Path) -> dict[str, np.ndarray]:
    """Reads an .npz and verifies its checksums.

    The error names the file if it is missing or damaged.
    """
    content = read(path)
    try:
        with np.lib.npyio.NpzFile(io.BytesIO(content), allow_pickle=False) as archive:
            return {name: np.asarray(archive[name]) for name in archive}
    except Exception as error:  # zipfile, zlib and NumPy each have errors of their own.
        cause = str(error) or type(error).__name__
        raise UserError(f"{path} is damaged: {cause.rstrip('.')}.") from error


def read_json(path: epath.Path) -> Any:
    """The value in a JSON file. A failure is a `UserError` that names the file."""
    content = read(path)
    try:
        return json.loads(content)
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}.") from error


@contextlib.contextmanager
def _reading(path: epath.Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from error


@contextlib.contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """Turns a full disk, or any other failure to write `path`, into a `UserError`."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror or error}. Nothing that was already saved is "
            "lost. Free some space or fix the folder, and run the same command again."
        ) from error


def make_folder(path: epath.Path) -> None:
    """Makes a folder and its parents. A bucket needs no folders."""
    if not is_remote(path):
        with writing(path):
            Path(path).mkdir(parents=True, exist_ok=True)


def write(path: epath.Path, content: bytes | str) -> None:
    """Replaces a file atomically, so that a kill leaves either its old content or its new one."""
    if isinstance(content, str):
        content = content.encode(errors="backslashreplace")
    make_folder(path.parent)
    with writing(path):
        if is_remote(path):
            buckets.write(path, content)
            return
        partial = Path(path.parent, f".{uuid.uuid4().hex}.partial")
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_json(path: epath.Path, value: Any) -> None:
    """Replaces a file with `value` as strict JSON, which has no NaN."""
    write(path, json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def write_arrays(path: epath.Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Replaces a file with an .npz of `arrays`."""
    buffer = io.BytesIO()
    np.savez_compressed(buffer, allow_pickle=False, **arrays)
    write(path, buffer.getvalue())


def remove(path: epath.Path) -> None:
    """Deletes a file or a folder, if it exists.

    A link is deleted, and what it points to is kept.
    """
    with writing(path), contextlib.suppress(FileNotFoundError):
        if is_remote(path):
            buckets.remove(path)
        elif os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        else:
            os.unlink(path)
