"""Picks the reader for what lies at a path, and gives its images to a run: to train on, or as a
test set.
"""

import contextlib
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from sr_jax.config import Config
from sr_jax.config.fields import FIELDS
from sr_jax.data import files, images
from sr_jax.data.custom import arrays, folders, label_table, npz
from sr_jax.data.custom.inventory import Folder, Inventory, listed, text
from sr_jax.data.custom.listing import ROLES, SPLITS, Listing, Options, split_name
from sr_jax.data.types import DataInfo, Examples, Source, Table
from sr_jax.errors import UserError
from sr_jax.runtime import console, storage

_WHAT_IS_READ = (
    "class folders, images with a CSV in data.labels, an "
    ".npz, Parquet files, or a folder of IDX files"
)


def open_source(config: Config, strict: bool = True, earlier_release: bool = False) -> Source:
    """Lists the images at `data.path`, to train on.

    See `Inventory` for `strict`, and `Options` for the last flag.
    """
    if not config.data.path:
        raise UserError(f"data.name=custom needs --config.data.path: {_WHAT_IS_READ}.")
    root = files.existing(config.data.path)
    fields = {name: config.data[name] for name in Options._fields if f"data.{name}" in FIELDS}
    options = Options(**fields, earlier_release=earlier_release)
    with Inventory(root, options.exclude, strict) as inventory:
        listing = _listing(root, options, inventory)
    splits = [split for split in SPLITS if split in listing.origins]
    console.say("Found " + "; ".join(_described(listing, split) for split in splits) + ".")
    if "test" not in splits:
        _warn_of_held_out_beside(root)
    _check_classes(listing)
    shape = listing.shape()

    counts = {split: len(listing.rows(split)) for split in splits}
    info = DataInfo(shape, listing.classes, examples=counts, pixel_max=options.pixel_max)
    return Source(info, lambda: _table(listing, splits, shape))


def _table(listing: Listing, splits: Sequence[str], shape: tuple[int, ...]) -> Table:
    pixels, keys = listing.decode(splits, shape)
    rows = np.concatenate([listing.rows(split) for split in splits])
    groups, names = (
        None if column is None else column[rows] for column in (listing.groups, listing.files)
    )
    return Table(pixels, listing.labels[rows], listing.splits[rows], groups, keys, files=names)


def load_test_set(
    path: storage.PathLike,
    info: DataInfo,
    *,
    split: str | None = None,
    labels: str | None = None,
    exclude: str | Sequence[str] = (),
    layout: str | None = None,
    pixel_max: float | None = None,
    file_column: str | None = None,
    label_column: str | None = None,
) -> Examples:
    """Any labelled images that `data.name=custom` reads, as one test set for a run.

    The images are prepared as the run's own were. Classes are matched by name: some may be missing,
    but none unknown.

    Args:
      path: as `data.path`.
      info: of the run's data.
      split: which to take, if the data has splits. By default `test`, or else `validation`.
      labels, exclude, layout, pixel_max, file_column, label_column: as the `data.*` fields of those
        names.

    Returns:
      Images, uint8 [N, H, W, C] of `info.shape`, and labels [N], numbered as the run's are.

    Example:
      >>> import tempfile
      >>> from sr_jax.data import DataInfo, load_test_set
      >>> with tempfile.TemporaryDirectory() as folder:
      ...     np.savez(f"{folder}/mine.npz", images=np.zeros((2, 5, 5), np.uint8), labels=["dog", "dog"])
      ...     load_test_set(f"{folder}/mine.npz", DataInfo((8, 8, 1), ("cat", "dog"))).labels.tolist()
      [1, 1]
    """
    fields = {"labels": labels, "exclude": exclude, "layout": layout, "pixel_max": pixel_max}
    table = read_test_set(
        path, info, split=split, file_column=file_column, label_column=label_column, **fields
    )
    return Examples(table.images, table.labels)


def read_test_set(
    path: storage.PathLike, info: DataInfo, *, split: str | None = None, **fields: object
) -> Table:
    """`load_test_set` as a table, which also has the images' keys.

    `fields` are its other keyword arguments.
    """
    if not (root := Path(path).expanduser()).exists():
        raise UserError(f"The test set {path} does not exist.")
    options = Options(
        **{name: FIELDS[f"data.{name}"].read(name, value) for name, value in fields.items()},
        run=info,
    )
    with Inventory(root, options.exclude) as inventory:
        listing = _listing(root, options, inventory)
        present = [name for name in reversed(SPLITS) if name in listing.origins]
        if split is None or (split == "test" and len(present) == 1):
            split = present[0]
        if split not in present:
            raise UserError(f"{root} has no split {split!r}. It has: {', '.join(present)}.")
        for other in set(present) - {split}:
            inventory.leave_out(_described(listing, other), f"the {split} split is tested")
        number = {text(name): label for label, name in enumerate(info.classes)}
        if unknown := [name for name in listing.classes_in(split) if text(name) not in number]:
            raise UserError(
                f"{root} has classes that the run was not trained on: {listed(unknown)}. Classes "
                f"are matched by name, and the run's are: {listed(info.classes)}. Rename them, or "
                "leave those images out."
            )
    table = _table(listing, [split], info.stored_shape)
    labels = np.array([number.get(text(name), -1) for name in listing.classes], np.int32)[
        table.labels
    ]
    return table._replace(images=images.centre_crop(table.images, info.shape), labels=labels)


def _described(listing: Listing, split: str) -> str:
    kind = f"{split} images" if len(listing.origins) > 1 else "images"
    return f"{len(listing.rows(split)):,} {kind} in {listing.origins[split]}"


def _check_classes(listing: Listing) -> None:
    """The training set must have at least two classes, and every class of the other splits."""
    origins = listing.origins
    if "train" not in origins:
        found = "; ".join(f"{split} images in {origin}" for split, origin in origins.items())
        raise UserError(
            f"There are no training images, only {found}. Name the training set `train`."
        )
    trained = set(listing.classes_in("train"))
    if len(trained) < 2:
        raise UserError(
            f"{origins['train']} has one class, {listed(trained)}, and at least two are needed. "
            "Give each class a folder, or give the labels as data.labels."
        )
    for split in origins:
        if unknown := [name for name in listing.classes_in(split) if name not in trained]:
            raise UserError(
                f"The {split} set, {origins[split]}, has classes that {origins['train']} lacks: "
                f"{listed(unknown)}. Name them as the training classes are named "
                f"({listed(sorted(trained))}), or leave them out."
            )


def _warn_of_held_out_beside(root: Path) -> None:
    """Tells the user who gave `data.path=cats/train` that `cats/test` is not read."""
    root = root.absolute()
    if (own := split_name(root.stem)).role == "train":
        with contextlib.suppress(UserError):
            names = {
                path: split_name(path.stem)
                for path in files.visible(root.parent)
                if path.suffix == root.suffix
            }
            if held := [
                path
                for path, (role, rest) in names.items()
                if role not in ("", "train") and rest == own.rest
            ]:
                console.warn(f"{listed(held)} is not used. To use it, set data.path={root.parent}.")


def _listing(root: Path, options: Options, inventory: Inventory) -> Listing:
    if root.is_dir():
        return _of_folder(inventory.scan(), options, inventory)
    if not root.is_file():
        raise UserError(f"{root} is neither a file nor a folder.")
    if (kind := _kind(root)) in ("npz", "Parquet"):
        return _of_kind(kind, [root], options, inventory)
    if kind or root.suffix.lower() in images.SUFFIXES:
        raise UserError(
            f"{root} is one {kind or 'image'} file. Give the folder of the whole data set."
        )
    raise UserError(
        f"{root} is {files.other_format(root) or 'of an unknown kind'}. What is read: "
        f"{_WHAT_IS_READ}."
    )


def _of_folder(top: Folder, options: Options, inventory: Inventory) -> Listing:
    others, pictures = top.all_others(), top.all_images()
    found = {
        kind: some
        for kind in ("IDX", "Parquet", "npz")
        if (some := [f for f in others if _kind(f) == kind])
    }
    if "npz" in found and (pictures or len(found) > 1):
        beside = [
            file for file in found.pop("npz") if file.parent == top.path and npz.holds_images(file)
        ]
        found |= {"npz": beside} if beside else {}
    # A few pictures beside the files of a data set are only its illustrations.
    has_pictures = bool(pictures) and (not found or len(pictures) > 3 or len(top.with_images) > 1)
    readings = [f"{kind} ({inventory.names(some[:3])})" for kind, some in found.items()]
    readings += [f"image files ({inventory.name(pictures[0])}, ...)"] if has_pictures else []
    if len(readings) > 1 and not (has_pictures and options.labels):
        inventory.problem(
            f"{top.path} could be read as {' or as '.join(readings)}. "
            "Give one as data.path, or leave the others out with data.exclude."
        )
    if has_pictures and (options.labels or "IDX" not in found):
        return _of_pictures(top, options, inventory)
    if not found:
        samples = sorted({file.suffix.lower(): file for file in reversed(others)}.values())[:10]
        causes = [
            f"{file} is {files.other_format(file) or 'not named as an image is'}."
            for file in samples
        ]
        raise UserError(
            "\n".join(
                [f"{top.path} has no images to read. What is read: {_WHAT_IS_READ}.", *causes]
            )
        )
    kind, used = next(iter(found.items()))
    inventory.leave_out_others(top, set(used))
    for file in pictures:
        inventory.leave_out(file, f"the {kind} data is read")
    return _of_kind(kind, used, options, inventory)


def _of_pictures(top: Folder, options: Options, inventory: Inventory) -> Listing:
    has_table = options.labels and options.labels != folders.AS_THEY_ARE
    tables = label_table.tables(str(options.labels), top.path) if has_table else []
    used = {
        file
        for file in top.all_others()
        for table in tables
        if file.name == table.name and file.samefile(table)
    }
    inventory.leave_out_others(top, used)
    if tables:
        listing = label_table.listing(top, tables, options, inventory)
    else:
        listing = folders.listing(top, options, inventory)
    if not options.run and (lists := _split_lists(top, used, listing.origins)):
        inventory.problem(
            f"{inventory.names(lists)} in {top.path} may say which images are held out, and would "
            "not be followed. To follow lists of files, give them all, as in "
            "data.labels=train.txt,test.txt. To split at random, leave them out with "
            "data.exclude."
        )
    return listing


def _split_lists(top: Folder, used: Collection[Path], splits: Collection[str]) -> list[Path]:
    """The text files that seem to give a split other than `splits`, by their name or by the words
    in them.
    """
    stems, found = {file.stem for file in top.all_images()}, []
    for file in top.all_others():
        suffix = file.suffix.lower()
        if (
            suffix not in (".txt", ".lst", ".csv", ".tsv", ".json", ".jsonl")
            or file in used
            or file.stem in stems
        ):
            continue
        role, says_split = split_name(file.stem).role, "split" in file.stem.lower()
        if role in splits or (suffix == ".txt" and not (role or says_split)):
            continue
        with contextlib.suppress(OSError), file.open(encoding="utf-8", errors="replace") as stream:
            words = {word.strip() for word in re.split(r'[\n,;\t|"/\\]', stream.read(1 << 24))}
            words.update(*[word.split() for word in words])
            named = stems.intersection(os.path.splitext(word)[0] for word in words).union(
                stems & words
            )
            has_held_out = role or {ROLES.get(word.lower(), "train") for word in words}.difference(
                splits
            )
            if (says_split and len(splits) == 1) or (
                has_held_out and len(named) >= min(20, len(stems) / 20)
            ):
                found.append(file)
    return found


def _kind(file: Path) -> str:
    by_suffix = {".npz": "npz", ".parquet": "Parquet", ".pq": "Parquet"}
    return by_suffix.get(file.suffix.lower(), "IDX" if arrays.IDX_NAME.fullmatch(file.name) else "")


def _of_kind(kind: str, found: list[Path], options: Options, inventory: Inventory) -> Listing:
    if kind == "Parquet":
        from sr_jax.data.custom import parquet  # noqa: PLC0415  Only Parquet needs Arrow.

        return parquet.listing(found, options, inventory)
    options.refuse(
        ("labels", "file_column", "label_column"),
        f"{kind} data has no table, and includes its labels",
    )
    return (npz.listing if kind == "npz" else arrays.idx_listing)(found, options, inventory)
