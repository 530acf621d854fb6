"""Reads the lines of a table that is stored as text."""

import contextlib
import io
import logging
import os
from codecs import BOM_UTF8
from collections.abc import Iterator
from typing import BinaryIO

from trainer.base.text import is_verbatim, open_text
from trainer.errors import DataError
from trainer.sources.files import WHOLE, File, Span, is_packed, unpacked
from trainer.sources.tables.quoting import MAX_ROW_BYTES

_log = logging.getLogger(__name__)

# The folders that have had a warning about their encoding.
_doubted: set[str] = set()


class Lines:
    """Reads whole lines, and keeps track of where a reader could begin again."""

    def __init__(self, file: File, span: Span, text: io.TextIOWrapper, raw: BinaryIO) -> None:
        self._file, self._text, self._raw = file, text, raw
        self._piece_bytes = span.piece_bytes if span.piece_bytes and not is_packed(file) else 0
        self._offset = len(BOM_UTF8) if self._piece_bytes and file.head(3) == BOM_UTF8 else 0

    @property
    def progress(self) -> float:
        return self._raw.tell() / self._file.size

    def read(self, size: int) -> str:
        """Returns at least `size` characters, to the end of a line that no backslash continues."""
        pieces = [self._text.read(size), self._line()]
        while pieces[-1].endswith(("\\\n", "\\\r\n", "\\\r")):
            pieces.append(self._line())
        return self._counted("".join(pieces))

    def blocks(self, size: int) -> Iterator[tuple[int, str]]:
        """Yields whole lines, and where their piece begins. A caller may `read` more in between."""
        start = 0
        while True:
            is_due = self._piece_bytes and self._offset - start >= self._piece_bytes
            # Offsets only hold while the text is just the file's bytes.
            if is_due and is_verbatim(self._text):
                start = self._offset
            text = self.read(size)
            if not text:
                return
            yield start, text

    def skip(self, count: int) -> None:
        for _ in range(count):
            self._counted(self._line())

    def _counted(self, text: str) -> str:
        if self._piece_bytes:
            self._offset += len(text.encode())
        return text

    def _line(self) -> str:
        line = self._text.readline(MAX_ROW_BYTES)
        if len(line) == MAX_ROW_BYTES:
            raise too_long(self._file.path)
        return line


@contextlib.contextmanager
def open_lines(file: File, encoding: str | None, span: Span = WHOLE) -> Iterator[Lines]:
    def doubt(word: str) -> None:
        if (folder := os.path.dirname(file.path)) not in _doubted:
            _doubted.add(folder)
            _log.warning(
                "%s is not Unicode. Read as Windows-1252, it has %r. If that is garbled, set "
                "TableSource.encoding, as in 'cp1251' or 'shift_jis'.",
                file.path,
                word,
            )

    with file.open() as stream:
        # What begins in the middle is not compressed, whatever it looks like.
        plain = span.of(stream) if span.start else unpacked(span.of(stream))
        yield Lines(file, span, open_text(plain, encoding, doubt), stream)


def too_long(path: str) -> DataError:
    return DataError(
        f"{path} has a row of more than {MAX_ROW_BYTES >> 20} MiB, which is the limit. Look for a "
        "quote that is never closed, or shorten the row."
    )
