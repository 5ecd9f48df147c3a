"""The engine's Prometheus metrics. They have vLLM's names, so that dashboards keep working."""

from __future__ import annotations

import time
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from stallwatch.engine.frontend.engine import Engine
from stallwatch.engine.frontend.generation import Generation
from stallwatch.engine.scheduler.plan import Output

_OURS = "stallwatch_"  # for what vLLM lacks
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)
_TOKENS = tuple(step * 10**power for power in range(6) for step in (1, 2, 5))


class Metrics:
    """Each choice of each prompt counts as a request."""

    def __init__(self, engine: Engine, model_name: str) -> None:
        self._engine = engine
        self._model_name = model_name
        self._registry = CollectorRegistry()
        self._running = self._add(Gauge, "num_requests_running", "Requests that hold pages of the KV cache.")
        self._waiting = self._add(Gauge, "num_requests_waiting", "Requests in the queue.")
        self._cache_use = self._add(Gauge, "kv_cache_usage_perc", "The share of the KV cache in use, from 0 to 1.")
        self._preemptions = self._add(Counter, "num_preemptions", "Times that a request gave up its pages.")
        self._prompt_tokens = self._add(Counter, "prompt_tokens", "Prompt tokens of requests that have begun.")
        self._generated_tokens = self._add(Counter, "generation_tokens", "Tokens sampled.")
        self._cache_queries = self._add(Counter, "prefix_cache_queries", "Prompt tokens sought in the prefix cache.")
        self._cache_hits = self._add(Counter, "prefix_cache_hits", "Prompt tokens found in the prefix cache.")
        self._first_token = self._seconds("time_to_first_token", "From a request's arrival to its first token.")
        self._per_token = self._seconds("request_time_per_output_token", "A request's mean time between tokens.")
        self._latency = self._seconds("e2e_request_latency", "From a request's arrival to its end.")
        self._prompt_sizes = self._add(Histogram, "request_prompt_tokens", "Lengths of prompts.", buckets=_TOKENS)
        self._reply_sizes = self._add(Histogram, "request_generation_tokens", "Lengths of replies.", buckets=_TOKENS)
        labels = ["model_name", "finished_reason"]
        ended = Counter("vllm:request_success", "Requests that have ended.", labels, registry=self._registry)
        self._ended = {reason: ended.labels(model_name, reason) for reason in ("stop", "length", "abort")}
        self._num_preemptions = 0
        self._drafts = self._add(Counter, "spec_decode_num_drafts", "Drafts that a step has verified.")
        self._draft_tokens = self._add(Counter, "spec_decode_num_draft_tokens", "Tokens in those drafts.")
        self._accepted = self._add(Counter, "spec_decode_num_accepted_tokens", "Draft tokens that were right.")
        self._accepted_by_position = Counter(
            "vllm:spec_decode_num_accepted_tokens_per_pos",
            "Draft tokens that were right, by their position in the draft.",
            ["model_name", "position"],
            registry=self._registry,
        )
        self._pauses = self._add(
            Histogram, "pause_seconds", "Time without a token around a restart.", _OURS, buckets=_SECONDS
        )
        self._carried_over = self._add(Counter, "requests_carried_over", "Requests that outlived their ranks.", _OURS)
        self._poisonous = self._add(Counter, "poisonous_requests", "Requests dropped for bringing ranks down.", _OURS)

    def paused(self, seconds: float, num_carried_over: int) -> None:
        self._pauses.observe(seconds)
        self._carried_over.inc(num_carried_over)

    def dropped_poisonous(self) -> None:
        self._poisonous.inc()

    def generated(self, num_tokens: int) -> None:
        self._generated_tokens.inc(num_tokens)

    def count_drafts(self, outputs: list[Output]) -> None:
        for output in outputs:
            if output.num_draft_tokens:
                self._drafts.inc()
                self._draft_tokens.inc(output.num_draft_tokens)
                self._accepted.inc(output.num_accepted_tokens)
                for position in range(output.num_accepted_tokens):
                    self._accepted_by_position.labels(self._model_name, position).inc()

    def began(self, generation: Generation, arrived_at: float) -> None:
        generation.first_token_at = time.monotonic()
        self._first_token.observe(generation.first_token_at - arrived_at)
        self._prompt_tokens.inc(len(generation.request.prompt))
        if self._engine.caches_prefixes:
            self._cache_queries.inc(len(generation.request.prompt))
            self._cache_hits.inc(generation.num_cached_tokens)

    def finished(self, generation: Generation, arrived_at: float) -> None:
        now, num_tokens = time.monotonic(), len(generation.token_ids)
        self._ended[str(generation.finish_reason)].inc()
        self._latency.observe(now - arrived_at)
        self._prompt_sizes.observe(len(generation.request.prompt))
        self._reply_sizes.observe(num_tokens)
        if generation.first_token_at is not None and num_tokens > 1:
            self._per_token.observe((now - generation.first_token_at) / (num_tokens - 1))

    def render(self) -> str:
        stats = self._engine.stats
        self._running.set(stats.num_running)
        self._waiting.set(max(self._engine.num_open - stats.num_running, 0))
        self._cache_use.set(stats.num_used_pages / self._engine.num_pages)
        new_preemptions = max(self._engine.num_earlier_preemptions + stats.num_preemptions - self._num_preemptions, 0)
        self._preemptions.inc(new_preemptions)
        self._num_preemptions += new_preemptions
        return generate_latest(self._registry).decode()

    def _seconds(self, name: str, meaning: str) -> Any:
        return self._add(Histogram, f"{name}_seconds", meaning, buckets=_SECONDS)

    def _add(self, kind: type[Any], name: str, meaning: str, prefix: str = "vllm:", **options: Any) -> Any:
        metric = kind(prefix + name, meaning, ["model_name"], registry=self._registry, **options)
        return metric.labels(self._model_name)
