"""Starts the ranks and trades requests with them. The HTTP server and `LLM` both stand on this."""

from __future__ import annotations

import contextlib
import importlib
import logging
import os
import queue
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from stallwatch.engine.background import in_background
from stallwatch.engine.config import EngineConfig
from stallwatch.engine.front.crew import Crew
from stallwatch.engine.front.defaults import eos_token_ids, sampling_defaults
from stallwatch.engine.front.generation import Generation
from stallwatch.engine.front.guide import GrammarCompiler
from stallwatch.engine.front.intake import Intake
from stallwatch.engine.front.tokenizer import Tokenizer
from stallwatch.engine.loading.checkpoint import CONFIG_FILE, Stored, locate_tensors, read_headers, read_json
from stallwatch.engine.loading.source import ModelSource, find_source
from stallwatch.engine.models.anatomy import ForeignSpec, ModelSpec
from stallwatch.engine.models.spec import choose_max_len, choose_spec
from stallwatch.engine.presence import importing
from stallwatch.engine.ranks import messages
from stallwatch.engine.scheduler.plan import PAGE_SIZE, Occupancy, Output
from stallwatch.watchdog import heartbeat

logger = logging.getLogger(__name__)


class Engine:
    """`receive`, `allow` and `intake` serve any thread; the rest belongs to one."""

    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self._crew: Crew | None = None
        self._fetching: ModelSource | None = None
        self._outbox: queue.SimpleQueue[messages.Message | None] = queue.SimpleQueue()
        self._open: dict[int, Generation] = {}
        self.occupancy = Occupancy()

    @property
    def num_open(self) -> int:
        return len(self._open)

    def start(self, also_import: Sequence[str] = (), expects_grammars: bool = False) -> None:
        """Call `close` afterwards, also if this raises. Until then the ranks stay, as evidence."""
        chat_template = self.config.read_chat_template()
        source = find_source(self.config)
        folder = source.fetch_config()
        self._spec = choose_spec(read_json(folder / CONFIG_FILE), folder, self.config)
        if isinstance(self._spec, ModelSpec):  # the ranks would refuse too, but only after importing torch
            choose_max_len(self.config.max_model_len, self._spec.max_len)
        self._crew = crew = Crew(self.config)

        # The ranks import torch and find each other while the files arrive.
        files = in_background(lambda: self._fetch(source, folder))
        text = in_background(lambda: self._load_text_tools(folder, files, chat_template, also_import, expects_grammars))
        host = crew.hear_all(messages.Hello, beside=[files, text])[0]
        crew.tell_all(messages.Join(self.config, self._spec, host))
        crew.tell_all(messages.Load(crew.await_work(files)))
        loaded = crew.hear_all(messages.Loaded, beside=[text])[0]
        if isinstance(self._spec, ForeignSpec):
            logger.warning("This model runs through transformers, on one rank and more slowly: %s.", self._spec.reason)
        crew.tell_all(messages.Proceed())
        num_pages = min(fits.num_pages for fits in crew.hear_all(messages.Fits))
        crew.tell_all(messages.Allocate(num_pages))
        hardware = crew.hear_all(messages.Ready)[0].hardware
        tokenizer = crew.await_work(text)
        self.intake = Intake(tokenizer, self._eos_token_ids, loaded.vocab_size, loaded.max_len, self.config)
        self.num_pages = num_pages - 1  # without the scratch page
        heartbeat.add_facts(summary=f"{hardware}; KV cache of {self.num_pages * PAGE_SIZE:,} tokens")
        in_background(lambda: self._send_outbox(crew.leader))

    def close(self) -> None:
        self._outbox.put(None)
        if self._crew:
            self._crew.end()
        if self._fetching:
            self._fetching.abandon()

    def submit(self, generation: Generation) -> None:
        self._open[generation.order.request_id] = generation
        self._outbox.put(generation.order)
        if len(self._open) == 1:
            heartbeat.describe(has_requests=True)

    def allow(self, generation: Generation, mask: bytes) -> None:
        self._outbox.put(messages.Allow(generation.order.request_id, mask))

    def abort(self, generation: Generation) -> None:
        if generation.finish_reason is None:
            generation.finish_reason = "abort"
            self._outbox.put(messages.Abort(generation.order.request_id))

    def receive(self) -> list[Output]:
        """Waits for a step's outputs. Raises `EngineCrashed` if a rank fails meanwhile."""
        assert self._crew is not None
        items = []
        for _, message in self._crew.listen(None):
            if isinstance(message, messages.Outputs):
                items += message.items
                self.occupancy = message.occupancy
        if items and self.config.uses_ray:  # a host's agent may be lost, and its ranks' heartbeats with it
            heartbeat.stage("serving").advance(0)
        return items

    def apply(self, outputs: list[Output]) -> list[Generation]:
        """Returns the generations that have a new token or have ended."""
        changed = []
        for output in outputs:
            generation = self._open[output.request_id]
            if generation.finish_reason is None:
                generation.accept(output)
                if not output.prompt_logprobs:
                    changed.append(generation)
                if generation.finish_reason and not output.finish_reason:  # it met a stop string
                    self._outbox.put(messages.Abort(output.request_id))
            # Open until the ranks say otherwise: a hang must not look like idleness once its clients give up.
            if output.finish_reason:
                del self._open[output.request_id]
        if not self._open:
            heartbeat.describe(has_requests=False)
        return changed

    def _fetch(self, source: ModelSource, folder: Path) -> dict[str, Stored] | None:
        self._fetching = source
        source.fetch_rest(folder)
        self._fetching = None
        if not self.config.needs_weights:
            return None
        with heartbeat.stage("weight_load"):
            if isinstance(self._spec, ModelSpec):
                return locate_tensors(folder, self._spec)
            read_headers(folder)
        return None

    def _load_text_tools(
        self,
        folder: Path,
        files: Future[Any],
        chat_template: str | None,
        modules: Sequence[str],
        expects_grammars: bool,
    ) -> Tokenizer | None:
        files.result()
        self.sampling_defaults = sampling_defaults(folder, self.config)
        with importing():
            tokenizer = Tokenizer(folder, chat_template) if (folder / "tokenizer.json").exists() else None
            for module in modules:
                importlib.import_module(module)
        self._eos_token_ids = eos_token_ids(folder, tokenizer.eos_token_id if tokenizer else None)
        self.grammars = GrammarCompiler(tokenizer, self._eos_token_ids) if tokenizer else None
        # With a core to spare this is free now. Otherwise the first grammar does it, and pauses the front.
        if self.grammars and expects_grammars and len(os.sched_getaffinity(0)) > self.config.tensor_parallel_size:
            with contextlib.suppress(ValueError):  # only requests with a grammar need to hear of it
                self.grammars.index_vocabulary()
        return tokenizer

    def _send_outbox(self, leader: messages.Link) -> None:
        """On its own thread, because a busy or frozen rank 0 must not block the caller."""
        with contextlib.suppress(OSError):
            while (message := self._outbox.get()) is not None:
                leader.send(message)
