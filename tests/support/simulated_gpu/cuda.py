"""`torch.cuda` on a simulated host."""

import contextlib
import warnings
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed import _symmetric_memory

from support.simulated_gpu import runtime
from support.simulated_gpu.graphs import Graph, Recorder
from support.simulated_gpu.nccl import Nccl
from support.simulated_gpu.symmetric_memory import SymmetricMemory
from support.simulated_gpu.tensors import CudaTensors

_NUM_MULTIPROCESSORS = 2  # the interpreter runs one program at a time
_EVENT_WAIT, _DEVICE_WAIT = torch.cuda.Event.synchronize.__code__, torch.cuda.synchronize.__code__
_ACCELERATOR_WAIT = torch.accelerator.synchronize.__code__
_Generator = torch.Generator


class Event:
    def __init__(self, **_):
        self._mark = [], None

    def record(self, stream=None):
        self._mark = runtime.current.mark()

    def synchronize(self):
        runtime.current.synchronize("event", _EVENT_WAIT, self._mark)


class Stream:
    """All streams are one, so a race between two can't be shown."""

    def record_event(self):
        (event := Event()).record()
        return event

    def wait_stream(self, other):
        pass

    def synchronize(self):
        runtime.current.synchronize("stream", _EVENT_WAIT)


class Generator(_Generator):
    def __new__(cls, device="cpu"):
        return _Generator("cpu")


class Cuda:
    """Each public name replaces that of `torch.cuda`."""

    CUDAGraph, Event, Stream = Graph, Event, Stream

    def __init__(self, state):
        self._state = state

    def is_available(self):
        if (reason := self._state.why_unusable()) and self._state.cards:
            warnings.warn(f"CUDA initialization: {reason}", stacklevel=2)
        return reason is None

    def init(self):
        self._state.initialise()

    def device_count(self):
        return len(self._state.cards)

    def current_device(self):
        return self._state.index

    def set_device(self, device):
        self._state.index = self._index(device)

    def get_device_properties(self, device=None):
        card, capability, memory_bytes = self._state.context(self._index(device))
        return SimpleNamespace(
            name=card.text("name"),
            uuid=card.text("uuid").removeprefix("GPU-"),
            major=capability // 10,
            minor=capability % 10,
            total_memory=memory_bytes,
            multi_processor_count=_NUM_MULTIPROCESSORS,
        )

    def get_device_name(self, device=None):
        return self.get_device_properties(device).name

    def get_device_capability(self, device=None):
        return divmod(self._state.context(self._index(device))[1], 10)

    def mem_get_info(self, device=None):
        total = self.get_device_properties(device).total_memory
        return total - self._state.allocated_bytes[self._index(device)], total

    def max_memory_reserved(self, device=None):
        return self._state.peak_bytes[self._index(device)]

    def memory_allocated(self, device=None):
        return self._state.allocated_bytes[self._index(device)]

    def reset_peak_memory_stats(self, device=None):
        self._state.peak_bytes[self._index(device)] = self.memory_allocated(device)

    max_memory_allocated = max_memory_reserved

    def empty_cache(self):
        """Freed memory is never held back."""

    def synchronize(self, device=None):
        self._state.synchronize("device", _DEVICE_WAIT)

    def current_stream(self, device=None):
        return Stream()

    def stream(self, stream):
        return contextlib.nullcontext()

    def is_current_stream_capturing(self):
        return self._state.capture is not None

    def graph_pool_handle(self):
        return object()

    @contextlib.contextmanager
    def graph(self, graph, pool=None, stream=None, capture_error_mode="global"):
        state = self._state
        if flag := state.card.hang_flag("capture"):
            state.card.report_use(100, state.card.number("memory_busy"))
            state.wait_out(flag, _DEVICE_WAIT)
        self.synchronize()  # as torch does before it captures
        state.capture = graph
        try:
            with Recorder(graph):
                yield
        finally:
            state.capture = None
        graph.finish()

    def _index(self, device):
        self._state.initialise()
        return self._state.index if device is None else self._state.resolve(device)


@contextlib.contextmanager
def _replaced(owner, replacements):
    originals = {name: getattr(owner, name) for name in replacements}
    vars(owner).update(replacements)
    try:
        yield
    finally:
        vars(owner).update(originals)


@contextlib.contextmanager
def installed(host):
    """In this process and thread. Yields the `Runtime`."""
    state = runtime.Runtime(host)
    cuda, symmetric = Cuda(state), SymmetricMemory(state)
    with (
        _replaced(runtime, {"current": state}),
        _replaced(torch.cuda, {name: getattr(cuda, name) for name in vars(Cuda) if not name.startswith("_")}),
        _replaced(torch, {"Generator": Generator}),
        _replaced(torch.accelerator, {"synchronize": lambda *_: state.synchronize("device", _ACCELERATOR_WAIT)}),
        _replaced(dist, Nccl(state).replacements()),
        _replaced(_symmetric_memory, {"empty": symmetric.empty, "rendezvous": symmetric.rendezvous}),
        _replaced(torch.ops.symm_mem, {"one_shot_all_reduce_copy": symmetric.one_shot_all_reduce_copy}),
        CudaTensors(state),
    ):
        yield state


def extend_to_this_thread(state):
    """For good. A process that was forked by another thread lacks the mode, which torch keeps for each thread."""
    if not torch._C._len_torch_function_stack():
        CudaTensors(state).__enter__()
