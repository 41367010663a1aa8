"""Refuses what lies in class folders but is no example: masks, thumbnails and copies of the set."""

import collections
import glob
import itertools
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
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


def refuse_by_name(files: Sequence[File], per_branch: Mapping[str, int], survey: Survey) -> None:
    """Refuses what is named as an annotation, or as having no label.

    `per_branch` counts the images by their folder's path within a class.
    """
    _refuse_annotation_folders(per_branch, survey)
    _refuse_annotation_files(files, survey)
    for label in {file.label for file in files}:
        if label.lower() in ("unlabeled", "unlabelled"):
            survey.problem(
                f"A missing label is not a class. Leave those images out with data.exclude={label}."
            )


def _refuse_annotation_folders(per_branch: Mapping[str, int], survey: Survey) -> None:
    """Refuses folders such as cat/masks, unless all the images lie in such folders."""
    masks = [branch for branch in per_branch if any(map(ANNOTATIONS.fullmatch, branch.split("/")))]
    if 0 < len(masks) < len(per_branch):
        counts = listed(f"{per_branch[branch]:,} in {branch}" for branch in masks)
        patterns = ",".join(branch.rstrip("/") for branch in masks)
        survey.problem(
            f"The classes have annotations beside their images: {counts}. "
            f"Leave them out with data.exclude={shlex.quote(patterns)}. {_IF_EXAMPLES}"
        )


def _refuse_annotation_files(files: Sequence[File], survey: Survey) -> None:
    """Refuses files such as 7_mask.png, if there is also a 7.png or if many are named so."""
    endings = {}
    for file in files:
        match = _ANNOTATION_ENDING.search(file.path.stem)
        if match:
            endings[file.path] = match
    stems = {file.path.stem for file in files}
    has_twins = any(path.stem[: match.start()] in stems for path, match in endings.items())
    are_many_but_not_all = len(files) / 4 <= len(endings) < len(files)
    if has_twins or are_many_but_not_all:
        example = survey.name(next(iter(endings)))
        patterns = ",".join(dict.fromkeys(f"*{match[0]}.*" for match in endings.values()))
        survey.problem(
            f"{len(endings):,} files are named as annotations are, such as {example}. Leave them "
            f"out with data.exclude={shlex.quote(patterns)}. {_IF_EXAMPLES}"
        )


def refuse_by_content(files: Sequence[File], facts: np.ndarray, survey: Survey) -> None:
    """Refuses masks and copies under any name.

    `facts` has what decoding found out about each file.
    """
    _refuse_masks(files, facts["is_like_a_mask"], survey)
    _refuse_class_of_copies(files, facts, survey)


def _refuse_masks(files: Sequence[File], is_like_a_mask: np.ndarray, survey: Survey) -> None:
    """Refuses images of a few colours among images of many, if their paths set them apart."""
    if not 1 - _NEARLY_ALL <= is_like_a_mask.mean() <= _NEARLY_ALL:
        return
    names = [survey.name(file.path) for file in files]
    suspects = itertools.compress(names, is_like_a_mask)
    fewest_masks = max(4, (1 - _NEARLY_ALL) * len(names))

    patterns = []
    is_covered = np.zeros(len(names), bool)
    for pattern in _commonest_patterns(suspects):
        is_matched = np.array([_is_excluded_by(pattern, name) for name in names]) & ~is_covered
        if is_matched.sum() < fewest_masks:
            continue
        are_like_masks = is_like_a_mask[is_matched].mean() >= _NEARLY_ALL
        if are_like_masks and _accompany_others(files, is_matched):
            patterns.append(pattern)
            is_covered |= is_matched
    if patterns:
        survey.problem(
            f"{is_covered.sum():,} images look like masks, since they have only a few colours and "
            f"the others have many. One is {names[is_covered.argmax()]}. Leave them out with "
            f"data.exclude={shlex.quote(','.join(patterns))}. {_IF_EXAMPLES}"
        )


def _commonest_patterns(names: Iterable[str]) -> list[str]:
    """The few patterns of `data.exclude` that most of these files suggest, the commonest first."""
    counts = collections.Counter[str]()
    for name in names:
        counts.update(set(_patterns_for(name)))
    ranked = sorted(counts, key=lambda pattern: (-counts[pattern], pattern))
    return ranked[:_PATTERNS_TO_TRY]


def _patterns_for(name: str) -> Iterator[str]:
    """The patterns of `data.exclude` that could set this file apart.

    Each goes by one of its folders, by its suffix, or by the start or the end of its name.
    """
    path = PurePosixPath(name)
    yield from map(glob.escape, path.parts[:-1])
    yield f"*{path.suffix}"
    before_digits = re.search(r"^\D+", path.stem)
    if before_digits:
        yield f"{glob.escape(before_digits[0])}*.*"
    after_digits = re.search(r"\D+$", path.stem)
    if after_digits:
        yield f"*{glob.escape(after_digits[0])}.*"
    last_word = re.search(r"[\W_][^\W_]+$", path.stem)
    if last_word:
        yield f"*{glob.escape(last_word[0])}.*"


def _is_excluded_by(pattern: str, name: str) -> bool:
    path = PurePosixPath(name)
    return any(matches(pattern, str(entry)) for entry in (path, *path.parents[:-1]))


def _accompany_others(files: Sequence[File], is_matched: np.ndarray) -> bool:
    """Whether the matched files go with the other ones.

    A whole class of drawings or of empty frames does not.
    """
    matched = list(itertools.compress(files, is_matched))
    others = list(itertools.compress(files, ~is_matched))
    other_classes = {file.label for file in others}
    if {file.label for file in matched} <= other_classes:
        return True
    # A folder of masks that was taken for a class has a file for each of the other images.
    if len(other_classes) < 2 or len(matched) < _NEARLY_ALL * len(others):
        return False
    matched_stems = {file.path.stem for file in matched}
    return all(file.path.stem in matched_stems for file in others)


def _copies_across_classes(facts: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """int [pairs, 2]: the rows of exact or near copies that have different labels."""
    _, first_rows, images = np.unique(facts["key"], return_index=True, return_inverse=True)
    exact = np.column_stack([np.arange(len(labels)), first_rows[images]])
    pairs = np.concatenate([exact, near_copies.pairs(facts["signature"])])
    return pairs[labels[pairs[:, 0]] != labels[pairs[:, 1]]]


def _refuse_class_of_copies(files: Sequence[File], facts: np.ndarray, survey: Survey) -> None:
    """Refuses a class such as `all` or `backup`, whose images are nearly all in others too."""
    classes, labels = np.unique([file.label for file in files], return_inverse=True)
    pairs = _copies_across_classes(facts, labels)
    is_copy = np.isin(np.arange(len(files)), pairs)

    copies = np.bincount(labels, weights=is_copy)
    sizes = np.bincount(labels)
    suspects = np.flatnonzero((copies >= _NEARLY_ALL * sizes) & (sizes > 1))
    if not len(suspects):
        return

    def classes_copied(label: int) -> int:
        pair_labels = labels[pairs]
        involves_class = (pair_labels == label).any(axis=1)
        return len(np.unique(pair_labels[involves_class]))

    # If `all` holds everything, each real class is all copies too, but only of that one folder.
    worst = max(suspects.tolist(), key=classes_copied)
    survey.problem(
        f"{int(copies[worst]):,} of the {sizes[worst]:,} images of the class {classes[worst]} are "
        "copies of images in other classes. Leave that folder out with "
        f"data.exclude={shlex.quote(glob.escape(classes[worst]))}. {_IF_EXAMPLES}"
    )
