"""Picks the reader for a path, and gives its images to a run, to train on or as a test set."""

import contextlib
import shlex
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sr_jax.data import files, picture_files, resizing
from sr_jax.data.custom import folder_tree, idx_files, image_files, npz
from sr_jax.data.custom.folder_tree import Folder
from sr_jax.data.custom.found_images import FoundImages
from sr_jax.data.custom.options import Options
from sr_jax.data.custom.split_names import split_name
from sr_jax.data.custom.stray_tables import HUB_TABLES
from sr_jax.data.custom.survey import Survey, listed, text
from sr_jax.data.types import SPLITS, DataInfo, Examples, Source, Table
from sr_jax.errors import UserError
from sr_jax.runtime import console, storage

WHAT_IS_READ = (
    "class folders, images with a CSV in data.labels, an .npz, Parquet files, or a folder of IDX "
    "files"
)
_MOST_ILLUSTRATIONS = 3
"""Up to this many pictures beside the files of a data set are taken to be illustrations of it."""


def source(path: str, options: Options, strict: bool = True) -> Source:
    """Lists the images at `path`, to train on. See `Survey` for `strict`."""
    root = files.existing(path)
    with Survey(root, options.exclude, strict) as survey:
        found = _find(root, options, survey)
    splits = [split for split in SPLITS if split in found.origins]
    console.say("Found " + "; ".join(_described(found, split) for split in splits) + ".")
    if "test" not in splits:
        _warn_of_held_out_beside(root)
    _check_classes(found)

    shape = found.shape()
    counts = {split: len(found.rows(split)) for split in splits}
    info = DataInfo(
        shape, found.classes, examples=counts, pixel_max=options.pixel_max, resize=options.resize
    )
    return Source(info, lambda: found.table(splits, shape))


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
      >>> info = DataInfo((8, 8, 1), ("cat", "dog"))
      >>> with tempfile.TemporaryDirectory() as folder:
      ...     file = f"{folder}/mine.npz"
      ...     np.savez(file, images=np.zeros((2, 5, 5), np.uint8), labels=["dog", "dog"])
      ...     load_test_set(file, info).labels.tolist()
      [1, 1]
    """
    if layout not in (None, "channels_last", "channels_first"):
        raise UserError(f"layout must be channels_last or channels_first, not {layout!r}.")
    if pixel_max is not None and not 0 < pixel_max < np.inf:
        raise UserError(f"pixel_max must be a number above 0, not {pixel_max!r}.")
    patterns = exclude.split(",") if isinstance(exclude, str) else exclude
    options = Options(
        labels=str(labels) if labels else None,
        file_column=file_column,
        label_column=label_column,
        exclude=tuple(pattern.strip() for pattern in patterns if pattern.strip()),
        layout=layout,
        pixel_max=pixel_max,
    )
    table = read_test_set(path, info, split, options)
    return Examples(table.images, table.labels)


def read_test_set(
    path: storage.PathLike, info: DataInfo, split: str | None, options: Options
) -> Table:
    """`load_test_set` as a table, which also has what identifies each image."""
    root = Path(path).expanduser()
    if not root.exists():
        raise UserError(f"The test set {path} does not exist.")
    options = options._replace(run=info, resize=info.resize)
    label_of = {text(name): label for label, name in enumerate(info.classes)}
    with Survey(root, options.exclude) as survey:
        found = _find(root, options, survey)
        split = _split_to_test(found, split, survey)
        unknown = [name for name in found.classes_in(split) if text(name) not in label_of]
        if unknown:
            raise UserError(
                f"{root} has classes that the run was not trained on: {listed(unknown)}. Classes "
                f"are matched by name, and the run's are: {listed(info.classes)}. Rename them, or "
                "leave those images out."
            )
    table = found.table([split], info.stored_shape)
    images = resizing.centre_crop(table.images, info.shape)
    label_in_run = np.array([label_of.get(text(name), -1) for name in found.classes], np.int32)
    return table._replace(images=images, labels=label_in_run[table.labels])


def _split_to_test(found: FoundImages, split: str | None, survey: Survey) -> str:
    present = [name for name in reversed(SPLITS) if name in found.origins]
    if split is None or (split == "test" and len(present) == 1):
        split = present[0]
    if split not in present:
        raise UserError(f"{survey.root} has no split {split!r}. It has: {', '.join(present)}.")
    for other in set(present) - {split}:
        survey.leave_out(_described(found, other), f"the {split} split is tested")
    return split


def _described(found: FoundImages, split: str) -> str:
    kind = f"{split} images" if len(found.origins) > 1 else "images"
    return f"{len(found.rows(split)):,} {kind} in {found.origins[split]}"


def _check_classes(found: FoundImages) -> None:
    """The training set must have at least two classes, and every class of the other splits."""
    origins = found.origins
    if "train" not in origins:
        others = "; ".join(f"{split} images in {origin}" for split, origin in origins.items())
        raise UserError(
            f"There are no training images, only {others}. Name the training set `train`."
        )
    trained = set(found.classes_in("train"))
    if len(trained) < 2:
        raise UserError(
            f"{origins['train']} has one class, {listed(trained)}, and at least two are needed. "
            "Give each class a folder, or give the labels as data.labels."
        )
    for split in origins:
        unknown = [name for name in found.classes_in(split) if name not in trained]
        if unknown:
            raise UserError(
                f"The {split} set, {origins[split]}, has classes that {origins['train']} lacks: "
                f"{listed(unknown)}. Name them as the training classes are named "
                f"({listed(sorted(trained))}), or leave them out."
            )


def _warn_of_held_out_beside(root: Path) -> None:
    """Tells the user who gave `data.path=cats/train` that `cats/test` is not read."""
    root = root.absolute()
    root_name = split_name(root.stem)
    if root_name.role != "train":
        return
    with contextlib.suppress(UserError):  # The user may not be allowed to list the folder above.
        held_out = []
        for sibling in files.visible(root.parent):
            name = split_name(sibling.stem)
            if sibling.suffix == root.suffix and name.is_held_out and name.rest == root_name.rest:
                held_out.append(sibling)
        if held_out:
            parent = shlex.quote(str(root.parent))
            console.warn(f"{listed(held_out)} is not used. To use it, set data.path={parent}.")


def _find(root: Path, options: Options, survey: Survey) -> FoundImages:
    if root.is_dir():
        return _find_in_folder(folder_tree.scan(survey), options, survey)
    if not root.is_file():
        raise UserError(f"{root} is neither a file nor a folder.")
    kind = _kind(root)
    if kind in ("npz", "Parquet"):
        return _find_in_files(kind, [root], options, survey)
    if kind or root.suffix.lower() in picture_files.SUFFIXES:
        raise UserError(
            f"{root} is one {kind or 'image'} file. Give the folder of the whole data set."
        )
    description = files.other_format(root) or "of an unknown kind"
    raise UserError(f"{root} is {description}. What is read: {WHAT_IS_READ}.")


def _find_in_folder(top: Folder, options: Options, survey: Survey) -> FoundImages:
    pictures = top.all_images()
    data_files = _data_files(top, has_pictures=bool(pictures))
    are_few = len(pictures) <= _MOST_ILLUSTRATIONS and len(top.with_images) <= 1
    are_illustrations = are_few and bool(data_files)
    has_pictures = bool(pictures) and not are_illustrations

    readings = [f"{kind} ({survey.names(paths[:3])})" for kind, paths in data_files.items()]
    if has_pictures:
        readings.append(f"image files ({survey.name(pictures[0])}, ...)")
    if len(readings) > 1 and not (has_pictures and options.labels):
        survey.problem(
            f"{top.path} could be read as {' or as '.join(readings)}. "
            "Give one as data.path, or leave the others out with data.exclude."
        )
    if has_pictures and (options.labels or "IDX" not in data_files):
        return image_files.find(top, options, survey)
    if not data_files:
        raise _nothing_to_read(top)

    kind, used = next(iter(data_files.items()))
    folder_tree.leave_out_others(top, survey, set(used))
    for file in pictures:
        survey.leave_out(file, f"the {kind} data is read")
    return _find_in_files(kind, used, options, survey)


def _data_files(top: Folder, has_pictures: bool) -> dict[str, list[Path]]:
    """The files under `top` that hold many images each, by their kind."""
    by_kind: dict[str, list[Path]] = {"IDX": [], "Parquet": [], "npz": []}
    for file in top.all_others():
        kind = _kind(file)
        is_table_of_labels = has_pictures and file.name in HUB_TABLES
        if kind and not is_table_of_labels:
            by_kind[kind].append(file)
    # Beside other data, an .npz is often only features or statistics of it.
    if has_pictures or by_kind["IDX"] or by_kind["Parquet"]:
        at_top = [file for file in by_kind["npz"] if file.parent == top.path]
        by_kind["npz"] = [file for file in at_top if npz.holds_images(file)]
    return {kind: paths for kind, paths in by_kind.items() if paths}


def _nothing_to_read(top: Folder) -> UserError:
    first_with_suffix: dict[str, Path] = {}
    for file in top.all_others():
        first_with_suffix.setdefault(file.suffix.lower(), file)
    lines = [f"{top.path} has no images to read. What is read: {WHAT_IS_READ}."]
    for file in sorted(first_with_suffix.values())[:10]:
        description = files.other_format(file) or "not named as an image is"
        lines.append(f"{file} is {description}.")
    return UserError("\n".join(lines))


def _kind(file: Path) -> str:
    """`npz`, `Parquet` or `IDX`, or "" for any other file."""
    if idx_files.NAME.fullmatch(file.name):
        return "IDX"
    return {".npz": "npz", ".parquet": "Parquet", ".pq": "Parquet"}.get(file.suffix.lower(), "")


def _find_in_files(kind: str, paths: list[Path], options: Options, survey: Survey) -> FoundImages:
    if kind == "Parquet":
        from sr_jax.data.custom import parquet  # noqa: PLC0415  Only Parquet needs Arrow.

        return parquet.find(paths, options, survey)
    options.refuse(
        ("labels", "file_column", "label_column"),
        f"{kind} data has no table, and includes its labels",
    )
    reader = npz if kind == "npz" else idx_files
    return reader.find(paths, options, survey)
