"""The simulation can fail: each mistake here goes unnoticed on a CPU, and breaks a server on a card."""

import pytest
import torch

from stallwatch.engine.kernels.backend import torch_kernels, triton_kernels
from stallwatch.engine.scheduler.plan import EngineRequest
from stallwatch.engine.worker import model_runner
from stallwatch.engine.worker.cuda_graphs import CudaCapture, decode_shapes
from stallwatch.engine.worker.sampler import Sampler
from support.ranks import PROMPT, build_runner, run_requests
from support.simulated_gpu.cuda import Event
from support.simulated_gpu.host import H100

REQUESTS = [EngineRequest(0, PROMPT[:2], 3)]


@pytest.fixture
def runtime(simulate_here):
    return simulate_here(H100)


@pytest.fixture
def runner(tiny_model, runtime):
    return build_runner(tiny_model, triton_kernels(num_multiprocessors=1), device="cuda")


def capture(runner):
    runner.capture_graphs(decode_shapes(1), CudaCapture(), lambda: None)


def test_without_a_mistake_the_tokens_are_the_cpus_and_only_events_are_awaited(tiny_model, runner, runtime):
    capture(runner)
    runtime.num_syncs.clear()
    assert run_requests(runner, REQUESTS) == run_requests(build_runner(tiny_model, torch_kernels()), REQUESTS)
    assert runtime.num_syncs == {"event": 3} and "graph" in runtime.kernels_loaded


def test_a_stale_pointer_in_a_graph(runner):
    capture(runner)
    runner.cache.allocate(runner.cache.size)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        run_requests(runner, REQUESTS)


@pytest.mark.parametrize("read", [lambda x: x.max().item(), lambda x: x[x > 0], lambda x: x[[0]], lambda x: x.cpu()])
def test_a_host_sync_in_a_capture(runtime, read):
    values = torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
        CudaCapture()(lambda: read(values))


def test_a_host_sync_in_a_captured_step(runner, monkeypatch):
    choose = Sampler.sample
    monkeypatch.setattr(Sampler, "sample", lambda *args: args[1].max().item() and choose(*args))
    with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
        capture(runner)


def test_a_host_tensor_in_a_step(runner, monkeypatch):
    upload = model_runner.upload
    monkeypatch.setattr(model_runner, "upload", lambda columns, dtype, _: upload(columns, dtype, torch.device("cpu")))
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        run_requests(runner, REQUESTS)


def test_a_host_tensor_in_a_kernel(runtime):
    with pytest.raises(ValueError, match="cannot be accessed from Triton"):
        triton_kernels().fused.gate(torch.ones(1, 2))


def test_tokens_that_are_read_without_their_event(runner, monkeypatch):
    monkeypatch.setattr(Event, "synchronize", lambda _: None)
    assert run_requests(runner, [EngineRequest(0, PROMPT[:2], 1)]) == [[-7]]


def test_a_capture_runs_nothing_and_a_replay_reads_new_inputs(runtime):
    total, step, graph = torch.zeros(1, device="cuda"), torch.ones(1, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = total.add_(step) * 2
    assert total.item() == 0 and doubled.isnan().item()
    step.fill_(5)
    graph.replay()
    assert (total.item(), doubled.item()) == (5, 10)
