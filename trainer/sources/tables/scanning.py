"""Opens a table's files in whichever format they have, and finds the table's columns in each."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trainer.base.hashing import scramble
from trainer.base.patterns import possessive
from trainer.errors import DataError, suggestion
from trainer.schema import Column, Table
from trainer.sources.files import BAD_PACKING, WHOLE, File, NoRows, Span, no_rows, unpacked
from trainer.sources.findings import Findings
from trainer.sources.tables.delimited import DelimitedTable
from trainer.sources.tables.json_lines import JsonTable
from trainer.sources.tables.parquet import ParquetTable
from trainer.sources.tables.settings import plain_name
from trainer.sources.tables.table_file import CellBlock, Hints, TableFile

_ONE_IN = 5
_KEPT_OPEN = 64
_PARQUET = b"PAR1"
_HEAD_BYTES = 4096
# Formats that are not read, by how their files begin.
_OTHER_FORMATS = {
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
    possessive(r"\s*+(?:(?:#|//)[^\r\n]*+|[^{\r\n\t,;|]++)(?=[\r\n])").encode()
    + rb'\s*\{\s*("([^"\\]|\\.)*"\s*:|\}\s*\n\s*\{)'
)


@dataclasses.dataclass(frozen=True)
class Split:
    """Chooses the "train" or the "eval" rows, or with no name all of them.

    One of each five consecutive rows is held out, so a sorted file is split evenly.
    """

    name: str | None

    def used(self, position: int, count: int) -> np.ndarray:
        """Returns which of `count` rows, from `position` on, belong to this split."""
        if self.name is None:
            return np.ones(count, bool)
        group, place = np.divmod(np.arange(position, position + count, dtype=np.uint64), _ONE_IN)
        return np.asarray((scramble(group, 1) % _ONE_IN == place) == (self.name == "eval"))

    def count(self, position: int, count: int) -> int:
        """Returns the sum of `used`, looking only at the rows near both ends."""
        head = min(-position % _ONE_IN, count)
        groups = max(count // _ONE_IN - 1, 0)
        tail = head + groups * _ONE_IN
        ends = self.used(position, head).sum() + self.used(position + tail, count - tail).sum()
        return int(ends + groups * self.used(0, _ONE_IN).sum())


class ParquetPiece(NamedTuple):
    """A piece of a Parquet file, as the footer describes it. `file` has its span."""

    file: File
    opened: ParquetTable
    position: int
    rows: int


class Scanner:
    """Reads files as blocks of a table. Each must have its features and labels."""

    def __init__(self, table: Table, *, needs_weight: bool = False) -> None:
        needed = [*table.inputs, *table.labels]
        if needs_weight and table.weight:
            needed.append(table.weight)
        # Working out how a file is written takes longer than reading a piece of it.
        self._open = functools.lru_cache(_KEPT_OPEN)(functools.partial(_open, table, needed))

    def blocks(
        self, files: Sequence[File], findings: Findings | None = None
    ) -> Iterator[CellBlock]:
        position = 0
        for file, opened in self._tables(files):
            if file.span.position is not None:
                position = file.span.position
            for block in opened.blocks(file.span._replace(position=position), findings):
                yield block
                position += len(block)

    def parquet_pieces(self, files: Sequence[File]) -> Iterator[ParquetPiece]:
        """Yields the pieces of Parquet files, reading only their footers."""
        before = 0
        for file, opened in self._tables(files):
            assert isinstance(opened, ParquetTable)
            for start, stop, *_ in opened.pieces(file.span.piece_bytes or 1):
                piece = dataclasses.replace(file, span=Span(start, stop, before + start))
                yield ParquetPiece(piece, opened, before + start, (stop or 0) - start)
            before += opened.rows

    def _tables(self, files: Sequence[File]) -> Iterator[tuple[File, TableFile]]:
        is_empty = True
        for file in files:
            opened = self._open(dataclasses.replace(file, span=WHOLE))
            if opened:
                is_empty = False
                yield file, opened
        if is_empty:
            raise no_rows(files[0].path)


def _open(table: Table, needed: Sequence[Column], file: File) -> TableFile | None:
    with contextlib.suppress(NoRows):
        opened = open_table(file, Hints.of(table))
        locate_columns(opened, table, needed)
        return opened
    return None


def open_table(file: File, hints: Hints) -> TableFile:
    """Opens a file with the reader for its format, which its first bytes tell."""
    if is_parquet(file):
        return ParquetTable(file, hints)
    head = b""
    # The reader says what is wrong with a damaged file.
    with file.open() as stream, contextlib.suppress(*BAD_PACKING):
        head = unpacked(stream).read(_HEAD_BYTES)
    # Without its byte order mark, and the zeros of a wide encoding.
    narrow = re.sub(rb"^(\xef\xbb\xbf|\xff\xfe|\xfe\xff)", b"", head.replace(b"\0", b""))
    names = [name for start, name in _OTHER_FORMATS.items() if re.match(start, head, re.DOTALL)]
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


def locate_columns(file: TableFile, table: Table, needed: Sequence[Column]) -> None:
    """Sets a file's `table`, and the `indices` of the table's columns that it has.

    A column from a folder's name becomes a constant. So does one that the file may lack: it is
    empty, and is noted in the file's `absent`.
    """
    folders, stored = file.folders(), set(map(plain_name, file.unique_names))
    may_lack = list(table.columns[len(table.positioned) :])
    if file.has_header:
        for column in table.positioned:
            is_omitted = file.omits_empty_columns and column.type not in ("label", "weight")
            if column.name in folders or column.is_optional or is_omitted:
                may_lack.append(column)
    lacking = [column.name for column in may_lack if plain_name(column.name) not in stored]
    file.table, file.constants = table, {name: folders.get(name, "") for name in lacking}
    constants = {name: index for index, name in enumerate(lacking, len(file.names))}
    file.absent = [c.name for c in needed if c.name in constants and c.name not in folders]
    rest = [column for column in table.columns if column.name not in constants]
    required = [column.name for column in needed if column.name not in constants]
    file.indices = _match_columns(file, rest, required, table.has_header) | constants


def _match_columns(
    file: TableFile, columns: Sequence[Column], required: Sequence[str], has_header: bool
) -> dict[str, int]:
    """Matches by name if both the file and the table have a header, and otherwise by position."""
    names, wanted = file.unique_names, [column.name for column in columns]
    loose = {plain_name(name): index for index, name in enumerate(names)}
    exact = {name: index for index, name in enumerate(names)}
    found = {n: exact.get(n, loose[plain_name(n)]) for n in wanted if plain_name(n) in loose}
    lacking = [name for name in required if name not in found]
    if file.has_header and not lacking:
        return found
    if file.has_header and has_header:
        raise DataError(
            f"{file.path} has no column {', '.join(map(repr, lacking))}. It has "
            f"{', '.join(names[:50])}. Give it the columns that the run trains on."
            + suggestion(lacking[0], set(names) - set(wanted))
        )
    # Columns that are not required may be left out: the weight, or that and the labels.
    for left_out in ((), ("weight",), ("weight", "label")):
        order = [c.name for c in columns if c.type not in left_out or c.name in required]
        if len(order) == len(names):
            return {name: index for index, name in enumerate(order)}
    raise DataError(
        f"{file.path} has {len(names)} columns and the training data has {len(wanted)}. With no "
        "header on both, columns are matched by position, so give it the same ones."
    )
