"""How a trial's process reports what it does: one JSON line for each event, in a file that the watchdog reads."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import json
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from .. import stack_dumper

Params = dict[str, Any]
_PR_SET_PTRACER = 0x59616D61


class MissingDependency(Exception):
    """The trial can't be run here, which is no failure."""


class Reporter:
    def __init__(self, params: Params) -> None:
        self._rank = params.get("rank")
        self._events = os.open(f"{params['folder']}/events", os.O_WRONLY | os.O_APPEND)
        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(params["watchdog_pid"]), 0, 0, 0)
        stack_dumper.start()  # for where ptrace is forbidden

    def send(self, **event: object) -> None:
        """Any event counts as progress."""
        os.write(self._events, json.dumps({"pid": os.getpid(), "rank": self._rank, **event}).encode() + b"\n")

    @contextlib.contextmanager
    def step(self, name: str, stage: str) -> Iterator[dict[str, Any]]:
        """What is put into the dict is the step's result."""
        result: dict[str, Any] = {}
        self.send(stage=stage)
        yield result
        self.send(stage=None, finished=name, result=result)

    def require(self, library: str) -> None:
        self.send(stage="import")
        try:
            importlib.import_module(library)
        except ModuleNotFoundError as error:
            if error.name != library:
                raise
            raise MissingDependency(f"{library} is not installed for {sys.executable}.") from None


def run_body(body: Callable[[Params, Reporter], None], params: Params) -> NoReturn:
    reporter = Reporter(params)
    try:
        body(params, reporter)
    except MissingDependency as reason:
        reporter.send(unable=str(reason))
    except Exception as error:
        traceback.print_exc()
        sys.stderr.flush()
        reporter.send(failure=f"{type(error).__name__}: {error}"[:2000])
    # Leaving would make the peers fail too, and an orderly NCCL shutdown can hang. The watchdog ends us.
    while True:
        time.sleep(60)


def main() -> NoReturn:
    params = json.loads(sys.argv[1])
    module, _, function = params["body"].partition(".")
    run_body(getattr(importlib.import_module(f"{__package__}.{module}"), function), params)
