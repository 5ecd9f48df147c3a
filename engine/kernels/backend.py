"""The kernels that go together on one kind of device."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec

from torch import Tensor

from stallwatch.engine.errors import SetupError
from stallwatch.engine.kernels import fused, torch_sampling
from stallwatch.engine.kernels.cpu_build import CannotBuild
from stallwatch.engine.kernels.layout import BatchLayout, PagedAttention
from stallwatch.engine.kernels.torch_attention import TorchAttention

Sample = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
"""Logits, temperatures, top-ps, seeds and positions to tokens."""


@dataclass(frozen=True)
class Kernels:
    attention: Callable[[BatchLayout], PagedAttention]
    sample: Sample
    fused: fused.Fused
    can_be_recorded: bool = False
    """In a CUDA graph, which no work that the host must read can be part of."""


def torch_kernels() -> Kernels:
    return Kernels(TorchAttention, torch_sampling.sample, fused)


def float32_cpu_kernels() -> tuple[Kernels, str | None]:
    """Also why they are torch's own, if they are."""
    try:
        from stallwatch.engine.kernels import cpu_kernels
    except CannotBuild as error:
        return torch_kernels(), str(error)
    return Kernels(cpu_kernels.CpuAttention, torch_sampling.sample, cpu_kernels), None


def triton_kernels() -> Kernels:
    try:
        from stallwatch.engine.kernels import triton_attention, triton_fused, triton_sampling
    except ModuleNotFoundError as error:
        raise SetupError(
            f"The GPU kernels need Triton ({error}). Reinstall torch's CUDA build, which brings it, "
            "or use --attention-backend TORCH_SDPA."
        ) from None
    return Kernels(triton_attention.TritonAttention, triton_sampling.sample, triton_fused, can_be_recorded=True)


def why_triton_cannot_run(capability: tuple[int, int]) -> str | None:
    if capability < (7, 5):
        return "the GPU is too old for Triton"
    if find_spec("triton") is None:
        return "Triton is not installed"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton finds no C compiler"
    return None
