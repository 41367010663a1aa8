"""Finds the images, labels and groups among the arrays of an .npz, or of one for each split.

Nothing is unpickled.
"""

import collections
import dataclasses
import math
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from sr_jax.data import files, limits
from sr_jax.data.custom import arrays, columns
from sr_jax.data.custom.inventory import Inventory, listed
from sr_jax.data.custom.listing import ROLES, Listing, Options, by_split, require_one, split_name
from sr_jax.errors import UserError

_KINDS = {
    **dict.fromkeys(
        ("x", "images", "image", "imgs", "img", "pixels", "inputs", "data", "features"), "images"
    ),
    **dict.fromkeys(("y", "labels", "label", "targets", "target"), "labels"),
}
"""A word in an array's name -> what the array holds. The more usual words come first."""
_ROLES = {**ROLES, "tr": "train", "te": "test", "va": "validation", "": ""}


@dataclasses.dataclass(eq=False)
class _Member:
    """An array in an .npz. `name` is its key, after the file's name if there are several files.

    `start` is where its first row begins. It is None for Fortran's order, in which the rows cannot
    be read one by one.
    """

    file: Path
    entry: zipfile.ZipInfo
    header: limits.ArrayHeader
    name: str
    start: int | None

    @property
    def key(self) -> str:
        return self.entry.filename.removesuffix(".npy")

    def stored(self) -> arrays.Stored:
        """The array, once its header has been checked."""
        where, header = f"{self.key} in {self.file}", self.header
        if header.dtype.hasobject:
            raise UserError(
                f"{where} holds Python objects, which are not loaded because that could run code. "
                "Save labels as numbers or with .astype(str), and save images of one size with "
                "np.stack."
            )
        size = min(self.entry.compress_size, self.file.stat().st_size)
        held = header.row_bytes if self.start and len(header.shape) > 2 else header.nbytes
        limits.require_plausible(where, header.nbytes, size, math.prod(header.shape[:1]), held)
        if header.nbytes > self.entry.file_size:
            raise UserError(
                f"{where} is damaged or cut short: its header promises more than it has. Get it "
                "again."
            )

        def load() -> np.ndarray:
            with (
                files.parsing(where),
                zipfile.ZipFile(self.file) as archive,
                archive.open(self.entry) as stream,
            ):
                return npy.read_array(stream, allow_pickle=False)

        def blocks() -> Iterator[np.ndarray]:
            with (
                files.parsing(where),
                zipfile.ZipFile(self.file) as archive,
                archive.open(self.entry) as stream,
            ):
                stream.read(self.start or 0)
                yield from limits.read_blocks(stream, header)

        return arrays.Stored(
            self.name, header.shape, load, blocks if self.start else lambda: [load()], self.file
        )

    def is_like(self, images: "_Member") -> bool:
        """Whether this array holds several images of the same shape as `images`."""
        shape = self.header.shape
        return len(shape) > 2 and shape[1:] == images.header.shape[1:] and shape[0] > 1


def holds_images(file: Path) -> bool:
    """Whether an .npz looks like a data set, and not like something that is kept beside one."""
    try:
        members = _members(file, "", Inventory(file))
    except UserError:
        return False
    return len(members) > 1 and any(len(member.header.shape) > 2 for member in members)


def listing(paths: list[Path], options: Options, inventory: Inventory) -> Listing:
    """Each array holds a split's images, labels or groups, or is named as left out."""
    if len(paths) > 1 and not all(split_name(file.stem).role for file in paths):
        raise UserError(
            f"{inventory.root} has several .npz files: {inventory.names(paths)}. Give one as "
            "data.path, name them train, val and test, or leave some out with data.exclude."
        )
    members: list[_Member] = []
    found: dict[str, dict[str, list[_Member]]] = collections.defaultdict(
        lambda: collections.defaultdict(list)
    )
    for file in paths:
        prefix, role_of_file = (
            (f"{file.name}/", split_name(file.stem).role) if len(paths) > 1 else ("", "")
        )
        members += (some := _members(file, prefix, inventory))
        for member, role, kind in _meanings(some, options.groups):
            found[kind][role or role_of_file].append(member)
    is_split = any(found["images"])
    images, labels, groups = (
        by_split({**found[kind], "train": found[kind]["train"] or found[kind][""]}, inventory)
        for kind in ("images", "labels", "groups")
    )
    contents = f"It has: {listed(member.name for member in members) or 'nothing'}."
    if not images:
        raise UserError(
            f"{listed(paths)} needs `images` and `labels`, or x_train and y_train. {contents}"
        )
    splits, used = {}, []
    for split in {**images, **labels}:
        if split not in images or split not in labels:
            present, absent = (images, "labels") if split in images else (labels, "images")
            raise UserError(
                f"{listed(paths)} has {present[split][0].name} but no {absent} for it. Add them, "
                f"or leave it out with data.exclude. {contents}"
            )
        x, y, group = images[split][0], labels[split][0], groups.get(split, [])[:1]
        require_one(split, [m.name for m in images[split] if m is x or m.is_like(x)], inventory)
        rivals = [m.name for m in labels[split] if m.header.shape[:1] == y.header.shape[:1]]
        require_one(f"labels of the {split}", rivals, inventory)
        if options.groups and [math.prod(member.header.shape) for member in group] != list(
            x.header.shape[:1]
        ):
            raise UserError(
                f"data.groups={options.groups} needs an array with one value for each image of "
                f"{x.name}, named {options.groups}_{split}, or {options.groups} in a file without "
                f"splits. {contents}"
            )
        splits[split] = arrays.Split(*(member.stored() for member in (x, y, *group)))
        used += [*images[split], *labels[split], *group]
        for member in (*images[split][1:], *labels[split][1:]):
            inventory.leave_out(member.name, f"{x.name} and {y.name} are read")
    for member in members:
        if member not in used:
            _leave_out(member, used[0], is_split, inventory)
    return arrays.listing(splits, options, inventory)


def _members(file: Path, prefix: str, inventory: Inventory) -> list[_Member]:
    """Reads the headers of a file's arrays."""
    if not zipfile.is_zipfile(file) and (what := files.other_format(file)):
        raise UserError(f"{file} is not an .npz, but {what}.")
    members = []
    with files.parsing(file), zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            if inventory.excludes(name := prefix + entry.filename.removesuffix(".npy")):
                continue
            with archive.open(entry) as stream:
                if stream.read(6) != npy.MAGIC_PREFIX:
                    inventory.leave_out(name, "not an array")
                    continue
                is_old = stream.read(2) == b"\1\0"
                shape, is_fortran, dtype = (
                    npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0
                )(stream)
                start = None if is_fortran else stream.tell()
            members.append(_Member(file, entry, limits.ArrayHeader(shape, dtype), name, start))
    return members


def _meanings(members: list[_Member], groups: str | None) -> list[tuple[_Member, str, str]]:
    """(array, role, kind) for the arrays whose names say what they are, the likeliest first."""
    kinds = {**_KINDS, **({columns.key(groups): "groups"} if groups else {})}
    known = [
        (member, role, kind)
        for word, kind in kinds.items()
        for member in members
        for split, role in _ROLES.items()
        if columns.key(member.key) in (word + split, split + word, f"{split}set{word}")
    ]
    known = list(dict.fromkeys(known))
    rest = [member for member in members if (member, "", "groups") not in known]
    # A lone pair of arrays needs no names.
    if len(rest) == 2 and sum(member in rest for member, *_ in known) < 2:
        y, x = sorted(rest, key=lambda member: len(member.header.shape))
        is_labels = y.key.startswith("arr_") or any(member is y for member, *_ in known)
        if is_labels and len(x.header.shape) > 2 >= len(y.header.shape):
            return [(x, "", "images"), (y, "", "labels"), *(m for m in known if m[2] == "groups")]
    return sorted(
        known, key=lambda meaning: meaning[2] == "images" and len(meaning[0].header.shape) < 3
    )


def _leave_out(member: _Member, images: _Member, is_split: bool, inventory: Inventory) -> None:
    """Leaves out an array that is not used, unless it looks like more images or like the splits."""
    has_role, where = bool(split_name(member.key).role), f"{member.name} in {member.file}"
    if member.is_like(images) or (has_role and len(member.header.shape) > 2):
        inventory.problem(
            f"{where} looks like more images, and would not be used. Name the splits x_train, "
            "x_val and x_test, with y_train and so on, or leave it out with data.exclude."
        )
    elif (
        not is_split
        and member.header.shape
        and (has_role or columns.key(member.key) in columns.SPLIT)
    ):
        inventory.problem(
            f"{where} may say which images are held out, and would not be used. Save those images "
            "as x_test and y_test, or leave it out with data.exclude."
        )
    else:
        inventory.leave_out(member.name, "neither a split's images nor its labels")
