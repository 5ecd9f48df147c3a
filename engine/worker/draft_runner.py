"""Runs a draft model on rank 0 alone. It has rows and pages of its own, so it can lag behind the served model."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from stallwatch.engine.scheduler.pages import PageList, PagePool
from stallwatch.engine.scheduler.plan import PAGE_SIZE, LogitsParams, Sampling, StepPlan, StepResult
from stallwatch.engine.scheduler.request import Request
from stallwatch.engine.worker.model_runner import ModelRunner


@dataclass
class _Sequence:
    row: int
    pages: PageList
    num_computed: int
    """Of the request's own tokens. The keys of draft tokens lie beyond, and are always computed again."""


class DraftRunner:
    def __init__(
        self, runner: ModelRunner, token_budget: int, cache_prefixes: bool, on_progress: Callable[[], None]
    ) -> None:
        self._runner, self._on_progress = runner, on_progress
        self.token_budget, self._cache_prefixes = token_budget, cache_prefixes
        self._pool = PagePool(runner.cache.size.num_pages)
        self._free_rows = list(range(runner.cache.size.max_num_seqs))
        self._sequences: dict[Request, _Sequence] = {}
        self._plan = StepPlan()  # collects the changes to the tables until the next pass

    def num_computed(self, request: Request) -> int:
        return self._sequences[request].num_computed

    def reserve(self, request: Request, length: int) -> bool:
        """Make room for so many of the request's tokens. Return False if there is none."""
        sequence = self._sequences.get(request) or self._open(request)
        if sequence is None or length > min(sequence.pages.room, self._runner.max_len):
            return False
        sequence.pages.extend(length, sequence.row, self._plan.new_pages)
        return True

    def release(self, request: Request) -> None:
        if sequence := self._sequences.pop(request, None):
            self._pool.release(sequence.pages.pages)
            self._free_rows.append(sequence.row)
            # Its row may be taken again before the next pass, and a device applies one pass's changes in any order.
            self._plan.new_rows = [entry for entry in self._plan.new_rows if entry[0] != sequence.row]
            self._plan.new_pages = [entry for entry in self._plan.new_pages if entry[0] != sequence.row]

    def prefill(self, request: Request, end: int) -> None:
        """Compute one chunk of the request's own tokens, up to `end`."""
        plan, sequence = self._plan, self._sequences[request]
        plan.rows, plan.starts, plan.counts = [sequence.row], [sequence.num_computed], [end - sequence.num_computed]
        plan.token_ids = request.token_ids[sequence.num_computed : end]
        self._launch()
        self.mark_computed(request, end)

    def decode(self, inputs: Mapping[Request, tuple[int, list[int]]]) -> StepResult:
        """Take a position and a few tokens for each request, and sample after every token, as graphs do."""
        plan = self._plan
        for request, (start, token_ids) in inputs.items():
            plan.rows += [self._sequences[request].row] * len(token_ids)
            plan.starts += range(start, start + len(token_ids))
            plan.token_ids += token_ids
        plan.counts, plan.sampled = [1] * len(plan.rows), list(range(len(plan.rows)))
        return self._launch()

    def mark_computed(self, request: Request, length: int) -> None:
        sequence = self._sequences[request]
        sequence.num_computed = length
        if self._cache_prefixes and length // PAGE_SIZE > sequence.pages.num_remembered:
            sequence.pages.remember(request.hash_full_pages(), length // PAGE_SIZE)

    def _open(self, request: Request) -> _Sequence | None:
        if not self._free_rows:
            return None
        hashes = request.hash_full_pages()[: (len(request.token_ids) - 1) // PAGE_SIZE] if self._cache_prefixes else []
        pages = PageList.cached(self._pool, hashes[: self._pool.longest_hit(hashes)])
        self._pool.share(pages.pages)
        row = self._free_rows.pop()
        self._plan.new_pages += [(row, index, page) for index, page in enumerate(pages.pages)]
        self._plan.new_rows.append((row, _without_history(request.inputs.sampling)))
        self._sequences[request] = _Sequence(row, pages, len(pages.pages) * PAGE_SIZE)
        return self._sequences[request]

    def _launch(self) -> StepResult:
        plan, self._plan = self._plan, StepPlan()
        plan.new_window_pages = plan.new_pages  # its layers with a window keep all their pages too
        return self._runner.launch(plan, self._on_progress).wait()


def _without_history(sampling: Sampling) -> Sampling:
    """It keeps the seed: under the same noise, two similar models mostly sample the same token."""
    params = sampling.logits_params or LogitsParams()
    return Sampling(sampling.temperature, sampling.top_p, sampling.seed, LogitsParams(params.top_k, params.min_p))
