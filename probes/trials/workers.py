"""A worker under one of multiprocessing's start methods."""

from __future__ import annotations

import multiprocessing

from .reporting import Params, Reporter, run_body

_ENOUGH_FOR_THREADS = 1 << 22  # torch keeps smaller operations on one thread


def start(params: Params, reporter: Reporter) -> None:
    """`parent_uses` is what a job's parent did before it started its workers: `threads`, `cuda` or nothing."""
    if params["start_method"] == "fork" or params["parent_uses"]:
        reporter.require("torch")
    if params["parent_uses"]:
        _compute("cuda" if params["parent_uses"] == "cuda" else "cpu")
    reporter.send(stage=None)
    context = multiprocessing.get_context(params["start_method"])
    worker = context.Process(target=run_body, args=(_work, {**params, "rank": 0}))
    worker.start()
    worker.join()
    raise RuntimeError(f"The worker ended with status {worker.exitcode}.")


def _work(params: Params, reporter: Reporter) -> None:
    reporter.require("torch")
    with reporter.step(params["step"], "spawn"):
        for device in dict.fromkeys(("cpu", params["device"])):
            _compute(device)


def _compute(device: str) -> None:
    import torch

    total = int((torch.ones(_ENOUGH_FOR_THREADS, device=device) + 1).sum())
    if total != 2 * _ENOUGH_FOR_THREADS:
        raise RuntimeError(f"A sum on the {device} came out as {total}, not {2 * _ENOUGH_FOR_THREADS}.")
