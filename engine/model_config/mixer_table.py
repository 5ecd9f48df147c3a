"""A rank's slices of a layer's attention or delta net."""

from __future__ import annotations

import itertools
from dataclasses import replace

from stallwatch.engine.model_config.slices import Shard, Slice, WeightTable, projection_table, scaled, shifted
from stallwatch.engine.model_config.spec import AttentionSpec, DeltaNetSpec, ModelSpec


def mixer_table(spec: ModelSpec, shard: Shard, layer: int) -> WeightTable:
    block, mixer = spec.names.layer.format(layer), spec.mixers[layer]
    if isinstance(mixer, AttentionSpec):
        return _attention_table(spec, mixer, shard, block)
    return _delta_net_table(spec, mixer, shard, f"{block}.linear_attn")


def _attention_table(spec: ModelSpec, attention: AttentionSpec, shard: Shard, block: str) -> WeightTable:
    names, hidden, size = spec.names, spec.hidden_size, attention.head_dim
    heads, kv_heads = shard.attention_heads(attention)
    query_rows = 2 * size if spec.attention_gate else size
    num_kv_matrices = 0 if attention.kv_source is not None else 1 if attention.values_from_keys else 2
    parts = [(attention.num_heads * query_rows, scaled(heads, query_rows))]
    parts += [(attention.num_kv_heads * size, scaled(kv_heads, size))] * num_kv_matrices
    if len(names.qkv) == 1:
        qkv = _stacked(f"{block}.{names.qkv[0]}", parts, hidden)
    else:
        named = zip(names.qkv, parts, strict=False)
        qkv = [Slice(f"{block}.{name}", (rows, hidden), span) for name, (rows, span) in named]
    output = Slice(f"{block}.{names.output}", (hidden, attention.num_heads * size), scaled(heads, size), axis=1)
    table = projection_table(spec, shard, "qkv", qkv, spec.qkv_bias)
    table |= projection_table(spec, shard, "output", [output], spec.output_bias)
    norms = [("q_norm", attention.num_heads, heads), ("k_norm", attention.num_kv_heads, kv_heads)]
    for name, count, own in norms[: len(parts)]:
        stored = f"{block}.self_attn.{name}.weight"
        if spec.qk_norm == "shared":
            table[name] = [Slice(stored, (size,), range(size), kind="norm")]
        elif spec.qk_norm == "per_head":
            table[name] = [Slice(stored, (count, size), own, kind="norm")]
    if spec.attention_sinks:
        table["sinks"] = [Slice(f"{block}.self_attn.sinks", (attention.num_heads,), heads)]
    return table


def _delta_net_table(spec: ModelSpec, net: DeltaNetSpec, shard: Shard, block: str) -> WeightTable:
    """`qkvz` makes queries, keys, values and the output's gates. `ba` makes each head's rates of writing and decay."""
    hidden, num_heads = spec.hidden_size, net.num_value_heads
    key_heads, heads = shard.delta_net_heads(net)
    keys = net.num_key_heads * net.key_dim, scaled(key_heads, net.key_dim)
    values = num_heads * net.value_dim, scaled(heads, net.value_dim)
    if net.interleaved:
        group_size = num_heads // net.num_key_heads
        widths = [net.key_dim] * 2 + [group_size * net.value_dim] * 2
        qkvz = _interleaved(f"{block}.in_proj_qkvz", widths, net.num_key_heads, key_heads, hidden)
        ba = _interleaved(f"{block}.in_proj_ba", [group_size] * 2, net.num_key_heads, key_heads, hidden)
    else:
        qkvz = _stacked(f"{block}.in_proj_qkv", [keys, keys, values], hidden)
        qkvz += _stacked(f"{block}.in_proj_z", [values], hidden)
        ba = [Slice(f"{block}.in_proj_{x}", (num_heads, hidden), heads) for x in "ba"]
    output = Slice(f"{block}.out_proj", (hidden, values[0]), values[1], axis=1)
    return {
        **projection_table(spec, shard, "qkvz", qkvz),
        "ba": [replace(part, name=f"{part.name}.weight") for part in ba],  # too small and sensitive to be rounded
        **projection_table(spec, shard, "output", [output]),
        "conv": _stacked(f"{block}.conv1d.weight", [keys, keys, values], 1, net.conv_width),
        "log_decay": [Slice(f"{block}.A_log", (num_heads,), heads)],
        "step_bias": [Slice(f"{block}.dt_bias", (num_heads,), heads)],
        "output_norm": [Slice(f"{block}.norm.weight", (net.value_dim,), range(net.value_dim), kind="norm")],
    }


def _stacked(name: str, parts: list[tuple[int, range]], *other_sizes: int) -> list[Slice]:
    """Of a tensor that holds several, one below the other. `parts`: each one's number of rows, and the wanted ones."""
    *starts, total = itertools.accumulate((rows for rows, _ in parts), initial=0)
    return [Slice(name, (total, *other_sizes), shifted(span, at)) for at, (_, span) in zip(starts, parts, strict=True)]


def _interleaved(name: str, widths: list[int], num_heads: int, heads: range, columns: int) -> list[Slice]:
    """Of a matrix that holds `widths` rows of several for one head, then for the next. Each one's come together."""
    *starts, stride = itertools.accumulate(widths, initial=0)
    return [
        Slice(name, (num_heads * stride, columns), shifted(range(width), head * stride + start))
        for start, width in zip(starts, widths, strict=True)
        for head in heads
    ]
