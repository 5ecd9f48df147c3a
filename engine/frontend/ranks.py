"""Starts the ranks, and later their successors. Each set of them is a generation."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import astuple

from stallwatch.engine.config import EngineConfig
from stallwatch.engine.executor.executor import Executor, launcher_for
from stallwatch.engine.executor.multiproc import Variables
from stallwatch.engine.loading.checkpoint import TensorLocation
from stallwatch.engine.model_config.spec import ModelSpec, TransformersSpec
from stallwatch.engine.model_config.speculation import Speculation
from stallwatch.engine.worker import messages

Files = Future[dict[str, TensorLocation] | None]


@dataclass(frozen=True)
class RankSettings:
    """All that a remedy may change."""

    config: EngineConfig
    variables: Variables = field(default_factory=dict)


@dataclass(frozen=True)
class Started:
    """What a generation has said of itself."""

    executor: Executor
    on_gpu: bool
    loaded: messages.Loaded
    size: messages.CacheSize
    ready: messages.Ready


class Ranks:
    """Every method blocks. Ending a generation makes its `start` raise, on whichever thread that runs."""

    def __init__(
        self, config: EngineConfig, spec: ModelSpec | TransformersSpec, speculation: Speculation, keeps_standbys: bool
    ) -> None:
        self.settings = RankSettings(config)
        self._spec, self._speculation = spec, speculation
        self._launcher = launcher_for(config, keeps_standbys)
        self._generations: dict[int, Executor] = {}
        self._cache_size: messages.CacheSize | None = None
        self._launching = threading.Lock()

    def launch(self, generation: int, settings: RankSettings, is_cold: bool = False) -> Executor:
        """The ranks are forked from their standbys, unless the settings are new or a cold start is wanted."""
        with self._launching:
            if is_cold or settings != self.settings:
                self._launcher.reset()
                self.settings, self._cache_size = settings, None
            executor = self._generations[generation] = Executor(self._launcher.launch(generation, settings.variables))
        return executor

    def start(self, executor: Executor, files: Files, beside: Sequence[Future[Any]] = ()) -> Started:
        """Take the ranks through their start-up. They import torch and find each other while the files arrive."""
        host = executor.gather(messages.Hello, [files, *beside])[0]
        executor.broadcast(messages.Join(self.settings.config, self._spec, host, self._speculation))
        capabilities = executor.gather(messages.Capabilities, [files, *beside])
        executor.broadcast(messages.AllCapabilities(capabilities))
        executor.broadcast(messages.Load(executor.await_work(files)))
        loaded = executor.gather(messages.Loaded, beside)[0]
        executor.broadcast(messages.Proceed(self._cache_size))
        size = messages.CacheSize(*map(min, zip(*map(astuple, executor.gather(messages.CacheSize)), strict=True)))
        executor.broadcast(size)
        ready = executor.gather(messages.Ready)[0]
        self._cache_size = size
        return Started(executor, capabilities[0].compute_capability is not None, loaded, size, ready)

    def end_before(self, generation: int) -> list[Executor]:
        """Kill the older generations, and return them. They may take a while to go."""
        with self._launching:
            ended = [self._generations.pop(number) for number in list(self._generations) if number < generation]
        for executor in ended:
            executor.kill()
        return ended

    def close(self) -> None:
        """It doesn't wait for a launch, which may itself be waiting for a host."""
        for executor in list(self._generations.values()):
            executor.kill()
            executor.await_exits()
        self._launcher.close()
