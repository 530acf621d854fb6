"""Tables with a JSON object on each line, and Python values written as a table's cells."""

import collections
import contextlib
import io
import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from trainer.errors import DataError
from trainer.schema import Column
from trainer.sources.files import WHOLE, File, Span, no_rows
from trainer.sources.findings import REMARK, Findings
from trainer.sources.tables import cells, lists
from trainer.sources.tables.quoting import MAX_ROW_BYTES
from trainer.sources.tables.table_file import ColumnBlocks, Hints, TableFile
from trainer.sources.tables.text_file import open_lines

# An object that has this many keys, and few of them in each row, is a map and not a struct.
_LEAST_MAP_KEYS, _MOST_MAP_SHARE = 8, 0.5
_DEEPEST = 32


class JsonTable(TableFile):
    """A file of JSON lines. Its columns are the keys of all rows; a struct's are NAME.FIELD."""

    omits_empty_columns = True

    def __init__(self, file: File, hints: Hints) -> None:
        super().__init__(file, hints)
        if "keys" not in self.dialect:
            self.dialect["keys"] = json.dumps(self._find_keys())
        self._keys: list[list[str]] = json.loads(self.dialect["keys"])
        self.names = [".".join(path) for path in self._keys]
        if not self.names:
            raise no_rows(file.path)

    def decimal_mark(self, index: int, written: pa.Array, column: Column) -> str:
        """JSON's own numbers have points, so only text can have a decimal comma."""
        has_commas = cells.has(written, ",")
        return super().decimal_mark(index, written, column) if has_commas else "."

    def _find_keys(self) -> list[tuple[str, ...]]:
        """Returns the path of each column.

        The last is the default label, so it is a key that no other follows and most rows end in.
        """
        counts: collections.Counter[tuple[str, ...]] = collections.Counter()
        ends: collections.Counter[tuple[str, ...]] = collections.Counter()
        followed: set[tuple[str, ...]] = set()
        for _, _, rows in self.objects(WHOLE, Findings()):
            is_flat = dict not in set(map(type, itertools.chain(*map(dict.values, rows))))
            for keys, count in collections.Counter(map(tuple, rows)).items():
                followed.update((key,) for key in keys[:-1])
                ends[keys[-1:]] += count
                counts.update({(key,): count for key in keys if is_flat})
            if not is_flat:
                counts.update(path for row in rows for path in _paths(row))
        fields = collections.defaultdict(list)
        for path in sorted(counts, key=lambda path: (path[:1] not in followed, ends[path])):
            fields[path[:-1]].append(path)

        def columns(parent: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
            for path in fields[parent]:
                is_whole = not fields[path] or self._is_one_column(path, fields[path], counts)
                yield from [path] if is_whole else columns(path)

        return list(columns(()))

    def _is_one_column(
        self,
        path: tuple[str, ...],
        fields: list[tuple[str, ...]],
        counts: Mapping[tuple[str, ...], int],
    ) -> bool:
        """Returns whether the objects at `path` are maps or vectors, and not structs."""
        name, known = ".".join(path), self._hints.names
        if any(each.startswith(f"{name}.") for each in known):
            return False
        keys = {field[-1] for field in fields}
        if name in known or {"type", "values"} <= keys <= lists.SPARK_VECTOR_FIELDS:
            return True
        share = sum(counts[field] for field in fields) / len(fields) / counts[path]
        return len(fields) >= _LEAST_MAP_KEYS and share < _MOST_MAP_SHARE

    def _columns(self, span: Span, findings: Findings, keep_empty: bool) -> ColumnBlocks:
        for start, progress, rows in self.objects(span, findings):
            self._check_structs(rows)
            columns = [as_cells(_column(rows, path)) for path in self._keys]
            yield start, progress, columns

    def _check_structs(self, rows: list[dict[str, object]]) -> None:
        """Refuses a plain value where other rows have a struct, since no column would get it."""
        for parent in {tuple(path[:-1]) for path in self._keys if path[1:]}:
            for value in (at(row, parent) for row in rows):
                if value and not isinstance(value, dict):
                    raise DataError(
                        f"{self.path} has {str(value)[:80]!r} for {'.'.join(parent)!r}, which is "
                        "an object in other rows. Write it in one way."
                    )

    def objects(
        self, span: Span, findings: Findings
    ) -> Iterator[tuple[int, float, list[dict[str, object]]]]:
        """Yields each block's `start`, `progress` and parsed rows."""
        number, size = 0, min(span.piece_bytes or MAX_ROW_BYTES, MAX_ROW_BYTES // 2)
        encoding = self._hints.options.get("encoding")
        with self._errors(), open_lines(self.source, encoding, span) as lines:
            for start, text in lines.blocks(size):
                rows = []
                for line in io.StringIO(text, newline=None):
                    number += 1
                    try:
                        if line.lstrip().startswith(("#", "//")):
                            findings.count(REMARK)
                        elif line.strip("\n\t \x1a"):
                            rows.append(parse(line))
                    except ValueError as error:
                        raise DataError(f"{self.path}, line {number:,}: {error}.") from None
                if rows:
                    yield start, lines.progress, rows


def parse(line: str | bytes) -> dict[str, object]:
    """Parses one line as a row. It raises ValueError."""
    try:
        row = json.loads(line.removeprefix("\ufeff") if isinstance(line, str) else line)
    except ValueError:
        row = None
    except RecursionError:
        raise ValueError("it is nested too deeply. Give flat values, or lists of them") from None
    if not isinstance(row, dict):
        raise ValueError('it is not a JSON object. Write each row on one line, like {"age": 39}')
    return row


def _paths(row: Mapping[str, object], parent: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """Yields the keys that lead to each value of a row, at any depth."""
    for key, value in row.items():
        yield (*parent, key)
        if isinstance(value, dict) and len(parent) < _DEEPEST:
            yield from _paths(value, (*parent, key))


def _column(rows: list[dict[str, object]], path: Sequence[str]) -> list[object]:
    values = [row.get(path[0]) for row in rows]
    return [at(value, path[1:]) for value in values] if path[1:] else values


def at(row: object, path: Sequence[str]) -> object:
    """Returns the value that a path of keys leads to, or None."""
    for key in path:
        row = row.get(key) if isinstance(row, dict) else None
    return row


def as_cells(values: Sequence[object]) -> pa.Array:
    """Returns values from JSON, a record or an array as a text table would have them."""
    kinds = set(map(type, values)) - {type(None)}
    if kinds in ({str}, {int}):
        with contextlib.suppress(OverflowError, UnicodeEncodeError):
            return pa.array(values).cast(pa.string()).fill_null("")
    try:
        return pa.array(map(_as_cell, values), pa.string())
    except UnicodeEncodeError:
        # JSON can spell half of a character, as when text was cut short.
        return pa.array((_as_cell(v).encode(errors="replace") for v in values), pa.string())


def _as_cell(value: object) -> str:
    match value:
        case None | str():
            return value or ""
        case bytes():
            return value.decode()
        case float() | np.floating() if math.isfinite(value):
            return str(int(value) if value.is_integer() and abs(float(value)) < 2**63 else value)
        case {"type": 0, "size": size, "indices": list(indices), "values": list(numbers)}:
            return f"({size},{indices},{numbers})"
        case {"type": 1, "values": list(numbers)}:
            value = numbers
        case [*items] if any(isinstance(item, bytes | np.generic) for item in items):
            value = list(map(_as_cell, items))
    return json.dumps(value, default=float, ensure_ascii=False)
