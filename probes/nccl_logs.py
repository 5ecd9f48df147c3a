"""The files to which a prepared job's NCCL writes. They are kept small, and their warnings are passed on."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

_CAP_BYTES = 1 << 20


class NcclLogs:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._read_up_to: dict[Path, int] = {}
        self._read_bytes: dict[Path, int] = {}

    def read(self) -> bytes:
        """The whole lines that have come since the last call."""
        lines = b""
        for path in self._folder.glob("nccl-*.log"):
            with contextlib.suppress(OSError):
                lines += self._read(path)
        return lines

    def _read(self, path: Path) -> bytes:
        start = self._read_up_to.get(path, 0)
        if path.stat().st_size == start:
            return b""
        with path.open("r+b", buffering=0) as file:
            start = file.seek(start, os.SEEK_DATA)  # NCCL writes on at its old offset, behind a hole
            data = file.readall()
            whole = data[: data.rfind(b"\n") + 1]
            self._read_up_to[path] = start + len(whole)
            self._read_bytes[path] = self._read_bytes.get(path, 0) + len(whole)
            if self._read_bytes[path] > _CAP_BYTES and os.fstat(file.fileno()).st_size == start + len(whole):
                file.truncate(0)
                self._read_up_to[path] = self._read_bytes[path] = 0
        return whole.replace(b"\0", b"")


def warnings_in(text: bytes) -> bytes:
    return b"".join(line + b"\n" for line in text.split(b"\n")[:-1] if b"NCCL WARN" in line)
