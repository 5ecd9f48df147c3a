"""A worker under one of multiprocessing's start methods."""

from __future__ import annotations

import multiprocessing

from .telling import Orders, Teller, perform

_ENOUGH_FOR_THREADS = 1 << 22  # torch keeps smaller operations on one thread


def start(orders: Orders, teller: Teller) -> None:
    """`parent_uses` is what a job's parent did before it started its workers: `threads`, `cuda` or nothing."""
    if orders["start_method"] == "fork" or orders["parent_uses"]:
        teller.require("torch")
    if orders["parent_uses"]:
        _compute("cuda" if orders["parent_uses"] == "cuda" else "cpu")
    teller.tell(stage=None)
    context = multiprocessing.get_context(orders["start_method"])
    worker = context.Process(target=perform, args=(_work, {**orders, "rank": 0}))
    worker.start()
    worker.join()
    raise RuntimeError(f"The worker ended with status {worker.exitcode}.")


def _work(orders: Orders, teller: Teller) -> None:
    teller.require("torch")
    with teller.step(orders["step"], "spawn"):
        for device in dict.fromkeys(("cpu", orders["device"])):
            _compute(device)


def _compute(device: str) -> None:
    import torch

    total = int((torch.ones(_ENOUGH_FOR_THREADS, device=device) + 1).sum())
    if total != 2 * _ENOUGH_FOR_THREADS:
        raise RuntimeError(f"A sum on the {device} came out as {total}, not {2 * _ENOUGH_FOR_THREADS}.")
