"""Compiles the grammar on stdin under caps on CPU time and memory, and prints how many bytes that took.

llguidance bounds the work for each token, but not the compilation, and a thread can't be interrupted. So the server
first runs this file as a process. Its vocabulary is single bytes, since the cost lies in the grammar.
"""

from __future__ import annotations

import os
import re
import resource
import signal
import sys
import threading
from pathlib import Path

THREAD_STACK_BYTES = 512 << 20
"""The compiler recurses along `$ref`s, and an overflow would kill the process. Only what is used takes memory."""
_NICENESS = 5


def _compile(lark: str, cpu_s: float, max_bytes: int) -> None:
    from llguidance import LLMatcher, LLTokenizer

    vocabulary = LLTokenizer("byte")
    limit, before = _memory_bytes("VmData") + max_bytes, _memory_bytes("VmData")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    signal.setitimer(signal.ITIMER_PROF, cpu_s)  # the signal's default action ends the process
    matcher = LLMatcher(vocabulary, lark, log_level=0)
    matcher.compute_bitmask()
    print(_memory_bytes("VmData") - before, flush=True)
    os._exit(0)


def _memory_bytes(name: str) -> int:
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


if __name__ == "__main__":
    os.nice(_NICENESS)
    threading.stack_size(THREAD_STACK_BYTES)
    arguments = sys.stdin.buffer.read().decode(), float(sys.argv[1]), int(sys.argv[2])
    threading.Thread(target=_compile, args=arguments).start()
