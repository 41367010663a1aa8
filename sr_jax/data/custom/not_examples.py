"""Refuses what lies in class folders but is no example of a class: masks, thumbnails, and copies of
the set.
"""

import collections
import glob
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath

import numpy as np

from sr_jax.data import near_copies
from sr_jax.data.custom.decoding import File
from sr_jax.data.custom.options import AS_THEY_ARE
from sr_jax.data.custom.survey import Survey, listed, matches

IMAGES = re.compile(r"(jpeg)?(images?|imgs?)", re.IGNORECASE)
ANNOTATIONS = re.compile(
    r"masks?|seg|segmentations?|annotations?|labels?|gt|ground_?truth|thumbs?|thumbnails?|depth",
    re.IGNORECASE,
)
_ANNOTATION_ENDING = re.compile(rf"[\W_]({ANNOTATIONS.pattern})(_\d+)?$", re.IGNORECASE)
_IF_EXAMPLES = f"If they are examples like the others, set data.labels={AS_THEY_ARE}."
_NEARLY_ALL = 0.9
_PATTERNS_TO_TRY = 12


def refuse_by_name(found: Sequence[File], per_branch: Mapping[str, int], survey: Survey) -> None:
    """Refuses what is named as an annotation.

    `per_branch` counts the images by their folder's path within a class.
    """
    masks = [branch for branch in per_branch if any(map(ANNOTATIONS.fullmatch, branch.split("/")))]
    if 0 < len(masks) < len(per_branch):
        counts = listed(f"{per_branch[branch]:,} in {branch}" for branch in masks)
        patterns = ",".join(branch.rstrip("/") for branch in masks)
        survey.problem(
            f"The classes have annotations beside their images: {counts}. "
            f"Leave them out with data.exclude={shlex.quote(patterns)}. {_IF_EXAMPLES}"
        )

    stems = {file.path.stem for file in found}
    searched = {file.path: _ANNOTATION_ENDING.search(file.path.stem) for file in found}
    endings = {path: match for path, match in searched.items() if match}
    has_twins = any(path.stem[: match.start()] in stems for path, match in endings.items())
    if has_twins or len(found) / 4 <= len(endings) < len(found):
        patterns = ",".join(dict.fromkeys(f"*{match[0]}.*" for match in endings.values()))
        survey.problem(
            f"{len(endings):,} files are named as annotations are, such as "
            f"{survey.name(next(iter(endings)))}. Leave them out with "
            f"data.exclude={shlex.quote(patterns)}. {_IF_EXAMPLES}"
        )

    for label in {
        file.label for file in found if file.label.lower() in ("unlabeled", "unlabelled")
    }:
        survey.problem(
            f"A missing label is not a class. Leave those images out with data.exclude={label}."
        )


def refuse_by_content(found: Sequence[File], facts: np.ndarray, survey: Survey) -> None:
    """Refuses masks and copies under any name.

    `facts` has what decoding found out about each file.
    """
    _refuse_masks(found, facts["is_like_a_mask"], survey)
    _refuse_class_of_copies(found, facts, survey)


def _refuse_masks(found: Sequence[File], is_like_a_mask: np.ndarray, survey: Survey) -> None:
    """Masks have only a few colours, while the other images have many, and their paths set them
    apart.
    """
    if not 1 - _NEARLY_ALL <= is_like_a_mask.mean() <= _NEARLY_ALL:
        return
    names = [survey.name(file.path) for file in found]
    suspects = [name for name, is_suspect in zip(names, is_like_a_mask, strict=True) if is_suspect]
    candidates = collections.Counter(
        pattern for name in suspects for pattern in set(_patterns_for(name))
    )

    patterns, is_covered = [], np.zeros(len(names), bool)
    for pattern in sorted(candidates, key=lambda pattern: (-candidates[pattern], pattern))[
        :_PATTERNS_TO_TRY
    ]:
        is_matched = np.array([_is_excluded_by(pattern, name) for name in names]) & ~is_covered
        is_large_part = is_matched.sum() >= max(4, (1 - _NEARLY_ALL) * len(names))
        if (
            is_large_part
            and is_like_a_mask[is_matched].mean() >= _NEARLY_ALL
            and _accompany_others(found, is_matched)
        ):
            patterns.append(pattern)
            is_covered |= is_matched
    if patterns:
        survey.problem(
            f"{is_covered.sum():,} images look like masks, since they have only a few colours and "
            f"the others have many. One is {names[is_covered.argmax()]}. Leave them out with "
            f"data.exclude={shlex.quote(','.join(patterns))}. {_IF_EXAMPLES}"
        )


def _patterns_for(name: str) -> Iterator[str]:
    """The patterns of `data.exclude` that could set this file apart: by a folder, an end of its
    name, or its suffix.
    """
    path = PurePosixPath(name)
    yield from map(glob.escape, path.parts[:-1])
    yield f"*{path.suffix}"
    start, end = re.search(r"^\D+", path.stem), re.search(r"\D+$", path.stem)
    last_word = re.search(r"[\W_][^\W_]+$", path.stem)
    if start:
        yield f"{glob.escape(start[0])}*.*"
    for ending in filter(None, (end, last_word)):
        yield f"*{glob.escape(ending[0])}.*"


def _is_excluded_by(pattern: str, name: str) -> bool:
    path = PurePosixPath(name)
    return any(matches(pattern, str(entry)) for entry in (path, *path.parents[:-1]))


def _accompany_others(found: Sequence[File], is_matched: np.ndarray) -> bool:
    """Whether some files go with the other ones.

    A whole class of drawings or of empty frames does not.
    """
    matched = [file for file, is_one in zip(found, is_matched, strict=True) if is_one]
    others = [file for file, is_one in zip(found, is_matched, strict=True) if not is_one]
    if {file.label for file in matched} <= {file.label for file in others}:
        return True
    # A folder of masks that was taken for a class has a file for each of the other images.
    matched_stems = {file.path.stem for file in matched}
    has_several_classes = len({file.label for file in others}) > 1
    return (
        has_several_classes
        and len(matched) >= _NEARLY_ALL * len(others)
        and all(file.path.stem in matched_stems for file in others)
    )


def _refuse_class_of_copies(found: Sequence[File], facts: np.ndarray, survey: Survey) -> None:
    """Refuses a folder such as `all` or `backup`, nearly all of whose images are in other classes
    too.
    """
    classes, labels = np.unique([file.label for file in found], return_inverse=True)
    _, first_rows, images = np.unique(facts["key"], return_index=True, return_inverse=True)
    exact = np.column_stack([np.arange(len(found)), first_rows[images]])
    pairs = np.concatenate([exact, near_copies.pairs(facts["signature"])])
    pairs = pairs[labels[pairs[:, 0]] != labels[pairs[:, 1]]]
    is_copy = np.isin(np.arange(len(found)), pairs)

    copies, sizes = np.bincount(labels, is_copy), np.bincount(labels)
    suspects = np.flatnonzero((copies >= _NEARLY_ALL * sizes) & (sizes > 1))
    if not len(suspects):
        return

    def classes_copied(label: int) -> int:
        return len(np.unique(labels[pairs[(labels[pairs] == label).any(axis=1)]]))

    # If `all` holds everything, each real class is all copies too, but only of that one folder.
    worst = max(suspects.tolist(), key=classes_copied)
    survey.problem(
        f"{int(copies[worst]):,} of the {sizes[worst]:,} images of the class {classes[worst]} are "
        "copies of images in other classes. Leave that folder out with "
        f"data.exclude={shlex.quote(glob.escape(classes[worst]))}. {_IF_EXAMPLES}"
    )
