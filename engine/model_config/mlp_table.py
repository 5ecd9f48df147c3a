"""A rank's slices of a layer's MLP or experts."""

from __future__ import annotations

from stallwatch.engine.model_config.slices import Shard, Slice, WeightTable, projection_table, scaled, shifted
from stallwatch.engine.model_config.spec import Experts, MlpNames, ModelSpec

_ALIGNMENT = 32  # whole groups of 4-bit values, and sizes that FP8 products take


def mlp_table(spec: ModelSpec, shard: Shard, layer: int) -> WeightTable:
    block, experts = spec.names.layer.format(layer), spec.experts
    inner = spec.intermediate_size * (2 if layer in spec.double_wide_layers else 1)
    if not (experts and layer in experts.layers):
        return _dense_table(spec, shard, block, spec.names.mlp, inner)
    table = _experts_table(spec, shard, block, experts)
    return table | _dense_table(spec, shard, block, spec.names.mlp, inner) if experts.beside_mlp else table


def _experts_table(spec: ModelSpec, shard: Shard, block: str, experts: Experts) -> WeightTable:
    def whole(name: str, *shape: int) -> list[Slice]:
        return [Slice(f"{block}.{name}", shape, range(shape[0]))]

    table = {"router": whole(f"{experts.router}.weight", experts.count, spec.hidden_size)}
    if experts.router_bias:
        table["router.bias"] = whole(f"{experts.router}.bias", experts.count)
    if experts.scales:
        table["expert_scales"] = whole(experts.scales, experts.count)
    if shared := experts.shared:
        mlp = _dense_table(spec, shard, block, shared.names, shared.intermediate_size)
        table |= {f"shared.{name}": slices for name, slices in mlp.items()}
        table["shared_gate"] = whole(f"{shared.gate}.weight", 1, spec.hidden_size)
    for number in range(experts.count):
        names = MlpNames(tuple(name.format(number) for name in experts.names.up), experts.names.down.format(number))
        mlp = _dense_table(spec, shard, block, names, experts.intermediate_size)
        table |= {f"{number}.{name}": slices for name, slices in mlp.items()}
    return table


def _dense_table(spec: ModelSpec, shard: Shard, block: str, names: MlpNames, inner: int) -> WeightTable:
    span, starts = _inner_span(shard, inner), (0, inner) if names.stacked else (0,)
    shape = (len(starts) * inner, spec.hidden_size)
    up = [Slice(f"{block}.{name}", shape, shifted(span, start)) for name in names.up for start in starts]
    down = [Slice(f"{block}.{names.down}", (spec.hidden_size, inner), span, axis=1)]
    table = projection_table(spec, shard, "up", up, spec.mlp_bias)
    return table | projection_table(spec, shard, "down", down, spec.mlp_bias)


def _inner_span(shard: Shard, inner: int) -> range:
    unit = _ALIGNMENT if inner % _ALIGNMENT == 0 and inner >= _ALIGNMENT * shard.num_ranks else 1
    return scaled(shard.part(inner // unit), unit)
