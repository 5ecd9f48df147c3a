"""Records a step once and replays it, as a CUDA graph does, so that Python doesn't run between its kernels.

Neighbouring C kernels replay in one call, and torch's plainest operators become such kernels. The others replay one by
one, into the tensors that they first returned, so any model family can be recorded.
"""

from __future__ import annotations

import functools
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from stallwatch.engine.kernels.cpu import elementwise, launch

_aten = torch.ops.aten
_ALLOCATIONS = {_aten.empty.memory_format, _aten.new_empty.default, _aten.empty_like.default}
_HOST_READS = {Tensor.tolist, Tensor.numpy, Tensor.item, Tensor.__bool__, Tensor.__int__, Tensor.__index__}
_SHAPED_BY_VALUES = {
    _aten.where.default,
    _aten.nonzero_numpy.default,
    _aten.repeat_interleave.self_Tensor,
    _aten.tensor_split.tensor_indices_or_sections,
}
"""torch tags only the operators that these are made of."""
_PROGRESS_EVERY_S = 0.25
_recording: ContextVar[_Recorder | None] = ContextVar("recording", default=None)


def run_and_record(call: Callable[[], None]) -> None:
    """Run a function that changes its tensors in place without torch. A graph that is being recorded repeats it."""
    call()
    if recorder := _recording.get():
        recorder.end_kernel_run()
        recorder.calls.append(functools.partial(_run_operator, call, []))


class CpuGraph:
    def __init__(self, work: Callable[[], Tensor]) -> None:
        """Runs `work`. Replays read the same input tensors, and overwrite `result`."""
        self._recorder = recorder = _Recorder()
        token, recording = launch.observer.set(recorder.add_kernel), _recording.set(recorder)
        try:
            with _HostReadDetector(recorder), recorder:
                self.result = work()
        finally:
            launch.observer.reset(token)
            _recording.reset(recording)
        recorder.end_kernel_run()

    @property
    def can_replay(self) -> bool:
        """False if the work read a tensor's values on the host, or called one of torch's collectives."""
        return self._recorder.can_replay

    def replay(self, on_progress: Callable[[], None] = lambda: None) -> Tensor:
        assert self.can_replay
        for call in self._recorder.calls:
            if call():
                on_progress()
        return self.result


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[Callable[[], bool]] = []
        """Each returns whether it ran kernels."""
        self.can_replay = True
        self._kernels: list[bytes] = []
        self._run_began_at = time.monotonic()
        self._buffers: dict[int, tuple[Tensor, weakref.ref[Any]]] = {}
        self._operands: list[Tensor] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, which takes seconds

    def add_kernel(self, call: bytes, arguments: tuple[launch.Argument, ...]) -> None:
        self._kernels.append(call)
        self._operands += [each for each in _tensors(arguments) if _memory_of(each) not in self._buffers]
        if time.monotonic() - self._run_began_at > _PROGRESS_EVERY_S:  # a large model's step isn't a stall
            self.end_kernel_run()

    def end_kernel_run(self) -> None:
        if self._kernels:
            self.calls.append(functools.partial(_run_kernels, b"".join(self._kernels)))
        self._kernels, self._run_began_at = [], time.monotonic()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func in _ALLOCATIONS:
            return self._allocate_like(result)
        if not kwargs and elementwise.can_compute(func, args, result):
            result = self._allocate_like(result)
            elementwise.compute(func, args, result)
            return result
        if _depends_on_host(func, args):
            self.can_replay = False
        inputs = {_memory_of(each) for each in _tensors([*args, *kwargs.values()])}
        outputs = [(index, each) for index, each in enumerate(_tensors([result])) if _memory_of(each) not in inputs]
        if outputs or func._schema.is_mutable:  # else it made a view, which stays valid
            self.end_kernel_run()
            self.calls.append(functools.partial(_run_operator, functools.partial(func, *args, **kwargs), outputs))
        return result

    def _allocate_like(self, tensor: Tensor) -> Tensor:
        """The graph owns the memory, and lends it out again once no tensor uses it. So it stays in the caches."""
        if not tensor.numel() or not tensor.is_contiguous():
            return tensor
        unused = (buffer for buffer, loan in self._buffers.values() if len(buffer) == tensor.nbytes and loan() is None)
        buffer = next(unused, None)
        buffer = tensor.view(-1).view(torch.uint8) if buffer is None else buffer
        loan = memoryview(buffer.numpy())  # type: ignore[arg-type]
        self._buffers[buffer.data_ptr()] = buffer, weakref.ref(loan)
        return torch.frombuffer(loan, dtype=tensor.dtype).view(tensor.shape)


class _HostReadDetector(TorchFunctionMode):
    """Some reads never reach the dispatcher."""

    def __init__(self, recorder: _Recorder) -> None:
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _HOST_READS:
            self._recorder.can_replay = False
        return func(*args, **kwargs or {})


def _depends_on_host(operator: Any, args: Any) -> bool:
    if operator is _aten.index.Tensor:
        return any(index.dtype == torch.bool for index in _tensors(args[1]))
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return operator in _SHAPED_BY_VALUES or operator.namespace != "aten" or not tags.isdisjoint(operator.tags)


def _run_kernels(calls: bytes) -> bool:
    launch.run_calls(calls)
    return True


def _run_operator(operator: Callable[[], Any], outputs: list[tuple[int, Tensor]]) -> bool:
    result = operator()
    results = list(_tensors([result])) if outputs else []
    for index, output in outputs:
        output.copy_(results[index])
    return False


def _tensors(values: Iterable[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
