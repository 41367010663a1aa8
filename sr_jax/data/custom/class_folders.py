"""Images in class folders.

Decides which folders are splits and which are classes, and refuses what is ambiguous.
"""

import collections
import re
import shlex
from collections.abc import Collection
from typing import NamedTuple

from sr_jax.data import files
from sr_jax.data.custom import folder_tree, not_examples
from sr_jax.data.custom.decoding import File
from sr_jax.data.custom.folder_tree import Folder
from sr_jax.data.custom.not_examples import ANNOTATIONS, IMAGES
from sr_jax.data.custom.options import AS_THEY_ARE, Options
from sr_jax.data.custom.split_names import ROLES, by_split, require_one, split_name
from sr_jax.data.custom.survey import Survey, listed
from sr_jax.errors import UserError
from sr_jax.runtime import console

_NUMBERED_SPLIT = re.compile(r"(fold|split|part|set)[\W_]*\d+", re.IGNORECASE)
_BATCH = re.compile(
    r"(batch|part|day|session|run|cam|camera|sub|subject|shard)[\W_]*\w|\d{4}-\d\d.*", re.IGNORECASE
)
_LABEL_TABLE = re.compile(r"\.([ct]sv|jsonl)$|(label|annotation).*\.txt$")
_ALSO_CLASSES = ("train", "training", "valid", "dev", "development")
"""These name splits, but also a vehicle, an answer and so on."""
_IF_CLASSES = f"If they are classes, set data.labels={AS_THEY_ARE}."


class Split(NamedTuple):
    """Where a split is, for messages, and the name and folder of each of its classes."""

    origin: str
    classes: list[tuple[str, Folder]]


def find_splits(top: Folder, options: Options, survey: Survey) -> dict[str, Split]:
    """The splits under `top`.

    For a test set, the run's classes are known, which settles most cases.
    """
    known = set(options.run.classes if options.run else ())
    top = unwrapped(top, known, survey)
    names = {folder.name for folder in top.with_images}
    # A run may have a class called `train`, and the folder `train` may still be a split.
    has_known_deeper = any(
        inner.name in known for folder in top.with_images for inner in folder.with_images
    )
    are_known_classes = names and names <= known and not has_known_deeper
    if options.labels == AS_THEY_ARE or are_known_classes:
        return {"train": classes_in(top, survey)}
    if len(names) == 1 and not known:
        raise UserError(
            f"{top.path} has one folder of images, {listed(names)}, and so no classes. "
            f"{_give_labels(top)}"
        )

    splits = _splits_of_classes(top, known, survey) or _classes_of_splits(top, survey)
    if splits:
        return splits
    doubt = _names_against_classes(top) or _contents_against_classes(top)
    if doubt:
        survey.problem(f"{doubt} {_IF_CLASSES}")
    return {"train": classes_in(top, survey)}


def files_of(splits: dict[str, Split], options: Options, survey: Survey) -> list[File]:
    """Every image in the splits' class folders, and in the folders below those.

    None has a group yet.
    """
    homes = {home.real for split in splits.values() for _, home in split.classes}
    found = []
    per_branch = collections.Counter[str]()  # By the path from a class's folder.
    for split, (_, classes) in splits.items():
        for label, home in classes:
            for folder, branch in folder_tree.subfolders(home, homes, survey):
                found += [File(path, label, split) for path in folder.images]
                per_branch.update([branch] * len(folder.images))

    if options.labels != AS_THEY_ARE:
        _refuse_nested_splits(splits, survey)
        not_examples.refuse_by_name(found, per_branch, survey)
    if len(per_branch) > 1:
        counts = listed(
            f"{count:,} in {branch or 'the class folders'}"
            for branch, count in per_branch.most_common()
        )
        console.say(
            f"A class's subfolders all belong to it. Images: {counts}. data.exclude=NAME leaves "
            "one out."
        )
    return found


def unwrapped(folder: Folder, classes: Collection[str], survey: Survey | None = None) -> Folder:
    """Goes down through folders that hold only one folder of folders, as those of an unpacked
    archive do.
    """
    while len(folder.with_images) == 1:
        (inner,) = folder.with_images
        if not inner.with_images or inner.name in classes:
            break
        if survey:
            _refuse_strays(folder, f"beside {inner.name}", survey)
        folder = inner
    return folder


def classes_in(folder: Folder, survey: Survey, known: Collection[str] | None = None) -> Split:
    """The class folders in `folder`.

    If it is a split, `known` has the classes of the splits before it.
    """
    names = [inner.name for inner in folder.with_images]
    # As test/images and test/test do.
    only_holds_images = (
        known
        and len(names) == 1
        and names[0] not in known
        and (IMAGES.fullmatch(names[0]) or names[0] == folder.name)
    )
    if not names or only_holds_images:
        message = (
            f"{folder.path} has no class folders, so there are no labels. {_give_labels(folder)}"
        )
        if known is not None:
            message += f" Or leave the split out with data.exclude={shlex.quote(folder.name)}."
        raise UserError(message)
    _refuse_strays(folder, "beside the class folders", survey)
    return Split(str(folder.path), list(zip(names, folder.with_images, strict=True)))


def _splits_of_classes(top: Folder, known: set[str], survey: Survey) -> dict[str, Split]:
    """Reads the layout train/cat, test/cat.

    Returns nothing if the folders in `top` are not splits.
    """
    names = {folder: split_name(folder.name) for folder in top.with_images}
    has_several_roles = len({name.role for name in names.values()} - {""}) > 1
    candidates = [
        folder
        for folder, name in names.items()
        if name.is_plain or (name.role and has_several_roles)
    ]
    holds_classes = any(len(unwrapped(folder, known).with_images) > 1 for folder in candidates)
    if not holds_classes or all(_holds_splits(folder) for folder in names):
        return {}

    by_role = collections.defaultdict(list)
    # Of two folders with one role, the one with the plainest name comes first.
    for folder in sorted(names, key=lambda folder: folder.name.lower() not in ROLES):
        by_role[names[folder].role].append(folder)
    others = by_role.pop("", [])
    if others:
        with_role = listed(folder.name for folder in names if folder not in others)
        survey.problem(
            f"In {top.path}, {with_role} could be splits, but then "
            f"{listed(folder.name for folder in others)} would not be used. Rename each to train, "
            f"val or test, or leave it out with data.exclude. {_IF_CLASSES}"
        )
    _refuse_strays(top, "beside the splits", survey)
    for folder in top.folders:
        if not folder.has_images and split_name(folder.name).is_plain:
            survey.problem(
                f"{folder.path} has no images. Fill it, or leave it out with data.exclude."
            )

    splits = {}
    for split, folders in by_split(by_role, survey).items():
        require_one(split, [folder.name for folder in folders], survey)
        splits[split] = classes_in(unwrapped(folders[0], known, survey), survey, known)
        known = known | {name for name, _ in splits[split].classes}
    return splits


def _holds_splits(folder: Folder) -> bool:
    names = [inner.name for inner in folder.with_images]
    has_train = any(split_name(name).role == "train" for name in names)
    return has_train and any(_is_never_a_class(name) for name in names)


def _classes_of_splits(top: Folder, survey: Survey) -> dict[str, Split]:
    """Reads the layout cat/train, cat/test.

    Returns nothing if no class has a folder of held-out images.
    """
    names = {
        inner: split_name(inner.name) for folder in top.with_images for inner in folder.with_images
    }
    if not any(name.is_plain and name.is_held_out for name in names.values()):
        return {}
    to_pool = f"To pool all the folders of each class, set data.labels={AS_THEY_ARE}."

    in_every_split = set.intersection(*(_names_in(split_folder) for split_folder in names))
    deeper_classes = sorted(filter(_could_be_a_class, in_every_split))
    if len(deeper_classes) > 1:
        survey.problem(
            f"{listed(folder.name for folder in top.with_images)} in {top.path} could be the "
            f"classes, or data sets that each have the classes {listed(deeper_classes)}. Give one "
            f"as data.path, or use data.exclude. {to_pool}"
        )
    _refuse_strays(top, "beside the class folders", survey)

    by_role = collections.defaultdict(list)
    for folder in top.with_images:
        _refuse_strays(folder, "outside the class's splits", survey)
        for inner in folder.with_images:
            by_role[names[inner].role].append((folder.name, inner))
    others = [folder.path for _, folder in by_role.pop("", [])]
    if others:
        survey.problem(
            f"The class folders in {top.path} hold splits, but {survey.names(others)} is not "
            f"named as a split. Rename it, or leave it out with data.exclude. {to_pool}"
        )

    splits = {}
    for split, classes in by_split(by_role, survey).items():
        rivals = collections.defaultdict(list)
        for label, folder in classes:
            rivals[label].append(survey.name(folder.path))
        for paths in rivals.values():
            require_one(split, paths, survey)
        _, first_folder = classes[0]
        splits[split] = Split(str(top.path / "*" / first_folder.name), classes)
    return splits


def _names_against_classes(top: Folder) -> str | None:
    """Why the names of the folders in `top` suggest something other than classes, if they do."""
    names = [folder.name for folder in top.with_images]
    shown = f"{listed(names)} in {top.path}"
    read = [split_name(name) for name in names]
    rests_of_train = {name.rest for name in read if name.role == "train"}
    # seg_train and seg_test
    if any(name.is_held_out and name.rest in rests_of_train for name in read):
        return f"{shown} look like splits, and there are no labels. {_give_labels(top)}"
    held_out = [name for name in names if _is_never_a_class(name)]
    if held_out:
        return (
            f"{listed(held_out)} in {top.path} could be a class, or held-out images with no "
            "labels. Leave it out with data.exclude, or sort the images into train/CLASS and "
            f"test/CLASS.{_likely_tables(top)}"
        )
    if any(map(IMAGES.fullmatch, names)) and any(map(ANNOTATIONS.fullmatch, names)):
        return (
            f"{shown} look like images and their annotations. Leave the annotations out with "
            "data.exclude."
        )
    return None


def _contents_against_classes(top: Folder) -> str | None:
    """Why the folders within the folders in `top` suggest that those are the real classes, if they
    do.
    """
    folders = top.with_images
    shown = f"{listed(folder.name for folder in folders)} in {top.path}"
    contents = {folder: _names_in(unwrapped(folder, ())) for folder in folders}
    if _look_like_splits(contents):
        shared = set[str]().union(*contents.values())
        return (
            f"{shown} hold the same folders: {listed(sorted(shared))}. "
            "If they are splits, rename them to train, val and test, give one as data.path, or "
            "leave some out with data.exclude."
        )

    if _hold_patients(contents.values()):  # One class may well be by far the commonest.
        return None
    total = len(top.all_images())
    for folder, inner_names in contents.items():
        if len(inner_names) > 1 and not folder.images and len(folder.all_images()) > 0.75 * total:
            return (
                f"{folder.path} has nearly all the images, in folders of its own. If it is the "
                f"data set, give it as data.path. The folders are {shown}."
            )
    return None


def _hold_patients(contents: Collection[set[str]]) -> bool:
    """Whether all folders are divided as by patient: into several folders, or numbered ones."""
    are_numbered = all(re.search(r"\d", name) for names in contents for name in names)
    return min(map(len, contents), default=0) >= (1 if are_numbered else 2)


def _look_like_splits(contents: dict[Folder, set[str]]) -> bool:
    """Whether folders with these inner folders are like a/cat, a/dog, b/cat and b/dog."""
    if len(contents) < 2:
        return False
    inner_names = max(contents.values(), key=len)
    if len(inner_names) < 2 or not all(map(_could_be_a_class, inner_names)):
        return False
    if not all(names and names <= inner_names for names in contents.values()):
        return False
    if all(_NUMBERED_SPLIT.fullmatch(folder.name) for folder in contents):
        return True
    # Many classes that each have day1 and day2 are alike too, but a set has fewer splits than
    # classes.
    return len(contents) <= len(inner_names) and not all(map(_BATCH.fullmatch, inner_names))


def _names_in(folder: Folder) -> set[str]:
    return {inner.name for inner in folder.with_images}


def _is_never_a_class(name: str) -> bool:
    return split_name(name).is_plain and name.lower() not in _ALSO_CLASSES


def _could_be_a_class(name: str) -> bool:
    return not (IMAGES.fullmatch(name) or ANNOTATIONS.fullmatch(name))


def _give_labels(folder: Folder) -> str:
    return (
        "Give each class a folder of its own, or give a CSV of file names and labels as "
        f"data.labels.{_likely_tables(folder)}"
    )


def _likely_tables(folder: Folder) -> str:
    """A sentence that suggests the tables under `folder` as the labels, if it has any."""
    tables = [file for file in folder.all_others() if _LABEL_TABLE.search(file.name)]
    if not tables:
        return ""
    of_splits = [
        file for file in tables if split_name(file.stem).role or split_name(file.parent.name).role
    ]
    likely = ",".join(map(str, of_splits or tables[:1]))
    return f" Is it data.labels={shlex.quote(likely)}?"


def _refuse_strays(folder: Folder, where: str, survey: Survey) -> None:
    """Refuses images where only folders are read, and folders whose images are all in a format that
    is not read.
    """
    if folder.images:
        survey.problem(
            f"{len(folder.images):,} image(s) in {folder.path} lie {where}, and would not be "
            f"used: {survey.names(folder.images)}. Move them into a class's folder, or leave them "
            "out with data.exclude."
        )
    for inner in folder.folders:
        if inner.has_images:
            continue
        for file in inner.all_others():
            what = files.format_by_name(file.name, images_only=True)
            if what:
                survey.problem(
                    f"{inner.path} has no images that can be read: {file.name} is {what}. "
                    "Or leave the folder out with data.exclude."
                )
                break


def _refuse_nested_splits(splits: dict[str, Split], survey: Survey) -> None:
    """Refuses held-out images that would be read as training images, as in train/cat/val or
    train/val/cat.
    """
    if "train" not in splits:
        return
    nested = []
    for label, home in splits["train"].classes:
        _, *below = home.walk()
        is_class_of_folders = home.with_images and home.name == label
        suspects = [home, *below] if is_class_of_folders else below
        nested += [
            folder.path
            for folder in suspects
            if folder.has_images and _is_never_a_class(folder.name)
        ]
    if nested:
        survey.problem(
            f"{survey.names(nested)} in {survey.root} may be held out, and would be trained on. "
            "Put the splits side by side, as train/CLASS and test/CLASS, or leave it out with "
            "data.exclude."
        )
