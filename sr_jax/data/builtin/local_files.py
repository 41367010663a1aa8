"""Finds a built-in set's files on the user's disk, and tells whether they are the official ones."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from sr_jax.data import limits
from sr_jax.data.builtin.base import BuiltIn
from sr_jax.data.files import existing, parsing, visible
from sr_jax.errors import UserError

_SEARCH_DEPTH = 3  # Enough for PARENT/smallnorb/raw and PARENT/cifar10/cifar-10-batches-bin.


def find(name: str, data_set: BuiltIn, path: str) -> list[Path]:
    """The files of the set `name` at or under `path`, in the order that its parser takes."""
    root = existing(path)
    as_downloaded = tuple(file.name.removesuffix(".gz") for file in data_set.downloads)
    forms = data_set.forms or (as_downloaded,)
    comes_as_archive = any(len(form) == 1 for form in forms)
    is_one_of_several = any(root.name in form for form in forms if len(form) > 1)
    if root.is_file() and comes_as_archive and not is_one_of_several:
        return [root]  # It is an archive of the whole set, whatever it is called.

    first_missing: list[str] = []
    for folder in _folders_under(_start(name, root)):
        for form in forms:
            files = {base: _packed_or_not(folder / base) for base in form}
            missing = [str(folder / base) for base, file in files.items() if not file.is_file()]
            if not missing:
                return list(files.values())
            if len(missing) < len(form) and not first_missing:
                first_missing = missing
    if first_missing:
        raise UserError(
            f"data.path={path} has only part of {name}. Missing: {', '.join(first_missing)}."
        )
    wanted = "; or ".join(", ".join(form) for form in forms)
    raise UserError(
        f"data.path={path} has no {name} files. It should have these, gzipped or not: {wanted}."
    )


def _start(name: str, root: Path) -> Path:
    """The folder in which the search starts.

    That is the set's own folder if there is one, because FashionMNIST/, beside MNIST/, has files of
    the same names.
    """
    if not root.is_dir():
        return root.parent
    own = [entry for entry in visible(root) if entry.name.lower() == name and entry.is_dir()]
    return own[0] if own else root


def _packed_or_not(file: Path) -> Path:
    return file if file.is_file() else file.with_name(f"{file.name}.gz")


def _folders_under(root: Path) -> Iterator[Path]:
    level = [root]
    for _ in range(_SEARCH_DEPTH):
        yield from level
        level = [child for folder in level for child in visible(folder) if child.is_dir()]


def variant(data_set: BuiltIn, files: Sequence[Path]) -> str:
    """The name under which these files are prepared.

    It is `official` for the published files. For any others, it changes with any byte of them.
    """
    published = {file.name: file.sha256 for file in data_set.downloads}
    digests = []
    is_official = True
    for file in files:
        with parsing(file), file.open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256").hexdigest()
            # A set that comes as one archive is recognised under any name.
            is_the_archive = len(published) == 1 and digest in published.values()
            is_published = is_the_archive or digest == published.get(file.name)
            if is_official and not is_published:
                is_official = _has_official_md5(data_set, file)
        digests.append(digest)
    if is_official:
        return "official"
    return "local_" + hashlib.sha256("".join(digests).encode()).hexdigest()[:16]


def _has_official_md5(data_set: BuiltIn, file: Path) -> bool:
    """Whether the file is an official one, either as it is or once it is unpacked."""
    expected = data_set.md5.get(file.name) or data_set.md5.get(file.name.removesuffix(".gz"))
    if not expected:
        return False
    digest = hashlib.md5(usedforsecurity=False)
    # A gzip bomb stops here.
    room = 2 * sum(data_set.info.examples.values()) * math.prod(data_set.image_shape)
    is_listed_as_it_is = file.name in data_set.md5
    with file.open("rb") if is_listed_as_it_is else limits.unpacked(file) as stream:
        for block in limits.chunks(stream, most_bytes=room):
            digest.update(block)
    return digest.hexdigest() == expected
