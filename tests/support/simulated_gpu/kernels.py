"""Triton's interpreter as the simulated card's way to run kernels."""

import functools

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from support.simulated_gpu import runtime
from support.simulated_gpu.graphs import enqueue
from support.simulated_gpu.runtime import device_of, on_the_host, tensors_in


@functools.cache
def install():
    """For good. Outside the simulation, kernels still run on host tensors."""
    _multiply_bfloat16()
    _convert_fp8_as_a_card_does()
    _index_by_scalars()
    _patch_the_language_once_a_launch()
    _check_and_enqueue_launches()


def _check_and_enqueue_launches():
    interpret = interpreter.GridExecutor.__call__

    def launch(executor, *args, **kwargs):
        if runtime.current is None:
            return interpret(executor, *args, **kwargs)
        with on_the_host():
            tensors = tensors_in(args, kwargs)
            if any(device_of(tensor) != runtime.current.index for tensor in tensors):
                raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
            constants = tuple(kwargs.get(name) for name in executor.constexprs)
            variant = executor.fn.__name__, tuple(tensor.dtype for tensor in tensors), constants
        if runtime.current.capture and variant not in runtime.current.kernels_loaded:
            raise RuntimeError(f"CUDA error: {variant[0]} would be compiled and loaded while the stream is capturing")
        return enqueue(variant, functools.partial(interpret, executor), args, kwargs)

    interpreter.GridExecutor.__call__ = launch


def _multiply_bfloat16():
    """The interpreter keeps bfloat16 in integers, and would multiply those."""
    dot = interpreter.InterpreterBuilder.create_dot

    def widened(matrix):
        if matrix.dtype != tl.bfloat16:
            return matrix
        return interpreter.TensorHandle((matrix.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    interpreter.InterpreterBuilder.create_dot = lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)


def _convert_fp8_as_a_card_does():
    """The interpreter's own conversion loses a carry into the exponent, and doesn't round ties to even."""
    convert = interpreter._convert_float
    dtypes = {
        tl.float32: torch.float32,
        tl.float16: torch.half,
        tl.bfloat16: torch.bfloat16,
        tl.float8e4nv: torch.float8_e4m3fn,
    }

    def convert_float(values, source, target, rounding):
        if tl.float8e4nv not in (source, target):
            return convert(values, source, target, rounding)
        with on_the_host():
            wide = torch.frombuffer(bytearray(values.tobytes()), dtype=dtypes[source]).float().clamp(-448, 448)
            converted = wide.to(dtypes[target]).view(torch.uint8).numpy()
        return converted.view(f"uint{target.primitive_bitwidth}").reshape(values.shape)

    interpreter._convert_float = convert_float


def _index_by_scalars():
    """Triton 3.6 takes `int` of an array with one element, which NumPy 2.4 refuses."""
    patch = interpreter._patch_lang_tensor

    def patch_tensor(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor


def _patch_the_language_once_a_launch():
    """The interpreter patches `tl` anew for each call of a device function, which is half of its time."""
    patch, interpret, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def launch(executor, *args, **kwargs):
        patched.clear()
        return interpret(executor, *args, **kwargs)

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    interpreter.GridExecutor.__call__, interpreter._patch_lang = launch, patch_once
