"""One request as its sender sees it: tokens, text, stop strings and why it ended."""

from __future__ import annotations

import sys
from array import array

from msgspec.structs import replace

from stallwatch.engine.frontend.logprobs_table import LogprobsTable
from stallwatch.engine.sampling_params import SamplingParams
from stallwatch.engine.scheduler.plan import EngineRequest, FinishReason, Output, Resumption
from stallwatch.engine.tokenizer import IncrementalDetokenizer


class Generation:
    def __init__(self, request: EngineRequest, stream: IncrementalDetokenizer | None, params: SamplingParams) -> None:
        self.request = request
        self.token_ids = array("i")
        self.logprobs = LogprobsTable()
        self.prompt_logprobs = LogprobsTable()
        self.text = ""
        self.finish_reason: FinishReason | None = None
        self.error: str | None = None
        """Why the ranks gave it up."""
        self.stop_string: str | None = None
        self.num_cached_tokens = 0
        self.num_preemptions = 0
        self.first_token_at: float | None = None
        self.next_mask: bytes | None = None
        """From its second token on, once the grammar's matcher has given it."""
        self.draft: list[int] = []
        """The ranks' guess at its next tokens, for which its grammar is to give masks too."""
        self._stream = stream
        self._params = params
        self._stop_strings = params.stop_strings
        self._stop_overhang = max(map(len, self._stop_strings), default=1) - 1

    @property
    def settled_length(self) -> int:
        """How much of `text` is final. The rest may yet turn out to begin a stop string."""
        return len(self.text) if self.finish_reason else max(len(self.text) - self._stop_overhang, 0)

    @property
    def num_bytes(self) -> int:
        """About what has been generated takes in memory."""
        of_logprobs = self.logprobs.num_bytes + self.prompt_logprobs.num_bytes
        return sys.getsizeof(self.text) + sys.getsizeof(self.token_ids) + of_logprobs

    def remaining_request(self) -> EngineRequest:
        """Return the request for ranks that know nothing of it."""
        num_scored = self.prompt_logprobs.num_positions
        if not (self.token_ids or num_scored):
            return self.request
        mask = self.next_mask if self.token_ids else self.request.first_mask
        return replace(self.request, resumption=Resumption(self.token_ids.tolist(), num_scored, mask))

    def accept(self, output: Output) -> None:
        if output.prompt_logprobs:
            for logprobs in output.prompt_logprobs:
                self.prompt_logprobs.append(logprobs)
            return
        self.error = output.error
        search_from, known_length = self.settled_length, len(self.text)
        # While the ranks look for a poisonous request, they run each for only a part of its tokens.
        is_interrupted = output.finish_reason == "length" and len(self.token_ids) + 1 < self.request.max_tokens
        self.finish_reason = None if is_interrupted else output.finish_reason
        self.num_preemptions, self.next_mask = output.num_preemptions, None
        self.draft = output.draft or []
        if not self.token_ids:  # later ranks would count its own output too
            self.num_cached_tokens = output.num_cached_tokens
        if self._params.max_tokens == 0:  # the ranks always sample once
            self.finish_reason = "length"
            return
        if output.token_id is not None:
            self.token_ids.append(output.token_id)
            if output.logprobs:
                self.logprobs.append(output.logprobs)
            if self._stream and (output.finish_reason != "stop" or self._params.include_stop_str_in_output):
                self.text += self._stream.add(output.token_id)
        if self._stream and self.finish_reason:
            self.text += self._stream.rest()
        if self._stop_strings and len(self.token_ids) > self._params.min_tokens:
            self._cut_at_stop_string(search_from, known_length)

    def _cut_at_stop_string(self, search_from: int, known_length: int) -> None:
        """Only one that ends in the new text counts: `min_tokens` may have let earlier ones pass."""
        found = [
            (at, at + len(stop))
            for stop in self._stop_strings
            if (at := self.text.find(stop, max(search_from, known_length - len(stop) + 1))) >= 0
        ]
        if found:
            start, end = min(found)
            self.stop_string = self.text[start:end]
            self.text = self.text[: end if self._params.include_stop_str_in_output else start]
            self.finish_reason = "stop"
