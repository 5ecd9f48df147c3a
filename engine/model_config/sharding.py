"""Which part of which checkpoint tensor each rank holds. No torch, so the API server can check files against it."""

from __future__ import annotations

from stallwatch.engine.errors import SetupError
from stallwatch.engine.model_config.mixer_table import mixer_table
from stallwatch.engine.model_config.mlp_table import mlp_table
from stallwatch.engine.model_config.pooling_table import pooling_table
from stallwatch.engine.model_config.slices import Shard, Slice, WeightTable, even_part, norm_table, projection_table
from stallwatch.engine.model_config.spec import AttentionSpec, ModelSpec

__all__ = ["Shard", "Slice", "WeightTable", "check_divisible", "even_part", "shard_for", "weight_table"]


def check_divisible(spec: ModelSpec, num_ranks: int) -> None:
    num_heads = min(each.num_heads if isinstance(each, AttentionSpec) else each.num_key_heads for each in spec.mixers)
    limit = min(num_heads, spec.intermediate_size, spec.vocab_size, (spec.experts or spec).intermediate_size)
    if num_ranks > limit:
        raise SetupError(
            f"{num_ranks} ranks are too many for a model with {num_heads} attention heads. "
            f"Use --tensor-parallel-size {limit} or less."
        )


def shard_for(spec: ModelSpec, rank: int, num_ranks: int) -> Shard:
    return Shard(rank, num_ranks, even_part(spec.vocab_size, rank, num_ranks))


def weight_table(spec: ModelSpec, shard: Shard) -> WeightTable:
    names, vocab_shape = spec.names, (spec.vocab_size, spec.hidden_size)
    table = {"embedding": [Slice(f"{names.embedding}.weight", vocab_shape, shard.vocab)]}
    table |= norm_table(spec, "norm", names.final_norm)
    if names.positions:
        table["positions"] = [Slice(f"{names.positions}.weight", (spec.max_len, spec.hidden_size), range(spec.max_len))]
    if not (spec.tied_embeddings or spec.pooler):
        table["head"] = [Slice(f"{names.head}.weight", vocab_shape, shard.vocab)]
    if size := spec.per_layer_input_size:
        width = spec.num_layers * size
        table["per_layer_embedding"] = [
            Slice("model.embed_tokens_per_layer.weight", (spec.vocab_size, width), shard.vocab)
        ]
        table |= _whole(spec, shard, "per_layer_input", "model.per_layer_model_projection", width, spec.hidden_size)
        table |= norm_table(spec, "per_layer_norm", "model.per_layer_projection_norm", size)
    if spec.is_mtp_layer:
        table |= norm_table(spec, "embedding_norm", "mtp.pre_fc_norm_embedding")
        table |= norm_table(spec, "hidden_norm", "mtp.pre_fc_norm_hidden")
        table |= _whole(spec, shard, "join", "mtp.fc", spec.hidden_size, 2 * spec.hidden_size)
    for layer in range(spec.num_layers):
        table |= {f"{layer}.{name}": slices for name, slices in _layer_table(spec, shard, layer).items()}
    return table | pooling_table(spec)


def _layer_table(spec: ModelSpec, shard: Shard, layer: int) -> WeightTable:
    block, hidden = spec.names.layer.format(layer), spec.hidden_size
    table = mixer_table(spec, shard, layer) | mlp_table(spec, shard, layer)
    for norm in ("attention_norm", "after_attention_norm", "mlp_norm", "after_mlp_norm"):
        if stored := getattr(spec.names, norm):
            table |= norm_table(spec, norm, f"{block}.{stored}")
    if spec.experts and spec.experts.beside_mlp:
        table["router_norm"] = [Slice(f"{block}.router.scale", (hidden,), range(hidden), kind="norm")]
        table |= norm_table(spec, "experts_norm", f"{block}.pre_feedforward_layernorm_2")
        table |= norm_table(spec, "after_experts_norm", f"{block}.post_feedforward_layernorm_2")
        table |= norm_table(spec, "after_dense_norm", f"{block}.post_feedforward_layernorm_1")
    if size := spec.per_layer_input_size:
        table |= _whole(spec, shard, "per_layer_gate", f"{block}.per_layer_input_gate", size, hidden)
        table |= _whole(spec, shard, "per_layer_output", f"{block}.per_layer_projection", hidden, size)
        table |= norm_table(spec, "per_layer_norm", f"{block}.post_per_layer_input_norm")
    if spec.scales_layers:
        table["scale"] = [Slice(f"{block}.layer_scalar", (1,), range(1), kind="norm")]
    return table


def _whole(spec: ModelSpec, shard: Shard, name: str, stored: str, rows: int, columns: int) -> WeightTable:
    """A matrix that is too small to be worth an all-reduce."""
    return projection_table(spec, shard, name, [Slice(stored, (rows, columns), range(rows))])
