"""Tables with a JSON object on each line."""

import collections
import io
import json
from collections.abc import Iterator, Mapping

import pyarrow as pa

from trainer.errors import DataError
from trainer.features.columns import Column
from trainer.sources.files import WHOLE, File, Span, no_rows
from trainer.sources.findings import REMARK
from trainer.sources.tables import cells, objects
from trainer.sources.tables.quoting import MAX_ROW_BYTES
from trainer.sources.tables.reading import Hints, TableFile, Tally
from trainer.sources.tables.text_file import Lines, open_lines

# An object that has this many keys, and few of them in each row, is a map and not a struct.
_LEAST_MAP_KEYS, _MOST_MAP_SHARE = 8, 0.5


class JsonTable(TableFile):
    """Its columns are the keys of all its rows. A struct's fields are NAME.FIELD."""

    omits_empty_columns = True

    def __init__(self, file: File, hints: Hints) -> None:
        super().__init__(file, hints)
        if "keys" not in self.dialect:
            with self._errors():
                self.dialect["keys"] = json.dumps(self._find_keys())
        self._keys: list[list[str]] = json.loads(self.dialect["keys"])
        self.names = [".".join(path) for path in self._keys]
        if not self.names:
            raise no_rows(file.path)

    def decimal(self, place: int, written: pa.Array, column: Column) -> str:
        """JSON's own numbers have points, so only text can have a decimal comma."""
        has_commas = cells.has(written, ",")
        return super().decimal(place, written, column) if has_commas else "."

    def objects(self) -> Iterator[tuple[list[dict[str, object]], float]]:
        """Its rows as they were parsed, some at a time, and the share of the file read so far."""
        with self._errors(), open_lines(self.source, self._hints.options.get("encoding")) as lines:
            for _, rows in self._rows(lines, WHOLE, Tally()):
                if rows:
                    yield rows, lines.bytes_read() / self.size

    def _find_keys(self) -> list[tuple[str, ...]]:
        """The path of each column. The last is one that no other follows, and most rows end in."""
        counts: collections.Counter[tuple[str, ...]] = collections.Counter()
        ends: collections.Counter[tuple[str, ...]] = collections.Counter()
        followed: set[tuple[str, ...]] = set()
        with open_lines(self.source, self._hints.options.get("encoding")) as lines:
            for _, rows in self._rows(lines, WHOLE, Tally()):
                followed.update((key,) for keys in {(*row,) for row in rows} for key in keys[:-1])
                counts.update(path for row in rows for path in objects.paths(row))
                ends.update((next(reversed(row)),) for row in rows if row)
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
        """For objects: whether they are maps or vectors. The run's columns tell, if it has them."""
        name, known = ".".join(path), self._hints.names
        if any(each.startswith(f"{name}.") for each in known):
            return False
        if name in known or objects.is_vector({field[-1] for field in fields}):
            return True
        share = sum(counts[field] for field in fields) / len(fields) / counts[path]
        return len(fields) >= _LEAST_MAP_KEYS and share < _MOST_MAP_SHARE

    def _columns(
        self, span: Span, tally: Tally, keep_empty: bool
    ) -> Iterator[tuple[int, list[pa.Array]]]:
        with open_lines(self.source, self._hints.options.get("encoding"), span) as lines:
            for start, rows in self._rows(lines, span, tally):
                tally.bytes_read = lines.bytes_read()
                self._check_structs(rows)
                found = ([objects.at(row, path) for row in rows] for path in self._keys)
                yield start, [objects.as_cells(values) for values in found]

    def _check_structs(self, rows: list[dict[str, object]]) -> None:
        """No column would get a plain value that stands where other rows have a struct."""
        for parent in {tuple(path[:-1]) for path in self._keys if path[1:]}:
            for value in (objects.at(row, parent) for row in rows):
                if value and not isinstance(value, dict):
                    raise DataError(
                        f"{self.path} has {str(value)[:80]!r} for {'.'.join(parent)!r}, which is "
                        "an object in other rows. Write it in one way."
                    )

    def _rows(
        self, lines: Lines, span: Span, tally: Tally
    ) -> Iterator[tuple[int, list[dict[str, object]]]]:
        number, size = 0, min(span.piece_bytes or MAX_ROW_BYTES, MAX_ROW_BYTES // 2)
        while True:
            start = lines.mark()
            if not (text := lines.read(size)):
                return
            rows = []
            for line in io.StringIO(text, newline=None):
                number += 1
                try:
                    if line.lstrip().startswith(("#", "//")):
                        tally.skipped[REMARK] += 1
                    elif line.strip("\n\t \x1a"):
                        rows.append(objects.parse(line))
                except ValueError as error:
                    raise DataError(f"{self.path}, line {number:,}: {error}.") from None
            yield start, rows
