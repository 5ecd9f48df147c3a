"""A rank's KV cache and recurrent states, laid out by what each layer says it keeps."""

from __future__ import annotations

import contextlib
import itertools
import math
import mmap
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from stallwatch.engine.model_config.cache_spec import CacheSpec, KvCacheSpec, RecurrentSpec, SharedKvSpec
from stallwatch.engine.scheduler.plan import PAGE_SIZE, SCRATCH_PAGE, StepPlan, pages_for
from stallwatch.engine.worker.messages import CacheSize
from stallwatch.engine.worker.transfer import upload

_PREFAULT_BYTES = 256 << 20


@dataclass(frozen=True)
class CacheCosts:
    """In bytes on one rank, for all layers together."""

    page_bytes: int
    window_page_bytes: int = 0
    state_bytes: int = 0
    window: int | None = None
    """The largest among the layers that free their old pages. They share one pool."""
    caches_states: bool = False
    """Whether there are to be recurrent states for the prefix cache too."""

    def at_least(self, other: CacheCosts) -> CacheCosts:
        return CacheCosts(
            max(self.page_bytes, other.page_bytes),
            max(self.window_page_bytes, other.window_page_bytes),
            max(self.state_bytes, other.state_bytes),
            self.window,
        )

    def bytes_of(self, size: CacheSize) -> int:
        pages = size.num_pages * self.page_bytes + size.num_window_pages * self.window_page_bytes
        return pages + size.num_states * self.state_bytes


def costs_of(specs: Sequence[CacheSpec], max_len: int, dtype: torch.dtype, kv_dtype: torch.dtype) -> CacheCosts:
    paged = [spec for spec in specs if isinstance(spec, KvCacheSpec)]
    windowed = [spec for spec in paged if _frees_pages(spec, max_len)]
    all_bytes, window_bytes = (
        sum(2 * PAGE_SIZE * spec.num_kv_heads * spec.head_dim * kv_dtype.itemsize for spec in each)
        for each in (paged, windowed)
    )
    state_bytes = sum(
        math.prod(spec.conv_shape) * dtype.itemsize + math.prod(spec.state_shape) * torch.float32.itemsize
        for spec in specs
        if isinstance(spec, RecurrentSpec)
    )
    window = max((spec.window for spec in windowed if spec.window), default=None)
    return CacheCosts(all_bytes - window_bytes, window_bytes, state_bytes, window)


def _frees_pages(spec: KvCacheSpec, max_len: int) -> bool:
    return spec.window is not None and spec.window < max_len


@dataclass(frozen=True)
class PagedLayer:
    keys: Tensor
    values: Tensor
    window: int | None
    table: int
    """An index into `Cache.page_tables`."""
    is_shared: bool = False
    """An earlier layer writes these pages."""


class Cache:
    """At first it has only the scratch page and the padding's state, to which every row leads."""

    def __init__(
        self,
        specs: Sequence[CacheSpec],
        num_rows: int,
        max_len: int,
        dtype: torch.dtype,
        kv_dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.costs = costs_of(specs, max_len, dtype, kv_dtype)
        self._specs, self._max_len = specs, max_len
        self._dtype, self.kv_dtype, self._device = dtype, kv_dtype, device
        self.page_tables = [
            torch.zeros(num_rows, pages_for(max_len), dtype=torch.int64, device=device)
            for _ in range(2 if self.costs.window else 1)
        ]
        self.allocate(CacheSize(num_pages=1, num_window_pages=1, max_num_seqs=0))

    def allocate(self, size: CacheSize) -> None:
        self.size = size
        self._first_unused = [SCRATCH_PAGE + 1] * len(self.page_tables)
        self._resident_until: dict[int, int] = {}
        self.paged: dict[int, PagedLayer] = {}
        self.states: dict[int, tuple[Tensor, Tensor]] = {}
        for layer, spec in enumerate(self._specs):
            if isinstance(spec, KvCacheSpec):
                table = int(_frees_pages(spec, self._max_len))
                num_pages = size.num_window_pages if table else size.num_pages
                shape = num_pages, PAGE_SIZE, spec.num_kv_heads, spec.head_dim
                keys, values = (self._zeros(shape, self.kv_dtype) for _ in range(2))
                self.paged[layer] = PagedLayer(keys, values, spec.window, table)
            elif isinstance(spec, SharedKvSpec):
                source = self.paged[spec.layer]
                self.paged[layer] = PagedLayer(source.keys, source.values, source.window, source.table, is_shared=True)
            else:
                self.states[layer] = (
                    self._zeros((size.num_states, *spec.conv_shape), self._dtype),
                    self._zeros((size.num_states, *spec.state_shape), torch.float32),
                )

    def update(self, plan: StepPlan) -> None:
        for source, destination in plan.state_copies:
            tensors = list(itertools.chain(*self.states.values()))
            torch._foreach_copy_([each[destination] for each in tensors], [each[source] for each in tensors])
        for table, entries in enumerate((plan.new_pages, plan.new_window_pages)[: len(self.page_tables)]):
            if entries:
                columns = list(zip(*entries, strict=True))
                rows, indices, pages = upload(columns, torch.int64, self._device)
                self.page_tables[table][rows, indices] = pages
                self._first_unused[table] = max(self._first_unused[table], max(columns[2]) + 1)

    def prefault(self, has_work: Callable[[], bool]) -> None:
        """Makes the next unused pages resident, until there is other work.

        The host's memory is taken only as the cache fills, and in a virtual machine a first touch can take 3 ms a MiB.
        """
        if self._device.type != "cpu":
            return
        most_pages = _PREFAULT_BYTES // max(self.costs.page_bytes + self.costs.window_page_bytes, 1)
        for layer, paged in self.paged.items():
            unused, num_pages = self._first_unused[paged.table], len(paged.keys)
            first = max(unused, self._resident_until.get(layer, 0))
            end = min(unused + min(most_pages, num_pages // 8), num_pages)
            if first < end and not paged.is_shared:
                if has_work():
                    return
                for each in paged.keys, paged.values:
                    each[first:end].view(torch.uint8).numpy().fill(0)  # torch would wake its threads
                self._resident_until[layer] = end

    def _zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self._device.type != "cpu":
            return torch.zeros(shape, dtype=dtype, device=self._device)
        memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)  # taken only once written
        with contextlib.suppress(OSError):  # in a virtual machine, each small page's first touch is slow
            memory.madvise(mmap.MADV_HUGEPAGE)
        return torch.frombuffer(memory, dtype=dtype).view(shape)
