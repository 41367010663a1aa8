"""Reads a built-in set from the user's files, a copy that TFDS has prepared, or a download."""

import collections
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from sr_jax.data import download
from sr_jax.data.builtin import local_files
from sr_jax.data.builtin.base import BuiltIn, Record, records_of
from sr_jax.data.types import Table
from sr_jax.runtime import console

_SPLITS = ("train", "test")


def read_table(
    name: str, data_set: BuiltIn, path: str | None, cache: str | None, mirror: str | None
) -> Table:
    """The built-in set `name`, which is first prepared if need be.

    `path`, `cache` and `mirror` are the `data.` fields of those names.
    """
    if not data_set.downloads:
        splits = data_set.parse(())
        counts = {split: len(splits[split]["label"]) for split in _SPLITS}
        records = (record for split in _SPLITS for record in records_of(splits[split]))
        return _table(data_set, counts, records)

    files = local_files.find(name, data_set, path) if path else []
    variant = local_files.variant(data_set, files)

    def get_files(download_folder: Path) -> list[Path]:
        if files:
            return files
        choices = [data_set.downloads]
        if data_set.other_downloads:
            choices.append(data_set.other_downloads)
        return download.fetch(choices, download_folder, mirror)

    from sr_jax.data.tfds import prepared, stock  # noqa: PLC0415  TFDS takes seconds to import.

    root = prepared.data_dir(cache)
    folder = prepared.folder_of(name, variant, root)
    may_use_stock = data_set.stock_name and not files and not folder.exists()
    stock_copy = stock.find(data_set.stock_name, root) if may_use_stock else None
    if stock_copy:
        console.say(f"Using {stock_copy}, which TFDS prepared")
    else:
        prepared.prepare(name, variant, root, data_set, get_files)

    records_in = stock.builtin_records if stock_copy else prepared.own_records
    with prepared.reading(stock_copy or folder) as builder:
        counts = {split: builder.info.splits[split].num_examples for split in _SPLITS}
        records = (record for split in _SPLITS for record in records_in(builder, split, data_set))
        table = _table(data_set, counts, records)
    if stock_copy:
        # TFDS verified the checksums, so only a wrong count can show that the files were replaced.
        is_official = collections.Counter(table.splits.tolist()) == data_set.info.examples
    else:
        is_official = variant == "official"
    return table._replace(official=is_official)


def _table(data_set: BuiltIn, counts: Mapping[str, int], records: Iterable[Record]) -> Table:
    """Collects the records of all splits.

    Each image goes straight to its place, so the images are held only once.
    """
    total = sum(counts.values())
    other_columns = collections.defaultdict(list)
    for index, record in zip(range(total), map(data_set.resize, records), strict=True):
        if index == 0:
            images = np.empty((total, *record["image"].shape), np.uint8)
        images[index] = record.pop("image")
        for key, value in record.items():
            other_columns[key].append(value)
    columns = {key: np.array(values) for key, values in other_columns.items()}
    splits = np.repeat(list(counts), list(counts.values()))
    return data_set.to_table({**columns, "image": images, "split": splits})
