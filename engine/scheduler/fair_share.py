"""Keeps one long prompt from holding up everything behind it."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from stallwatch.engine.scheduler.request import Request


def share_budget(
    token_budget: int, running: Collection[Request], waiting: Iterable[tuple[Request, int]]
) -> dict[Request, int]:
    """Return the most tokens that each prompt gets in this step, or nothing if the oldest one ends in it anyway.

    Decodes get their tokens first. The oldest prompt keeps at least half of the rest, and the other half goes to
    shorter prompts, the shortest first. `waiting` has those that may be admitted, each with its uncached tokens.
    """
    prefills = [request for request in running if request.num_uncomputed > 1]
    budget = token_budget - len(running) + len(prefills)
    if not prefills or not 1 < budget < prefills[0].num_uncomputed:
        return {}
    oldest, *others = prefills
    spare = budget // 2
    if not oldest.usable_budget(budget - spare):  # an image's tokens may have to stay together
        return {}
    needs = {request: request.num_uncomputed for request in others} | dict(waiting)
    shares = dict.fromkeys(others, 0)
    for request in sorted(needs, key=needs.__getitem__):
        if spare and needs[request] < oldest.num_uncomputed:
            shares[request] = min(needs[request], spare)
            spare -= shares[request]
    return shares | {oldest: budget - sum(shares.values())}
