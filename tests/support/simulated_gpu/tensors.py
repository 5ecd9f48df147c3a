"""Lets tensors be on `cuda`, and refuses what torch refuses there."""

import torch
from torch.overrides import TorchFunctionMode

from support.simulated_gpu.runtime import device_of, tensors_in

# These need a value on the host, be it only to know the size of their result.
_SYNCING = {"item", "tolist", "equal", "allclose", "__bool__", "__int__", "__float__", "__index__", "__contains__"}
_SYNCING |= {"nonzero", "argwhere", "bincount", "unique", "unique_consecutive", "masked_select"}
_INDEXING = {"__getitem__", "__setitem__"}
_METADATA = {"__len__", "size", "dim", "stride", "numel", "element_size", "data_ptr", "is_contiguous", "__hash__"}
_METADATA |= {"untyped_storage", "is_floating_point", "storage_offset", "_has_compatible_shallow_copy_type"}
_METADATA |= {"__set__", "__repr__", "__format__"}


class CudaTensors(TorchFunctionMode):
    def __init__(self, runtime):
        super().__init__()
        self._runtime = runtime

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name in _METADATA:
            return func(*args, **kwargs)
        if name == "__get__":
            return self._attribute(func, args[0])
        if name in ("to", "cuda", "cpu"):
            return self._move(name, args[0], args[1:], kwargs)
        if name == "copy_":
            return self._copy(*args, **kwargs)
        if name == "pin_memory":
            return args[0].clone()
        kwargs.pop("pin_memory", None)
        return self._compute(func, name, args, kwargs)

    def _attribute(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", "")
        if name in ("device", "is_cuda", "is_cpu") and (index := device_of(tensor)) is not None:
            return torch.device("cuda", index) if name == "device" else name == "is_cuda"
        return getter(tensor)

    def _move(self, name, tensor, args, kwargs):
        source = target = device_of(tensor)
        dtype, device = tensor.dtype, {"cpu": "cpu", "cuda": "cuda"}.get(name)
        for value in (*args, kwargs.get("device"), kwargs.get("dtype")):
            if isinstance(value, torch.Tensor):
                dtype, device = value.dtype, value.device if device_of(value) is None else device_of(value)
            elif isinstance(value, torch.dtype):
                dtype = value
            elif isinstance(value, (str, torch.device)) or type(value) is int:
                device = value
        target = target if device is None else self._runtime.resolve(device)
        if source is None and target is None:
            return getattr(tensor, name)(*args, **kwargs)
        layout = {key: kwargs[key] for key in ("memory_format",) if key in kwargs}
        result = tensor.to(dtype, copy=source != target or kwargs.get("copy", False), **layout)
        if target is not None:
            self._runtime.allocate(result, target)
        self._transfer(result, tensor, kwargs.get("non_blocking") or any(each is True for each in args))
        return result

    def _copy(self, destination, source, non_blocking=False):
        destination.copy_(source)
        if isinstance(source, torch.Tensor):
            self._transfer(destination, source, non_blocking)
        return destination

    def _transfer(self, destination, source, non_blocking):
        target, origin = device_of(destination), device_of(source)
        if (target is None) == (origin is None):
            return
        if self._runtime.capture or not non_blocking:
            self._runtime.synchronize("a copy to or from the host")
        elif target is None:
            self._runtime.copy_later(destination)

    def _compute(self, func, name, args, kwargs):
        runtime, inputs = self._runtime, tensors_in(args, kwargs)
        source = target = self._common_device(name, inputs)
        if kwargs.get("device") is not None and (target := runtime.resolve(kwargs["device"])) is not None:
            kwargs["device"] = "cpu"
        if source is None and target is None:
            return func(*args, **kwargs)
        if name in ("numpy", "__array__"):
            raise TypeError(f"can't convert cuda:{source} device type tensor to numpy")
        if _syncs(name, args, kwargs) or (name in ("tensor", "as_tensor") and source != target):
            runtime.synchronize(name)
        if name in ("tensor", "as_tensor") and inputs and source != target:
            args = (args[0].clone(), *args[1:])
        result = _scaled_mm(runtime, *args, **kwargs) if name == "_scaled_mm" else func(*args, **kwargs)
        if target is not None:
            runtime.launch((name, inputs[0].dtype if inputs else None), target)
            for tensor in tensors_in(result):
                runtime.allocate(tensor, target)
        return result

    def _common_device(self, name, inputs):
        indices = [device_of(tensor) for tensor in inputs]
        on_gpus = set(indices) - {None}
        if not on_gpus:
            return None
        # A scalar may stay on the host, and so may an index.
        checked = zip(inputs[:1] if name in _INDEXING else inputs, indices, strict=False)
        if len(on_gpus) > 1 or any(index is None and tensor.dim() for tensor, index in checked):
            found = " and ".join(sorted({"cpu" if index is None else f"cuda:{index}" for index in indices}))
            raise RuntimeError(f"Expected all tensors to be on the same device, but found {found} ({name})")
        return on_gpus.pop()


def _syncs(name, args, kwargs):
    if name in _INDEXING:
        parts = args[1] if isinstance(args[1], tuple) else [args[1]]
        is_from_host = any(isinstance(part, list) for part in parts)
        return is_from_host or any(t.dtype == torch.bool or device_of(t) is None for t in tensors_in(parts))
    if name == "repeat_interleave":
        counts = kwargs.get("repeats", args[min(len(args) - 1, 1)])
        return isinstance(counts, torch.Tensor) and "output_size" not in kwargs
    return name in _SYNCING or (name == "where" and len(args) + len(kwargs) == 1)


def _scaled_mm(runtime, left, right, left_scale, right_scale, *, bias, out_dtype):
    """With scales by row, and only what torch allows for those on every card that has FP8."""
    if runtime.card.number("capability") < 89:
        raise RuntimeError("torch._scaled_mm is only supported on CUDA devices with compute capability >= 8.9")
    if left.stride(1) != 1 or right.stride(0) != 1 or left.shape[1] % 16 or right.shape[1] % 16:
        raise RuntimeError("cuBLASLt takes a row-major and a column-major matrix, whose sizes are multiples of 16")
    for scale, shape in ((left_scale, (len(left), 1)), (right_scale, (1, right.shape[1]))):
        if scale.shape != shape or scale.dtype != torch.float32 or not scale.is_contiguous():
            raise RuntimeError(f"For row-wise scaling, a scale must be contiguous float32 of the shape {shape}")
    if out_dtype != torch.bfloat16 or (bias is not None and bias.dtype != out_dtype):
        raise RuntimeError("Only bf16 high precision output types are supported for row-wise scaling.")
    product = left.float() @ right.float() * left_scale * right_scale
    return (product if bias is None else product + bias).to(out_dtype)
