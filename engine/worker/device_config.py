"""Turns the options into a device, a dtype and limits that are fast on this machine."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import torch

from stallwatch.engine.config import DTYPE_NAMES, EngineConfig
from stallwatch.engine.errors import SetupError
from stallwatch.engine.kernels.backend import (
    Kernels,
    float32_cpu_kernels,
    torch_kernels,
    triton_kernels,
    why_triton_cannot_run,
)
from stallwatch.engine.kernels.linear import (
    LinearFactory,
    can_pack,
    packed_linear,
    plain_linear,
    widening_linear,
)
from stallwatch.engine.model_config.spec import ModelSpec, TransformersSpec
from stallwatch.engine.worker.host_limits import usable_cores

Spec = ModelSpec | TransformersSpec


@dataclass(frozen=True)
class DeviceConfig:
    device: torch.device
    num_sharing: int
    """How many ranks use this device's memory."""
    dtype: torch.dtype
    make_linear: LinearFactory
    kernels: Kernels
    max_num_seqs: int
    token_budget: int
    overlaps: bool
    description: str
    multiplies_fp8: bool = False
    records_graphs: bool = False

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"


def configure_device(config: EngineConfig, spec: Spec, rank: int) -> DeviceConfig:
    if DTYPE_NAMES[config.dtype] == "float16" and _overflows_float16(spec):
        raise SetupError("This model's activations overflow float16. Use --dtype bfloat16 or float32.")
    if config.device == "cuda" and not torch.cuda.is_available():
        raise SetupError(
            f"torch {torch.__version__} finds no usable GPU. Check `nvidia-smi`, CUDA_VISIBLE_DEVICES and "
            "that torch is a CUDA build, or use --device cpu."
        )
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, usable_cores() // config.tensor_parallel_size))
    if config.device != "cpu" and torch.cuda.is_available():
        return _on_gpu(config, spec, rank)
    return _on_cpu(config, spec)


def assign_gpu(config: EngineConfig, rank: int, num_gpus: int) -> tuple[int, int]:
    """The rank's GPU, and how many ranks use it."""
    num_ranks = config.tensor_parallel_size
    if num_ranks > num_gpus and not config.share_gpus:
        raise SetupError(
            f"{num_ranks} ranks need {num_ranks} GPUs, and this process sees {num_gpus}. "
            f"Use --tensor-parallel-size {num_gpus}, or check CUDA_VISIBLE_DEVICES."
        )
    index = rank % num_gpus
    return index, len(range(index, num_ranks, num_gpus))


def _on_gpu(config: EngineConfig, spec: Spec, rank: int) -> DeviceConfig:
    index, num_sharing = assign_gpu(config, rank, torch.cuda.device_count())
    torch.cuda.set_device(index)
    card = torch.cuda.get_device_name(), torch.cuda.get_device_capability()
    return configure_gpu(config, spec, torch.device("cuda", index), num_sharing, *card)


def configure_gpu(
    config: EngineConfig, spec: Spec, device: torch.device, num_sharing: int, name: str, capability: tuple[int, int]
) -> DeviceConfig:
    has_bfloat16 = capability >= (8, 0)
    dtype_name = DTYPE_NAMES[config.dtype]
    if dtype_name == "auto" and _overflows_float16(spec):
        dtype_name = "bfloat16" if has_bfloat16 else "float32"
    elif dtype_name == "auto":
        dtype_name = "bfloat16" if has_bfloat16 and spec.checkpoint_dtype != "float16" else "float16"
    elif dtype_name == "bfloat16" and not has_bfloat16:
        raise SetupError(f"The {name} has no bfloat16. Use --dtype half.")
    obstacle = why_triton_cannot_run(capability) if config.attention_backend == "auto" else None
    kernels = torch_kernels() if obstacle or config.attention_backend == "TORCH_SDPA" else triton_kernels()
    is_native = isinstance(spec, ModelSpec)
    is_dense = isinstance(spec, ModelSpec) and not spec.experts
    multiplies_fp8 = capability >= (8, 9) and _uses_fp8(config, spec)
    notes = _note(config, spec, multiplies_fp8) + (f", torch attention ({obstacle})" if obstacle else "")
    return DeviceConfig(
        device=device,
        num_sharing=num_sharing,
        dtype=getattr(torch, dtype_name),
        make_linear=plain_linear,
        kernels=kernels,
        max_num_seqs=config.max_num_seqs or 256,
        token_budget=config.max_num_batched_tokens or (8192 if is_native and kernels.can_be_recorded else 512),
        overlaps=config.async_scheduling is not False and is_native,
        description=f"{name}, {dtype_name}{notes}",
        multiplies_fp8=multiplies_fp8,
        records_graphs=is_dense and kernels.can_be_recorded and not config.enforce_eager,
    )


def _on_cpu(config: EngineConfig, spec: Spec) -> DeviceConfig:
    dtype_name = DTYPE_NAMES[config.dtype]
    has_bfloat16 = not {"amx_bf16", "avx512_bf16", "bf16"}.isdisjoint(Path("/proc/cpuinfo").read_text().split())
    make_linear: LinearFactory = plain_linear
    if dtype_name == "auto":
        dtype_name = "bfloat16" if has_bfloat16 and spec.checkpoint_dtype == "bfloat16" else "float32"
        is_narrow = isinstance(spec, ModelSpec) and spec.checkpoint_dtype in ("bfloat16", "float16")
        if dtype_name == "float32" and is_narrow and can_pack():
            make_linear = packed_linear
    elif dtype_name == "float16" or (dtype_name == "bfloat16" and not has_bfloat16):
        make_linear = widening_linear
    threads = torch.get_num_threads()
    description = f"CPU, {threads} thread{'s' * (threads > 1)} a rank, {dtype_name}"
    if make_linear is packed_linear:
        description += " on float16 weights"
    description += _note(config, spec, multiplies_fp8=False)
    kernels = torch_kernels()
    if dtype_name == "float32" and isinstance(spec, ModelSpec) and config.attention_backend != "TORCH_SDPA":
        kernels, obstacle = float32_cpu_kernels()
        description += f", torch's kernels ({obstacle})" if obstacle else ""
    if config.device == "auto" and Path("/dev/nvidiactl").exists():
        description += " (this host has an NVIDIA driver, but torch can use no GPU)"
    return DeviceConfig(
        device=torch.device("cpu"),
        num_sharing=config.tensor_parallel_size,
        dtype=getattr(torch, dtype_name),
        make_linear=make_linear,
        kernels=kernels,
        max_num_seqs=config.max_num_seqs or 64,
        token_budget=config.max_num_batched_tokens or 512,  # more gains nothing, and holds up decoding
        overlaps=bool(config.async_scheduling) and isinstance(spec, ModelSpec),  # no gain: the host is the device
        description=description,
    )


def _overflows_float16(spec: Spec) -> bool:
    return isinstance(spec, ModelSpec) and spec.overflows_float16


def _uses_fp8(config: EngineConfig, spec: Spec) -> bool:
    return isinstance(spec, ModelSpec) and bool(spec.fp8 or config.quantization)


def _note(config: EngineConfig, spec: Spec, multiplies_fp8: bool) -> str:
    if isinstance(spec, TransformersSpec):
        return ", through transformers (slower)"
    if _uses_fp8(config, spec):
        return ", FP8 products" if multiplies_fp8 else ", FP8 weights dequantised (no memory saved)"
    return ""
