"""Drafts whose quality a test chooses, and a speculator whose choices don't depend on the host's speed."""

import itertools

from stallwatch.engine.scheduler.speculator import Speculator


class Oracle:
    """Drafts the right tokens, except at every `period`th position."""

    pass_cost = 0

    def __init__(self, reply_to, period=7):
        self._reply_to, self._period, self._texts = reply_to, period, {}

    def observe(self, plan, result, running):
        pass

    def acceptance_rates(self, request):
        return itertools.repeat(1.0)

    def propose(self, lengths):
        return {request: self._text(request)[len(request.token_ids) :][:length] for request, length in lengths.items()}

    def release(self, request):
        self._texts.pop(request, None)

    def _text(self, request):
        if request not in self._texts:
            right = [*request.inputs.prompt, *self._reply_to(request.inputs), 1, 2, 3]
            self._texts[request] = [token ^ (place % self._period == 0) for place, token in enumerate(right)]
        return self._texts[request]


def always(drafter, max_draft_len, max_step_tokens=32):
    """Its clock stands still, so it keeps to its first estimate of the costs."""
    return Speculator(drafter, max_draft_len, max_step_tokens, clock=lambda: 0)
