"""The kernels that go together on one kind of device."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from stallwatch.engine.errors import SetupError
from stallwatch.engine.kernels import torch_sampling
from stallwatch.engine.kernels.layout import BatchLayout, PagedAttention
from stallwatch.engine.kernels.torch_attention import TorchAttention

Sample = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
"""Logits, temperatures, top-ps, seeds and positions to tokens."""


@dataclass(frozen=True)
class Kernels:
    attention: Callable[[BatchLayout], PagedAttention]
    sample: Sample


def torch_kernels() -> Kernels:
    return Kernels(TorchAttention, torch_sampling.sample)


def triton_kernels() -> Kernels:
    try:
        from stallwatch.engine.kernels import triton_attention, triton_sampling
    except ModuleNotFoundError as error:
        raise SetupError(
            f"The GPU kernels need Triton ({error}). Reinstall torch's CUDA build, which brings it, "
            "or use --device cpu."
        ) from None
    return Kernels(triton_attention.TritonAttention, triton_sampling.sample)
