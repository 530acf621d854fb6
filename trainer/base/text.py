"""Turns bytes into text, in the encodings that the manual promises."""

import codecs
import io
import re
from collections.abc import Callable
from typing import BinaryIO, cast

import chardet

# Given more to choose from, chardet takes a pound sign for Cyrillic or Polish.
_NARROW = ["utf-8", "cp1252"]
_WIDE = [f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be")]
_OTHER_ORDER = {"utf-16-le": "utf-16-be", "utf-16-be": "utf-16-le"}
_BLOCK_BYTES = 64 << 10
_FOREIGN_WORD = re.compile(rb"\w{0,20}[\x80-\xff][\w\x80-\xff]{0,20}")


def open_text(
    stream: BinaryIO, encoding: str | None = None, doubt: Callable[[str], None] | None = None
) -> io.TextIOWrapper:
    """The stream's text, with its line ends as they are. The encoding is detected unless given.

    Any bytes pass for Windows-1252, so `doubt` is then shown a word as it was read.
    """
    utf8 = io.BufferedReader(_AsUtf8(stream, encoding, doubt))
    return io.TextIOWrapper(utf8, "utf-8-sig", newline="")


def is_verbatim(text: io.TextIOWrapper) -> bool:
    """Whether all that `open_text` has read so far was UTF-8 in the stream too."""
    raw = cast(_AsUtf8, cast(io.BufferedReader, text.buffer).raw)
    return codecs.lookup(raw.encoding or "utf-8").name.startswith("utf-8")


class _AsUtf8(io.RawIOBase):
    """ASCII passes through, and the first block that holds anything else decides the encoding."""

    def __init__(
        self, stream: BinaryIO, encoding: str | None, doubt: Callable[[str], None] | None
    ) -> None:
        self._stream = stream
        self._doubt = doubt
        self.encoding = encoding
        self._decoder = _decoder(encoding, "strict")
        self._ready = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        while not (count := self._ready.readinto(buffer)):
            block = self._stream.read(_BLOCK_BYTES)
            if not self._decoder and (b"\0" in block or not block.isascii()):
                # The first such character may straddle the block's end.
                block += self._stream.read(_BLOCK_BYTES)
                found = self.encoding = _wide_encoding(block) or _narrow_encoding(block)
                # Windows itself reads the five bytes that its encoding leaves undefined.
                self._decoder = _decoder(found, "replace" if found == "cp1252" else "strict")
                if found == "cp1252" and self._doubt and (word := _FOREIGN_WORD.search(block)):
                    self._doubt(word[0].decode(found, "replace"))
            utf8 = self._decoder.decode(block, not block).encode() if self._decoder else block
            if not block:
                break
            self._ready = io.BytesIO(utf8)
        return count


def _wide_encoding(block: bytes) -> str | None:
    found = _detect(block) if b"\0" in block else None
    if not found or found not in _WIDE:
        return None
    # With no BOM, it takes digits for Chinese in the other byte order, which has no line ends.
    has_lines = {"\r", "\n"} & set(block.decode(found, "ignore"))
    return found if has_lines else _OTHER_ORDER.get(found, found)


def _narrow_encoding(block: bytes) -> str | None:
    """By one line, so that a stray byte later in UTF-8 is an error, and garbles nothing."""
    line = next((line for line in block.splitlines() if not line.isascii()), None)
    # chardet takes control bytes for a binary file, and a leading "BMW" for a bitmap.
    return _detect(b"\n" + line.translate(None, bytes(range(32)))) if line else None


def _detect(sample: bytes) -> str | None:
    found = chardet.detect(sample, include_encodings=_NARROW + _WIDE, compat_names=False)
    return found["encoding"]


def _decoder(encoding: str | None, errors: str) -> codecs.IncrementalDecoder | None:
    return codecs.getincrementaldecoder(encoding)(errors) if encoding else None
