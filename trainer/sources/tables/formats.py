"""Tells a table's format from its first bytes."""

import contextlib
import re

from trainer.errors import DataError
from trainer.sources.files import BAD_PACKING, File, unpacked
from trainer.sources.tables.delimited import DelimitedTable
from trainer.sources.tables.json_lines import JsonTable
from trainer.sources.tables.parquet import ParquetTable
from trainer.sources.tables.reading import Hints, TableFile

_PARQUET = b"PAR1"
_HEAD_BYTES = 4096
# Formats that are not read, by how their files begin.
_OTHERS = {
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a workbook or an archive",
    rb".{257}ustar": "a tar archive",
    rb"%PDF": "a PDF document",
    rb"ORC.{0,8}[\x00\x02-\x08]": "an ORC file",
    rb"Obj\x01": "an Avro file",
    rb"ARROW1|FEA1|\xff\xff\xff\xff": "an Arrow or Feather file",
    rb"SEQ[\x01-\x06]|RCF\x01": "a Hadoop sequence file",
    rb"SQLite format 3\0": "an SQLite database",
    rb"\x89HDF": "an HDF5 file",
    rb"\x93NUMPY": "a NumPy array",
    rb"\x80[\x02-\x05]": "a pickle",
    rb"\x04\x22\x4d\x18": "compressed with LZ4",
    rb"\xff\x06\0\0sNaPpY": "compressed with Snappy",
    rb"\x78[\x01\x9c\xda]": "compressed with zlib",
    rb"PAR1": "a Parquet file that has been compressed again",
}
_OTHER_TEXTS = {
    rb"(?i:\s*<(\?xml|!doctype|html))": "XML or HTML",
    rb'\s*(\[[-"0-9][^\[\]\r\n]*,[^\[\]\r\n]*\]\s*?\n){2}': "lines of JSON arrays",
    rb'\s*\[\s*\{\s*"|\s*\{\s*\n\s*"': "one JSON document, and not a JSON object on each line",
}
# A JSON object begins the first line that is no remark, and could be a table's header or row.
_JSON_LINES = re.compile(
    rb"(?:\s*+(?:(?:#|//)[^\r\n]*+|[^{\r\n\t,;|]++)(?=[\r\n]))*+"
    rb'\s*\{\s*("([^"\\]|\\.)*"\s*:|\}\s*\n\s*\{)'
)


def open_table(file: File, hints: Hints) -> TableFile:
    if is_parquet(file):
        return ParquetTable(file, hints)
    head = b""
    # The reader says what is wrong with a damaged file.
    with file.open() as stream, contextlib.suppress(*BAD_PACKING):
        head = unpacked(stream).read(_HEAD_BYTES)
    # Without its byte order mark, and the zeros of a wide encoding.
    narrow = re.sub(rb"^(\xef\xbb\xbf|\xff\xfe|\xfe\xff)", b"", head.replace(b"\0", b""))
    names = [name for start, name in _OTHERS.items() if re.match(start, head, re.DOTALL)]
    names += [name for start, name in _OTHER_TEXTS.items() if re.match(start, narrow)]
    if file.path.endswith(".snappy"):
        # Hadoop's own framing has no mark.
        names.append("compressed with Snappy")
    if names:
        raise DataError(
            f"{file.path} is {names[0]}, which is not read. Save the table as Parquet, CSV or JSON "
            "lines, or leave the file out with TableSource.exclude."
        )
    if _JSON_LINES.match(narrow) and "separator" not in hints.options:
        return JsonTable(file, hints)
    return DelimitedTable(file, hints)


def is_parquet(file: File) -> bool:
    return file.head().startswith(_PARQUET)
