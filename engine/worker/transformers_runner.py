"""Runs a transformers model that our attention doesn't fit: one sequence at a time, each with its own cache."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from stallwatch.engine.errors import SetupError
from stallwatch.engine.kernels.backend import Kernels
from stallwatch.engine.models.transformers_backend import CACHE_NAMES, PROBE_TOKEN_IDS, cache_name_of, logits_agree
from stallwatch.engine.models.transformers_longrope import LongRopeSwitch
from stallwatch.engine.scheduler.plan import StepPlan
from stallwatch.engine.worker.results import NOT_FINITE, PendingResult, score_prompts
from stallwatch.engine.worker.sampler import Sampler

_CACHE_MODES = ("chunks", "tokens", "no_cache")
"""How a sequence goes on: its cache takes many tokens at once, or one at a time, or there is no cache."""
_MAX_TOKENS_AT_ONCE = 512  # eager attention and Mamba's scan in torch take memory by the square of it


@dataclass
class _Sequence:
    token_ids: list[int] = field(default_factory=list)
    cache: Any = None
    is_long: bool = False


class TransformersRunner:
    """Steps must not overlap: every token comes with the plan. Pages only bound how much is cached."""

    def __init__(
        self,
        model: Any,
        kernels: Kernels,
        max_num_seqs: int,
        on_progress: Callable[[], None],
        rope_switch_len: int | None = None,
    ) -> None:
        self.padding_row = max_num_seqs
        self.rope_switch_len = rope_switch_len
        self._model = model
        self._on_layer = on_progress
        for stack in (module for module in model.modules() if isinstance(module, torch.nn.ModuleList)):
            for layer in stack:
                layer.register_forward_pre_hook(lambda *_: self._on_layer())
        parameters = inspect.signature(model.forward).parameters
        self._cache_name = cache_name_of(model)
        self._can_skip_logits = "logits_to_keep" in parameters
        self._takes_positions = "position_ids" in parameters
        self._longrope = LongRopeSwitch(model, rope_switch_len)
        self._long_rows: set[int] = set()
        self._sequences: dict[int, _Sequence] = {}
        self._cache_mode, self.vocab_size = self._find_cache_mode()
        self._score = kernels.score
        self._sampler = Sampler(kernels, max_num_seqs + 1, self.vocab_size, model.device)

    def launch(self, plan: StepPlan, on_layer: Callable[[], None] = lambda: None) -> PendingResult:
        self._on_layer = on_layer
        self._sampler.update(plan)
        for row in plan.freed_rows:
            self._sequences.pop(row, None)
        self._long_rows = self._long_rows.difference(plan.freed_rows).union(plan.long_rows)
        last_logits, prompt_scores, offset = [], [], 0
        for row, start, count in zip(plan.rows, plan.starts, plan.counts, strict=True):
            if start == 0:
                self._sequences[row] = _Sequence(is_long=row in self._long_rows)
            scorings = [each for each in plan.scorings if offset <= each.offset < offset + count]
            token_ids = plan.token_ids[offset : offset + count]
            logits = self._extend(self._sequences[row], token_ids, self._cache_mode, count if scorings else 1)
            prompt_scores += score_prompts(self._score, scorings, _spans_of(logits, offset), on_layer)
            last_logits.append(logits[-1].clone())
            offset += count
        if not plan.sampled:
            return PendingResult(torch.empty(0, dtype=torch.int64, device=self._model.device), None, prompt_scores)
        logits = torch.stack([last_logits[sequence] for sequence in plan.sampled])
        return PendingResult(*self._sampler.choose(plan, logits), prompt_scores)

    def _extend(self, sequence: _Sequence, token_ids: list[int], mode: str, num_logits: int) -> Tensor:
        """The logits after each of the last `num_logits` tokens."""
        size = 1 if mode == "tokens" and sequence.token_ids else _MAX_TOKENS_AT_ONCE
        if mode != "no_cache" and len(token_ids) > size:
            parts = (token_ids[first : first + size] for first in range(0, len(token_ids), size))
            return torch.cat([self._extend(sequence, part, mode, min(num_logits, len(part))) for part in parts])[
                -num_logits:
            ]
        self._longrope.is_long = sequence.is_long
        sequence.token_ids += token_ids
        options: dict[str, Any] = {"logits_to_keep": num_logits} if self._can_skip_logits else {}
        if mode == "no_cache":
            token_ids = sequence.token_ids
        else:
            options[str(self._cache_name)] = sequence.cache
            if self._takes_positions:  # some models would count from 0 in every call
                end = len(sequence.token_ids)
                options["position_ids"] = torch.arange(end - len(token_ids), end, device=self._model.device)[None]
        inputs = torch.tensor([token_ids], device=self._model.device)
        output = self._model(input_ids=inputs, use_cache=mode != "no_cache", **options)
        if mode != "no_cache":
            sequence.cache = next(output[name] for name in CACHE_NAMES if name in output)
        logits: Tensor = output.logits[0, -num_logits:]
        return logits

    def _find_cache_mode(self) -> tuple[str, int]:
        """Models differ in what their caches can do, and some fail silently, so each mode is tried."""
        token_ids = PROBE_TOKEN_IDS
        expected = self._extend(_Sequence(), token_ids, "no_cache", 8).float()
        if not expected.isfinite().all():
            raise SetupError(NOT_FINITE)

        chunks = token_ids[:3], token_ids[3:-1], token_ids[-1:]

        def agrees(mode: str) -> bool:
            sequence = _Sequence()
            parts = [self._extend(sequence, part, mode, len(part)) for part in chunks]
            return logits_agree(torch.cat(parts), expected, self._model.dtype)

        for mode in _CACHE_MODES:
            try:
                if agrees(mode):
                    return mode, expected.shape[1]
            except Exception:  # whatever a cache raises, the next mode does without
                continue
        raise SetupError(
            "The model's logits change with the tokens that follow, so it isn't causal or its numbers overflow. "
            "Use --dtype float32, or a causal language model."
        )


def _spans_of(logits: Tensor, offset: int) -> Callable[[slice], Tensor]:
    return lambda span: logits[span.start - offset : span.stop - offset]
