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
from sr_jax.data.custom.split_names import ROLES, by_split, first_role, require_one, split_name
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
_TO_POOL = f"To pool all the folders of each class, set data.labels={AS_THEY_ARE}."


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
    names = _names_in(top)
    # A run may have a class called `train`, and the folder `train` may still be a split.
    has_known_deeper = any(_names_in(folder) & known for folder in top.with_images)
    are_known_classes = bool(names) and names <= known and not has_known_deeper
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
    """Every image in the splits' class folders and below them, still without its group."""
    homes = {home.real for split in splits.values() for _, home in split.classes}
    images = []
    per_branch = collections.Counter[str]()  # A branch is a folder's path from its class's folder.
    for split, (_, classes) in splits.items():
        for label, home in classes:
            for folder, branch in folder_tree.subfolders(home, homes, survey):
                images += [File(path, label, split) for path in folder.images]
                if folder.images:
                    per_branch[branch] += len(folder.images)

    if options.labels != AS_THEY_ARE:
        _refuse_nested_splits(splits, survey)
        not_examples.refuse_by_name(images, per_branch, survey)
    if len(per_branch) > 1:
        _report_branches(per_branch)
    return images


def _report_branches(per_branch: collections.Counter[str]) -> None:
    counts = []
    for branch, count in per_branch.most_common():
        place = branch or "the class folders"
        counts.append(f"{count:,} in {place}")
    console.say(
        f"A class's subfolders all belong to it. Images: {listed(counts)}. data.exclude=NAME "
        "leaves one out."
    )


def unwrapped(folder: Folder, classes: Collection[str], survey: Survey | None = None) -> Folder:
    """Goes down through folders that hold only one folder of folders, as unpacked archives do."""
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
    if not names or _only_holds_images(folder, known):
        message = (
            f"{folder.path} has no class folders, so there are no labels. {_give_labels(folder)}"
        )
        if known is not None:
            message += f" Or leave the split out with data.exclude={shlex.quote(folder.name)}."
        raise UserError(message)
    _refuse_strays(folder, "beside the class folders", survey)
    return Split(str(folder.path), list(zip(names, folder.with_images, strict=True)))


def _only_holds_images(folder: Folder, known: Collection[str] | None) -> bool:
    """Whether a split has one folder that is not a class, such as test/images or test/test."""
    if not known or len(folder.with_images) != 1:
        return False
    name = folder.with_images[0].name
    if name in known:
        return False
    return bool(IMAGES.fullmatch(name)) or name == folder.name


def _splits_of_classes(top: Folder, known: set[str], survey: Survey) -> dict[str, Split]:
    """Reads the layout train/cat, test/cat.

    Returns nothing if the folders in `top` are not splits.
    """
    if not _are_splits(top.with_images, known):
        return {}

    by_role = collections.defaultdict(list)
    # Of two folders with one role, the one with the plainest name comes first.
    for folder in sorted(top.with_images, key=lambda folder: folder.name.lower() not in ROLES):
        by_role[split_name(folder.name).role].append(folder)
    others = by_role.pop("", [])
    if others:
        with_role = listed(folder.name for folder in top.with_images if folder not in others)
        survey.problem(
            f"In {top.path}, {with_role} could be splits, but then "
            f"{listed(folder.name for folder in others)} would not be used. Rename each to train, "
            f"val or test, or leave it out with data.exclude. {_IF_CLASSES}"
        )
    _refuse_strays(top, "beside the splits", survey)
    _refuse_empty_splits(top, survey)

    splits = {}
    for split, folders in by_split(by_role, survey).items():
        require_one(split, [folder.name for folder in folders], survey)
        inner = unwrapped(folders[0], known, survey)
        splits[split] = classes_in(inner, survey, known)
        known = known | {name for name, _ in splits[split].classes}
    return splits


def _are_splits(folders: list[Folder], known: set[str]) -> bool:
    """Whether a folder that is named as a split holds classes, unless all the folders hold splits.

    A name with other words, such as `seg_train`, counts only beside a name with another role.
    """
    names = {folder: split_name(folder.name) for folder in folders}
    roles = {name.role for name in names.values() if name.role}
    if len(roles) > 1:
        candidates = [folder for folder, name in names.items() if name.role]
    else:
        candidates = [folder for folder, name in names.items() if name.is_plain]
    holds_classes = any(len(unwrapped(folder, known).with_images) > 1 for folder in candidates)
    return holds_classes and not all(_holds_splits(folder) for folder in folders)


def _refuse_empty_splits(top: Folder, survey: Survey) -> None:
    for folder in top.folders:
        if not folder.has_images and split_name(folder.name).is_plain:
            survey.problem(
                f"{folder.path} has no images. Fill it, or leave it out with data.exclude."
            )


def _holds_splits(folder: Folder) -> bool:
    names = [inner.name for inner in folder.with_images]
    has_train = any(split_name(name).role == "train" for name in names)
    return has_train and any(_is_never_a_class(name) for name in names)


def _classes_of_splits(top: Folder, survey: Survey) -> dict[str, Split]:
    """Reads the layout cat/train, cat/test.

    Returns nothing if no class has a folder of held-out images.
    """
    split_folders = [inner for folder in top.with_images for inner in folder.with_images]
    names = (split_name(folder.name) for folder in split_folders)
    if not any(name.is_plain and name.is_held_out for name in names):
        return {}
    _refuse_several_data_sets(top, split_folders, survey)
    _refuse_strays(top, "beside the class folders", survey)

    by_role = collections.defaultdict(list)
    for folder in top.with_images:
        _refuse_strays(folder, "outside the class's splits", survey)
        for inner in folder.with_images:
            by_role[split_name(inner.name).role].append((folder.name, inner))
    others = [folder.path for _, folder in by_role.pop("", [])]
    if others:
        survey.problem(
            f"The class folders in {top.path} hold splits, but {survey.names(others)} is not "
            f"named as a split. Rename it, or leave it out with data.exclude. {_TO_POOL}"
        )

    splits = {}
    for split, classes in by_split(by_role, survey).items():
        paths_by_class = collections.defaultdict(list)
        for label, folder in classes:
            paths_by_class[label].append(survey.name(folder.path))
        for paths in paths_by_class.values():
            require_one(split, paths, survey)
        _, first_folder = classes[0]
        splits[split] = Split(str(top.path / "*" / first_folder.name), classes)
    return splits


def _refuse_several_data_sets(top: Folder, split_folders: list[Folder], survey: Survey) -> None:
    """Refuses a layout such as a/train/cat and b/train/cat, in which `a` may be a data set."""
    in_every_split = set.intersection(*(_names_in(folder) for folder in split_folders))
    deeper_classes = sorted(filter(_could_be_a_class, in_every_split))
    if len(deeper_classes) > 1:
        survey.problem(
            f"{listed(folder.name for folder in top.with_images)} in {top.path} could be the "
            f"classes, or data sets that each have the classes {listed(deeper_classes)}. Give one "
            f"as data.path, or use data.exclude. {_TO_POOL}"
        )


def _names_against_classes(top: Folder) -> str | None:
    """Why the names of the folders in `top` suggest something other than classes, if they do."""
    names = [folder.name for folder in top.with_images]
    shown = f"{listed(names)} in {top.path}"
    parsed = [split_name(name) for name in names]
    rests_of_train = {name.rest for name in parsed if name.role == "train"}
    # Such a pair is seg_train and seg_test.
    if any(name.is_held_out and name.rest in rests_of_train for name in parsed):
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
    """Why the folders one level further down may be the real classes, if there is a reason."""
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
    folders_needed = 1 if are_numbered else 2
    return min(map(len, contents), default=0) >= folders_needed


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
    of_splits = [file for file in tables if first_role([file.stem, file.parent.name])]
    likely = ",".join(map(str, of_splits)) if of_splits else str(tables[0])
    return f" Is it data.labels={shlex.quote(likely)}?"


def _refuse_strays(folder: Folder, where: str, survey: Survey) -> None:
    """Refuses images where only folders are read, and folders that have only unreadable formats."""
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
            other_format = files.format_by_name(file.name, images_only=True)
            if other_format:
                survey.problem(
                    f"{inner.path} has no images that can be read: {file.name} is {other_format}. "
                    "Or leave the folder out with data.exclude."
                )
                break


def _refuse_nested_splits(splits: dict[str, Split], survey: Survey) -> None:
    """Refuses held-out images that would be trained on, as in train/cat/val or train/val/cat."""
    if "train" not in splits:
        return
    nested = []
    for label, home in splits["train"].classes:
        _, *below = home.walk()
        is_class_of_folders = bool(home.with_images) and home.name == label
        suspects = [home, *below] if is_class_of_folders else below
        for folder in suspects:
            if folder.has_images and _is_never_a_class(folder.name):
                nested.append(folder.path)
    if nested:
        survey.problem(
            f"{survey.names(nested)} in {survey.root} may be held out, and would be trained on. "
            "Put the splits side by side, as train/CLASS and test/CLASS, or leave it out with "
            "data.exclude."
        )
