"""Adds source lines to stack frames, from the files as the process sees them. This can block on a dead mount."""

from __future__ import annotations

import ast
import contextlib
import functools
import re
import tokenize
from dataclasses import replace
from pathlib import Path

from stallwatch.probes import procfs
from stallwatch.probes.stacks import Frame, ThreadStack

_MAX_FILE_BYTES = 1 << 20
_MAX_LINE_CHARS = 160
_MAX_FRAMES = 30
_STANDARD_LIBRARY = re.compile(r"^<frozen|/python3\.\d+t?/(?!site-packages|dist-packages)")
_INSTALLED = re.compile(r"/(site|dist)-packages/|/bin/[\w-]+$|\.(so[.\d]*|c|cc|cpp|cu|h|hpp|pyx)$")


def is_standard_library(frame: Frame) -> bool:
    return bool(_STANDARD_LIBRARY.search(frame.file))


def is_users(frame: Frame) -> bool:
    return not (is_standard_library(frame) or _INSTALLED.search(frame.file))


def with_source(pid: int, threads: list[ThreadStack]) -> list[ThreadStack]:
    """Only for each thread's innermost frames and the user's own, since a report shows no others."""
    read = functools.cache(lambda file: _read(procfs.inside(pid, file)))

    @functools.cache
    def annotate(frame: Frame) -> Frame:
        lines, blocks = read(frame.file)
        if not 0 < frame.line <= len(lines):
            return frame
        entered = [name for first, last, name in blocks if first <= frame.line <= last]
        return replace(frame, source=lines[frame.line - 1].strip()[:_MAX_LINE_CHARS], inside_with=entered)

    def annotated(frames: list[Frame]) -> list[Frame]:
        caller = next((frame for frame in frames if not is_standard_library(frame)), None)
        return [
            annotate(frame) if depth == 0 or frame is caller or (depth < _MAX_FRAMES and is_users(frame)) else frame
            for depth, frame in enumerate(frames)
        ]

    return [replace(thread, frames=annotated(thread.frames)) for thread in threads]


def _read(path: Path) -> tuple[list[str], list[tuple[int, int, str]]]:
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        if path.is_file() and path.stat().st_size <= _MAX_FILE_BYTES:
            with tokenize.open(path) as file:
                return _parse(file.read())
    return [], []


@functools.lru_cache(64)
def _parse(text: str) -> tuple[list[str], list[tuple[int, int, str]]]:
    """Its lines, and the first line, last line and context manager of each `with` block on a plain name."""
    blocks = []
    with contextlib.suppress(RecursionError, SyntaxError, ValueError):  # the job's Python may be newer than ours
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.With | ast.AsyncWith) and node.body[0].lineno > node.lineno:
                names = (each.context_expr for each in node.items)
                plain = (each for each in names if isinstance(each, ast.Name | ast.Attribute | ast.Subscript))
                blocks += [(node.body[0].lineno, node.end_lineno or 0, ast.unparse(each)) for each in plain]
    return text.split("\n"), blocks
