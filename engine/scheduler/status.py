"""What the scheduler tells the watchdog of its requests, for a report on a hang. None of it holds a token."""

from __future__ import annotations

import time
from collections.abc import Sequence

from stallwatch.engine.scheduler.plan import LogitsParams
from stallwatch.engine.scheduler.request import Request

_MOST_STEPS_FOR_A_MASK = 10


def describe_batch(
    running: Sequence[Request], first_waiting: Sequence[Request], num_waiting: int, max_described: int
) -> dict[str, object]:
    oldest = min((request.arrived_at for request in [*running, *first_waiting]), default=None)
    return {
        "is_due": bool(running or num_waiting),
        "num_requests": len(running) + num_waiting,
        "oldest_request_s": None if oldest is None else round(time.monotonic() - oldest, 1),
        "batch_size": len(running),
        "batch": [_describe(request) for request in running[-max_described:]],
    }


def find_stuck(running: Sequence[Request], num_steps: int) -> list[dict[str, object]]:
    """Return the fields of a `WorkItem` for a request whose next mask doesn't come while others get tokens.

    Any other request waits only for those ahead of it.
    """
    last_step, now = num_steps - _MOST_STEPS_FOR_A_MASK, time.monotonic()
    stuck = [request for request in running if request.awaits_mask and request.mask_used[0] <= last_step]
    if not stuck:
        return []
    request = min(stuck, key=lambda request: request.mask_used)
    item = {
        "kind": "generation",
        "id": request.inputs.reply_id or str(request.id),
        "name": "generation",
        "age_s": round(now - request.arrived_at, 1),
        "quiet_s": round(now - request.mask_used[1], 1),
        "is_overtaken": True,
        "reason": "grammar",
        "count": len(stuck),
    }
    return [item]


def _describe(request: Request) -> dict[str, object]:
    inputs, params = request.inputs, request.inputs.sampling.logits_params or LogitsParams()
    features = {
        "prefill": request.num_computed <= len(inputs.prompt),
        "grammar": inputs.first_mask is not None,
        "logprobs": inputs.sampling.num_logprobs is not None,
        "prompt_logprobs": inputs.num_prompt_logprobs is not None,
        "penalties": params.has_penalties,
        "logit_bias": params.logit_bias,
        "lora": inputs.adapter,
        "images": inputs.images,
        "preempted": request.num_preemptions,
    }
    return {
        "id": inputs.reply_id or str(request.id),
        "num_prompt_tokens": len(inputs.prompt),
        "num_output_tokens": len(request.token_ids) - len(inputs.prompt),
        "features": [name for name, applies in features.items() if applies],
    }
