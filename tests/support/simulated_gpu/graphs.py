"""CUDA graphs. As on a card, a capture runs nothing, and a graph knows addresses, not tensors."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from support.simulated_gpu import runtime
from support.simulated_gpu.runtime import device_of, on_the_host, poison, tensors_in

_UNINITIALISED = {"empty", "empty_like", "new_empty", "empty_strided"}


def enqueue(kernel, work, args, kwargs, peers=()):
    """A Triton kernel or a collective."""
    state = runtime.current
    state.launch(kernel, state.index, peers)
    with on_the_host():
        if state.capture:
            return state.capture.record(work, args, kwargs, peers)
        return work(*args, **kwargs)


class Graph:
    def __init__(self):
        self._nodes = []
        self._pool = {}
        self._borrowed = []
        self._peers = set()

    def replay(self):
        if any(storage() is None for storage in self._borrowed):  # a card would read whatever is there now
            raise RuntimeError("CUDA error: an illegal memory access was encountered (memory freed since the capture)")
        runtime.current.launch("graph", runtime.current.index, self._peers)
        with on_the_host(), torch.inference_mode():
            for work, args, kwargs in self._nodes:
                work(*args, **kwargs)

    def record(self, work, args, kwargs, peers=()):
        self._nodes.append((work, *tree_map_only(torch.Tensor, self._address_of, (args, kwargs))))
        self._peers.update(peers)

    def owns(self, tensor):
        return tensor.untyped_storage().data_ptr() in self._pool

    def adopt(self, tensor):
        self._pool[tensor.untyped_storage().data_ptr()] = tensor

    def finish(self):
        with on_the_host():
            for tensor in self._pool.values():
                if device_of(tensor) is not None:
                    poison(tensor)

    def _address_of(self, tensor):
        """A view that doesn't keep the memory alive."""
        if self.owns(tensor):
            return tensor
        if device_of(tensor) is None:  # a scalar on the host is part of the launch
            return tensor.clone()
        storage = tensor.untyped_storage()
        self._borrowed.append(weakref.ref(storage))
        raw = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
        return torch.empty(0, dtype=tensor.dtype).set_(raw, tensor.storage_offset(), tensor.shape, tensor.stride())


class Recorder(TorchDispatchMode):
    """Operators run only to get their results' memory, and never change what existed before the capture."""

    def __init__(self, graph):
        super().__init__()
        self._graph = graph

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or torch imports its compiler, which takes seconds

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        graph, kwargs = self._graph, kwargs or {}
        with torch._C.DisableTorchFunction():
            if operator._schema.is_mutable:
                graph.record(operator, args, kwargs)
                written = kwargs.get("out", args[0])
                return operator(*args, **kwargs) if all(map(graph.owns, tensors_in(written))) else written
            result = operator(*args, **kwargs)
            inputs = {tensor.untyped_storage().data_ptr() for tensor in tensors_in(args, kwargs)}
            fresh = [tensor for tensor in tensors_in(result) if tensor.untyped_storage().data_ptr() not in inputs]
            for tensor in fresh:
                graph.adopt(tensor)
            if operator.overloadpacket.__name__ in _UNINITIALISED:
                result.zero_()  # the kernel that fills it doesn't run yet, and it may be used as an index
            elif fresh:
                graph.record(_compute_into, (operator, result, *args), kwargs)
            return result


def _compute_into(operator, result, /, *args, **kwargs):
    for place, values in zip(tensors_in(result), tensors_in(operator(*args, **kwargs)), strict=True):
        place.copy_(values)
