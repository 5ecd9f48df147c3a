"""A rank's share of the heads, and of one checkpoint tensor."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal

from stallwatch.engine.model_config.spec import AttentionSpec, DeltaNetSpec, ModelSpec


@dataclass(frozen=True)
class Shard:
    rank: int
    num_ranks: int
    vocab: range

    def part(self, total: int) -> range:
        return even_part(total, self.rank, self.num_ranks)

    def attention_heads(self, attention: AttentionSpec) -> tuple[range, range]:
        """Query heads and KV heads. They stay together, so the number of ranks needn't divide either count."""
        num_kv_heads, group_size = attention.num_kv_heads, attention.num_heads // attention.num_kv_heads
        if self.num_ranks <= num_kv_heads:
            return scaled(self.part(num_kv_heads), group_size), self.part(num_kv_heads)
        # Several ranks hold a copy of one KV head, and split its query heads.
        teams = [even_part(self.num_ranks, kv_head, num_kv_heads) for kv_head in range(num_kv_heads)]
        kv_head, team = next((kv_head, team) for kv_head, team in enumerate(teams) if self.rank in team)
        heads = even_part(group_size, team.index(self.rank), len(team))
        return shifted(heads, kv_head * group_size), range(kv_head, kv_head + 1)

    def delta_net_heads(self, net: DeltaNetSpec) -> tuple[range, range]:
        """Key heads and value heads."""
        key_heads = self.part(net.num_key_heads)
        return key_heads, scaled(key_heads, net.num_value_heads // net.num_key_heads)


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


def even_part(total: int, index: int, num_parts: int) -> range:
    return range(total * index // num_parts, total * (index + 1) // num_parts)


def scaled(span: range, factor: int) -> range:
    return range(span.start * factor, span.stop * factor)


def shifted(span: range, offset: int) -> range:
    return range(span.start + offset, span.stop + offset)


def norm_table(spec: ModelSpec, name: str, stored: str, size: int | None = None) -> WeightTable:
    size = size or spec.hidden_size
    table = {name: [Slice(f"{stored}.weight", (size,), range(size), kind="norm")]}
    if spec.norm_bias:
        table[f"{name}.bias"] = [Slice(f"{stored}.bias", (size,), range(size))]
    return table


def projection_table(
    spec: ModelSpec, shard: Shard, name: str, parts: list[Slice], has_bias: bool = False
) -> WeightTable:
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
