"""Starts the ranks and exchanges requests and outputs with them. The HTTP server and `LLM` both use this."""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
import logging
import queue
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from stallwatch.engine.background import in_background
from stallwatch.engine.config import AUTO_MAX_LEN, EngineConfig
from stallwatch.engine.errors import EngineCrashed, RequestError
from stallwatch.engine.executor.executor import Executor
from stallwatch.engine.frontend.adapters import Adapters, SentAdapters
from stallwatch.engine.frontend.generation import Generation
from stallwatch.engine.frontend.generation_config import eos_token_ids, sampling_defaults
from stallwatch.engine.frontend.image_inputs import ImageInputs
from stallwatch.engine.frontend.input_processor import InputProcessor
from stallwatch.engine.frontend.ranks import Ranks, RankSettings, Started
from stallwatch.engine.loading.checkpoint import TensorLocation, locate_tensors, read_headers
from stallwatch.engine.loading.pipeline import find_spec
from stallwatch.engine.loading.source import ModelSource, find_source
from stallwatch.engine.loading.speculative_config import check_draft_weights, find_speculation
from stallwatch.engine.model_config.parsing import choose_max_len
from stallwatch.engine.model_config.spec import ModelSpec, TransformersSpec
from stallwatch.engine.process_setup import importing
from stallwatch.engine.scheduler.plan import PAGE_SIZE, EngineRequest, Output, SchedulerStats
from stallwatch.engine.structured_output.matcher import GrammarCompiler
from stallwatch.engine.tokenizer import Tokenizer
from stallwatch.engine.worker import messages
from stallwatch.watchdog import heartbeat

_Outbox = queue.SimpleQueue[messages.Message | None]

logger = logging.getLogger(__name__)


class Engine:
    """`receive`, `start_successors` and `inputs` are thread-safe. Call the rest from one thread.

    It knows all that a request needs to go on, so its requests can outlive the ranks: `suspend`, `start_successors`,
    `resume`, and then `run_all`.
    """

    def __init__(self, config: EngineConfig, replaces_ranks: bool = False) -> None:
        self.config = config
        self.replaces_ranks = replaces_ranks
        self.executor: Executor | None = None
        """The ranks that serve. None while they are replaced."""
        self.stats = SchedulerStats()
        self.num_earlier_preemptions = 0
        self.due_since: float | None = None
        """Since when open requests have had nothing from the ranks."""
        self._cleanup = contextlib.ExitStack()
        self._fetching: ModelSource | None = None
        self._outbox: _Outbox = queue.SimpleQueue()
        self._open: dict[int, Generation] = {}
        self._running: set[int] = set()  # those of them that the ranks have
        self._holds_requests = False

    @property
    def unfinished(self) -> list[Generation]:
        return [generation for generation in self._open.values() if generation.finish_reason is None]

    @property
    def num_open(self) -> int:
        return len(self._open)

    def start(
        self, also_import: Sequence[str] = (), expects_grammars: bool = False, adapters: Mapping[str, str] | None = None
    ) -> None:
        """Call `close` afterwards, also if this raises. Until then the ranks stay, as evidence."""
        chat_template = self.config.read_chat_template()
        source = find_source(self.config)
        folder = source.fetch_config()
        self._spec = find_spec(source, folder, self.config)
        self.pooler = self._spec.pooler
        expects_grammars &= self.pooler is None
        if isinstance(self._spec, ModelSpec):  # the ranks would refuse too, but only after importing torch
            choose_max_len(self.config.max_model_len, self._spec.max_len)
        self._speculation = find_speculation(self.config, self._spec, folder)
        self.adapters = Adapters(self.config, self._spec)
        self.images = ImageInputs(self._spec.vision if isinstance(self._spec, ModelSpec) else None, folder, self.config)
        self._cleanup.callback(self.images.close)
        self.ranks = Ranks(self.config, self._spec, self._speculation, keeps_standbys=self.replaces_ranks)
        self._cleanup.callback(self.ranks.close)
        executor = self.ranks.launch(0, self.ranks.settings)
        files = self._files = in_background(lambda: self._fetch(source, folder))
        text = in_background(lambda: self._load_tokenizer(folder, files, chat_template, also_import, expects_grammars))
        if adapters:  # while the ranks import torch
            with heartbeat.stage("weight_load"):
                self.adapters.served |= {name: self.adapters.read(name, place) for name, place in adapters.items()}
        started = self.ranks.start(executor, files, beside=[text])
        if isinstance(self._spec, TransformersSpec):
            logger.warning("This model runs through transformers, on one rank and more slowly: %s.", self._spec.reason)
        tokenizer = executor.await_work(text)
        self.resume(started)
        max_len = min(started.loaded.max_len, self.num_pages * PAGE_SIZE)
        if max_len < started.loaded.max_len:
            logger.warning("--max-model-len auto is %d tokens, which is what the KV cache holds.", max_len)
        if self.pooler and self.pooler.usual_len and self.config.max_model_len in (None, AUTO_MAX_LEN):
            max_len = min(max_len, self.pooler.usual_len)
        self.inputs = InputProcessor(tokenizer, self._eos_token_ids, started.loaded.vocab_size, max_len, self.config)
        self._report_cache(started.size, started.ready)

    def _report_cache(self, size: messages.CacheSize, ready: messages.Ready) -> None:
        if pooler := self.pooler:
            output = f"a classifier of {len(pooler.labels)}" if pooler.labels else f"{pooler.method} pooling"
            heartbeat.add_facts(summary=f"{ready.hardware}; {output}, for up to {self.inputs.max_len:,} tokens")
            return
        is_native = not isinstance(self._spec, TransformersSpec)
        cache = f"KV cache of {self.num_pages * PAGE_SIZE:,} tokens" + " in FP8" * self.config.has_fp8_cache
        if size.num_window_pages > 1:
            cache += f", {(size.num_window_pages - 1) * PAGE_SIZE:,} in the layers with a window"
        heartbeat.add_facts(summary=f"{ready.hardware}; {cache}" + "; no prefix caching" * (not ready.caches_prefixes))
        if is_native and self.config.enable_prefix_caching and not ready.caches_prefixes:
            logger.warning(
                "Prefix caching is off: there is no room for a prefix's recurrent state. Raise --kv-cache-memory-bytes."
            )
        if size.max_num_seqs < ready.max_num_seqs:
            logger.warning(
                "%d requests run at once, not %d: each needs memory for its recurrent state. "
                "For more, raise --kv-cache-memory-bytes or lower --max-model-len.",
                size.max_num_seqs,
                ready.max_num_seqs,
            )

    def check_generates(self) -> None:
        if self.pooler:
            raise RequestError(
                "This model is served for embeddings or scores, and can't generate. "
                "Serve a language model, with --runner generate if it is also made for those.",
                "model",
            )

    def close(self) -> None:
        self._outbox.put(None)
        self._cleanup.close()
        if self._fetching:
            self._fetching.abandon()

    def submit(self, siblings: Sequence[Generation]) -> None:
        """Takes generations from one call of `inputs.prepare`."""
        if siblings and not self._open:
            self.due_since = time.monotonic()
            heartbeat.describe(has_requests=True)
        self._open |= {generation.request.request_id: generation for generation in siblings}
        if not self._holds_requests:
            self._send([generation.request for generation in siblings])

    def allow(self, generation: Generation, masks: list[bytes]) -> None:
        """Takes the mask for its next token, and then those along its draft."""
        generation.next_mask, *draft_masks = masks
        if self.is_running(generation):
            self._outbox.put(messages.GrammarMask(generation.request.request_id, masks[0], draft_masks))

    def abort(self, generation: Generation) -> None:
        if generation.finish_reason is None:
            generation.finish_reason = "abort"
            self._withdraw(generation)

    def is_running(self, generation: Generation) -> bool:
        return generation.request.request_id in self._running

    def receive(self, executor: Executor) -> list[Output]:
        """Waits for a step's outputs. Raises `EngineCrashed` if a rank fails meanwhile."""
        items = []
        for _, message in executor.listen(None):
            if isinstance(message, messages.Outputs) and executor is self.executor:
                items += message.items
                self.stats = message.stats
        if items and self.config.uses_ray:  # a host's agent may be lost, and its ranks' heartbeats with it
            heartbeat.stage("serving").advance(0)
        return items

    def apply(self, outputs: list[Output]) -> dict[Generation, int]:
        """Return the generations that have new tokens or have ended, each with the number of its new tokens."""
        if outputs:
            self.due_since = time.monotonic()
        changed: dict[Generation, int] = {}
        for output in outputs:
            generation = self._open[output.request_id]
            # Open until the ranks say otherwise: a hang must not look like idleness once its clients give up.
            if output.finish_reason:
                self._running.remove(output.request_id)
            if generation.finish_reason is None:
                num_tokens = len(generation.token_ids)
                generation.accept(output)
                if not output.prompt_logprobs:
                    changed[generation] = changed.get(generation, 0) + len(generation.token_ids) - num_tokens
                if generation.finish_reason:
                    self._withdraw(generation)
            elif output.finish_reason:
                self._withdraw(generation)
        return changed

    def suspend(self) -> list[Generation]:
        """Give up on the ranks, and hold all requests. Returns those that may have been in the ranks' last step."""
        running = [generation for generation in self._open.values() if self.is_running(generation)]
        self._outbox.put(None)
        self.executor, self._holds_requests = None, True
        self.num_earlier_preemptions += self.stats.num_preemptions
        self.stats = SchedulerStats()
        self._running.clear()
        for generation in running:
            if generation.finish_reason:
                self._withdraw(generation)
        return running[: self._max_num_seqs]  # the scheduler admits them in order

    def start_successors(self, generation: int, settings: RankSettings, is_cold: bool) -> Started:
        started = self.ranks.start(self.ranks.launch(generation, settings, is_cold), self._files)
        max_len = min(started.loaded.max_len, (started.size.num_pages - 1) * PAGE_SIZE)
        if max_len < self.inputs.max_len:
            raise EngineCrashed(
                f"The new ranks have room for {max_len:,} tokens, and requests may have {self.inputs.max_len:,}. "
                "Free the memory that the old ones had, or lower --max-model-len."
            )
        return started

    def resume(self, started: Started) -> None:
        """Serve on these ranks. After `suspend`, requests are still held."""
        self.executor, self.on_gpu = started.executor, started.on_gpu
        self.caches_prefixes, self.token_budget = started.ready.caches_prefixes, started.ready.token_budget
        self.num_pages = started.size.num_pages - 1  # without the scratch page
        self._max_num_seqs = started.size.max_num_seqs
        self._outbox = queue.SimpleQueue()
        self._sent_adapters = SentAdapters(self._outbox.put)
        in_background(functools.partial(_send_outbox, self._outbox, started.executor.leader))

    def run_all(self) -> None:
        """Give the ranks all requests that were held, and new ones as they come."""
        self._holds_requests = False
        for _, siblings in itertools.groupby(self.unfinished, lambda generation: generation.request.reply_id):
            self._send([generation.remaining_request() for generation in siblings])

    def run_alone(self, generation: Generation, max_tokens: int) -> None:
        """Run one of the held requests until it has so many tokens. Then it is held again."""
        self._send([replace(generation.remaining_request(), max_tokens=max_tokens)])

    def _send(self, siblings: list[EngineRequest]) -> None:
        """What they share is sent only once."""
        if not siblings:
            return
        self._running.update(request.request_id for request in siblings)
        others = [messages.Sibling.of(request, previous) for previous, request in itertools.pairwise(siblings)]
        self._outbox.put(messages.Requests(self._sent_adapters.without_known_weights(siblings[0]), others))

    def _withdraw(self, generation: Generation) -> None:
        """Forget a request that has ended. If the ranks still run it, that waits until they confirm its abort."""
        if self.is_running(generation):
            self._outbox.put(messages.Abort(generation.request.request_id))
        elif self._open.pop(generation.request.request_id, None) and not self._open:
            self.due_since = None
            heartbeat.describe(has_requests=False)

    def _fetch(self, source: ModelSource, folder: Path) -> dict[str, TensorLocation] | None:
        self._download(source, folder)
        if draft := self._speculation.draft_model:
            self._download(find_source(draft.config), Path(draft.folder))
            check_draft_weights(draft)
        if not self.config.needs_weights:
            return None
        with heartbeat.stage("weight_load"):
            if isinstance(self._spec, ModelSpec):
                return locate_tensors(folder, self._spec, self.config.has_fp8_cache)
            read_headers(folder)
        return None

    def _download(self, source: ModelSource, folder: Path) -> None:
        self._fetching = source
        source.fetch_rest(folder)
        self._fetching = None

    def _load_tokenizer(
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
        # Left to the first grammar, this would pause the API server and take more memory than any request may.
        if self.grammars and expects_grammars:
            with contextlib.suppress(ValueError):  # only requests with a grammar get this error
                self.grammars.index_vocabulary()
        return tokenizer


def _send_outbox(outbox: _Outbox, leader: messages.Channel) -> None:
    """On its own thread, because a busy or frozen rank 0 must not block the caller."""
    with contextlib.suppress(OSError):
        while (message := outbox.get()) is not None:
            leader.send(message)
