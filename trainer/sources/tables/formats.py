"""Tells a table's format from its first bytes."""

from collections.abc import Collection, Mapping
from typing import Any

from trainer.errors import DataError
from trainer.sources.files import File
from trainer.sources.tables.delimited import DelimitedTable
from trainer.sources.tables.parquet import ParquetTable
from trainer.sources.tables.reading import TableFile

_OTHER_FORMATS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"%PDF", b"\x28\xb5\x2f\xfd", b"ARROW1")


def open_table(file: File, options: Mapping[str, Any], names: Collection[str]) -> TableFile:
    """`names` are columns that the file may have, which helps to tell its header."""
    with file.open() as stream:
        magic = stream.read(8)
    if magic.startswith(_OTHER_FORMATS):
        raise DataError(
            f"{file.path} is a workbook, an archive or a document. Save the table as CSV, TSV or "
            "Parquet."
        )
    return (
        ParquetTable(file, options)
        if magic.startswith(b"PAR1")
        else DelimitedTable(file, options, names)
    )
