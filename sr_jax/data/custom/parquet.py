"""Reads Parquet files as the Hugging Face hub stores images.

They have a column of encoded pictures, and a column of labels.
"""

import collections
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from sr_jax.data.custom import groups, labels, split_names
from sr_jax.data.custom.decoding import Decoder, Named, Pictures
from sr_jax.data.custom.found_images import FoundImages
from sr_jax.data.custom.options import Options
from sr_jax.data.custom.parquet_shards import Shard, open_shard
from sr_jax.data.custom.survey import Survey, listed
from sr_jax.data.decoding_jobs import Origins
from sr_jax.errors import UserError

_SHARD_ENDING = re.compile(r"-(\d+)-of-(\d+)(-[0-9a-f]+)?$")


def find(paths: list[Path], options: Options, survey: Survey) -> FoundImages:
    """Gives every row of the files a split and a class.

    A row's split is in a column, or else in the name of its file or of the file's folder.
    """
    if options.label_column:
        options.refuse(["labels"], "data.label_column names the column of labels")
    else:
        options = options._replace(label_column=options.labels)
    role_of_file = _roles_of_files(paths, survey)
    shards = [open_shard(file, role, options, survey) for file, role in role_of_file.items()]
    shards = [shard for shard in shards if shard.rows]
    if not shards:
        raise UserError(f"{survey.names(paths)} has no images.")
    starts = np.cumsum([0, *(shard.rows for shard in shards)])

    def where(row: int) -> str:
        index = np.searchsorted(starts, row, side="right") - 1
        return f"row {row - starts[index]} of {survey.name(shards[index].file)}"

    roles = [role for shard in shards for role in shard.meanings.roles]
    splits = np.array(split_names.splits_of_rows(roles, where, survey))
    label_cells = [cell for shard in shards for cell in shard.meanings.labels.cells]
    values = labels.checked(label_cells, where, survey)
    classes, numbers = _classes(shards, values, options)
    group_cells = [group for shard in shards for group in shard.meanings.groups]
    group_names = groups.checked(group_cells, where, options)

    splits_by_shard = np.split(splits, starts[1:-1])
    pictures = {}
    for split in dict.fromkeys(splits.tolist()):
        pictures[split] = _pictures(split, shards, splits_by_shard, survey)
    origins = {split: pictures[split].origin for split in pictures}
    decoder = Decoder(pictures, options, survey)
    # Where each split has files of its own, an image is known by its row in those.
    is_one_table = not any(role_of_file.values())
    places = np.arange(len(splits)) if is_one_table else None
    return FoundImages(
        origins, splits, classes, numbers, group_names, decoder.shape, decoder.decode, places
    )


def _pictures(
    split: str, shards: list[Shard], splits_by_shard: list[np.ndarray], survey: Survey
) -> Pictures:
    """The pictures of one split, from all the shards that have some."""
    parts = []
    for shard, splits in zip(shards, splits_by_shard, strict=True):
        if split in splits:
            parts.append((shard, splits == split))

    def origins() -> Origins:
        of_shards = []
        for shard, is_in_split in parts:
            rows = np.flatnonzero(is_in_split)
            of_shards.append(Origins.of_rows([shard.file], shard.image, rows))
        return Origins.joined(of_shards)

    def named() -> Iterator[Named]:
        for shard, is_in_split in parts:
            yield from itertools.compress(shard.pictures(), is_in_split)

    return Pictures(survey.names(shard.file for shard, _ in parts), origins, named)


def _classes(
    shards: list[Shard], values: list[Any], options: Options
) -> tuple[tuple[str, ...], np.ndarray]:
    """The classes and each row's label.

    Files that name their classes are matched by those names, in any order.
    """
    orders = {}  # Each order of the classes' names -> a file that has it.
    for shard in shards:
        if shard.meanings.labels.names:
            orders[shard.meanings.labels.names] = shard.file
    if not orders:
        return labels.numbered(values)
    if len(orders) > 1 and any(len(set(order)) < len(order) for order in orders):
        raise UserError(
            f"{listed(orders.values())} number their classes differently, and two classes share a "
            "name."
        )

    first_order = next(iter(orders))
    later_names = {name for order in orders for name in order}.difference(first_order)
    names = [*first_order, *sorted(later_names)]
    present, numbers = labels.numbered(_renumbered(shards, values, first_order, names))
    if options.rules.follows_tags:
        names = _made_distinct(names)
    return tuple(names[int(number)] for number in present), numbers


def _renumbered(
    shards: list[Shard], values: list[Any], first_order: tuple[str, ...], names: list[str]
) -> list[int]:
    """Each row's label as an index into `names`, which starts with `first_order`.

    A file that does not name its classes is taken to have `first_order`.
    """
    number_of = {name: number for number, name in enumerate(names)}
    renumbered: list[int] = []
    for shard in shards:
        order = shard.meanings.labels.names or first_order
        start = len(renumbered)
        own_values = values[start : start + shard.rows]
        unnamed = set(own_values).difference(range(len(order)))
        if unnamed:
            raise UserError(
                f"{shard.file} names {len(order)} classes, and its labels include "
                f"{listed(sorted(unnamed))}."
            )
        if order == first_order:
            renumbered += own_values
        else:
            renumbered += [number_of[order[value]] for value in own_values]
    return renumbered


def _made_distinct(names: list[str]) -> list[str]:
    """Adds its number to each name that is repeated. ImageNet has two classes called `crane`."""
    uses = collections.Counter(names)
    return [f"{name} ({number})" if uses[name] > 1 else name for number, name in enumerate(names)]


def _roles_of_files(paths: list[Path], survey: Survey) -> dict[Path, str]:
    """The files to read, each with the split that its path names.

    The shards of a split are one series of files.
    """
    series = collections.defaultdict(list)
    for file in paths:
        unnumbered = re.sub(r"(^|[-_])\d+$", "", _SHARD_ENDING.sub("", file.stem))
        series[file.with_name(f"{unnumbered}*")].append(file)

    by_role = collections.defaultdict(list)
    for pattern, shards in series.items():
        _require_all_shards(pattern, shards, survey)
        if len(series) > 1:
            innermost_first = reversed(survey.name(pattern).split("/"))
            role = split_names.first_role(innermost_first)
        else:
            role = "train"
        by_role[role].append(pattern)
    if by_role[""] and by_role["train"]:
        survey.problem(
            f"{survey.names(by_role[''])} in {survey.root} is named after no split, and would not "
            "be used. Rename it to train, validation or test, or leave it out with data.exclude."
        )

    if not by_role["train"]:
        by_role["train"] = by_role[""]
    splits = split_names.by_split(by_role, survey)
    roles: dict[Path, str] = {}
    for split, patterns in splits.items():
        split_names.require_one(split, [survey.name(pattern) for pattern in patterns], survey)
        for file in series[patterns[0]]:
            roles[file] = split if len(splits) > 1 else ""
    return roles


def _require_all_shards(pattern: Path, shards: list[Path], survey: Survey) -> None:
    ending = _SHARD_ENDING.search(shards[0].stem)
    total = int(ending[2]) if ending else 0
    if len(shards) >= total:
        return
    if survey.root.is_file() or survey.excluded:  # The user chose these files.
        survey.leave_out(f"{total - len(shards)} other files of {pattern}", "they were not given")
    else:
        survey.problem(
            f"{pattern} has {len(shards)} of its {total} files: {survey.names(shards)}. Get the "
            "others."
        )
