"""Runs a probe in a child that can be abandoned. A dead network mount can block for ever."""

from __future__ import annotations

import dataclasses
import importlib
import json
import sys
import typing
from collections.abc import Callable
from typing import TypeVar, cast

from stallwatch.probes.deadline import Unavailable, python_module, run_tool
from stallwatch.probes.records import load

Result = TypeVar("Result")


def isolated(probe: Callable[..., Result], timeout_s: float, *arguments: object) -> Result:
    """The arguments must be plain JSON, and show in `ps`."""
    output = run_tool(python_module(__name__, probe.__module__, probe.__name__, json.dumps(arguments)), timeout_s)
    return cast(Result, load(typing.get_type_hints(probe)["return"], json.loads(output)))


if __name__ == "__main__":
    module, name, encoded = sys.argv[1:]
    try:
        result = getattr(importlib.import_module(module), name)(*json.loads(encoded))
    except Unavailable as error:
        sys.exit(str(error))
    json.dump(result, sys.stdout, default=dataclasses.asdict)
