"""Tells a table's format from its first bytes."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from trainer.errors import DataError
from trainer.sources.files import File, NoRows, no_rows
from trainer.sources.tables.delimited import DelimitedTable
from trainer.sources.tables.parquet import ParquetTable
from trainer.sources.tables.reading import TableFile

_PARQUET = b"PAR1"
_OTHER_FORMATS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"%PDF", b"\x28\xb5\x2f\xfd", b"ARROW1")


def open_table(file: File, options: Mapping[str, Any], names: Collection[str]) -> TableFile:
    """`names` are columns that the file may have, which helps to tell its header."""
    magic = file.head()
    if magic.startswith(_OTHER_FORMATS):
        raise DataError(
            f"{file.path} is a workbook, an archive or a document. Save the table as CSV, TSV or "
            "Parquet."
        )
    if magic.startswith(_PARQUET):
        return ParquetTable(file, options)
    return DelimitedTable(file, options, names)


def is_parquet(file: File) -> bool:
    return file.head().startswith(_PARQUET)


def open_tables(
    files: Sequence[File], options: Mapping[str, Any], names: Collection[str] | None
) -> Iterator[TableFile]:
    """Those that have rows, of which there must be one.

    `names` is None for a table with no header, where a file's only line is a row.
    """
    opened = None
    for file in files:
        for tried in [options, *[{**options, "header": False}] * (names is None)]:
            with contextlib.suppress(NoRows):
                yield (opened := open_table(file, tried, names or ()))
                break
    if opened is None:
        raise no_rows(files[0].path)
