"""Reads a folder of IDX files, the form in which MNIST and its relatives come."""

import functools
import re
from pathlib import Path

from sr_jax.data import idx
from sr_jax.data.custom import arrays, groups
from sr_jax.data.custom.found_images import FoundImages
from sr_jax.data.custom.options import Options
from sr_jax.data.custom.split_names import ROLES
from sr_jax.data.custom.survey import Survey
from sr_jax.data.types import SPLITS
from sr_jax.errors import UserError

_SPLIT_WORDS = "|".join(word for word, role in ROLES.items() if role in SPLITS)
NAME = re.compile(
    rf"(?:.*[-_])?({_SPLIT_WORDS})[-_](images|labels)[-_.]idx\d[-_.]\w+(\.gz)?", re.IGNORECASE
)


def find(paths: list[Path], options: Options, survey: Survey) -> FoundImages:
    """Reads the IDX files nearest to the top.

    The others, such as the same files gzipped, are left out.
    """
    if options.groups:
        message = (
            f"data.groups={options.groups} would have no effect: IDX files have neither columns "
            "nor paths. Save the groups as an array in an .npz."
        )
        raise groups.refusal(message, options)
    chosen = _chosen(paths, survey)

    def stored(split: str, part: str) -> arrays.Stored:
        if (split, part) not in chosen:
            raise UserError(f"{survey.root} has IDX files, but none for the {split} {part}.")
        return _stored(chosen[split, part], options)

    splits = {}
    for split in sorted({split for split, _ in chosen}):
        splits[split] = arrays.Split(stored(split, "images"), stored(split, "labels"))
    return arrays.find(splits, options, survey)


def _chosen(paths: list[Path], survey: Survey) -> dict[tuple[str, str], Path]:
    """The file for each split, and each of `images` and `labels`."""
    depth = min(len(path.parts) for path in paths)
    chosen: dict[tuple[str, str], Path] = {}
    data_sets: dict[tuple[str, str], Path] = {}
    for path in paths:
        match = NAME.fullmatch(path.name)
        if match and len(path.parts) == depth:
            place = ROLES[match[1].lower()], match[2].lower()
            data_set = path.with_name(path.name[: match.end(1)])  # Such as emnist-letters-train.
            chosen.setdefault(place, path)
            if data_sets.setdefault(place, data_set) != data_set:
                raise UserError(
                    f"{chosen[place]} and {path} belong to several data sets. "
                    "Give a folder with one of them, or leave the others out with data.exclude."
                )
        if path not in chosen.values():
            survey.leave_out(path, "another IDX file is read for that split")
    return chosen


def _stored(path: Path, options: Options) -> arrays.Stored:
    shape = idx.header(path).shape
    stored = arrays.Stored(
        path.name,
        shape,
        functools.partial(idx.read, path),
        functools.partial(idx.blocks, path),
        path,
    )
    # EMNIST stores each image column by column.
    is_by_column = len(shape) == 3 and path.name.lower().startswith("emnist")
    if not (is_by_column and options.rules.follows_tags):
        return stored
    count, width, height = shape
    return stored._replace(
        shape=(count, height, width),
        blocks=lambda: (block.swapaxes(1, 2) for block in idx.blocks(path)),
    )
