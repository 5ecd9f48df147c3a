"""What each layer keeps of a request between steps, on one rank."""

from __future__ import annotations

from dataclasses import dataclass

from stallwatch.engine.model_config.slices import Shard
from stallwatch.engine.model_config.spec import DeltaNetSpec, MixerSpec, ModelSpec


@dataclass(frozen=True)
class KvCacheSpec:
    """Keys and values in pages: of all tokens, or of the last `window`."""

    num_kv_heads: int
    head_dim: int
    window: int | None


@dataclass(frozen=True)
class SharedKvSpec:
    """Nothing: it reads the pages of an earlier layer."""

    layer: int


@dataclass(frozen=True)
class RecurrentSpec:
    """Two tensors of fixed size, which stand for all tokens so far."""

    conv_shape: tuple[int, int]
    """The convolution's last inputs, oldest first, in the model's dtype: [tokens, channels]."""
    state_shape: tuple[int, int, int]
    """In float32: [value heads, key_dim, value_dim]."""


CacheSpec = KvCacheSpec | SharedKvSpec | RecurrentSpec


def cache_specs(spec: ModelSpec, shard: Shard) -> list[CacheSpec]:
    return [_cache_spec(mixer, shard) for mixer in spec.mixers]


def _cache_spec(mixer: MixerSpec, shard: Shard) -> CacheSpec:
    if isinstance(mixer, DeltaNetSpec):
        num_key_heads, num_value_heads = map(len, shard.delta_net_heads(mixer))
        channels = 2 * num_key_heads * mixer.key_dim + num_value_heads * mixer.value_dim
        return RecurrentSpec((mixer.conv_width - 1, channels), (num_value_heads, mixer.key_dim, mixer.value_dim))
    if mixer.kv_source is not None:
        return SharedKvSpec(mixer.kv_source)
    return KvCacheSpec(len(shard.attention_heads(mixer)[1]), mixer.head_dim, mixer.window)
