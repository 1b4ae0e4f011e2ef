"""Parquet files and workbooks. Both are compressed, so their size is checked before they open."""

import collections
import csv
import io
import math
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from geoprobe.core.errors import InputError, notify
from geoprobe.data.tables import text
from geoprobe.data.tables.cells import as_cell, check_distinct
from geoprobe.data.tables.class_labels import decode_class_labels, get_class_names
from geoprobe.data.tables.delimited import Sheet

MAX_CELLS = 100_000_000
MAX_WORKBOOK_BYTES = 2**28

_PARQUET_NAME = re.compile(r".*\.(parquet|parq|pq)(\.(gzip|gz|snappy|zstd?|br|brotli|lz4))?", re.I)
# A column with more numbers a row than this holds embeddings or token ids, which fill no role.
_MAX_NUMBERS_PER_ROW = {"FLOAT": 16, "DOUBLE": 16, "FIXED_LEN_BYTE_ARRAY": 16, "INT32": 100}
_MAX_NUMBERS_PER_ROW["INT64"] = _MAX_NUMBERS_PER_ROW["INT32"]
_ESCAPED_CONTROL_CHARACTER = re.compile("_x(00[01][0-9A-Fa-f])_")


def _check_size(path: Path | str, size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise InputError(f"{path} unpacks to over {limit:,} {unit}; give a part of it.")


def _unpacked_bytes(array: Any) -> int:
    """The bytes that an Arrow array would take without dictionary encoding of its texts."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if isinstance(array, pa.DictionaryArray):
        return pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    if isinstance(array, pa.StructArray):
        return sum(map(_unpacked_bytes, array.flatten()))
    return _unpacked_bytes(array.values) if hasattr(array, "offsets") else array.nbytes


def list_parquet_files(path: Path) -> list[Path]:
    """Returns `path` if it names a Parquet file, or the shards in the directory `path`, in order.

    Returns an empty list for any other path. Shards of several splits are refused.
    """
    if not path.is_dir():
        return [path] if _PARQUET_NAME.fullmatch(path.name) else []
    names = [entry.name for entry in path.iterdir() if not entry.name.startswith((".", "_"))]
    names.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(12), name))
    shards = [name for name in names if _PARQUET_NAME.fullmatch(name)]
    prefixes = sorted({re.split(r"[-_]?\d|\.", name)[0] for name in shards})
    if len(prefixes) > 1:
        raise InputError(
            f"{path} has the Parquet files of several tables ({', '.join(prefixes):.100}); pass "
            "one file, or a directory with the shards of one table."
        )
    if shards and (others := [name for name in names if name not in shards]):
        notify(f"{path}: ignored {', '.join(others):.200}, and read only the Parquet files.")
    return [path / name for name in shards]


def _list_column_chunks(metadata: Any) -> list[Any]:
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    return [group.column(index) for group in groups for index in range(metadata.num_columns)]


def _find_array_columns(metadata: Any) -> set[str]:
    """Returns the paths of the leaf columns that hold long arrays of numbers, or binary data."""
    value_counts = collections.Counter[str]()
    for chunk in _list_column_chunks(metadata):
        value_counts[chunk.path_in_schema] += chunk.num_values
    paths = set()
    for leaf in map(metadata.schema.column, range(metadata.num_columns)):
        max_count = _MAX_NUMBERS_PER_ROW.get(leaf.physical_type, math.inf) * metadata.num_rows
        is_binary = leaf.physical_type == "BYTE_ARRAY" and leaf.logical_type.type == "NONE"
        if is_binary or value_counts[leaf.path] > max_count:
            paths.add(leaf.path)
    return paths


def read_parquet(name: str, paths: Sequence[Path]) -> list[dict[str, Any]]:
    """Reads the rows of the Parquet files `paths`, which messages call `name`.

    Columns of embeddings, token ids or binary data are named in a notice, and are never unpacked.
    """
    import pyarrow.parquet as pq

    try:
        files = [pq.read_metadata(path) for path in paths]
        skipped = set().union(*map(_find_array_columns, files))
        all_chunks = (chunk for file in files for chunk in _list_column_chunks(file))
        chunks = [chunk for chunk in all_chunks if chunk.path_in_schema not in skipped]
        _check_size(name, sum(file.num_rows for file in files), text.MAX_LINES, "rows")
        _check_size(name, sum(chunk.num_values for chunk in chunks), MAX_CELLS, "cells")
        size = sum(chunk.total_uncompressed_size for chunk in chunks)
        _check_size(name, size, text.MAX_BYTES, "bytes")
        tables = [
            _read_leaves(path, file, skipped) for path, file in zip(paths, files, strict=True)
        ]
        arrays = [array for table in tables for column in table.columns for array in column.chunks]
        _check_size(name, sum(map(_unpacked_bytes, arrays)), text.MAX_BYTES, "bytes")
        rows = []
        for table, file in zip(tables, files, strict=True):
            check_distinct(table.column_names, name)
            class_names = get_class_names(file.schema.to_arrow_schema().empty_table())
            rows += decode_class_labels(table.to_pylist(), class_names)
    except InputError:
        raise
    except (OSError, ValueError, NotImplementedError) as error:
        raise InputError(f"Cannot read {name} as Parquet ({error}); save it again.") from None
    if skipped:
        columns = ", ".join(sorted({re.sub(r"\.list\.\w+", "", path) for path in skipped}))
        notify(f"{name}: ignored the column(s) {columns:.200}, which hold long arrays or bytes.")
    return rows


def _read_leaves(path: Path, metadata: Any, skipped: set[str]) -> Any:
    """Reads an Arrow table without the leaf columns `skipped`. Texts stay dictionary-encoded."""
    import pyarrow.parquet as pq

    leaves = [metadata.schema.column(index) for index in range(metadata.num_columns)]
    kept = [leaf for leaf in leaves if leaf.path not in skipped]
    texts = [leaf.path for leaf in kept if leaf.physical_type == "BYTE_ARRAY"]
    with pq.ParquetFile(path, read_dictionary=texts) as file:
        return file.read(columns=[leaf.path for leaf in kept] if skipped else None)


def _unescape_cell(value: Any) -> Any:
    """Restores control characters, which a workbook stores as `_x000D_` and openpyxl leaves so."""
    if not isinstance(value, str):
        return value
    return _ESCAPED_CONTROL_CHARACTER.sub(lambda match: chr(int(match[1], 16)), value)


def _as_lines(path: Path, rows: Iterable[Iterable[Any]]) -> Iterator[str]:
    """Each row of a worksheet as one line of CSV, so that both are read in one way."""
    size = 0
    for row in rows:
        line = io.StringIO()
        csv.writer(line, quoting=csv.QUOTE_ALL).writerow(as_cell(_unescape_cell(c)) for c in row)
        size += line.tell()
        _check_size(path, size, MAX_WORKBOOK_BYTES, "bytes")
        yield line.getvalue()


def read_workbook(path: Path) -> list[Sheet]:
    """The visible worksheets, with each formula's last value."""
    import openpyxl

    sheets = []
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        _check_size(path, size, MAX_WORKBOOK_BYTES, "bytes")
        with path.open("rb") as file:
            for page in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                if page.sheet_state == "visible":
                    page.reset_dimensions()  # which some programs state wrongly
                    lines = list(_as_lines(path, page.iter_rows(values_only=True)))
                    sheets.append(Sheet(f"{path}, sheet {page.title!r}", lines.__iter__, "row"))
    except InputError:
        raise
    except Exception as error:  # a damaged workbook raises whatever its parsers meet first
        raise InputError(f"Cannot read {path} as a workbook ({error}); save it again.") from None
    return sheets
