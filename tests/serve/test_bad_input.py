"""Each mistake gets exit status 2 and one message that names the remedy."""

import os
import socket

import pytest

from support.marks import slow
from support.models import altered_copy
from support.server import causes

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:5af5\nsize 269060552\n"


@pytest.mark.parametrize("watch", [True, False])
def test_a_missing_folder(serve, tmp_path, watch):
    assert "There is no folder" in serve(tmp_path / "absent", watch=watch).refusal()


@pytest.mark.parametrize(("content", "remedy"), [(LFS_POINTER, "git lfs pull"), (None, "truncated")])
def test_weights_that_are_not_all_there(serve, tiny_model, tmp_path, content, remedy):
    weights = altered_copy(tiny_model, tmp_path / "model") / "model.safetensors"
    weights.write_bytes(content or weights.read_bytes()[:-1000])
    server = serve(weights.parent, "-tp", 2)
    assert remedy in server.refusal() and str(weights) in server.refusal()
    report = server.report()
    assert (report["verdict"], report["stage"], server.bundles()) == ("crashed", "weight_load", [])
    assert causes(report) == ["corrupt-weights"]


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        ({"architectures": ["MambaForCausalLM"]}, ["-tp", 2], "has only one rank. Use --tensor-parallel-size 1"),
        ({}, ["-tp", 7], "Use --tensor-parallel-size 6 or less"),
        ({}, ["--max-model-len", 513], "Use --max-model-len 512"),
        slow({"intermediate_size": 10**11}, ["--load-format", "dummy"], "Too little memory: the weights need"),
        ({}, ["-tp", 2, "--kv-cache-memory-bytes", 20_000], "Use --max-model-len 48, or raise"),
        slow({}, ["--kv-cache-memory-bytes", 10**15], "Ask for less"),
        ({}, ["--dtype", "int3"], "Use one of auto, bfloat16"),
        ({}, ["--gpu-memory-utilization", 90], "such as 0.9"),
        ({}, ["--stall-after", "lunch=5"], "Use one of spawn, import"),
        ({}, ["--on-stall", "panic"], "Use one of report, exit"),
    ],
)
def test_options_and_models_that_cannot_work(serve, tiny_model, tmp_path, config, arguments, message):
    assert message in serve(altered_copy(tiny_model, tmp_path / "model", **config), *arguments).refusal()


def test_a_gpu_that_is_not_there(serve, tiny_model):
    assert "use --device cpu" in serve(tiny_model, device="cuda", env={"CUDA_VISIBLE_DEVICES": ""}).refusal()


def test_a_taken_port(serve, tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        message = serve(tiny_model, port=taken.getsockname()[1]).refusal()
    assert f"(pid {os.getpid()})" in message and "another --port" in message


def test_a_watchdog_option_without_the_watchdog(serve, tiny_model):
    assert "Add --watch" in serve(tiny_model, "--on-stall", "exit", watch=False).refusal()
