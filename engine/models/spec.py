"""A model's shape, read from its config.json.

transformers' config classes import torch, which the front must not do and the ranks shouldn't wait
for, so the few defaults that matter stand here. A test holds them to transformers'.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from stallwatch.engine.errors import SetupError

RawConfig = dict[str, Any]
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


class Rope(msgspec.Struct, frozen=True):
    original_max_position_embeddings: int
    rope_theta: float
    rope_type: str
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float | None = None


class ModelSpec(msgspec.Struct, frozen=True):
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]
    """One for each layer: how many tokens it looks at, or None for all."""
    max_len: int
    norm_eps: float
    rope: Rope
    tied_embeddings: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    checkpoint_dtype: str

    @property
    def num_layers(self) -> int:
        return len(self.windows)


def _no_window(raw: RawConfig) -> list[int | None]:
    return [None] * int(raw["num_hidden_layers"])


def _window_everywhere(raw: RawConfig) -> list[int | None]:
    return [raw.get("sliding_window", 4096)] * int(raw["num_hidden_layers"])


def _window_in_upper_layers(raw: RawConfig) -> list[int | None]:
    window = raw.get("sliding_window", 4096) if raw.get("use_sliding_window") else None
    if raw.get("layer_types"):
        return [window if kind == "sliding_attention" else None for kind in raw["layer_types"]]
    first = raw.get("max_window_layers", 28)
    return [window if layer >= first else None for layer in range(raw["num_hidden_layers"])]


@dataclass(frozen=True)
class _Family:
    architecture: str
    defaults: RawConfig
    windows: Callable[[RawConfig], list[int | None]]
    qkv_bias: bool = False
    qk_norm: bool = False


_FAMILIES = {
    "llama": _Family("LlamaForCausalLM", {"max_position_embeddings": 2048}, _no_window),
    "mistral": _Family(
        "MistralForCausalLM",
        {"max_position_embeddings": 131072, "num_key_value_heads": 8},
        _window_everywhere,
    ),
    "qwen2": _Family(
        "Qwen2ForCausalLM",
        {"max_position_embeddings": 32768, "num_key_value_heads": 32},
        _window_in_upper_layers,
        qkv_bias=True,
    ),
    "qwen3": _Family(
        "Qwen3ForCausalLM",
        {"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128},
        _window_in_upper_layers,
        qk_norm=True,
    ),
}


def parse_spec(raw: RawConfig) -> ModelSpec:
    try:
        family = _find_family(raw)
        _refuse_unsupported(raw)
        spec = msgspec.convert(_fields({**family.defaults, **raw}, family), ModelSpec)
    except KeyError as error:
        raise SetupError(f"config.json has no {error}. Use the config.json that came with the model.") from None
    except (AttributeError, TypeError, ValueError, ZeroDivisionError, msgspec.ValidationError) as error:
        raise SetupError(f"config.json has a value that can't be used ({error}). Correct it.") from None
    sizes = (spec.vocab_size, spec.hidden_size, spec.intermediate_size, spec.num_layers, spec.head_dim)
    if min(*sizes, spec.num_kv_heads) < 1 or spec.num_heads % spec.num_kv_heads or spec.head_dim % 2:
        raise SetupError(
            "config.json describes no working model: sizes must be positive, the head size even, and "
            "num_attention_heads a multiple of num_key_value_heads. Correct it."
        )
    return spec


def _find_family(raw: RawConfig) -> _Family:
    named = raw.get("architectures") or []
    for model_type, family in _FAMILIES.items():
        if family.architecture in named or (not named and raw.get("model_type") == model_type):
            return family
    supported = ", ".join(family.architecture for family in _FAMILIES.values())
    found = ", ".join(named) or raw.get("model_type") or "(none named in config.json)"
    raise SetupError(f"The architecture {found} is not supported. Use a model that is one of: {supported}.")


def _refuse_unsupported(raw: RawConfig) -> None:
    if quantization := raw.get("quantization_config"):
        method = quantization.get("quant_method", "unknown method")
        raise SetupError(f"The model is quantised ({method}). Use its unquantised checkpoint.")
    if raw.get("hidden_act", "silu") not in ("silu", "swish"):
        raise SetupError(f"The activation {raw['hidden_act']} is not supported. Use a model with silu.")


def _fields(raw: RawConfig, family: _Family) -> RawConfig:
    rope = _rope_fields(raw)
    max_len = raw["max_position_embeddings"]
    if rope["rope_type"] == "yarn":
        max_len = max(max_len, int(rope["original_max_position_embeddings"] * rope["factor"]))
    return {
        "vocab_size": raw["vocab_size"],
        "hidden_size": raw["hidden_size"],
        "intermediate_size": raw["intermediate_size"],
        "num_heads": raw["num_attention_heads"],
        "num_kv_heads": raw.get("num_key_value_heads") or raw["num_attention_heads"],
        "head_dim": raw.get("head_dim") or raw["hidden_size"] // raw["num_attention_heads"],
        "windows": family.windows(raw),
        "max_len": max_len,
        "norm_eps": raw.get("rms_norm_eps", 1e-6),
        "rope": rope,
        "tied_embeddings": raw.get("tie_word_embeddings", False),
        "qkv_bias": family.qkv_bias or bool(raw.get("attention_bias")),
        "output_bias": not family.qkv_bias and bool(raw.get("attention_bias")),
        "mlp_bias": bool(raw.get("mlp_bias")),
        "qk_norm": family.qk_norm,
        "checkpoint_dtype": raw.get("dtype") or raw.get("torch_dtype") or "float32",
    }


def _rope_fields(raw: RawConfig) -> RawConfig:
    """transformers 5 writes `rope_parameters`; earlier versions `rope_theta` and `rope_scaling`."""
    given = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    rope = {
        "rope_theta": (raw.get("rope_parameters") or {}).get("rope_theta") or raw.get("rope_theta", 10000.0),
        "rope_type": given.get("type", "default"),
        "original_max_position_embeddings": raw["max_position_embeddings"],
        **{key: value for key, value in given.items() if value is not None},
    }
    if rope["rope_type"] not in _ROPE_TYPES or "mscale_all_dim" in rope:
        raise SetupError(
            f"The rope scaling {given} is not supported. Use a model with one of: {', '.join(_ROPE_TYPES)}."
        )
    return rope
