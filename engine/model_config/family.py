"""What a file in `families/` is made of: a `Family`, and the readings of config.json that most of them share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from stallwatch.engine.errors import SetupError
from stallwatch.engine.model_config.spec import AttentionSpec, MixerSpec, MlpNames, Rope

RawConfig = dict[str, Any]
Fields = dict[str, Any]
"""Of a `ModelSpec`."""
_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "longrope", "proportional")
_RARE_ROPE_KEYS = {"partial_rotary_factor", "llama_4_scaling_beta"}
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


class NotNative(SetupError):
    """Our decoder lacks something that the model needs. The message is a clause that says what."""


@dataclass(frozen=True)
class Family:
    architectures: dict[str, str]
    """By `model_type`."""
    describe: Callable[[RawConfig], Fields]


def llama_fields(raw: RawConfig, mixers: Sequence[MixerSpec] | None = None) -> Fields:
    mixers = mixers or same_window(raw, None)
    ropes = [mixer.rope for mixer in mixers if isinstance(mixer, AttentionSpec) and mixer.rope]
    extended = [int(rope.original_max_position_embeddings * rope.factor) for rope in ropes if rope.rope_type == "yarn"]
    return {
        "vocab_size": raw["vocab_size"],
        "hidden_size": raw["hidden_size"],
        "intermediate_size": raw["intermediate_size"],
        "mixers": mixers,
        "max_len": max([raw["max_position_embeddings"], *extended]),
        "norm_eps": raw.get("rms_norm_eps", 1e-6),
        "activation": activation(raw.get("hidden_act", "silu")),
        "tied_embeddings": raw.get("tie_word_embeddings", False),
        "qkv_bias": bool(raw.get("attention_bias")),
        "output_bias": bool(raw.get("attention_bias")),
        "mlp_bias": bool(raw.get("mlp_bias")),
        "checkpoint_dtype": checkpoint_dtype(raw),
    }


def checkpoint_dtype(raw: RawConfig) -> Any:
    return raw.get("dtype") or raw.get("torch_dtype") or "float32"


def activation(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise NotNative(f"the activation {name} has no native implementation")
    return _ACTIVATIONS[name]


def attention_of(
    raw: RawConfig, window: int | None = None, rope_keys: Sequence[str] = (), **more: Any
) -> AttentionSpec:
    """`rope_keys` names those of `_RARE_ROPE_KEYS` that the family heeds."""
    return AttentionSpec(
        num_heads=raw["num_attention_heads"],
        num_kv_heads=raw.get("num_key_value_heads") or raw["num_attention_heads"],
        head_dim=raw.get("head_dim") or raw["hidden_size"] // raw["num_attention_heads"],
        rope=_rope_of(raw, rope_keys),
        window=window,
        **more,
    )


def same_window(raw: RawConfig, window: int | None) -> list[MixerSpec]:
    return [attention_of(raw, window)] * int(raw["num_hidden_layers"])


def layer_types(raw: RawConfig, usual: str, period: int) -> list[str]:
    """Unless config.json lists them, each `period` layers end with one of full attention."""
    kinds = ["full_attention" if (layer + 1) % period == 0 else usual for layer in range(raw["num_hidden_layers"])]
    given: list[str] = raw.get("layer_types") or kinds
    if unknown := set(given) - {usual, "full_attention"}:
        raise NotNative(f"layers of the type {min(unknown)} have no native implementation")
    if len(given) != len(kinds):
        raise ValueError(f"layer_types names {len(given)} layers, and num_hidden_layers is {len(kinds)}")
    return given


def windows_by_type(raw: RawConfig, kinds: list[str], window: int | None) -> list[MixerSpec]:
    return [attention_of(raw, window if kind == "sliding_attention" else None) for kind in kinds]


def expert_names(prefix: str) -> MlpNames:
    return MlpNames((prefix + ".{}.gate_proj", prefix + ".{}.up_proj"), prefix + ".{}.down_proj")


def _rope_of(raw: RawConfig, rope_keys: Sequence[str]) -> Rope:
    """transformers 5 writes `rope_parameters`; earlier versions `rope_theta` and `rope_scaling`."""
    given = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    rope = {
        "rope_theta": (raw.get("rope_parameters") or {}).get("rope_theta") or raw.get("rope_theta", 10000.0),
        "rope_type": given.get("type", "default"),
        "original_max_position_embeddings": raw["max_position_embeddings"],
        **{key: raw[key] for key in rope_keys if raw.get(key) is not None},
        **{key: value for key, value in given.items() if value is not None},
    }
    if rope["rope_type"] == "mrope":  # it gives images' tokens three positions, which for text are all the same
        rope["rope_type"] = "default"
    if rope["rope_type"] not in _ROPE_TYPES:
        raise NotNative(f"the rope scaling {given} has no native implementation")
    if rope["rope_type"] in ("yarn", "longrope"):
        rope.setdefault("factor", raw["max_position_embeddings"] / rope["original_max_position_embeddings"])
    ignored = () if rope["rope_type"] == "proportional" else _RARE_ROPE_KEYS.difference(rope_keys)
    return msgspec.convert({key: value for key, value in rope.items() if key not in ignored}, Rope)
