"""Which part of which checkpoint tensor each rank holds. No torch, so the front can check files against it."""

from __future__ import annotations

import math
from dataclasses import dataclass

from stallwatch.engine.errors import SetupError
from stallwatch.engine.models.spec import ModelSpec


@dataclass(frozen=True)
class Shard:
    rank: int
    heads: range
    kv_heads: range
    mlp: range
    vocab: range


@dataclass(frozen=True)
class Slice:
    """The part `span`, along `axis`, of the checkpoint tensor `name`."""

    name: str
    shape: tuple[int, ...]
    span: range
    axis: int = 0

    @property
    def index(self) -> tuple[slice, ...]:
        return (slice(None),) * self.axis + (slice(self.span.start, self.span.stop),)

    @property
    def num_values(self) -> int:
        return math.prod(self.shape) // self.shape[self.axis] * len(self.span)


WeightTable = dict[str, list[Slice]]
"""The decoder's name for each of its tensors, and the slices that are stacked to make it."""


def check_divisible(spec: ModelSpec, num_ranks: int) -> None:
    limit = min(spec.num_heads, spec.intermediate_size, spec.vocab_size)
    if num_ranks > limit:
        raise SetupError(
            f"{num_ranks} ranks are too many for a model with {spec.num_heads} attention heads. "
            f"Use --tensor-parallel-size {limit} or less."
        )


def shard_for(spec: ModelSpec, rank: int, num_ranks: int) -> Shard:
    """Query heads stay with their KV head, so the number of ranks needn't divide either count."""
    group_size = spec.num_heads // spec.num_kv_heads
    if num_ranks <= spec.num_kv_heads:
        kv_heads = even_part(spec.num_kv_heads, rank, num_ranks)
        heads = _scaled(kv_heads, group_size)
    else:  # several ranks hold a copy of one KV head, and split its query heads
        teams = [even_part(num_ranks, kv_head, spec.num_kv_heads) for kv_head in range(spec.num_kv_heads)]
        kv_head, team = next((kv_head, team) for kv_head, team in enumerate(teams) if rank in team)
        part = even_part(group_size, team.index(rank), len(team))
        kv_heads = range(kv_head, kv_head + 1)
        heads = range(kv_head * group_size + part.start, kv_head * group_size + part.stop)
    mlp = even_part(spec.intermediate_size, rank, num_ranks)
    return Shard(rank, heads, kv_heads, mlp, even_part(spec.vocab_size, rank, num_ranks))


def even_part(total: int, index: int, num_parts: int) -> range:
    return range(total * index // num_parts, total * (index + 1) // num_parts)


def weight_table(spec: ModelSpec, shard: Shard) -> WeightTable:
    vocab_shape = (spec.vocab_size, spec.hidden_size)
    table = {
        "embedding": [Slice("model.embed_tokens.weight", vocab_shape, shard.vocab)],
        "norm": [_whole("model.norm.weight", spec.hidden_size)],
    }
    if not spec.tied_embeddings:
        table["head"] = [Slice("lm_head.weight", vocab_shape, shard.vocab)]
    for layer in range(spec.num_layers):
        table |= {f"{layer}.{name}": slices for name, slices in _layer_table(spec, shard, layer).items()}
    return table


def _layer_table(spec: ModelSpec, shard: Shard, layer: int) -> WeightTable:
    hidden, inner = spec.hidden_size, spec.intermediate_size
    query_width, kv_width = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
    queries, keys = _scaled(shard.heads, spec.head_dim), _scaled(shard.kv_heads, spec.head_dim)
    block = f"model.layers.{layer}"
    attention, mlp = f"{block}.self_attn", f"{block}.mlp"
    table = {
        "attention_norm": [_whole(f"{block}.input_layernorm.weight", hidden)],
        "qkv": [
            Slice(f"{attention}.q_proj.weight", (query_width, hidden), queries),
            Slice(f"{attention}.k_proj.weight", (kv_width, hidden), keys),
            Slice(f"{attention}.v_proj.weight", (kv_width, hidden), keys),
        ],
        "output": [Slice(f"{attention}.o_proj.weight", (hidden, query_width), queries, axis=1)],
        "mlp_norm": [_whole(f"{block}.post_attention_layernorm.weight", hidden)],
        "gate_up": [Slice(f"{mlp}.{name}_proj.weight", (inner, hidden), shard.mlp) for name in ("gate", "up")],
        "down": [Slice(f"{mlp}.down_proj.weight", (hidden, inner), shard.mlp, axis=1)],
    }
    if spec.qk_norm:
        table |= {name: [_whole(f"{attention}.{name}.weight", spec.head_dim)] for name in ("q_norm", "k_norm")}
    biased = {
        "qkv": spec.qkv_bias,
        "output": spec.output_bias,
        "gate_up": spec.mlp_bias,
        "down": spec.mlp_bias,
    }
    for name, has_bias in biased.items():
        # Where the ranks' products are summed, only one of them may add the bias.
        if has_bias and (table[name][0].axis == 0 or shard.rank == 0):
            table[f"{name}.bias"] = [_bias_of(weight) for weight in table[name]]
    return table


def _bias_of(weight: Slice) -> Slice:
    size = weight.shape[0]
    name = weight.name.removesuffix("weight") + "bias"
    return Slice(name, (size,), weight.span if weight.axis == 0 else range(size))


def _whole(name: str, size: int) -> Slice:
    return Slice(name, (size,), range(size))


def _scaled(span: range, factor: int) -> range:
    return range(span.start * factor, span.stop * factor)
