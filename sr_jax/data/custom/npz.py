"""Finds the images, labels and groups among the arrays of an .npz, or of one for each split."""

import collections
import math
from pathlib import Path
from typing import NamedTuple

from sr_jax.data.custom import arrays, columns, groups
from sr_jax.data.custom.found_images import FoundImages
from sr_jax.data.custom.npz_members import Member, members_of
from sr_jax.data.custom.options import Options
from sr_jax.data.custom.split_names import ROLES, by_split, require_one, split_name
from sr_jax.data.custom.survey import Survey, listed
from sr_jax.errors import UserError

_IMAGE_WORDS = ("x", "images", "image", "imgs", "img", "pixels", "inputs", "data", "features")
_LABEL_WORDS = ("y", "labels", "label", "targets", "target")
_KINDS = dict.fromkeys(_IMAGE_WORDS, "images") | dict.fromkeys(_LABEL_WORDS, "labels")
"""A word in an array's name -> what the array holds. The more usual words come first."""
_ROLES = {**ROLES, "tr": "train", "te": "test", "va": "validation", "": ""}


class _Meaning(NamedTuple):
    """What an array's name says.

    Attributes:
      role: is "" if the name has none.
      kind: `images`, `labels` or `groups`.
    """

    member: Member
    role: str
    kind: str


def holds_images(file: Path) -> bool:
    """Whether an .npz looks like a data set, and not like something that is kept beside one."""
    try:
        members = members_of(file, "", Survey(file))
    except UserError:
        return False
    return len(members) > 1 and any(member.could_be_images for member in members)


def find(paths: list[Path], options: Options, survey: Survey) -> FoundImages:
    """Takes each array as a split's images, labels or groups, or reports it as left out."""
    members, meanings = _read_names(paths, options, survey)
    images = _by_split(meanings, "images", survey)
    labels = _by_split(meanings, "labels", survey)
    group_arrays = _by_split(meanings, "groups", survey)
    contents = f"It has: {listed(member.name for member in members) or 'nothing'}."
    if not images:
        raise UserError(
            f"{listed(paths)} needs `images` and `labels`, or x_train and y_train. {contents}"
        )

    splits = {}
    used = []
    for split in images | labels:
        if split not in images or split not in labels:
            present = images[split] if split in images else labels[split]
            absent = "labels" if split in images else "images"
            raise UserError(
                f"{listed(paths)} has {present[0].name} but no {absent} for it. Add them, "
                f"or leave it out with data.exclude. {contents}"
            )
        image_array, label_array = _likeliest(split, images[split], labels[split], survey)
        group = group_arrays[split][0] if split in group_arrays else None
        if options.groups and not (group and _has_one_for_each(group, image_array)):
            raise groups.refusal(
                f"data.groups={options.groups} needs an array with one value for each image of "
                f"{image_array.name}, named {options.groups}_{split}, or {options.groups} in a "
                f"file without splits. {contents}",
                options,
            )
        splits[split] = arrays.Split(
            image_array.stored(), label_array.stored(), group.stored() if group else None
        )
        used += [*images[split], *labels[split], group]

    has_splits = any(meaning.role for meaning in meanings if meaning.kind == "images")
    first_images = next(iter(images.values()))[0]
    for member in members:
        if member not in used:
            _leave_out(member, first_images, has_splits, survey)
    return arrays.find(splits, options, survey)


def _has_one_for_each(values: Member, images: Member) -> bool:
    return bool(images.shape) and math.prod(values.shape) == images.shape[0]


def _read_names(
    paths: list[Path], options: Options, survey: Survey
) -> tuple[list[Member], list[_Meaning]]:
    """All the arrays, and the meanings of those whose names have one."""
    has_several_files = len(paths) > 1
    if has_several_files and not all(split_name(file.stem).role for file in paths):
        raise UserError(
            f"{survey.root} has several .npz files: {survey.names(paths)}. Give one as data.path, "
            "name them train, val and test, or leave some out with data.exclude."
        )
    members = []
    meanings = []
    for file in paths:
        role_of_file = split_name(file.stem).role if has_several_files else ""
        prefix = f"{file.name}/" if has_several_files else ""
        in_file = members_of(file, prefix, survey)
        members += in_file
        for meaning in _meanings(in_file, options.groups):
            meanings.append(meaning._replace(role=meaning.role or role_of_file))
    return members, meanings


def _meanings(members: list[Member], groups_name: str | None) -> list[_Meaning]:
    """The meanings of the arrays that have one, the likeliest first."""
    known = _meanings_by_name(members, groups_name)
    pair = _lone_pair(members, known)
    if pair:
        return pair + [meaning for meaning in known if meaning.kind == "groups"]

    def is_flattened(meaning: _Meaning) -> bool:
        return meaning.kind == "images" and not meaning.member.could_be_images

    # scikit-learn's sets have both `images` and the same ones flattened as `data`.
    return sorted(known, key=is_flattened)


def _meanings_by_name(members: list[Member], groups_name: str | None) -> list[_Meaning]:
    """The meanings of names such as `x_train`, `train_x` and `train_set_x`, usual words first."""
    kinds = dict(_KINDS)
    if groups_name:
        kinds[columns.key(groups_name)] = "groups"
    meanings = []
    for word, kind in kinds.items():
        for member in members:
            name = columns.key(member.key)
            for split, role in _ROLES.items():
                if name in (word + split, split + word, f"{split}set{word}"):
                    meanings.append(_Meaning(member, role, kind))
    return list(dict.fromkeys(meanings))


def _lone_pair(members: list[Member], known: list[_Meaning]) -> list[_Meaning]:
    """The images and labels in a file of two arrays whose names do not both have a meaning.

    `np.savez(file, x, y)` writes such a pair. An array of groups may lie beside it. Returns nothing
    for any other file.
    """
    named = {meaning.member for meaning in known}
    rest = [member for member in members if _Meaning(member, "", "groups") not in known]
    if len(rest) != 2 or named.issuperset(rest):
        return []
    labels, images = sorted(rest, key=lambda member: len(member.shape))
    could_be_labels = labels.key.startswith("arr_") or labels in named
    if could_be_labels and images.could_be_images and not labels.could_be_images:
        return [_Meaning(images, "", "images"), _Meaning(labels, "", "labels")]
    return []


def _by_split(meanings: list[_Meaning], kind: str, survey: Survey) -> dict[str, list[Member]]:
    """The arrays of one kind.

    Those without a role are for training, unless others are named as that.
    """
    by_role = collections.defaultdict(list)
    for meaning in meanings:
        if meaning.kind == kind:
            by_role[meaning.role].append(meaning.member)
    if not by_role["train"]:
        by_role["train"] = by_role[""]
    return by_split(by_role, survey)


def _likeliest(
    split: str, images: list[Member], labels: list[Member], survey: Survey
) -> tuple[Member, Member]:
    """A split's images and labels.

    Another candidate that has the same shape is refused, and any other is left out.
    """
    image_array = images[0]
    alike = [member for member in images if member is image_array or member.is_like(image_array)]
    require_one(split, [member.name for member in alike], survey)

    label_array = labels[0]
    alike = [member for member in labels if member.shape[:1] == label_array.shape[:1]]
    require_one(f"labels of the {split}", [member.name for member in alike], survey)

    for member in (*images[1:], *labels[1:]):
        survey.leave_out(member.name, f"{image_array.name} and {label_array.name} are read")
    return image_array, label_array


def _leave_out(member: Member, images: Member, has_splits: bool, survey: Survey) -> None:
    """Leaves out an array that is not used, unless it looks like more images or like the splits."""
    has_role = bool(split_name(member.key).role)
    is_named_as_splits = has_role or columns.key(member.key) in columns.SPLIT
    where = f"{member.name} in {member.file}"
    if member.is_like(images) or (has_role and member.could_be_images):
        survey.problem(
            f"{where} looks like more images, and would not be used. Name the splits x_train, "
            "x_val and x_test, with y_train and so on, or leave it out with data.exclude."
        )
    elif not has_splits and member.shape and is_named_as_splits:
        survey.problem(
            f"{where} may say which images are held out, and would not be used. Save those images "
            "as x_test and y_test, or leave it out with data.exclude."
        )
    else:
        survey.leave_out(member.name, "neither a split's images nor its labels")
