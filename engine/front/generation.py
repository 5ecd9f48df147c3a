"""One request as its sender sees it: tokens, text, stop strings and why it ended."""

from __future__ import annotations

from stallwatch.engine.front.tokenizer import TextStream
from stallwatch.engine.scheduler.plan import FinishReason, Output, Submit


class Generation:
    def __init__(self, order: Submit, stream: TextStream | None, stop_strings: tuple[str, ...]) -> None:
        self.order = order
        self.token_ids: list[int] = []
        self.text = ""
        self.finish_reason: FinishReason | None = None
        self.num_cached_tokens = 0
        self.num_preemptions = 0
        self._stream = stream
        self._stop_strings = stop_strings
        self._stop_overhang = max(map(len, stop_strings), default=1) - 1

    @property
    def settled_length(self) -> int:
        """How much of `text` is final. The rest may yet turn out to begin a stop string."""
        return len(self.text) if self.finish_reason else max(len(self.text) - self._stop_overhang, 0)

    def accept(self, output: Output) -> None:
        search_from = self.settled_length
        self.finish_reason = output.finish_reason
        self.num_cached_tokens, self.num_preemptions = output.num_cached_tokens, output.num_preemptions
        if output.token_id is not None:
            self.token_ids.append(output.token_id)
            if self._stream and output.finish_reason != "stop":
                self.text += self._stream.add(output.token_id)
        if self._stream and output.finish_reason:
            self.text += self._stream.rest()
        if found := [at for stop in self._stop_strings if (at := self.text.find(stop, search_from)) >= 0]:
            self.text = self.text[: min(found)]
            self.finish_reason = "stop"
