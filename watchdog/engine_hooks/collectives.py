"""The hooks for what Flight Recorder misses: `send` and `recv`, an engine's own communicators, and a graph's replay.

A stream is the calls that pair off with each other. It is named by its kind, its group and its ranks.
"""

from __future__ import annotations

import functools
import sys

from . import recorder
from .imports import ImportWatcher

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any

_C10D = "torch.distributed.distributed_c10d"
_GRAPHS = "torch.cuda.graphs"
_FULL_DEPTH = 40
_ENGINE_DEPTH = 9  # enough for the module that calls, and a step has hundreds of these
_MAX_GRAPHS = 4096
_ENGINE_METHODS = {
    "_all_reduce_out_place": "all_reduce",
    "_all_reduce_in_place": "all_reduce",
    "_all_gather_out_place": "all_gather",
    "_all_gather_into_tensor": "all_gather",
    "_reduce_scatter_out_place": "reduce_scatter",
    "_reduce_scatter_tensor": "reduce_scatter",
    "gather": "gather",
}
"""Of vLLM's and SGLang's `GroupCoordinator`. On a GPU they run behind custom operators, where no compiler sees them."""

_graphs: dict[int, tuple[tuple[Any, ...], tuple[int, ...]]] = {}
"""By the id of each graph that holds collectives: their stream, and their number and first shape."""


class TorchPatcher(ImportWatcher):
    def __init__(self) -> None:
        super().__init__([_C10D, _GRAPHS])

    def patch(self, module: ModuleType, is_late: bool = False) -> None:
        if module.__name__ == _GRAPHS:
            follow_graphs(module)
        elif not is_late:  # torch tells a send from a receive by the function's identity
            _observe(module, "_update_default_pg", _on_default_group)
            _observe(module, "isend", _on_send)
            _observe(module, "irecv", _on_receive)


def follow_graphs(module: ModuleType) -> None:
    graph = getattr(module, "CUDAGraph", None)
    _observe(graph, "capture_begin", _on_capture_begun)
    _observe(graph, "capture_end", _on_capture_ended)
    _observe(graph, "replay", _on_replay)


def follow_communicators(coordinator: type) -> None:
    for method, operation in _ENGINE_METHODS.items():
        _observe(coordinator, method, _on_engine_call(operation))
    _observe(coordinator, "send", _on_engine_send)
    _observe(coordinator, "recv", _on_engine_receive)


def _observe(owner: Any, name: str, observer: Callable[..., None]) -> None:
    """Have the observer called with each call's arguments, before the call. One that has moved is left alone."""
    function = getattr(owner, name, None)
    if not callable(function) or hasattr(function, "_stallwatch_observer") or "torch" not in sys.modules:
        return
    torch = sys.modules["torch"]

    @functools.wraps(function)
    def observed(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # it folds this into a constant, and traces nothing else of ours
            return function(*args, **kwargs)
        try:  # noqa: SIM105
            observer(*args, **kwargs)
        except Exception:
            pass
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            if error.__traceback__:  # the job's traceback must be the same as without us
                error.__traceback__ = error.__traceback__.tb_next
            raise

    if _can_tell_compiling():
        vars(observed)["_stallwatch_observer"] = True
        setattr(owner, name, observed)


def _can_tell_compiling() -> bool:
    """torch 2.3 brought `is_compiling`. Its module is imported after those that we patch, but the version is known."""
    version = getattr(sys.modules.get("torch.version"), "__version__", "")
    major, _, rest = version.partition(".")
    minor = rest.partition(".")[0]
    return major.isdecimal() and minor.isdecimal() and (int(major), int(minor)) >= (2, 3)


def _on_default_group(pg: Any) -> None:
    if pg is None:
        recorder.stop()
    else:
        recorder.start(pg)


def _on_send(tensor: Any, dst: Any = None, group: Any = None, tag: int = 0, group_dst: Any = None) -> None:
    if record := recorder.current:
        name, peer = _channel_of(group, tag, dst, group_dst)
        record.note(("channel", name, (record.rank, peer)), "send", tensor.shape, tensor.dtype, _FULL_DEPTH)


def _on_receive(tensor: Any, src: Any = None, group: Any = None, tag: int = 0, group_src: Any = None) -> None:
    if record := recorder.current:
        name, peer = _channel_of(group, tag, src, group_src)
        record.note(("channel", name, (peer, record.rank)), "recv", tensor.shape, tensor.dtype, _FULL_DEPTH)


def _channel_of(group: Any, tag: int, peer: Any, peer_in_group: Any) -> tuple[str, int]:
    """Return its name and the peer's global rank. A tensor may stand for a number, and must not be read."""
    c10d = sys.modules[_C10D]
    group = c10d._world.default_pg if group is None else group
    if any(isinstance(number, sys.modules["torch"].Tensor) for number in (tag, peer, peer_in_group)):
        raise TypeError
    if peer is None:
        peer = recorder.ANY_RANK if peer_in_group is None else c10d.get_global_rank(group, peer_in_group)
    return f"{c10d._world.pg_names[group]}:{int(tag)}", int(peer)


def _on_engine_call(operation: str) -> Callable[..., None]:
    def observer(group: Any, *args: Any, **kwargs: Any) -> None:
        if (record := recorder.current) and len(group.ranks) > 1:
            tensor = args[0] if args else next(iter(kwargs.values()))
            stream = "collective", group.unique_name, tuple(group.ranks)
            record.note(stream, operation, tensor.shape, tensor.dtype, _ENGINE_DEPTH)

    return observer


def _on_engine_send(group: Any, tensor: Any, dst: int | None = None) -> None:
    if record := recorder.current:
        peer = group.next_rank if dst is None else group.ranks[dst]
        stream = "channel", group.unique_name, (record.rank, peer)
        record.note(stream, "send", tensor.shape, tensor.dtype, _ENGINE_DEPTH)


def _on_engine_receive(group: Any, size: Any, dtype: Any, src: int | None = None) -> None:
    if record := recorder.current:
        peer = group.prev_rank if src is None else group.ranks[src]
        record.note(("channel", group.unique_name, (peer, record.rank)), "recv", tuple(size), dtype, _ENGINE_DEPTH)


def _on_capture_begun(*_: object, **__: object) -> None:
    if record := recorder.current:
        record.begin_capture()


def _on_capture_ended(graph: object) -> None:
    """A graph that holds an engine's collectives is one itself: the whole group must replay the same."""
    if record := recorder.current:
        calls = [call for call in record.captured or () if call[0][0] == "collective"]
        record.end_capture()
        _graphs.pop(id(graph), None)
        if calls and len(_graphs) < _MAX_GRAPHS:
            stream, shape = calls[0]
            _graphs[id(graph)] = stream, (len(calls), *shape)


def _on_replay(graph: object) -> None:
    if record := recorder.current:
        stream, shape = _graphs.get(id(graph)) or (("collective", "graphs", (record.rank,)), ())
        record.note(stream, "replay", shape)
