"""Turns the options into a dtype, kernels and limits that are fast on the ranks' devices."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass, replace

import torch

from stallwatch.engine.config import DTYPE_NAMES, EngineConfig
from stallwatch.engine.errors import SetupError
from stallwatch.engine.kernels.backend import Kernels, float32_cpu_kernels, torch_kernels, triton_kernels
from stallwatch.engine.kernels.cpu.linear import Int8Linear, PackedLinear
from stallwatch.engine.kernels.cpu.threads import threads
from stallwatch.engine.kernels.linear import LinearFactory, plain_linear, widening_linear
from stallwatch.engine.model_config.quantization import Rounding, rounding_for
from stallwatch.engine.model_config.spec import ModelSpec, TransformersSpec
from stallwatch.engine.process_setup import keep_freed_blocks
from stallwatch.engine.worker.host_limits import usable_cores
from stallwatch.engine.worker.messages import Capabilities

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
    keeps_4_bits: bool = False
    packed_dtype: torch.dtype | None = None
    """Of the embeddings and matrices, if those are packed for the CPU."""
    make_head: LinearFactory | None = None
    """If it differs from `make_linear`."""
    kv_dtype: torch.dtype | None = None
    """Of the cache under `--kv-cache-dtype auto`, if it differs from `dtype`."""

    @property
    def projection_bits(self) -> float:
        """About what a quantised weight takes in memory, with its scales. 0 if none stays quantised."""
        return 4.25 if self.keeps_4_bits else 8 * self.multiplies_fp8

    def cache_dtype(self, config: EngineConfig) -> torch.dtype:
        return torch.float8_e4m3fn if config.has_fp8_cache else self.kv_dtype or self.dtype

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"


def configure_device(
    config: EngineConfig, spec: Spec, device: torch.device, num_sharing: int, common: Capabilities
) -> DeviceConfig:
    """`common` is the same on all ranks, and so are the dtype, the kernels and the limits that follow from it."""
    if DTYPE_NAMES[config.dtype] == "float16" and _overflows_float16(spec):
        raise SetupError("This model's activations overflow float16. Use --dtype bfloat16 or float32.")
    if "OMP_NUM_THREADS" not in os.environ:
        threads.use_up_to(max(1, usable_cores() // config.tensor_parallel_size))
    if common.compute_capability is None:
        keep_freed_blocks()
        return _on_cpu(config, spec, common)
    return _on_gpu(config, spec, device, num_sharing, common, common.compute_capability)


def wants_c_kernels(config: EngineConfig, spec: Spec) -> bool:
    """Returns whether a rank on the CPU should try to build them."""
    return _uses_our_layers(spec) and config.attention_backend != "TORCH_SDPA"


def _on_gpu(
    config: EngineConfig,
    spec: Spec,
    device: torch.device,
    num_sharing: int,
    common: Capabilities,
    capability: tuple[int, int],
) -> DeviceConfig:
    # From Hopper on torch prefers cuDNN, which builds a plan for each new length, and so for each token.
    torch.backends.cuda.enable_cudnn_sdp(False)
    has_bfloat16 = common.has_bfloat16
    dtype_name = DTYPE_NAMES[config.dtype]
    if dtype_name == "auto" and _overflows_float16(spec):
        dtype_name = "bfloat16" if has_bfloat16 else "float32"
    elif dtype_name == "auto":
        dtype_name = "bfloat16" if has_bfloat16 and spec.checkpoint_dtype != "float16" else "float16"
    elif dtype_name == "bfloat16" and not has_bfloat16:
        raise SetupError(f"bfloat16 needs compute capability 8.0 on every GPU ({common.name}). Use --dtype half.")
    obstacle = None if config.attention_backend == "TORCH_SDPA" else common.triton_obstacle
    if obstacle and config.attention_backend != "auto":
        raise SetupError(f"--attention-backend {config.attention_backend} can't run ({obstacle}). Use TORCH_SDPA.")
    uses_triton = not obstacle and config.attention_backend != "TORCH_SDPA"
    prefills_in_triton = uses_triton and capability >= (8, 0)
    num_multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
    kernels = (
        triton_kernels(prefills_in_triton, num_multiprocessors, capability >= (8, 9))
        if uses_triton
        else torch_kernels()
    )
    is_native = isinstance(spec, ModelSpec)
    multiplies_fp8 = capability >= (8, 9) and _quantised_to(config, spec) == "fp8"
    notes = _note(config, spec, multiplies_fp8) + (f", torch attention ({obstacle})" if obstacle else "")
    return DeviceConfig(
        device=device,
        num_sharing=num_sharing,
        dtype=getattr(torch, dtype_name),
        make_linear=plain_linear,
        kernels=kernels,
        max_num_seqs=config.max_num_seqs or 256,
        token_budget=config.max_num_batched_tokens or (8192 if is_native and prefills_in_triton else 512),
        overlaps=config.async_scheduling is not False and is_native,
        description=f"{common.name}, {dtype_name}{notes}",
        multiplies_fp8=multiplies_fp8,
        keeps_4_bits=_quantised_to(config, spec) == "int4",
        records_graphs=is_native and kernels.can_be_recorded and not config.enforce_eager,
    )


def _on_cpu(config: EngineConfig, spec: Spec, common: Capabilities) -> DeviceConfig:
    """With torch's kernels, which then give way to the C kernels if those can run."""
    dtype_name = _cpu_weights_dtype(config, spec, common)
    lacks_arithmetic = dtype_name == "float16" or (dtype_name == "bfloat16" and not common.has_bfloat16)
    on_torch = DeviceConfig(
        device=torch.device("cpu"),
        num_sharing=config.tensor_parallel_size,
        dtype=getattr(torch, dtype_name),
        make_linear=widening_linear if lacks_arithmetic else plain_linear,
        kernels=torch_kernels(),
        max_num_seqs=config.max_num_seqs or 64,
        token_budget=config.max_num_batched_tokens or 512,  # more gains nothing, and holds up decoding
        overlaps=bool(config.async_scheduling) and isinstance(spec, ModelSpec),  # no gain: the host is the device
        description=f"CPU, {threads.most} thread{'s' * (threads.most > 1)} a rank",
        keeps_4_bits=_quantised_to(config, spec) == "int4",
    )
    note = _note(config, spec, multiplies_fp8=False)
    if wants_c_kernels(config, spec) and not common.c_obstacle:
        return _with_c_kernels(on_torch, config, spec, common, note)
    if _uses_our_layers(spec):
        note += f", torch's kernels ({common.c_obstacle or 'slower without AMX: leave out --attention-backend'})"
    return replace(on_torch, description=f"{on_torch.description}, {dtype_name}{note}")


def _with_c_kernels(
    on_torch: DeviceConfig, config: EngineConfig, spec: Spec, common: Capabilities, note: str
) -> DeviceConfig:
    """They compute in float32, whatever type the weights have."""
    packed_dtype = on_torch.dtype
    weights = "" if packed_dtype == torch.float32 else f" on {str(packed_dtype).removeprefix('torch.')} weights"
    # Beside 4-bit layers, a 16-bit head is up to half of what a step reads. Quantised checkpoints run as stored.
    is_unquantised = isinstance(spec, TransformersSpec) or not spec.quantization
    rounds_head = config.quantization == "int4" and is_unquantised
    # With bfloat16 instructions, the products round as much already.
    may_round_cache = common.has_bfloat16 or DTYPE_NAMES[config.dtype] != "auto"
    return replace(
        on_torch,
        dtype=torch.float32,
        make_linear=functools.partial(PackedLinear, dtype=packed_dtype, rounds_inputs=common.has_bfloat16),
        kernels=float32_cpu_kernels(allows_8_bits=rounds_head and packed_dtype != torch.float32)[0],
        description=f"{on_torch.description}, float32{weights}{note}" + ", 8-bit LM head" * rounds_head,
        packed_dtype=packed_dtype,
        kv_dtype=torch.bfloat16 if packed_dtype == torch.bfloat16 and may_round_cache else None,
        make_head=functools.partial(Int8Linear, rounds_inputs=common.has_bfloat16) if rounds_head else None,
        records_graphs=not config.enforce_eager,
    )


def _cpu_weights_dtype(config: EngineConfig, spec: Spec, common: Capabilities) -> str:
    asked, stored = DTYPE_NAMES[config.dtype], spec.checkpoint_dtype
    uses_c = wants_c_kernels(config, spec) and not common.c_obstacle
    if asked == "float16" and stored == "bfloat16" and uses_c:  # converting them would lose both values and speed
        return "bfloat16"
    if asked != "auto":
        return asked
    if stored == "bfloat16" and (_uses_our_layers(spec) or common.has_bfloat16):
        return "bfloat16"
    if stored == "float16" and _uses_our_layers(spec) and (uses_c or not _overflows_float16(spec)):
        return "float16"
    return "float32"


def _uses_our_layers(spec: Spec) -> bool:
    """transformers gets our linear layers and attention, unless the model is for embeddings or scores."""
    return isinstance(spec, ModelSpec) or spec.pooler is None


def _overflows_float16(spec: Spec) -> bool:
    return isinstance(spec, ModelSpec) and spec.overflows_float16


def _quantised_to(config: EngineConfig, spec: Spec) -> Rounding | None:
    return rounding_for(config.quantization, spec.quantization if isinstance(spec, ModelSpec) else None, False)


def _note(config: EngineConfig, spec: Spec, multiplies_fp8: bool) -> str:
    if not _uses_our_layers(spec):
        return ", through transformers (slower)"
    if _quantised_to(config, spec) == "int4":
        return ", 4-bit weights"
    if _quantised_to(config, spec) == "fp8":
        return ", FP8 products" if multiplies_fp8 else ", FP8 weights dequantised (no memory saved)"
    return ""
