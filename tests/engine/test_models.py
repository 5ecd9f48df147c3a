import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig

from stallwatch.engine.config import EngineConfig
from stallwatch.engine.errors import SetupError
from stallwatch.engine.kernels.backend import float32_cpu_kernels, torch_kernels
from stallwatch.engine.kernels.cpu.products import CpuProducts
from stallwatch.engine.model_config.parsing import choose_spec, parse_spec
from stallwatch.engine.model_config.sharding import shard_for, weight_table
from stallwatch.engine.model_config.spec import AttentionSpec
from support.crowded import assert_matches, run_crowded
from support.marks import slow
from support.models import RARE_VARIANTS, VARIANTS, fp8_copies, reference_model, save_tiny_model
from support.quantised import FOUR_BIT_FORMS, four_bit_copies, mxfp4_copies
from support.ranks import build_runner

BARE = {
    "vocab_size": 99,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 30,
    "num_attention_heads": 64,
}


@pytest.fixture(scope="module")
def references(tmp_path_factory):
    """By model folder. The checkpoints are sharded, and the last few quantised."""
    folders = {name: save_tiny_model(tmp_path_factory.mktemp(name), name, max_shard_size="60KB") for name in VARIANTS}
    pairs = [(folder, folder) for folder in folders.values()]
    for form, variant in (("tensor", "llama-biased-tied"), ("block", "qwen3-moe"), ("channel", "mixtral")):
        pairs.append(fp8_copies(folders[variant], tmp_path_factory.mktemp("fp8"), form))
    pairs.append(four_bit_copies(folders["qwen3-moe"], tmp_path_factory.mktemp("gptq"), "gptq-act-order"))
    gpt_oss = save_tiny_model(tmp_path_factory.mktemp("even"), "gpt-oss", hidden_size=64, intermediate_size=96)
    pairs.append(mxfp4_copies(gpt_oss, tmp_path_factory.mktemp("mxfp4")))
    return {str(folder): reference_model(plain) for folder, plain in pairs}


@pytest.mark.parametrize("kernels", [torch_kernels(), float32_cpu_kernels()[0]], ids=["torch", "c"])
def test_batched_chunked_and_preempted_logits_match_transformers(references, kernels):
    for folder, reference in references.items():
        atol = 2e-3 if "narrow" in folder and isinstance(kernels.products, CpuProducts) else 1e-4  # 16-bit inputs
        assert_matches(reference, run_crowded(build_runner(Path(folder), kernels)), folder, atol)


@pytest.mark.parametrize("size", [2, slow(4)])
def test_logits_match_transformers_on_every_rank(references, size, tmp_path):
    assert_ranks_match(references, size, tmp_path)


@pytest.mark.slow
def test_rarer_checkpoints_match_transformers_on_one_rank_and_two(tmp_path):
    folders = [save_tiny_model(tmp_path / name, name) for name in RARE_VARIANTS]
    references = {str(folder): reference_model(folder) for folder in folders}
    for folder in folders:
        assert_matches(references[str(folder)], run_crowded(build_runner(folder, torch_kernels())), folder)
    assert_ranks_match(references, 2, tmp_path)


@pytest.mark.slow
def test_every_4_bit_format_matches_transformers_on_two_ranks(tmp_path):
    variants = ("llama-biased-tied", "phi4-longrope", "mixtral", "qwen3-next", "gemma4-moe", "gemma3", "qwen3-moe")
    references = {}
    for form, variant in zip(FOUR_BIT_FORMS, variants, strict=True):
        narrow, wide = four_bit_copies(save_tiny_model(tmp_path / variant, variant), tmp_path / form, form)
        references[str(narrow)] = reference_model(wide)
    assert_ranks_match(references, 2, tmp_path)


def assert_ranks_match(references, size, tmp_path):
    options = {"cwd": Path(__file__).parents[1], "env": {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}}
    ranks = [
        subprocess.Popen([sys.executable, "-m", "support.crowded", str(n), str(size), tmp_path, *references], **options)
        for n in range(size)
    ]
    try:
        assert [rank.wait(120) for rank in ranks] == [0] * size
    finally:
        for rank in ranks:
            rank.kill()
    first, *others = (torch.load(tmp_path / f"{rank}.pt") for rank in range(size))
    for folder, reference in references.items():
        assert_matches(reference, first[folder], folder)
    for other in others:  # or they would sample different tokens
        torch.testing.assert_close(other, first, atol=0, rtol=0)


@pytest.mark.parametrize(
    "model_type", ["llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "cohere", "gemma3_text"]
)
@pytest.mark.parametrize(
    "given_too",
    [{}, {"use_sliding_window": True}, {"rope_theta": 1e6, "rope_scaling": {"type": "linear", "factor": 2.0}}],
)
def test_defaults_and_old_spellings_mean_what_they_do_in_transformers(model_type, given_too):
    if model_type == "gemma3_text":  # it is younger than this spelling, and transformers doesn't read it there
        given_too = json.loads(json.dumps(given_too).replace('"type"', '"rope_type"'))
    filled_in = json.loads(
        AutoConfig.for_model(model_type, **json.loads(json.dumps(BARE | given_too))).to_json_string()
    )
    assert parse_spec({"model_type": model_type, **BARE, **given_too}) == parse_spec(filled_in)


@pytest.mark.parametrize(
    "model_type",
    [
        "phi3",
        "ministral3",
        "gpt_oss",
        "qwen3_next",
        "qwen3_5_text",
        "qwen3_5_moe_text",
        "gemma4_text",
        "gemma4_unified_text",
    ],
)
def test_the_newer_families_defaults_are_transformers(model_type):
    filled_in = json.loads(AutoConfig.for_model(model_type, **BARE).to_json_string())
    assert parse_spec({"model_type": model_type, **BARE}) == parse_spec(filled_in)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architectures": ["BertModel"]}, "BertModel has no native.*--model-impl auto"),
        ({"hidden_act": "mish"}, "activation mish"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope scaling.*dynamic"),
        ({"num_key_value_heads": 7}, "multiple of num_key_value_heads"),
        ({"num_attention_heads": 0}, "can't be used"),
        ({"vocab_size": "many"}, "can't be used.*vocab_size"),
    ],
)
def test_a_config_that_cannot_be_run_is_refused_by_name(change, message):
    with pytest.raises(SetupError, match=message):
        choose_spec({"model_type": "llama", **BARE, **change}, Path(), EngineConfig("m", model_impl="vllm"))


@given(st.integers(1, 8), st.integers(1, 7), st.data())
def test_shards_cover_every_head_once_and_keep_it_with_its_kv_head(num_kv_heads, group_size, data):
    num_heads = num_kv_heads * group_size
    spec, attention = parse_spec({"model_type": "llama", **BARE}), AttentionSpec(num_heads, num_kv_heads, 2, None)
    size = data.draw(st.integers(1, num_heads))
    shards = [shard_for(spec, rank, size).attention_heads(attention) for rank in range(size)]
    assert [head for heads, _ in shards for head in heads] == list(range(num_heads))
    for heads, kv_heads in shards:
        assert {head // group_size for head in heads} == set(kv_heads) != set()


def test_a_rank_reads_only_its_share_of_the_matrices():
    spec = parse_spec({"model_type": "llama", **BARE, "vocab_size": 100})

    def matrix_values(rank, size):
        table = weight_table(spec, shard_for(spec, rank, size))
        return sum(part.num_values for slices in table.values() for part in slices if len(part.shape) == 2)

    assert [matrix_values(rank, 4) for rank in range(4)] == [matrix_values(0, 1) // 4] * 4
