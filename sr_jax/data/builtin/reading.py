"""Reads a built-in set: from the user's files, from a copy that TFDS has prepared, or from a
download.
"""

import collections
import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from sr_jax.data import download, limits
from sr_jax.data.builtin import SETS
from sr_jax.data.builtin.base import BuiltIn, Record, records_of
from sr_jax.data.files import existing, parsing, visible
from sr_jax.data.types import Table
from sr_jax.errors import UserError
from sr_jax.runtime import console

_SPLITS = ("train", "test")
_SEARCH_DEPTH = 3  # Enough for PARENT/smallnorb/raw and PARENT/cifar10/cifar-10-batches-bin.


def read_table(
    name: str,
    path: str | None,
    cache_folder: str | None,
    mirror: str | None,
    arranged: BuiltIn | None = None,
) -> Table:
    """The built-in set `name`, which is first prepared if need be.

    `arranged` stands in for its usual form.
    """
    data_set = arranged or SETS[name]
    if not data_set.downloads:
        splits = data_set.parse(())
        counts = {split: len(splits[split]["label"]) for split in _SPLITS}
        return _table(
            data_set, counts, (record for split in _SPLITS for record in records_of(splits[split]))
        )
    files = _find_files(name, path) if path else []
    variant = _variant(data_set, files)

    from sr_jax.data.tfds import cache, stock  # noqa: PLC0415  TFDS takes seconds to import.

    root = cache.data_dir(cache_folder)
    folder = cache.folder_of(name, variant, root)
    is_ours = files or folder.exists() or not data_set.stock_name
    if copy := None if is_ours else stock.find(data_set.stock_name, root):
        console.say(f"Using {copy}, which TFDS prepared")
    else:
        choices = [some for some in (data_set.downloads, data_set.other_downloads) if some]
        cache.prepare(
            name,
            variant,
            root,
            data_set,
            lambda into: files or download.fetch(choices, into, mirror),
        )
    with cache.reading(copy or folder) as builder:
        counts = {split: builder.info.splits[split].num_examples for split in _SPLITS}
        records = stock.builtin_records if copy else cache.own_records
        table = _table(
            data_set,
            counts,
            (row for split in _SPLITS for row in records(builder, split, data_set)),
        )
    # TFDS verified the checksums, so only a wrong count can show that the files were replaced.
    if copy:
        return table._replace(
            official=collections.Counter(table.splits.tolist()) == data_set.info.examples
        )
    return table._replace(official=variant == "official")


def _table(data_set: BuiltIn, counts: Mapping[str, int], records: Iterable[Record]) -> Table:
    """Collects the records of all splits.

    Each image goes straight to its place, so the images are held only once.
    """
    total, others = sum(counts.values()), collections.defaultdict(list)
    for index, record in zip(range(total), map(data_set.resize, records), strict=True):
        if index == 0:
            images = np.empty((total, *record["image"].shape), np.uint8)
        images[index] = record.pop("image")
        for key, value in record.items():
            others[key].append(value)
    columns = {key: np.array(values) for key, values in others.items()}
    return data_set.to_table(
        {**columns, "image": images, "split": np.repeat(list(counts), list(counts.values()))}
    )


def _find_files(name: str, path: str) -> list[Path]:
    """The files of the set `name` at or under `path`, in the order in which its parser takes them."""
    root = existing(path)
    forms = SETS[name].forms or (
        tuple(file.name.removesuffix(".gz") for file in SETS[name].downloads),
    )
    is_one_of_several = any(root.name in form for form in forms if len(form) > 1)
    if root.is_file() and not is_one_of_several and any(len(form) == 1 for form in forms):
        return [root]  # It is an archive of the whole set, whatever it is called.
    start = root.parent
    # Prefer the set's own folder: FashionMNIST/, beside MNIST/, has files of the same names.
    if root.is_dir():
        start = next(
            (entry for entry in visible(root) if entry.name.lower() == name and entry.is_dir()),
            root,
        )
    first_missing: list[str] = []
    for folder in _folders_under(start):
        for form in forms:
            files = [
                next((folder / n for n in (base, f"{base}.gz") if (folder / n).is_file()), None)
                for base in form
            ]
            missing = [
                str(folder / base) for base, file in zip(form, files, strict=True) if file is None
            ]
            if not missing:
                return [file for file in files if file]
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


def _folders_under(root: Path) -> Iterator[Path]:
    level = [root]
    for _ in range(_SEARCH_DEPTH):
        yield from level
        level = [child for folder in level for child in visible(folder) if child.is_dir()]


def _variant(data_set: BuiltIn, files: Sequence[Path]) -> str:
    """`official` for the published files.

    For any others, a name that changes with any byte of them.
    """
    published = {file.name: file.sha256 for file in data_set.downloads}
    digests, is_official = [], True
    for file in files:
        with parsing(file), file.open("rb") as stream:
            digests.append(digest := hashlib.file_digest(stream, "sha256").hexdigest())
            is_published = digest == published.get(file.name) or [digest] == list(
                published.values()
            )
            is_official = is_official and (is_published or _has_official_md5(data_set, file))
    return (
        "official"
        if is_official
        else "local_" + hashlib.sha256("".join(digests).encode()).hexdigest()[:16]
    )


def _has_official_md5(data_set: BuiltIn, file: Path) -> bool:
    """Whether the file is an official one, either as it is or once it is unpacked."""
    expected = data_set.md5.get(file.name) or data_set.md5.get(file.name.removesuffix(".gz"))
    digest = hashlib.md5(usedforsecurity=False)
    # A gzip bomb stops here.
    room = 2 * sum(data_set.info.examples.values()) * math.prod(data_set.image_shape)
    with file.open("rb") if file.name in data_set.md5 else limits.unpacked(file) as stream:
        while expected and room > 0 and (block := stream.read(1 << 22)):
            digest.update(block)
            room -= len(block)
    return digest.hexdigest() == expected
