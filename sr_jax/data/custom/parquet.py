"""Parquet files as the Hugging Face hub stores images: with a column of encoded pictures, and a
column of labels.
"""

import collections
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sr_jax.data import files, limits
from sr_jax.data.custom import columns, pictures
from sr_jax.data.custom import listing as checks
from sr_jax.data.custom.columns import Column, Meanings
from sr_jax.data.custom.inventory import Inventory, listed
from sr_jax.data.custom.listing import Listing, Options
from sr_jax.errors import UserError

_SHARD = re.compile(r"-(\d+)-of-(\d+)(-[0-9a-f]+)?$")
_LEAST_BYTES_A_VALUE = 8
_LEAST_BYTES_A_PICTURE = 64
_MOST_ROWS_AT_ONCE = 256
_BYTES_AT_ONCE = 64 << 20


class _Shard(NamedTuple):
    """One file, the header of its column of pictures, and what its other columns say."""

    file: Path
    image: str
    meanings: Meanings


def listing(paths: list[Path], options: Options, inventory: Inventory) -> Listing:
    """A row's split is in a column, or else in the name of its file or of the file's folder."""
    if options.label_column:
        options.refuse(["labels"], "data.label_column names the column of labels")
    options = options._replace(label_column=options.label_column or options.labels)
    shards = [
        _shard(file, role, options, inventory) for role, file in _files_by_role(paths, inventory)
    ]
    shards = [shard for shard in shards if shard.meanings.roles]
    if not shards:
        raise UserError(f"{inventory.names(paths)} has no images.")
    starts = np.cumsum([0, *(len(shard.meanings.roles) for shard in shards)])

    def where(row: int) -> str:
        index = np.searchsorted(starts, row, side="right") - 1
        return f"row {row - starts[index]} of {inventory.name(shards[index].file)}"

    splits = np.array(
        checks.splits_of_rows(
            [r for shard in shards for r in shard.meanings.roles], where, inventory
        )
    )
    by_shard = list(zip(shards, np.split(splits, starts[1:-1]), strict=True))
    counts = collections.Counter(splits.tolist())
    origins = {
        split: inventory.names(shard.file for shard, some in by_shard if split in some)
        for split in counts
    }
    labels = checks.checked_labels(
        [x for shard in shards for x in shard.meanings.labels.cells], where, inventory
    )
    classes, numbers = _classes(shards, labels, options)
    groups = checks.numbered_groups(
        [group for shard in shards for group in shard.meanings.groups], where, options
    )

    def of_split(split: str) -> Iterator[pictures.Named]:
        for shard, some in by_shard:
            if split in some:
                yield from (
                    picture
                    for picture, own in zip(_pictures(shard), some, strict=True)
                    if own == split
                )

    sources = {split: [shard.file for shard, some in by_shard if split in some] for split in counts}
    found = pictures.Pictures(origins, counts, sources, of_split, options, inventory)
    return Listing(origins, splits, classes, numbers, groups, found.shape, found.decode)


def _classes(
    shards: list[_Shard], labels: list[Any], options: Options
) -> tuple[tuple[str, ...], np.ndarray]:
    """The classes and each row's label.

    Files that name their classes are matched by those names, in any order.
    """
    orders = {
        shard.meanings.labels.names: shard.file for shard in shards if shard.meanings.labels.names
    }
    if not orders:
        return checks.numbered(labels)
    if len(orders) > 1 and any(len(set(order)) < len(order) for order in orders):
        raise UserError(
            f"{listed(orders.values())} number their classes differently, and two classes share a "
            "name."
        )
    first = next(iter(orders))
    names = [*first, *sorted({name for order in orders for name in order}.difference(first))]
    index = {name: number for number, name in enumerate(names)}
    values: list[int] = []
    for file, _, meanings in shards:
        own = meanings.labels.names or first
        some = labels[len(values) : len(values) + len(meanings.roles)]
        if unnamed := set(some).difference(range(len(own))):
            raise UserError(
                f"{file} names {len(own)} classes, and its labels include "
                f"{listed(sorted(unnamed))}."
            )
        values += some if own == first else [index[own[label]] for label in some]
    present, numbers = checks.numbered(values)
    counts = collections.Counter(() if options.earlier_release else names)
    told_apart = [
        f"{name} ({number})" if counts[name] > 1 else name for number, name in enumerate(names)
    ]
    return tuple(told_apart[int(number)] for number in present), numbers


def _files_by_role(paths: list[Path], inventory: Inventory) -> list[tuple[str, Path]]:
    """The files to read, each with the split that its path names.

    The shards of a split are one series of files.
    """
    series = collections.defaultdict(list)
    for file in paths:
        series[file.with_name(re.sub(r"(^|[-_])\d+$", "", _SHARD.sub("", file.stem)) + "*")].append(
            file
        )
    by_role = collections.defaultdict(list)
    for pattern, some in series.items():
        match = _SHARD.search(some[0].stem)
        if match and len(some) < int(match[2]):
            message = (
                f"{pattern} has {len(some)} of its {int(match[2])} files: {inventory.names(some)}."
            )
            if inventory.root.is_file() or inventory.excluded:  # The user chose these files.
                inventory.leave_out(
                    f"{int(match[2]) - len(some)} other files of {pattern}", "they were not given"
                )
            else:
                inventory.problem(f"{message} Get the others.")
        roles = (
            checks.split_name(part).role for part in reversed(inventory.name(pattern).split("/"))
        )
        by_role[next(filter(None, roles), "") if len(series) > 1 else "train"].append(pattern)
    if by_role[""] and by_role["train"]:
        inventory.problem(
            f"{inventory.names(by_role[''])} in {inventory.root} is named after no split, and "
            "would not be used. Rename it to train, validation or test, or leave it out with "
            "data.exclude."
        )
    splits = checks.by_split({**by_role, "train": by_role["train"] or by_role[""]}, inventory)
    for split, patterns in splits.items():
        checks.require_one(split, map(inventory.name, patterns), inventory)
    return [
        (split if len(splits) > 1 else "", file)
        for split, some in splits.items()
        for file in series[some[0]]
    ]


def _shard(file: Path, role: str, options: Options, inventory: Inventory) -> _Shard:
    if what := files.other_format(file):
        raise UserError(f"{file} is not Parquet, but {what}.")
    with files.parsing(file):
        schema = pq.read_schema(file)
        described = (
            json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
            .get("info", {})
            .get("features")
            or {}
        )
        names = {name: tuple(kind["names"]) for name, kind in described.items() if "names" in kind}
    every = [
        Column(name, index + 1, [], names.get(name, ())) for index, name in enumerate(schema.names)
    ]
    encoded = [
        column for column, kind in zip(every, schema.types, strict=True) if _is_encoded(kind)
    ]
    image = _image_column(file, encoded, every, options)
    others = [
        column
        for column, kind in zip(every, schema.types, strict=True)
        if _could_be_labels(column, kind)
    ]
    for column in others:
        column.cells = [
            _joined(cell) if isinstance(cell, list) else cell
            for cell in _cells(file, column.header)
        ]
    paths = [""] * len(others[0].cells) if others else []
    if not paths and others:
        return _Shard(file, image.header, Meanings(others[0], [], [], {}))
    if options.groups and not columns.matching(others, options.groups):
        paths = [
            (cell.get("path") or "") if isinstance(cell, dict) else ""
            for cell in _cells(file, image.header)
        ]
    meanings = columns.meanings(
        file,
        others,
        paths,
        role,
        lambda row: f"row {row} of {file}",
        options,
        inventory,
        not options.earlier_release,
    )
    label = meanings.labels
    if label in others and not (
        options.label_column or label.names or columns.key(label.header) in columns.LABEL
    ):
        raise UserError(
            f"{file} has no column `label`. If {label} has the labels, set "
            f"data.label_column={label}."
        )
    for column in every:
        if column not in (image, *meanings.used):
            inventory.leave_out(f"the column `{column}`", "neither the images nor their labels")
    return _Shard(file, image.header, meanings)


def _is_encoded(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _could_be_labels(column: Column, kind: pa.DataType) -> bool:
    """Whether a column has one plain value in each row, or has lists under a header such as
    `labels`.
    """
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return columns.key(column.header) in columns.LABEL and not pa.types.is_nested(
            kind.value_type
        )
    return not (pa.types.is_nested(kind) or _is_encoded(kind))


def _joined(labels: list[Any]) -> Any:
    """A list of labels as one cell. A list of several is refused when the labels are checked."""
    return labels[0] if len(labels) == 1 else "|".join(map(str, labels))


def _image_column(
    file: Path, encoded: list[Column], every: list[Column], options: Options
) -> Column:
    if not encoded:
        raise UserError(
            f"{file} needs a column of encoded images, such as `image`, and has: {listed(every)}. "
            "If it has pixel values, save them with np.savez('data.npz', images=..., labels=...)."
        )
    if options.file_column:
        return columns.named(file, encoded, "file_column", options.file_column)
    found = [column for column in encoded if column.header.lower() in ("image", "img")] or encoded
    if len(found) > 1:
        raise UserError(
            f"Several columns of {file} have images: {listed(found)}. Name one in data.file_column."
        )
    return found[0]


def _cells(file: Path, header: str) -> Iterator[Any]:
    """A column's cells, within the limit on what a file may unpack to.

    Parquet stores a repeated value once, and its metadata does not count the repeats. So the bytes
    are also counted as they come, in batches that are small enough to stay within the limit.
    """
    size = file.stat().st_size
    with files.parsing(file), pq.ParquetFile(file, pre_buffer=False, buffer_size=1 << 20) as table:
        groups = [table.metadata.row_group(index) for index in range(table.num_row_groups)]
        chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
        sizes = [
            max(chunk.total_uncompressed_size, _LEAST_BYTES_A_VALUE * chunk.num_values)
            for chunk in chunks
        ]
        least = _LEAST_BYTES_A_PICTURE * table.metadata.num_rows
        limits.require_plausible(
            file, max(sum(sizes), least), size, table.metadata.num_rows, held=least
        )
        at_once = min(_MOST_ROWS_AT_ONCE, limits.most_bytes(size) // max([1, *sizes]))
        at_once = min(at_once, 1 + _BYTES_AT_ONCE * table.metadata.num_rows // max(1, sum(sizes)))
        unpacked = 0
        for batch in table.iter_batches(at_once, columns=[header]):
            cells = batch.column(0)
            cells = cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells
            if (unpacked := unpacked + cells.nbytes) > limits.most_bytes(size):
                limits.require_plausible(file, unpacked, size)
            yield from cells.to_pylist()


def _pictures(shard: _Shard) -> Iterator[pictures.Named]:
    for row, cell in enumerate(_cells(shard.file, shard.image)):
        if isinstance(cell, dict) and cell["bytes"] is None and cell.get("path"):
            raise UserError(
                f"Row {row} of {shard.file} has only the path of its image, {cell['path']}. Save "
                "the file with the images embedded, or give their folder as data.path and a CSV "
                "of labels as data.labels."
            )
        yield (
            f"Row {row} of {shard.file}",
            io.BytesIO((cell["bytes"] if isinstance(cell, dict) else cell) or b""),
        )
