"""Turns bytes into text, in the encodings that the manual promises."""

import codecs
import io
from typing import BinaryIO

import chardet

# Given more to choose from, chardet takes a pound sign for Cyrillic or Polish.
_ENCODINGS = ["utf-8", "cp1252"] + [f"utf-{n}{end}" for n in (16, 32) for end in ("", "-le", "-be")]
_OTHER_ORDER = {"utf-16-le": "utf-16-be", "utf-16-be": "utf-16-le"}
_BLOCK_BYTES = 64 << 10


def open_text(stream: BinaryIO, encoding: str | None = None) -> io.TextIOWrapper:
    """The stream's text, with its line ends as they are. The encoding is detected unless given."""
    return io.TextIOWrapper(io.BufferedReader(_AsUtf8(stream, encoding)), "utf-8-sig", newline="")


class _AsUtf8(io.RawIOBase):
    """ASCII passes through, and the first block that holds anything else decides the encoding."""

    def __init__(self, stream: BinaryIO, encoding: str | None) -> None:
        self._stream = stream
        self._decoder = _decoder(encoding) if encoding else None
        self._ready = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        while not (count := self._ready.readinto(buffer)):
            block = self._stream.read(_BLOCK_BYTES)
            if not self._decoder and (b"\0" in block or not block.isascii()):
                # The first such character may straddle the block's end.
                block += self._stream.read(_BLOCK_BYTES)
                self._decoder = _decoder(_detect(block))
            utf8 = self._decoder.decode(block, not block).encode() if self._decoder else block
            if not block:
                break
            self._ready = io.BytesIO(utf8)
        return count


def _detect(block: bytes) -> str:
    # Each line follows a line end, or chardet would take "BMW" for the start of a bitmap.
    lines = (b"\n" + line for line in block.splitlines() if not line.isascii())
    sample = block if b"\0" in block else b"".join(lines)
    found = chardet.detect(sample, include_encodings=_ENCODINGS)["encoding"] or "utf-8"
    # With no BOM, it takes digits for Chinese in the other byte order, which has no line ends.
    has_lines = {"\r", "\n"} & set(block.decode(found, "ignore"))
    return found if has_lines else _OTHER_ORDER.get(found, found)


def _decoder(encoding: str) -> codecs.IncrementalDecoder:
    return codecs.getincrementaldecoder(encoding)()
