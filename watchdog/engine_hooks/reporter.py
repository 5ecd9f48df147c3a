"""What the hooks know of this process, and the heartbeats that carry it."""

from __future__ import annotations

import contextlib
import os
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from .. import heartbeat

_UNITS = {"weight_load": "B", "graph_capture": "graphs"}
_KEEPALIVE_S = 2


class State:
    def __init__(self) -> None:
        self.rank: dict[str, int] = {}
        self.num_steps = 0
        self.is_in_step = False
        self.is_in_control_call = False
        self.scheduler: Callable[[], object] = lambda: None
        self.read_replica: Callable[[Any, bool], dict[str, Any]] | None = None
        self.has_thread = False
        self.last_num_steps = 0


state = State()
_missing: dict[str, str] = {}


def stage(name: str) -> heartbeat.Stage:
    _publish()  # first, so that no heartbeat of ours passes for one of the job's own
    return heartbeat.stage(name, unit=_UNITS.get(name, ""))


def advance(name: str, amount: float = 1) -> None:
    heartbeat.advance_stage(name, amount)


def flush() -> None:
    """Counts are sent only now and then."""
    heartbeat.describe()


def set_rank(**fields: int | None) -> None:
    """The fields of `RankId`."""
    state.rank = {name: int(value) for name, value in fields.items() if value is not None}
    _publish()


def report_replica(scheduler: object, read: Callable[[Any, bool], dict[str, Any]]) -> None:
    """`read` gives the fields of `Replica`, with the batch if its second argument asks for it."""
    read(scheduler, True)  # so that an attribute which has moved shows now
    state.scheduler, state.read_replica = weakref.ref(scheduler), read  # `del llm` must still free its memory
    report_steps()


def report_steps() -> None:
    """Only for a process that has started its children, as a thread makes a fork unsafe."""
    if not state.has_thread:
        state.has_thread = True
        heartbeat.describe_periodically(_read)


def note_missing(stage: str, target: str) -> None:
    if stage not in _missing:
        _missing[stage] = target
        _publish()


@contextlib.contextmanager
def guard(stage: str, function: Callable[..., Any]) -> Iterator[None]:
    """Around whatever reads the engine's objects."""
    try:
        yield
    except Exception:
        note_missing(stage, function.__qualname__)


def _publish() -> None:
    heartbeat.describe(hooks=_fields())


def _fields() -> dict[str, Any]:
    return {"rank": state.rank or None, "num_steps": state.num_steps, "missing": dict(_missing)}


def _read() -> dict[str, object]:
    fields: dict[str, object] = {"hooks": _fields(), "replica": None}
    is_slow, state.last_num_steps = state.num_steps == state.last_num_steps, state.num_steps
    scheduler = state.scheduler()
    if scheduler is not None and state.read_replica and "serving" not in _missing:  # else steps may go uncounted
        replica = {"is_due": state.is_in_step, "is_in_control_call": state.is_in_control_call}
        with contextlib.suppress(Exception):  # its own thread may be changing it
            replica.update(state.read_replica(scheduler, is_slow))
        # A scheduler's silence is evidence, so it must not fall silent when idle.
        fields.update(replica={**replica, "num_steps": state.num_steps}, tick=time.monotonic() // _KEEPALIVE_S)
    return fields


def _start_afresh() -> None:
    global state
    state = State()


os.register_at_fork(after_in_child=_start_afresh)
