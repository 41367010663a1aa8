"""Finds a data set's original files under `data.path`, and tells whether they are the published ones."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from sr_jax.data import catalogue
from sr_jax.data.files import existing, parsing, visible
from sr_jax.data.formats import CIFAR_BATCHES
from sr_jax.errors import UserError

_MOST_LEVELS = 3  # Enough for PARENT/smallnorb/raw and PARENT/cifar10/cifar-10-batches-bin.


def folders_under(root: Path, levels: int = _MOST_LEVELS) -> Iterator[Path]:
    """`root` and the folders in it, nearest first."""
    level = [root]
    for _ in range(levels):
        yield from level
        level = [child for folder in level for child in visible(folder) if child.is_dir()]


def find(name: str, path: str) -> list[Path]:
    """The files of the data set `name`, in the order that its parser takes them."""
    root = existing(path)
    if root.is_file() and name == "cifar10" and root.name.removesuffix(".bin") not in CIFAR_BATCHES:
        return [root]
    nearest: list[str] = []
    start = root.parent if root.is_file() else root / name if (root / name).is_dir() else root
    for folder in folders_under(start):
        for form in _forms(name):
            files = [next((folder / n for n in (base, f"{base}.gz") if (folder / n).is_file()), None) for base in form]
            missing = [str(folder / base) for base, file in zip(form, files, strict=True) if file is None]
            if not missing:
                return [file for file in files if file]
            if len(missing) < len(form) and not nearest:
                nearest = missing
    if nearest:
        raise UserError(f"data.path={path} has only part of {name}. Missing: {', '.join(nearest)}.")
    wanted = "; or ".join(", ".join(form) for form in _forms(name))
    raise UserError(f"data.path={path} has no {name} files. Looked for, gzipped or not: {wanted}.")


def _forms(name: str) -> list[Sequence[str]]:
    if name == "cifar10":
        return [[f"{b}.bin" for b in CIFAR_BATCHES], CIFAR_BATCHES, ["cifar-10-binary.tar"], ["cifar-10-python.tar"]]
    return [[download.name.removesuffix(".gz") for download in catalogue.DOWNLOADS[name]]]


def identify(name: str, files: Sequence[Path]) -> str:
    """`official` if these are the published files; otherwise a name that changes with any byte of them."""
    published = {download.name: download.sha256 for download in catalogue.DOWNLOADS[name]}
    digests, official = [], True
    for file in files:
        with parsing(file), file.open("rb") as stream:
            digests.append(hashlib.file_digest(stream, "sha256").hexdigest())
            if official and digests[-1] != published.get(file.name) and [digests[-1]] != list(published.values()):
                stream.seek(0)
                md5 = hashlib.file_digest(stream, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
                official = md5 == catalogue.OFFICIAL_MD5.get(file.name)
    return "official" if official else "local_" + hashlib.sha256("".join(digests).encode()).hexdigest()[:16]
