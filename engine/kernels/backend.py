"""The kernels that go together on one kind of device."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec

import torch

from stallwatch.engine.kernels import delta_net, fused, torch_sampling
from stallwatch.engine.kernels.cpu import delta_net as cpu_delta_net
from stallwatch.engine.kernels.cpu import fused as cpu_fused
from stallwatch.engine.kernels.cpu import sampling as cpu_sampling
from stallwatch.engine.kernels.cpu.attention import CpuAttention
from stallwatch.engine.kernels.cpu.build import CannotBuild, library
from stallwatch.engine.kernels.cpu.encoder import CpuWholeAttention
from stallwatch.engine.kernels.cpu.low_rank import CpuLowRank
from stallwatch.engine.kernels.cpu.products import CpuProducts
from stallwatch.engine.kernels.delta_net import DeltaNetKernel
from stallwatch.engine.kernels.layout import BatchLayout, PagedAttention
from stallwatch.engine.kernels.low_rank import LowRank, LowRankSizes, TorchLowRank
from stallwatch.engine.kernels.products import Products
from stallwatch.engine.kernels.sampling_state import Sample, Score
from stallwatch.engine.kernels.torch_attention import TorchAttention
from stallwatch.engine.kernels.whole_attention import TorchWholeAttention, WholeAttention
from stallwatch.probes.compiler import triton_build_fault


@dataclass(frozen=True)
class Kernels:
    attention: Callable[[BatchLayout], PagedAttention]
    sample: Sample
    fused: fused.Fused
    products: Products
    delta_net: DeltaNetKernel = delta_net.delta_net
    low_rank: Callable[[LowRankSizes, torch.dtype, torch.device], LowRank] = TorchLowRank
    whole_attention: Callable[[Sequence[int], torch.device], WholeAttention] = TorchWholeAttention
    """Takes the lengths of a step's sequences."""
    score: Score = torch_sampling.score
    can_be_recorded: bool = False
    """In a CUDA graph, which no work that the host must read can be part of."""
    records_chunks: bool = False
    """Whether that goes for steps with chunks too."""
    is_batch_invariant: bool = False
    """A token's result is the same, bit for bit, whatever else is in its step."""


def torch_kernels() -> Kernels:
    return Kernels(TorchAttention, torch_sampling.sample, fused, Products())


def float32_cpu_kernels(allows_8_bits: bool = False) -> tuple[Kernels, str | None]:
    """Also why they are torch's own, if they are."""
    try:
        library()
    except CannotBuild as error:
        return torch_kernels(), str(error)
    others = cpu_delta_net.delta_net, CpuLowRank, CpuWholeAttention, cpu_sampling.score
    return Kernels(
        CpuAttention, cpu_sampling.sample, cpu_fused, CpuProducts(allows_8_bits), *others, is_batch_invariant=True
    ), None


def triton_kernels(uses_tensor_cores: bool = True, num_multiprocessors: int = 128, has_fp8: bool = True) -> Kernels:
    from stallwatch.engine.kernels import (
        triton_attention,
        triton_delta_net,
        triton_fused,
        triton_products,
        triton_sampling,
    )

    attention = functools.partial(
        triton_attention.TritonAttention,
        uses_tensor_cores=uses_tensor_cores,
        num_multiprocessors=num_multiprocessors,
        has_fp8=has_fp8,
    )
    return Kernels(
        attention,
        triton_sampling.sample,
        triton_fused,
        triton_products.TritonProducts(uses_tensor_cores, num_multiprocessors),
        functools.partial(triton_delta_net.delta_net, uses_tensor_cores=uses_tensor_cores),
        can_be_recorded=True,
        records_chunks=uses_tensor_cores,
    )


def import_triton() -> None:
    """Import it ahead of its use, if it is installed. That doesn't touch CUDA."""
    if find_spec("triton"):
        import_module("triton")


def why_triton_cannot_run(capability: tuple[int, int]) -> str | None:
    """Triton builds a Python extension at its first launch, which would fail only after the weights have loaded."""
    if capability < (7, 5):
        return "the GPU is too old for Triton"
    if find_spec("triton") is None:
        return "Triton is not installed: reinstall torch's CUDA build"
    return triton_build_fault() or None
