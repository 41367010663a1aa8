"""Reads one Parquet file: its pictures, and what its other columns say about them."""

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
        column.cells = [_as_one_value(cell) for cell in _cells(file, column.header)]
    if others and not others[0].cells:
        return Shard(file, image.header, Meanings(others[0], [], [], {}))

    paths = [""] * len(others[0].cells) if others else []
    if options.groups and not columns.matching(others, options.groups):
        paths = [_path_of_picture(cell) for cell in _cells(file, image.header)]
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
    is_headed_as_labels = columns.key(label.header) in columns.LABEL
    is_known_as_labels = bool(options.label_column or label.names or is_headed_as_labels)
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
    """Each column, still without its cells, and its type."""
    other_format = files.other_format(file)
    if other_format:
        raise UserError(f"{file} is not Parquet, but {other_format}.")
    with files.parsing(file):
        schema = pq.read_schema(file)
        names = _names_of_values(schema)
    types = {}
    for number, field in enumerate(schema, 1):
        column = Column(field.name, number, cells=[], names=names.get(field.name, ()))
        types[column] = field.type
    return types


def _names_of_values(schema: pa.Schema) -> dict[str, tuple[str, ...]]:
    """What Hugging Face's metadata calls the values 0, 1 and so on, by the column's header."""
    metadata = schema.metadata or {}
    hub_metadata = json.loads(metadata.get(b"huggingface", "{}"))
    features = hub_metadata.get("info", {}).get("features") or {}
    names = {}
    for header, feature in features.items():
        if "names" in feature:
            names[header] = tuple(feature["names"])
    return names


def _is_encoded(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _could_be_labels(column: Column, kind: pa.DataType) -> bool:
    """Whether a column has plain values, or lists of them under a header such as `labels`."""
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        is_headed_as_labels = columns.key(column.header) in columns.LABEL
        return is_headed_as_labels and not pa.types.is_nested(kind.value_type)
    return not (pa.types.is_nested(kind) or _is_encoded(kind))


def _as_one_value(cell: Any) -> Any:
    """A cell, with a list of labels made into one value.

    A list of several is refused when the labels are checked.
    """
    if not isinstance(cell, list):
        return cell
    return cell[0] if len(cell) == 1 else "|".join(map(str, cell))


def _path_of_picture(cell: Any) -> str:
    """The path that is stored with an encoded picture, or ""."""
    if isinstance(cell, dict) and cell.get("path"):
        return cell["path"]
    return ""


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
    headed_as_images = [column for column in encoded if column.header.lower() in ("image", "img")]
    candidates = headed_as_images or encoded
    if len(candidates) > 1:
        raise UserError(
            f"Several columns of {file} have images: {listed(candidates)}. Name one in "
            "data.file_column."
        )
    return candidates[0]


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
    """Checks the size that a file declares, and returns the number of rows to read in one batch.

    Such a batch stays within the limit, even if all its rows are repeats.
    """
    stored_bytes = file.stat().st_size
    rows = metadata.num_rows
    row_groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    chunks = [group.column(index) for group in row_groups for index in range(group.num_columns)]
    chunk_bytes = []
    for chunk in chunks:
        least_chunk_bytes = _LEAST_BYTES_A_VALUE * chunk.num_values
        chunk_bytes.append(max(chunk.total_uncompressed_size, least_chunk_bytes))
    least_bytes = _LEAST_BYTES_A_PICTURE * rows
    promised_bytes = max(sum(chunk_bytes), least_bytes)
    limits.require_plausible(file, promised_bytes, stored_bytes, rows, held=least_bytes)

    if_all_repeat = limits.most_bytes(stored_bytes) // max([1, *chunk_bytes])
    on_average = 1 + _BYTES_AT_ONCE * rows // max(1, sum(chunk_bytes))
    return int(min(_MOST_ROWS_AT_ONCE, if_all_repeat, on_average))
