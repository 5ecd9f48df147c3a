"""What a rank has once its weights are loaded."""

from __future__ import annotations

from dataclasses import dataclass

from stallwatch.engine.model_config.spec import VisionSpec
from stallwatch.engine.worker.cache import CacheCosts
from stallwatch.engine.worker.loop import AnyRunner
from stallwatch.engine.worker.memory import MemoryPlan
from stallwatch.engine.worker.messages import CacheSize
from stallwatch.engine.worker.model_runner import ModelRunner
from stallwatch.engine.worker.pooling_runner import PoolingRunner


@dataclass(frozen=True)
class LoadedDraft:
    runner: ModelRunner
    pass_cost: float
    """Its weights over the served model's on this rank."""


@dataclass(frozen=True)
class LoadedModel:
    runner: AnyRunner
    memory: MemoryPlan
    max_len: int
    vocab_size: int
    cache_costs: CacheCosts
    """All ranks get a cache of the same size, so the one with the most heads decides what fits."""
    rope_switch_len: int | None = None
    vision: VisionSpec | None = None
    description: str | None = None
    """For the start-up summary, in place of the device's."""
    draft: LoadedDraft | None = None
    """Only rank 0 has one."""

    @property
    def paged_runner(self) -> ModelRunner | None:
        """The runner that holds the paged cache, if the model uses one."""
        body = self.runner.body if isinstance(self.runner, PoolingRunner) else self.runner
        return body if isinstance(body, ModelRunner) else None

    def can_cache_prefixes(self, size: CacheSize) -> bool:
        return self.paged_runner is not None and (size.num_cached_states > 0 or not self.cache_costs.state_bytes)
