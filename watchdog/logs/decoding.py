"""Turns a log file, however it was saved, into blocks of UTF-8 lines without colours."""

from __future__ import annotations

import codecs
import re
import zlib
from collections.abc import Iterator
from typing import IO

from stallwatch.watchdog.logs.truncation import cut_in_two

_BLOCK_BYTES = 1 << 20
_SAMPLE_BYTES = 1 << 16
_CONTROL_BYTES = bytes([*range(1, 7), *range(14, 27), *range(28, 32)])
# Also as people paste them, and as JSON and journald escape them.
_COLOUR = re.compile(rb"(?:\x1b|ESC|\^\[|\\u001b|\\x1b|\\033|#033|\xe2\x90\x9b|\xef\xbf\xbd)\[[0-9;?]{0,20}[A-Za-z]")
_COLOUR_OPENINGS = (b"\x1b", b"ESC[", b"^[[", b"001b[", b"x1b[", b"033[", b"\xe2\x90\x9b", b"\xef\xbf\xbd[")
_LINE_ENDS = (b"\r\n", b"\r", b"^M")
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class UnusableLog(Exception):
    """The message goes after the file's name, and names the remedy."""


class LineBuffer:
    """Makes whole lines of pieces that may end anywhere. A carriage return ends a line."""

    def __init__(self, max_line_bytes: int) -> None:
        self._max_line_bytes = max_line_bytes
        self._rest = b""

    @property
    def unfinished(self) -> bytes:
        return _plain(self._rest)

    def add(self, piece: bytes) -> bytes:
        """The lines that are whole now. One that has grown too long to wait for is cut up."""
        text = self._rest + piece.replace(b"\0", b"")
        for ending in _LINE_ENDS:
            text = text.replace(ending, b"\n")
        whole, _, self._rest = text.rpartition(b"\n")
        if len(self._rest) > self._max_line_bytes:
            part, self._rest = cut_in_two(self.unfinished)
            whole += b"\n" + part
        return _plain(whole)


def text_blocks(file: IO[bytes]) -> Iterator[bytes]:
    lines = LineBuffer(_BLOCK_BYTES)
    yield from map(lines.add, _as_utf8(_unzipped(file)))
    yield lines.unfinished


def _plain(text: bytes) -> bytes:
    # Files that were joined have a byte order mark at each seam.
    text = text.replace("\N{NBSP}".encode(), b" ").replace(codecs.BOM_UTF8, b"")
    return _COLOUR.sub(b"", text) if any(opening in text for opening in _COLOUR_OPENINGS) else text


def _unzipped(file: IO[bytes]) -> Iterator[bytes]:
    """A gzip file that is cut short yields what it has: logs are often packed while they are written."""
    data = file.read(_BLOCK_BYTES)
    if not data.startswith(b"\x1f\x8b"):
        while data:
            yield data
            data = file.read(_BLOCK_BYTES)
        return
    unzipper = zlib.decompressobj(wbits=31)
    while data:
        try:
            yield unzipper.decompress(data, _BLOCK_BYTES)
        except zlib.error as error:
            raise UnusableLog(f"is a damaged gzip file ({error}). Copy it again, or unpack what is left.") from None
        if unzipper.eof:  # another member may follow
            data, unzipper = unzipper.unused_data.lstrip(b"\0"), zlib.decompressobj(wbits=31)
        else:
            data = unzipper.unconsumed_tail
        data = data or file.read(_BLOCK_BYTES)
    yield unzipper.flush()


def _as_utf8(blocks: Iterator[bytes]) -> Iterator[bytes]:
    first = b""
    while len(first) < _SAMPLE_BYTES and (block := next(blocks, None)) is not None:
        first += block
    if first.startswith(b"PK\x03\x04"):
        raise UnusableLog("is a zip file. If it is a stallwatch bundle, use --bundle; else unpack it.")
    encoding = _wide_encoding(first)
    decoder = codecs.getincrementaldecoder(encoding or "latin-1")(errors="replace")
    first = decoder.decode(first).encode(errors="replace") if encoding else first
    sample = first[:_SAMPLE_BYTES].lstrip(b"\0")  # a log that was truncated in place begins with a hole
    if len(sample) - len(sample.translate(None, _CONTROL_BYTES + b"\0")) > len(sample) / 20:
        raise UnusableLog("is binary, not a log. Give the job's output as text, or packed with gzip.")
    yield first
    for block in blocks:
        yield decoder.decode(block).encode(errors="replace") if encoding else block


def _wide_encoding(opening: bytes) -> str | None:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if opening.startswith(mark):
            return encoding
    even, odd = opening[:2000:2], opening[1:2000:2]
    for zeros, letters, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if zeros.count(0) > len(zeros) * 0.6 and letters.count(0) < len(letters) * 0.1:
            return encoding
    return None
