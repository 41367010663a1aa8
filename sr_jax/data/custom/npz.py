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

_KINDS = {
    **dict.fromkeys(
        ("x", "images", "image", "imgs", "img", "pixels", "inputs", "data", "features"), "images"
    ),
    **dict.fromkeys(("y", "labels", "label", "targets", "target"), "labels"),
}
"""A word in an array's name -> what the array holds. The more usual words come first."""
_ROLES = {**ROLES, "tr": "train", "te": "test", "va": "validation", "": ""}


class _Meaning(NamedTuple):
    """What an array's name says: its role or "", and whether it holds `images`, `labels` or
    `groups`.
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
    """Each array holds a split's images, labels or groups, or is named as left out."""
    members, meanings = _read_names(paths, options, survey)
    images, labels, group_arrays = (
        _by_split(meanings, kind, survey) for kind in ("images", "labels", "groups")
    )
    contents = f"It has: {listed(member.name for member in members) or 'nothing'}."
    if not images:
        raise UserError(
            f"{listed(paths)} needs `images` and `labels`, or x_train and y_train. {contents}"
        )

    splits, used = {}, []
    for split in images | labels:
        if split not in images or split not in labels:
            present, absent = (images, "labels") if split in images else (labels, "images")
            raise UserError(
                f"{listed(paths)} has {present[split][0].name} but no {absent} for it. Add them, "
                f"or leave it out with data.exclude. {contents}"
            )
        x, y = _likeliest(split, images[split], labels[split], survey)
        group = group_arrays[split][0] if split in group_arrays else None
        if options.groups and not (group and (math.prod(group.shape),) == x.shape[:1]):
            raise groups.refusal(
                f"data.groups={options.groups} needs an array with one value for each image of "
                f"{x.name}, named {options.groups}_{split}, or {options.groups} in a file without "
                f"splits. {contents}",
                options,
            )
        splits[split] = arrays.Split(x.stored(), y.stored(), group.stored() if group else None)
        used += [*images[split], *labels[split], group]

    has_splits = any(meaning.role for meaning in meanings if meaning.kind == "images")
    first_images = next(iter(images.values()))[0]
    for member in members:
        if member not in used:
            _leave_out(member, first_images, has_splits, survey)
    return arrays.find(splits, options, survey)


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
    members, meanings = [], []
    for file in paths:
        role_of_file = split_name(file.stem).role if has_several_files else ""
        in_file = members_of(file, f"{file.name}/" if has_several_files else "", survey)
        members += in_file
        meanings += [
            meaning._replace(role=meaning.role or role_of_file)
            for meaning in _meanings(in_file, options.groups)
        ]
    return members, meanings


def _meanings(members: list[Member], groups_name: str | None) -> list[_Meaning]:
    """The meanings of the arrays whose names say what they are, the likeliest first."""
    kinds = dict(_KINDS)
    if groups_name:
        kinds[columns.key(groups_name)] = "groups"
    known = [
        _Meaning(member, role, kind)
        for word, kind in kinds.items()
        for member in members
        for split, role in _ROLES.items()
        if columns.key(member.key) in (word + split, split + word, f"{split}set{word}")
    ]
    known = list(dict.fromkeys(known))
    named = {meaning.member for meaning in known}

    # A lone pair of arrays needs no names, as after np.savez(file, x, y).
    rest = [member for member in members if (member, "", "groups") not in known]
    if len(rest) == 2 and not named.issuperset(rest):
        y, x = sorted(rest, key=lambda member: len(member.shape))
        if (y.key.startswith("arr_") or y in named) and x.could_be_images and not y.could_be_images:
            of_groups = [meaning for meaning in known if meaning.kind == "groups"]
            return [_Meaning(x, "", "images"), _Meaning(y, "", "labels"), *of_groups]
    # scikit-learn's sets have both `images` and the same ones flattened as `data`.
    return sorted(
        known, key=lambda meaning: meaning.kind == "images" and not meaning.member.could_be_images
    )


def _by_split(meanings: list[_Meaning], kind: str, survey: Survey) -> dict[str, list[Member]]:
    """The arrays of one kind.

    Those without a role are for training, unless others are named as that.
    """
    by_role = collections.defaultdict(list)
    for meaning in meanings:
        if meaning.kind == kind:
            by_role[meaning.role].append(meaning.member)
    return by_split({**by_role, "train": by_role["train"] or by_role[""]}, survey)


def _likeliest(
    split: str, images: list[Member], labels: list[Member], survey: Survey
) -> tuple[Member, Member]:
    """A split's images and labels.

    Another candidate that has the same shape is refused, and any other is left out.
    """
    x, y = images[0], labels[0]
    require_one(
        split, [member.name for member in images if member is x or member.is_like(x)], survey
    )
    require_one(
        f"labels of the {split}",
        [member.name for member in labels if member.shape[:1] == y.shape[:1]],
        survey,
    )
    for member in (*images[1:], *labels[1:]):
        survey.leave_out(member.name, f"{x.name} and {y.name} are read")
    return x, y


def _leave_out(member: Member, images: Member, has_splits: bool, survey: Survey) -> None:
    """Leaves out an array that is not used, unless it looks like more images or like the splits."""
    has_role = bool(split_name(member.key).role)
    where = f"{member.name} in {member.file}"
    if member.is_like(images) or (has_role and member.could_be_images):
        survey.problem(
            f"{where} looks like more images, and would not be used. Name the splits x_train, "
            "x_val and x_test, with y_train and so on, or leave it out with data.exclude."
        )
    elif not has_splits and member.shape and (has_role or columns.key(member.key) in columns.SPLIT):
        survey.problem(
            f"{where} may say which images are held out, and would not be used. Save those images "
            "as x_test and y_test, or leave it out with data.exclude."
        )
    else:
        survey.leave_out(member.name, "neither a split's images nor its labels")
