"""Reads one Parquet file: which column has the pictures, what the other columns say, and the
pictures themselves.
"""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from sr_jax.data import files, limits
from sr_jax.data.custom import columns
from sr_jax.data.custom.columns import Column, Meanings
from sr_jax.data.custom.decoding import Named
from sr_jax.data.custom.options import Options
from sr_jax.data.custom.survey import Survey, listed
from sr_jax.errors import UserError

_LEAST_BYTES_A_VALUE = 8
_LEAST_BYTES_A_PICTURE = 64
_MOST_ROWS_AT_ONCE = 256
_BYTES_AT_ONCE = 64 << 20


class Shard(NamedTuple):
    """One file, the header of its column of pictures, and what its other columns say."""

    file: Path
    image: str
    meanings: Meanings

    @property
    def rows(self) -> int:
        """The number of its pictures."""
        return len(self.meanings.roles)

    def pictures(self) -> Iterator[Named]:
        """Each row's encoded picture."""
        for row, cell in enumerate(_cells(self.file, self.image)):
            name = f"Row {row} of {self.file}"
            if isinstance(cell, dict) and cell["bytes"] is None and cell.get("path"):
                raise UserError(
                    f"{name} has only the path of its image, {cell['path']}. Save the file with "
                    "the images embedded, or give their folder as data.path and a CSV of labels "
                    "as data.labels."
                )
            content = cell["bytes"] if isinstance(cell, dict) else cell
            yield name, io.BytesIO(content or b"")


def open_shard(file: Path, role: str, options: Options, survey: Survey) -> Shard:
    """Reads all of a file but its pictures. `role` is that of the file's name."""
    types = _columns_with_types(file)
    encoded = [column for column, kind in types.items() if _is_encoded(kind)]
    image = _image_column(file, encoded, list(types), options)
    others = [column for column, kind in types.items() if _could_be_labels(column, kind)]
    for column in others:
        column.cells = [
            _joined(cell) if isinstance(cell, list) else cell
            for cell in _cells(file, column.header)
        ]
    if others and not others[0].cells:
        return Shard(file, image.header, Meanings(others[0], [], [], {}))

    paths = [""] * len(others[0].cells) if others else []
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
        survey,
        options.rules.follows_tags,
    )

    # A hub's data set may be for another task, and then its only other column is no class.
    label = meanings.labels
    is_known_as_labels = (
        options.label_column or label.names or columns.key(label.header) in columns.LABEL
    )
    if label in others and not is_known_as_labels:
        raise UserError(
            f"{file} has no column `label`. If {label} has the labels, set "
            f"data.label_column={label}."
        )
    for column in types:
        if column not in (image, *meanings.used):
            survey.leave_out(f"the column `{column}`", "neither the images nor their labels")
    return Shard(file, image.header, meanings)


def _columns_with_types(file: Path) -> dict[Column, pa.DataType]:
    """The columns, still without their cells, with the names that Hugging Face's metadata gives to
    their values.
    """
    what = files.other_format(file)
    if what:
        raise UserError(f"{file} is not Parquet, but {what}.")
    with files.parsing(file):
        schema = pq.read_schema(file)
        metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        features = metadata.get("info", {}).get("features") or {}
        names = {
            header: tuple(feature["names"])
            for header, feature in features.items()
            if "names" in feature
        }
    return {
        Column(field.name, number, [], names.get(field.name, ())): field.type
        for number, field in enumerate(schema, 1)
    }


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
    file: Path, encoded: list[Column], every_column: list[Column], options: Options
) -> Column:
    if not encoded:
        raise UserError(
            f"{file} needs a column of encoded images, such as `image`, and has: "
            f"{listed(every_column)}. If it has pixel values, save them with np.savez('data.npz', "
            "images=..., labels=...)."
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
    are also counted as they come.
    """
    stored_bytes = file.stat().st_size
    with files.parsing(file), pq.ParquetFile(file, pre_buffer=False, buffer_size=1 << 20) as table:
        unpacked_bytes = 0
        for batch in table.iter_batches(_rows_at_once(file, table.metadata), columns=[header]):
            cells = batch.column(0)
            if pa.types.is_dictionary(cells.type):
                cells = cells.dictionary_decode()
            unpacked_bytes += cells.nbytes
            if unpacked_bytes > limits.most_bytes(stored_bytes):
                limits.require_plausible(file, unpacked_bytes, stored_bytes)
            yield from cells.to_pylist()


def _rows_at_once(file: Path, metadata: pq.FileMetaData) -> int:
    """Checks the size that a file declares.

    A batch of so many rows stays within the limit, even if all are repeats.
    """
    stored_bytes, rows = file.stat().st_size, metadata.num_rows
    row_groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    chunks = [group.column(index) for group in row_groups for index in range(group.num_columns)]
    chunk_bytes = [
        max(chunk.total_uncompressed_size, _LEAST_BYTES_A_VALUE * chunk.num_values)
        for chunk in chunks
    ]
    least_bytes = _LEAST_BYTES_A_PICTURE * rows
    limits.require_plausible(
        file, max(sum(chunk_bytes), least_bytes), stored_bytes, rows, held=least_bytes
    )

    if_all_repeat = limits.most_bytes(stored_bytes) // max([1, *chunk_bytes])
    on_average = 1 + _BYTES_AT_ONCE * rows // max(1, sum(chunk_bytes))
    return int(min(_MOST_ROWS_AT_ONCE, if_all_repeat, on_average))
