"""Reads a stream as text: UTF-8, UTF-16, UTF-32 or Windows-1252, unless told otherwise."""

import codecs
import io
import re
from collections.abc import Callable
from typing import BinaryIO, cast

import chardet

# Given more to choose from, chardet takes a pound sign for Cyrillic or Polish.
_NARROW = ["utf-8", "cp1252"]
_WIDE = [f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be")]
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
    """A stream's text, as UTF-8.

    A large file's first accent may come anywhere. So ASCII passes through, and the first block that
    holds anything else decides the encoding.
    """

    def __init__(
        self, stream: BinaryIO, encoding: str | None, doubt: Callable[[str], None] | None
    ) -> None:
        self._stream = stream
        self._doubt = doubt
        self.encoding = encoding
        self._decoder = codecs.getincrementaldecoder(encoding)() if encoding else None
        self._ready = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        count = self._ready.readinto(buffer)
        while not count:
            block = self._stream.read(_BLOCK_BYTES)
            if not self._decoder and (b"\0" in block or not block.isascii()):
                # The first such character may straddle the block's end.
                block += self._stream.read(_BLOCK_BYTES)
                self._choose_decoder(block)
            utf8 = self._decoder.decode(block, not block).encode() if self._decoder else block
            if not block:
                break
            self._ready = io.BytesIO(utf8)
            count = self._ready.readinto(buffer)
        return count

    def _choose_decoder(self, block: bytes) -> None:
        self.encoding = _encoding_of(block)
        if self.encoding == "cp1252":
            # Windows itself reads the five bytes that its encoding leaves undefined.
            self._decoder = codecs.getincrementaldecoder("cp1252")("replace")
            word = _FOREIGN_WORD.search(block)
            if word and self._doubt:
                self._doubt(word[0].decode("cp1252", "replace"))
        elif self.encoding:
            self._decoder = codecs.getincrementaldecoder(self.encoding)()


def _encoding_of(block: bytes) -> str | None:
    """The encoding that a block shows, or None if it is all ASCII."""
    whole = _detect(block) if b"\0" in block else None
    if whole in _WIDE:
        return whole
    # One line decides, so that a stray byte later in UTF-8 is an error, and garbles nothing.
    line = next((line for line in block.splitlines() if not line.isascii()), None)
    # chardet takes control bytes for a binary file, and a leading "GIF89a" for an image.
    return _detect(b"\n" + line.translate(None, bytes(range(32)))) if line else None


def _detect(sample: bytes) -> str | None:
    return chardet.detect(sample, include_encodings=_NARROW + _WIDE, compat_names=False)["encoding"]
