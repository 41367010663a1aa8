"""Images in class folders.

Decides which folders are splits and which are classes, and refuses what is ambiguous.
"""

import collections
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from sr_jax.data import files
from sr_jax.data.custom import pictures
from sr_jax.data.custom.inventory import Folder, Inventory, listed
from sr_jax.data.custom.listing import (
    ROLES,
    Listing,
    Options,
    by_split,
    groups_in_paths,
    require_one,
    split_name,
)
from sr_jax.errors import UserError
from sr_jax.runtime import console

AS_THEY_ARE = "folders"
"""The value of `data.labels` which says that the folders in `data.path` are the classes, whatever
their names.
"""

_IMAGES = re.compile(r"(jpeg)?(images?|imgs?)", re.IGNORECASE)
_ANNOTATIONS = re.compile(
    r"masks?|seg|segmentations?|annotations?|labels?|gt|ground_?truth|thumbs?|thumbnails?|depth",
    re.IGNORECASE,
)
_ANNOTATION_ENDING = re.compile(rf"[\W_]({_ANNOTATIONS.pattern})(_\d+)?$", re.IGNORECASE)
_NUMBERED_SPLIT = re.compile(r"(fold|split|part|set)[\W_]*\d+", re.IGNORECASE)
_BATCH = re.compile(
    r"(batch|part|day|session|run|cam|camera|sub|subject|shard)[\W_]*\w|\d{4}-\d\d.*", re.IGNORECASE
)
_IF_CLASSES = f"If they are classes, set data.labels={AS_THEY_ARE}."


class _Split(NamedTuple):
    """Where a split is, for messages, and the name and folder of each of its classes."""

    origin: str
    classes: list[tuple[str, Folder]]


def list_images(folder: Path) -> list[Path]:
    """The image files in a folder and below it, in sorted order.

    Other entries are named and left out.
    """
    with Inventory(folder, strict=False) as inventory:
        top = inventory.scan()
        inventory.leave_out_others(top)
        found = [
            file for inner, _ in _subfolders(top, {top.real}, inventory) for file in inner.images
        ]
        return sorted(found, key=pictures.sort_key)


def listing(top: Folder, options: Options, inventory: Inventory) -> Listing:
    """Gives every image under `top` a split and a class."""
    options.refuse(
        ("file_column", "label_column"), "class folders have no table. Give a CSV as data.labels"
    )
    splits = _splits(top, options, inventory)
    homes = {folder.real for split in splits.values() for _, folder in split.classes}
    rows, branches = [], collections.Counter[str]()
    for split, (_, classes) in splits.items():
        for label, home in classes:
            for folder, branch in _subfolders(home, homes, inventory):
                rows += [pictures.File(file, label, split, "") for file in folder.images]
                branches[branch] += len(folder.images)
    if options.labels != AS_THEY_ARE:
        _refuse_nested_splits(splits, inventory)
        _refuse_other_than_examples(rows, +branches, inventory)
    if len(+branches) > 1:
        counts = listed(
            f"{n:,} in {branch or 'the class folders'}" for branch, n in (+branches).most_common()
        )
        console.say(
            f"A class's subfolders all belong to it. Images: {counts}. data.exclude=NAME leaves "
            "one out."
        )
    if options.groups:
        groups = groups_in_paths(options.groups, (inventory.name(row.path) for row in rows))
        rows = [row._replace(group=group) for row, group in zip(rows, groups, strict=True)]
    return pictures.of_files(
        {name: split.origin for name, split in splits.items()}, rows, options, inventory
    )


def _subfolders(
    home: Folder, homes: set[Path], inventory: Inventory
) -> Iterator[tuple[Folder, str]]:
    """A class's folder and those below it, each with its path from `home`.

    Links to any of `homes` are not followed.
    """
    seen, waiting = set(), [(home, "")]
    while waiting:
        folder, branch = waiting.pop()
        is_inner_link = folder is not home and folder.is_link
        if folder.real in seen or (
            is_inner_link and any(_overlap(folder.real, other) for other in homes)
        ):
            inventory.leave_out(folder.path, "a link to a folder that is read already")
        else:
            seen.add(folder.real)
            yield folder, branch
            waiting += [(inner, f"{branch}{inner.name}/") for inner in folder.with_images]


def _overlap(one: Path, other: Path) -> bool:
    return all(a == b for a, b in zip(one.parts, other.parts, strict=False))


def _splits(top: Folder, options: Options, inventory: Inventory) -> dict[str, _Split]:
    """The splits under `top`.

    For a test set, the run's classes are known, which settles most cases.
    """
    known = set(options.run.classes if options.run else ())
    top = _unwrapped(top, known, inventory)
    names = {folder.name for folder in top.with_images}
    # A run may have a class called `train`, and the folder `train` may still be a split.
    holds_known = any(
        inner.name in known for folder in top.with_images for inner in folder.with_images
    )
    if options.labels == AS_THEY_ARE or (names and names <= known and not holds_known):
        return {"train": _classes_in(top, inventory)}
    if len(names) == 1 and not known:
        raise UserError(
            f"{top.path} has one folder of images, {listed(names)}, and so no classes. "
            f"{_give_labels(top)}"
        )
    if found := _splits_of_classes(top, known, inventory) or _classes_of_splits(top, inventory):
        return found
    if doubt := _why_not_classes(top):
        inventory.problem(f"{doubt} {_IF_CLASSES}")
    return {"train": _classes_in(top, inventory)}


def _unwrapped(folder: Folder, classes: set[str], inventory: Inventory | None = None) -> Folder:
    """Goes down through folders that hold only one folder of folders, as those of an unpacked
    archive do.
    """
    while (
        len(inner := folder.with_images) == 1
        and inner[0].with_images
        and inner[0].name not in classes
    ):
        if inventory:
            _refuse_strays(folder, "beside " + inner[0].name, inventory)
        folder = inner[0]
    return folder


def _splits_of_classes(top: Folder, known: set[str], inventory: Inventory) -> dict[str, _Split]:
    """Reads the layout train/cat, test/cat.

    Returns nothing if the folders in `top` are not splits.
    """
    names = {folder: split_name(folder.name) for folder in top.with_images}
    has_pair = len({name.role for name in names.values()} - {""}) > 1
    candidates = [
        folder for folder, name in names.items() if name.role and (name.is_plain or has_pair)
    ]
    if all(map(_holds_splits, names)) or not any(
        len(_unwrapped(f, known).with_images) > 1 for f in candidates
    ):
        return {}
    by_role = collections.defaultdict(list)
    for folder in sorted(names, key=lambda folder: folder.name.lower() not in ROLES):
        by_role[names[folder].role].append(folder)
    if others := by_role.pop("", None):
        inventory.problem(
            f"In {top.path}, {listed(f.name for f in names if f not in others)} could be splits, "
            f"but then {listed(f.name for f in others)} would not be used. Rename each to train, "
            f"val or test, or leave it out with data.exclude. {_IF_CLASSES}"
        )
    _refuse_strays(top, "beside the splits", inventory)
    for folder in top.folders:
        if not folder.has_images and split_name(folder.name).is_plain:
            inventory.problem(
                f"{folder.path} has no images. Fill it, or leave it out with data.exclude."
            )
    splits = {}
    for split, folders in by_split(by_role, inventory).items():
        require_one(split, [folder.name for folder in folders], inventory)
        splits[split] = _classes_in(_unwrapped(folders[0], known, inventory), inventory, known)
        known = known | {name for name, _ in splits[split].classes}
    return splits


def _holds_splits(folder: Folder) -> bool:
    names = [inner.name for inner in folder.with_images]
    return any(split_name(name).role == "train" for name in names) and any(
        map(_is_never_a_class, names)
    )


def _classes_of_splits(top: Folder, inventory: Inventory) -> dict[str, _Split]:
    """Reads the layout cat/train, cat/test.

    Returns nothing if no class has a folder of held-out images.
    """
    names = {
        inner: split_name(inner.name) for folder in top.with_images for inner in folder.with_images
    }
    if not any(name.is_plain and name.role != "train" for name in names.values()):
        return {}
    pool = f"To pool all the folders of each class, set data.labels={AS_THEY_ARE}."
    shared = set.intersection(*({deeper.name for deeper in inner.with_images} for inner in names))
    if len(deeper := sorted(filter(_could_be_a_class, shared))) > 1:
        inventory.problem(
            f"{listed(folder.name for folder in top.with_images)} in {top.path} could be the "
            f"classes, or data sets that each have the classes {listed(deeper)}. Give one as "
            f"data.path, or use data.exclude. {pool}"
        )
    _refuse_strays(top, "beside the class folders", inventory)
    by_role = collections.defaultdict(list)
    for folder in top.with_images:
        _refuse_strays(folder, "outside the class's splits", inventory)
        for inner in folder.with_images:
            by_role[names[inner].role].append((folder.name, inner))
    if others := by_role.pop("", None):
        inventory.problem(
            f"The class folders in {top.path} hold splits, but "
            f"{inventory.names(f.path for _, f in others)} is not named as a split. Rename it, or "
            f"leave it out with data.exclude. {pool}"
        )
    splits = {}
    for split, classes in by_split(by_role, inventory).items():
        for _, rivals in itertools.groupby(
            sorted(classes, key=lambda pair: pair[0]), key=lambda pair: pair[0]
        ):
            require_one(split, [inventory.name(folder.path) for _, folder in rivals], inventory)
        splits[split] = _Split(str(top.path / "*" / classes[0][1].name), classes)
    return splits


def _why_not_classes(top: Folder) -> str | None:
    """The reason why the folders in `top` might be something other than classes, if there is one."""
    folders, names = top.with_images, [folder.name for folder in top.with_images]
    shown = f"{listed(names)} in {top.path}"
    rests_of_train = {rest for role, rest in map(split_name, names) if role == "train"}
    if any(
        role not in ("", "train") and rest in rests_of_train
        for role, rest in map(split_name, names)
    ):
        return f"{shown} look like splits, and there are no labels. {_give_labels(top)}"
    if held := [name for name in names if _is_never_a_class(name)]:
        return (
            f"{listed(held)} in {top.path} could be a class, or held-out images with no labels. "
            "Leave it out with data.exclude, or sort the images into train/CLASS and test/CLASS."
        )
    if any(map(_IMAGES.fullmatch, names)) and any(map(_ANNOTATIONS.fullmatch, names)):
        return (
            f"{shown} look like images and their "
            "annotations. Leave the annotations out with data.exclude."
        )
    inner = [{inner.name for inner in _unwrapped(folder, set()).with_images} for folder in folders]
    most: set[str] = max(inner, key=len, default=set())
    are_alike = min(len(folders), len(most)) > 1 and all(some and some <= most for some in inner)
    are_few = len(folders) <= len(most) and not all(map(_BATCH.fullmatch, most))
    if (
        are_alike
        and all(map(_could_be_a_class, most))
        and (are_few or all(map(_NUMBERED_SPLIT.fullmatch, names)))
    ):
        return (
            f"{shown} hold the same folders: {listed(sorted(most))}. If they are splits, rename "
            "them to train, val and test, give one as data.path, or leave some out with "
            "data.exclude."
        )
    total = len(top.all_images())
    for folder, classes in zip(folders, inner, strict=True):
        if len(classes) > 1 and not folder.images and len(folder.all_images()) > 0.75 * total:
            return (
                f"{folder.path} has nearly all the images, in folders of its own. If it is the "
                f"data set, give it as data.path. The folders are {shown}."
            )
    return None


def _is_never_a_class(name: str) -> bool:
    return split_name(name).is_plain and name.lower() not in (
        "train",
        "training",
        "valid",
        "dev",
        "development",
    )


def _could_be_a_class(name: str) -> bool:
    return not (_IMAGES.fullmatch(name) or _ANNOTATIONS.fullmatch(name))


def _classes_in(folder: Folder, inventory: Inventory, known: set[str] | None = None) -> _Split:
    """The class folders in `folder`.

    If it is a split, `known` has the classes of the splits before it.
    """
    names = [inner.name for inner in folder.with_images]
    if not names or (
        known and len(names) == 1 and names[0] not in known and _IMAGES.fullmatch(names[0])
    ):
        leave = "" if known is None else f" Or leave the split out with data.exclude={folder.name}."
        raise UserError(
            f"{folder.path} has no class folders, so there are no labels. "
            f"{_give_labels(folder)}{leave}"
        )
    _refuse_strays(folder, "beside the class folders", inventory)
    return _Split(str(folder.path), list(zip(names, folder.with_images, strict=True)))


def _give_labels(folder: Folder) -> str:
    tables = [
        file
        for file in folder.all_others()
        if re.search(r"\.[ct]sv$|(label|annotation).*\.txt$", file.name)
    ]
    guess = f" Is it data.labels={tables[0]}?" if tables else ""
    return (
        "Give each class a folder of its own, or "
        f"give a CSV of file names and labels as data.labels.{guess}"
    )


def _refuse_strays(folder: Folder, where: str, inventory: Inventory) -> None:
    """Refuses images where only folders are read, and folders whose images are all in a format that
    is not read.
    """
    if folder.images:
        inventory.problem(
            f"{len(folder.images):,} image(s) in {folder.path} lie {where}, and would not be "
            f"used: {inventory.names(folder.images)}. Move them into a class's folder, or leave "
            "them out with data.exclude."
        )
    for inner in folder.folders:
        for file in [] if inner.has_images else inner.all_others():
            if what := files.format_by_name(file.name, images_only=True):
                inventory.problem(
                    f"{inner.path} has no images that can be read: {file.name} is {what}. "
                    "Or leave the folder out with data.exclude."
                )
                break


def _refuse_nested_splits(splits: dict[str, _Split], inventory: Inventory) -> None:
    """Refuses held-out images that would be read as training images, as in train/cat/val or
    train/val/cat.
    """
    nested = [
        inner.path
        for name, folder in (splits["train"].classes if "train" in splits else ())
        for inner in folder.walk()
        if inner.has_images and (inner is not folder or (inner.with_images and name == inner.name))
        if _is_never_a_class(inner.name)
    ]
    if nested:
        inventory.problem(
            f"{inventory.names(nested)} in {inventory.root} may be held out, and would be trained "
            "on. Put the splits side by side, as train/CLASS and test/CLASS, or leave it out "
            "with data.exclude."
        )


def _refuse_other_than_examples(
    rows: list[pictures.File], branches: dict[str, int], inventory: Inventory
) -> None:
    """Refuses masks and the like among the images, and a folder of unlabelled images among the
    classes.
    """
    if_examples = f"If they are examples like the others, set data.labels={AS_THEY_ARE}."
    masks = [branch for branch in branches if any(map(_ANNOTATIONS.fullmatch, branch.split("/")))]
    if 0 < len(masks) < len(branches):
        inventory.problem(
            "The classes have annotations beside their images: "
            f"{listed(f'{branches[b]:,} in {b}' for b in masks)}. Leave them out with "
            f"data.exclude={masks[0].rstrip('/')}. {if_examples}"
        )
    stems = {row.path.stem for row in rows}
    endings = {
        row.path: match for row in rows if (match := _ANNOTATION_ENDING.search(row.path.stem))
    }
    has_twins = any(path.stem[: match.start()] in stems for path, match in endings.items())
    if has_twins or len(rows) / 4 <= len(endings) < len(rows):
        path, match = next(iter(endings.items()))
        inventory.problem(
            f"{len(endings):,} files are named as annotations are, such as {inventory.name(path)}. "
            f"Leave them out with data.exclude='*{match[0]}.*'. {if_examples}"
        )
    for label in {row.label for row in rows if row.label.lower() in ("unlabeled", "unlabelled")}:
        inventory.problem(
            f"A missing label is not a class. Set data.exclude={label} to leave out those images."
        )
