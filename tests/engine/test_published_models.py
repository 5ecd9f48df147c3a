"""The sizes in published models' config.json, against the number of text weights in their safetensors headers."""

import pytest

from stallwatch.engine.model_config.parsing import parse_spec
from stallwatch.engine.model_config.sharding import shard_for, weight_table
from support.marks import slow

SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
GEMMA_E2B = {
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
}
UNREAD_IN_E2B = (2 * 1536 + 1) * (16 * 256 + 4 * 512)  # keys, values and key norms of the layers that share a cache
GEMMA_12B = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
GEMMA_26B = GEMMA_12B | {
    "num_global_key_value_heads": 2,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}
MODELS = {
    "Qwen3.8-27B": ("qwen3_5", (248320, 5120, 17408, 64, 24, 4), {"linear_num_value_heads": 48}, 26_895_998_464),
    "Qwen3-Next-80B-A3B": ("qwen3_next", (151936, 2048, 5120, 48, 16, 2), {}, 79_674_391_296),
    "gemma-4-E2B": ("gemma4", (262144, 1536, 6144, 35, 8, 1), GEMMA_E2B, 4_647_449_891 - UNREAD_IN_E2B),
    "gemma-4-12B": ("gemma4_unified", (262144, 3840, 15360, 48, 16, 8), GEMMA_12B, 11_907_350_320),
    "gemma-4-26B-A4B": ("gemma4", (262144, 2816, 2112, 30, 16, 8), GEMMA_26B, 25_233_141_790),
    "gpt-oss-20b": ("gpt_oss", (201088, 2880, 2880, 24, 64, 8), {"num_local_experts": 32}, 20_914_757_184),
    "phi-4": ("phi3", (100352, 5120, 17920, 40, 40, 10), {}, 14_659_507_200),
}


@pytest.mark.parametrize("name", [slow(name) if "80B" in name else name for name in MODELS])
def test_the_decoder_reads_as_many_weights_as_were_published(name):
    model_type, sizes, others, num_weights = MODELS[name]
    spec = parse_spec({"model_type": model_type, **dict(zip(SIZES, sizes, strict=True)), **others})
    table = weight_table(spec, shard_for(spec, 0, 1))
    assert sum(part.num_values for slices in table.values() for part in slices) == num_weights
