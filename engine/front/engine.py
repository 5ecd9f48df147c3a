"""Starts the ranks and trades requests with them. The HTTP server and `LLM` both stand on this."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import queue
import secrets
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path

from stallwatch.engine.background import in_background
from stallwatch.engine.config import EngineConfig
from stallwatch.engine.errors import RequestError, SetupError
from stallwatch.engine.front.crew import Crew
from stallwatch.engine.front.generation import Generation
from stallwatch.engine.front.tokenizer import TextStream, Tokenizer
from stallwatch.engine.loading.checkpoint import CONFIG_FILE, locate_tensors, read_json
from stallwatch.engine.loading.source import ModelSource, find_source
from stallwatch.engine.models.sharding import check_divisible
from stallwatch.engine.models.spec import parse_spec
from stallwatch.engine.presence import importing
from stallwatch.engine.ranks import messages
from stallwatch.engine.sampling_params import SamplingParams
from stallwatch.engine.scheduler.plan import PAGE_SIZE, Output, Sampling, Submit
from stallwatch.watchdog import heartbeat

_GREEDY_BELOW = 1e-5  # a lower temperature would only overflow


class Engine:
    """`receive` and the `encode` methods may run on other threads; the rest belongs to one."""

    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self._crew: Crew | None = None
        self._fetching: ModelSource | None = None
        self._tokenizer: Tokenizer | None = None
        self._outbox: queue.SimpleQueue[messages.Message | None] = queue.SimpleQueue()
        self._open: dict[int, Generation] = {}
        self._request_ids = itertools.count()

    def start(self, also_import: Sequence[str] = ()) -> None:
        """Call `close` afterwards, also if this raises. Until then the ranks stay, as evidence."""
        source = find_source(self.config)
        folder = source.fetch_config()
        self._spec = parse_spec(read_json(folder / CONFIG_FILE))
        check_divisible(self._spec, self.config.tensor_parallel_size)
        self.max_len = self._choose_max_len()
        self._crew = crew = Crew(self.config.tensor_parallel_size, self.config.start_method)

        # The ranks import torch and find each other while the files arrive.
        files = in_background(lambda: self._fetch(source, folder))
        text = in_background(lambda: self._load_text_tools(folder, files, also_import))
        host = crew.hear_all(messages.Hello, beside=[files, text])[0]
        crew.tell_all(messages.Join(self.config, self._spec, self.max_len, host))
        crew.tell_all(messages.Load(crew.await_work(files)))
        crew.hear_all(messages.Loaded, beside=[text])
        crew.tell_all(messages.Proceed())
        num_pages = min(fits.num_pages for fits in crew.hear_all(messages.Fits))
        crew.tell_all(messages.Allocate(num_pages))
        hardware = crew.hear_all(messages.Ready)[0].hardware
        crew.await_work(text)
        heartbeat.add_facts(summary=f"{hardware}; KV cache of {(num_pages - 1) * PAGE_SIZE:,} tokens")
        in_background(lambda: self._send_outbox(crew.leader))

    def close(self) -> None:
        self._outbox.put(None)
        if self._crew:
            self._crew.end()
        if self._fetching:
            self._fetching.abandon()

    def encode(self, prompt: str | Sequence[int]) -> list[int]:
        return self._need_tokenizer("prompt").encode(prompt) if isinstance(prompt, str) else list(prompt)

    def encode_chat(self, chat: Sequence[dict[str, object]]) -> list[int]:
        return self._need_tokenizer("messages").encode_chat(chat)

    def prepare(self, prompt: list[int], params: SamplingParams, field: str = "prompt") -> Generation:
        """Refuses whatever the ranks couldn't run, so that no request can crash them."""
        if not prompt:
            raise RequestError("The prompt is empty. Send at least one token.", field)
        vocabulary = range(self._spec.vocab_size)
        if not all(type(token) is int and token in vocabulary for token in prompt):
            raise RequestError(f"Token ids must be whole numbers from 0 to {vocabulary[-1]}.", field)
        room = self.max_len - len(prompt)
        if room < (params.max_tokens or 1):
            raise RequestError(
                f"The maximum context length is {self.max_len} tokens, but the prompt has {len(prompt)} and "
                f"{params.max_tokens or 1} more are asked for. Shorten the prompt or lower max_tokens.",
                "max_tokens" if room > 0 else field,
            )
        if params.stop_strings:
            self._need_tokenizer("stop")
        sampling = Sampling(
            temperature=0.0 if params.temperature < _GREEDY_BELOW else min(params.temperature, 1e30),
            top_p=max(params.top_p, 1e-30),  # both bounds keep within float32
            seed=secrets.randbits(63) if params.seed is None else params.seed % 2**63,
        )
        stop_ids = frozenset() if params.ignore_eos else self._eos_token_ids
        order = Submit(next(self._request_ids), prompt, params.max_tokens or room, stop_ids, sampling)
        stream = TextStream(self._tokenizer, prompt) if self._tokenizer else None
        return Generation(order, stream, params.stop_strings)

    def submit(self, generation: Generation) -> None:
        self._open[generation.order.request_id] = generation
        self._outbox.put(generation.order)
        if len(self._open) == 1:
            heartbeat.describe(has_requests=True)

    def abort(self, generation: Generation) -> None:
        if generation.finish_reason is None:
            generation.finish_reason = "abort"
            self._outbox.put(messages.Abort(generation.order.request_id))

    def receive(self) -> list[Output]:
        """Waits for a step's outputs. Raises `EngineCrashed` if a rank fails meanwhile."""
        assert self._crew is not None
        heard = self._crew.listen(None)
        return [item for _, message in heard if isinstance(message, messages.Outputs) for item in message.items]

    def apply(self, outputs: list[Output]) -> list[Generation]:
        """Returns the generations that have news."""
        changed = []
        for output in outputs:
            generation = self._open[output.request_id]
            if generation.finish_reason is None:
                generation.accept(output)
                changed.append(generation)
                if generation.finish_reason and not output.finish_reason:  # it met a stop string
                    self._outbox.put(messages.Abort(output.request_id))
            # Open until the ranks say otherwise: a hang must not look like idleness once its clients give up.
            if output.finish_reason:
                del self._open[output.request_id]
        if not self._open:
            heartbeat.describe(has_requests=False)
        return changed

    def _choose_max_len(self) -> int:
        asked, limit = self.config.max_model_len, self._spec.max_len
        if asked and asked > limit:
            raise SetupError(f"The model's context is {limit} tokens, not {asked}. Use --max-model-len {limit}.")
        return asked or limit

    def _fetch(self, source: ModelSource, folder: Path) -> dict[str, str] | None:
        self._fetching = source
        source.fetch_rest(folder)
        self._fetching = None
        if not self.config.needs_weights:
            return None
        with heartbeat.stage("weight_load"):
            return locate_tensors(folder, self._spec)

    def _load_text_tools(self, folder: Path, files: Future[dict[str, str] | None], modules: Sequence[str]) -> None:
        files.result()
        with importing():
            if (folder / "tokenizer.json").exists():
                self._tokenizer = Tokenizer(folder)
            for module in modules:
                importlib.import_module(module)
        ends = [self._tokenizer and self._tokenizer.eos_token_id]
        for path in (folder / CONFIG_FILE, folder / "generation_config.json"):
            listed = read_json(path).get("eos_token_id") if path.exists() else None
            ends += listed if isinstance(listed, list) else [listed]
        self._eos_token_ids = frozenset(token for token in ends if isinstance(token, int))

    def _need_tokenizer(self, field: str) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError(
                f"The model has no tokenizer.json, so `{field}` can't hold text. Send a prompt of token ids.",
                field,
            )
        return self._tokenizer

    def _send_outbox(self, leader: messages.Link) -> None:
        """On its own thread, because a busy or frozen rank 0 must not block the caller."""
        with contextlib.suppress(OSError):
            while (message := self._outbox.get()) is not None:
                leader.send(message)
