"""Which part of which checkpoint tensor each rank holds. No torch, so the API server can check files against it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal

from stallwatch.engine.errors import SetupError
from stallwatch.engine.model_config.spec import MlpNames, ModelSpec


@dataclass(frozen=True)
class Shard:
    rank: int
    num_ranks: int
    heads: range
    kv_heads: range
    vocab: range


@dataclass(frozen=True)
class Slice:
    """The part `span`, along `axis`, of the checkpoint tensor `name`."""

    name: str
    shape: tuple[int, ...]
    span: range
    axis: int = 0
    kind: Literal["projection", "norm", "other"] = "other"
    transposed: bool = False
    """The checkpoint has it the other way round."""

    @property
    def whole(self) -> Slice:
        return replace(self, span=range(self.shape[self.axis]))

    @property
    def index(self) -> tuple[slice, ...]:
        return (slice(None),) * self.axis + (slice(self.span.start, self.span.stop),)

    @property
    def num_values(self) -> int:
        return math.prod(self.shape) // self.shape[self.axis] * len(self.span)


WeightTable = dict[str, list[Slice]]
"""The decoder's name for each of its tensors, and the slices that are stacked to make it."""


def check_divisible(spec: ModelSpec, num_ranks: int) -> None:
    limit = min(spec.num_heads, spec.intermediate_size, spec.vocab_size, (spec.experts or spec).intermediate_size)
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
    return Shard(rank, num_ranks, heads, kv_heads, even_part(spec.vocab_size, rank, num_ranks))


def even_part(total: int, index: int, num_parts: int) -> range:
    return range(total * index // num_parts, total * (index + 1) // num_parts)


def weight_table(spec: ModelSpec, shard: Shard) -> WeightTable:
    names, vocab_shape = spec.names, (spec.vocab_size, spec.hidden_size)
    table = {"embedding": [Slice(f"{names.embedding}.weight", vocab_shape, shard.vocab)]}
    table |= _norm(spec, "norm", names.final_norm)
    if names.positions:
        table["positions"] = [Slice(f"{names.positions}.weight", (spec.max_len, spec.hidden_size), range(spec.max_len))]
    if not spec.tied_embeddings:
        table["head"] = [Slice(f"{names.head}.weight", vocab_shape, shard.vocab)]
    for layer in range(spec.num_layers):
        table |= {f"{layer}.{name}": slices for name, slices in _layer_table(spec, shard, layer).items()}
    return table


def _layer_table(spec: ModelSpec, shard: Shard, layer: int) -> WeightTable:
    block = spec.names.layer.format(layer)
    table = _attention_table(spec, shard, block)
    for norm in ("attention_norm", "after_attention_norm", "mlp_norm", "after_mlp_norm"):
        if stored := getattr(spec.names, norm):
            table |= _norm(spec, norm, f"{block}.{stored}")
    experts = spec.experts
    if not (experts and layer in experts.layers):
        return table | _mlp_table(spec, shard, block, spec.names.mlp, spec.intermediate_size)
    router_shape = (experts.count, spec.hidden_size)
    table["router"] = [Slice(f"{block}.{experts.router}.weight", router_shape, range(experts.count))]
    for number in range(experts.count):
        names = MlpNames(tuple(name.format(number) for name in experts.names.up), experts.names.down.format(number))
        mlp = _mlp_table(spec, shard, block, names, experts.intermediate_size)
        table |= {f"{number}.{name}": slices for name, slices in mlp.items()}
    return table


def _attention_table(spec: ModelSpec, shard: Shard, block: str) -> WeightTable:
    names, hidden, size = spec.names, spec.hidden_size, spec.head_dim
    query_width, kv_width = spec.num_heads * size, spec.num_kv_heads * size
    queries, keys = _scaled(shard.heads, size), _scaled(shard.kv_heads, size)
    if len(names.qkv) == 1:
        shape = (query_width + 2 * kv_width, hidden)
        places = (0, queries), (query_width, keys), (query_width + kv_width, keys)
        qkv = [Slice(f"{block}.{names.qkv[0]}", shape, range(at + s.start, at + s.stop)) for at, s in places]
    else:
        parts = zip(names.qkv, (query_width, kv_width, kv_width), (queries, keys, keys), strict=True)
        qkv = [Slice(f"{block}.{name}", (width, hidden), span) for name, width, span in parts]
    output = Slice(f"{block}.{names.output}", (hidden, query_width), queries, axis=1)
    table = _projection(spec, shard, "qkv", qkv, spec.qkv_bias)
    table |= _projection(spec, shard, "output", [output], spec.output_bias)
    for name, count, heads in (("q_norm", spec.num_heads, shard.heads), ("k_norm", spec.num_kv_heads, shard.kv_heads)):
        stored = f"{block}.self_attn.{name}.weight"
        if spec.qk_norm == "shared":
            table[name] = [Slice(stored, (size,), range(size), kind="norm")]
        elif spec.qk_norm == "per_head":
            table[name] = [Slice(stored, (count, size), heads, kind="norm")]
    return table


def _mlp_table(spec: ModelSpec, shard: Shard, block: str, names: MlpNames, inner: int) -> WeightTable:
    span = even_part(inner, shard.rank, shard.num_ranks)
    up = [Slice(f"{block}.{name}", (inner, spec.hidden_size), span) for name in names.up]
    down = [Slice(f"{block}.{names.down}", (spec.hidden_size, inner), span, axis=1)]
    return _projection(spec, shard, "up", up, spec.mlp_bias) | _projection(spec, shard, "down", down, spec.mlp_bias)


def _projection(spec: ModelSpec, shard: Shard, name: str, parts: list[Slice], has_bias: bool) -> WeightTable:
    """The names of `parts` lack their ending."""
    table = {
        name: [Slice(f"{p.name}.weight", p.shape, p.span, p.axis, "projection", spec.names.transposed) for p in parts]
    }
    # Where the ranks' products are summed, only one of them may add the bias.
    if has_bias and (parts[0].axis == 0 or shard.rank == 0):
        table[f"{name}.bias"] = [
            Slice(f"{part.name}.bias", part.shape[:1], range(part.shape[0]) if part.axis else part.span)
            for part in parts
        ]
    return table


def _norm(spec: ModelSpec, name: str, stored: str) -> WeightTable:
    shape, span = (spec.hidden_size,), range(spec.hidden_size)
    table = {name: [Slice(f"{stored}.weight", shape, span, kind="norm")]}
    if spec.norm_bias:
        table[f"{name}.bias"] = [Slice(f"{stored}.bias", shape, span)]
    return table


def _scaled(span: range, factor: int) -> range:
    return range(span.start * factor, span.stop * factor)
