"""torch's plainest operators as calls of `elementwise.c`, which a graph replays without Python.

Each gives the same bits as torch, so a replay equals an eager step.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stallwatch.engine.kernels.cpu.launch import launch

_aten = torch.ops.aten
_ARITHMETIC = _aten.add.Tensor, _aten.mul.Tensor, _aten.neg.default


def can_compute(operator: Any, args: Sequence[Any], result: object) -> bool:
    """`result` is what torch has made of the arguments."""
    if operator is _aten.cat.default:
        return all(map(_has_floats, args[0]))
    operands_fit = all(isinstance(operand, int | float) or _has_floats(operand) for operand in args)
    return operator in _ARITHMETIC and operands_fit and _has_floats(result)


def compute(operator: Any, args: Sequence[Any], result: Tensor) -> None:
    if operator is _aten.cat.default:
        parts, dim = args[0], args[1] if len(args) > 1 else 0
        places = result.split_with_sizes([part.shape[dim] for part in parts], dim)
        for part, place in zip(parts, places, strict=True):
            _launch(part, 1, place, multiplies=True)
    elif operator is _aten.neg.default:
        _launch(args[0], -1, result, multiplies=True)
    else:
        _launch(args[0], args[1], result, multiplies=operator is _aten.mul.Tensor)


def _has_floats(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.float32 and value.numel() > 0


def _launch(left: Tensor | float, right: Tensor | float, result: Tensor, multiplies: bool) -> None:
    operands = [torch.as_tensor(operand, dtype=torch.float32).expand_as(result) for operand in (left, right)]
    tensors = [*operands, result]
    dimensions = zip(result.shape, *(tensor.stride() for tensor in tensors), strict=True)
    shape = [dimension for dimension in dimensions if dimension[0] > 1][::-1] or [(1, 0, 0, 0)]
    launch("elementwise", *map(_span_of, tensors), torch.tensor(shape), len(shape), multiplies)


def _span_of(tensor: Tensor) -> Tensor:
    """Return the memory from its first value to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((last + 1,), (1,))
