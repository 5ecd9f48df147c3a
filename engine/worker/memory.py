"""Whether the weights fit, and how large a KV cache fits beside them."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from stallwatch.engine.config import AUTO_MAX_LEN, EngineConfig
from stallwatch.engine.errors import SetupError
from stallwatch.engine.model_config.sharding import WeightTable
from stallwatch.engine.scheduler.plan import PAGE_SIZE, pages_for
from stallwatch.engine.worker.device_config import DeviceConfig
from stallwatch.engine.worker.host_limits import available_memory_bytes

_GIB = 1 << 30
_OUTSIDE_TORCH_BYTES = 3 * _GIB // 2  # the CUDA context, NCCL's buffers and the graphs
_DEFAULT_CPU_CACHE_BYTES = 2 * _GIB  # for all ranks together; the host's memory isn't ours alone
_MAX_USEFUL_PAGES = 1 << 19  # a small model on a large card would only bloat the scheduler's tables


@dataclass(frozen=True)
class MemoryPlan:
    config: EngineConfig
    device_config: DeviceConfig
    budget_bytes: int
    weight_bytes: int

    def count_pages(self, page_bytes: int, max_len: int) -> int:
        """On a GPU, call this after a step of the largest size, whose peak it allows for."""
        used = torch.cuda.max_memory_reserved() if self.device_config.on_gpu else self.weight_bytes
        room = max(self.budget_bytes - used, 0)
        one_sequence = pages_for(max_len) + 1  # and the scratch page
        needed = 2 if self.config.max_model_len == AUTO_MAX_LEN else one_sequence
        if asked := self.config.kv_cache_memory_bytes:
            if asked > room:
                raise SetupError(
                    f"--kv-cache-memory-bytes asks for {_size(asked)} a rank, and only {_size(room)} of memory "
                    "is left beside the weights. Ask for less."
                )
            num_pages, flag = asked // page_bytes, "--kv-cache-memory-bytes"
        else:
            wanted = min(2 * self.device_config.max_num_seqs * one_sequence, _MAX_USEFUL_PAGES)
            if not self.device_config.on_gpu:
                wanted = min(wanted, _DEFAULT_CPU_CACHE_BYTES // self.device_config.num_sharing // page_bytes)
            num_pages, flag = min(room // page_bytes, max(wanted, needed)), "--gpu-memory-utilization"
        if num_pages < needed:
            fits = max(num_pages - 1, 0) * PAGE_SIZE
            raise SetupError(
                f"Too little memory for the KV cache: one sequence of {max_len:,} tokens needs "
                f"{_size(one_sequence * page_bytes)} a rank, and {_size(num_pages * page_bytes)} is there. "
                + (f"Use --max-model-len {fits}, or raise {flag}." if fits else f"Raise {flag}.")
            )
        return num_pages


def weight_bytes_of(table: WeightTable, device_config: DeviceConfig) -> int:
    parts, bits = [part for slices in table.values() for part in slices], device_config.projection_bits
    num_narrow = sum(part.num_values for part in parts if part.kind == "projection") if bits else 0
    num_wide, narrow_bytes = sum(part.num_values for part in parts) - num_narrow, int(num_narrow * bits / 8)
    if device_config.packed_dtype:  # the embedding stays in float32 beside its packed copy
        return narrow_bytes + device_config.packed_dtype.itemsize * num_wide + 4 * table["embedding"][0].num_values
    return narrow_bytes + num_wide * device_config.dtype.itemsize


def plan_memory(config: EngineConfig, device_config: DeviceConfig, weight_bytes: int) -> MemoryPlan:
    """Call this before any rank loads, and before a long download turns out to have been in vain."""
    if device_config.on_gpu:
        budget = gpu_budget_bytes(config, device_config.num_sharing, *torch.cuda.mem_get_info())
    else:
        budget = int(available_memory_bytes() * config.gpu_memory_utilization / device_config.num_sharing)
    if weight_bytes > budget:
        remedy = "more GPUs (--tensor-parallel-size)" if device_config.on_gpu else "more memory"
        raise SetupError(
            f"Too little memory: the weights need {_size(weight_bytes)} a rank, and {_size(budget)} is "
            f"available at --gpu-memory-utilization {config.gpu_memory_utilization}. Raise that, or use "
            f"{remedy} or a smaller model."
        )
    return MemoryPlan(config, device_config, budget, weight_bytes)


def gpu_budget_bytes(config: EngineConfig, num_sharing: int, free: int, total: int) -> int:
    share = free if config.kv_cache_memory_bytes else int(total * config.gpu_memory_utilization)
    budget = max(share // num_sharing - _OUTSIDE_TORCH_BYTES, 0)
    if budget * num_sharing > free:
        raise SetupError(
            f"Only {_size(free)} of the GPU's {_size(total)} of memory is free. Stop what holds the rest "
            f"(`nvidia-smi` lists it), or use --gpu-memory-utilization {int(100 * free / total) / 100}."
        )
    return budget


def _size(num_bytes: int) -> str:
    return f"{num_bytes / _GIB:.1f} GiB" if num_bytes >= _GIB else f"{num_bytes / (1 << 20):.2f} MiB"
