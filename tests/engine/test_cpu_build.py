"""Building the C kernels: what a failure says, a damaged cache, and ranks of which only some can build."""

import pytest
import torch

from stallwatch.engine import LLM, SamplingParams
from stallwatch.engine.config import EngineConfig
from stallwatch.engine.kernels.cpu import build
from stallwatch.engine.kernels.cpu.attention import CpuAttention
from stallwatch.engine.kernels.torch_attention import TorchAttention
from stallwatch.engine.loading.checkpoint import read_json
from stallwatch.engine.model_config.parsing import parse_spec
from stallwatch.engine.worker.device_config import configure_device
from stallwatch.engine.worker.device_selection import common_capabilities
from stallwatch.engine.worker.messages import Capabilities
from support.models import altered_copy


@pytest.fixture
def source(tmp_path, monkeypatch):
    """One small file stands for the kernels, which take seconds to compile."""
    (path := tmp_path / "answer.c").write_text("int answer(void) { return 42; }")
    monkeypatch.setattr(build, "_SOURCES", [path])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return path


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("#include <absent.h>", r"answer\.c:1:\d+: fatal error: .*absent\.h"),
        ("int f(void) { return undeclared; }", r"answer\.c:1:\d+: error: .*undeclared"),
    ],
)
def test_a_failed_build_shows_the_compilers_error(source, text, error):
    source.write_text(text)
    with pytest.raises(build.CannotBuild, match=error):
        build.library.__wrapped__()


@pytest.mark.parametrize("kept_bytes", [0, 5000, None], ids=["empty", "truncated", "intact but no library"])
def test_a_cached_library_that_does_not_load_is_replaced(source, tmp_path, monkeypatch, kept_bytes):
    build.library.__wrapped__()
    (good,) = (tmp_path / "stallwatch").iterdir()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))  # the loader would remember the first path
    damaged = build._store(b"text", build._cache_folder() / good.name)
    if kept_bytes is not None:
        damaged.write_bytes(good.read_bytes()[:kept_bytes])
    assert build.library.__wrapped__().answer() == 42
    assert damaged.read_bytes() == good.read_bytes()


def test_one_rank_without_a_compiler_puts_all_on_torchs_kernels(tiny_model):
    spec = parse_spec(read_json(tiny_model / "config.json") | {"dtype": "bfloat16"})
    common = common_capabilities([Capabilities("CPU", True), Capabilities("CPU", True, c_obstacle="no cc")])
    chosen = configure_device(EngineConfig("m"), spec, torch.device("cpu"), 1, common)
    assert (chosen.dtype, chosen.kernels.attention, chosen.records_graphs) == (torch.bfloat16, TorchAttention, False)
    assert chosen.description.endswith("torch's kernels (on rank 1's host, no cc)")


@pytest.mark.parametrize(
    ("asked", "stored", "weights", "cache"),
    [
        ("auto", "bfloat16", torch.bfloat16, None),
        ("bfloat16", "float32", torch.bfloat16, torch.bfloat16),
        ("half", "bfloat16", torch.bfloat16, torch.bfloat16),
        ("half", "float32", torch.float16, None),
        ("float32", "bfloat16", torch.float32, None),
    ],
)
def test_every_dtype_runs_on_the_c_kernels(tiny_model, asked, stored, weights, cache):
    spec = parse_spec(read_json(tiny_model / "config.json") | {"dtype": stored})
    chosen = configure_device(EngineConfig("m", dtype=asked), spec, torch.device("cpu"), 1, Capabilities("CPU", False))
    assert (chosen.dtype, chosen.kernels.attention, chosen.records_graphs) == (torch.float32, CpuAttention, True)
    assert (chosen.packed_dtype, chosen.kv_dtype) == (weights, cache)


@pytest.mark.slow
def test_ranks_of_which_one_cannot_build_give_the_logprobs_of_torchs_kernels(tiny_model, tmp_path, monkeypatch):
    def logprobs(**options):
        with LLM(model, device="cpu", tensor_parallel_size=2, **options) as llm:
            return llm.generate([5, 6, 7], SamplingParams(temperature=0, logprobs=2))[0].outputs[0].logprobs

    model = altered_copy(tiny_model, tmp_path / "model", dtype="bfloat16")
    expected = logprobs(attention_backend="TORCH_SDPA")
    (compiler := tmp_path / "cc").write_text(
        f'#!/bin/sh\nln -s $PPID {tmp_path}/first\n[ "$(readlink {tmp_path}/first)" = $PPID ] && exec cc "$@"\n'
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))
    monkeypatch.setenv("XDG_CACHE_HOME", str(compiler))  # not a folder, so the ranks share no library
    assert logprobs() == expected
