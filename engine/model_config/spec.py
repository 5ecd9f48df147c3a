"""A model's shape and parts, in terms that every family shares. The defaults are Llama's."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct


class Rope(Struct, frozen=True):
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


class MlpNames(Struct, frozen=True):
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    """The gate first, if there is one."""
    down: str = "mlp.down_proj"


class Names(Struct, frozen=True):
    """What the checkpoint calls each part, less `.weight`. A part that has no name isn't there."""

    embedding: str = "model.embed_tokens"
    positions: str | None = None
    final_norm: str = "model.norm"
    head: str = "lm_head"
    layer: str = "model.layers.{}"
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    """Three matrices, or one that stacks them."""
    output: str = "self_attn.o_proj"
    after_attention_norm: str | None = None
    mlp_norm: str | None = "post_attention_layernorm"
    """Without it, the MLP reads the attention's input and runs beside it."""
    mlp: MlpNames = MlpNames()
    after_mlp_norm: str | None = None
    transposed: bool = False
    """Whether the layers' matrices are stored as [inputs, outputs]."""
    prefixes: dict[str, str] = {}
    """Other beginnings that checkpoints give these names, and what each stands for."""
    unused: str = r".*rotary_emb\.inv_freq"
    """A pattern for tensors that checkpoints hold and we don't need."""


class Experts(Struct, frozen=True):
    count: int
    per_token: int
    intermediate_size: int
    renormalises: bool
    layers: tuple[int, ...]
    router: str
    names: MlpNames
    """With `{}` for the expert's number."""


class Fp8(Struct, frozen=True):
    """The checkpoint's projections may be in FP8, with a scale for each tensor, row or block."""

    block: tuple[int, int] | None = None


class ModelSpec(Struct, frozen=True, tag=True):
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
    rope: Rope | None
    tied_embeddings: bool
    checkpoint_dtype: str
    names: Names = Names()
    window_rope: Rope | None = None
    """For the layers with a window, if theirs differs."""
    rotates_neighbours: bool = False
    """Otherwise a value pairs with the one half a head away."""
    norm: Literal["rms", "rms_plus_one", "layer"] = "rms"
    qk_norm: Literal["none", "shared", "per_head"] = "none"
    activation: Literal["silu", "gelu", "gelu_tanh", "relu"] = "silu"
    norm_bias: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    embedding_scale: float = 1.0
    query_scale: float = 1.0
    """On top of the usual division by the root of `head_dim`."""
    logit_scale: float = 1.0
    logit_cap: float | None = None
    overflows_float16: bool = False
    experts: Experts | None = None
    fp8: Fp8 | None = None

    @property
    def num_layers(self) -> int:
        return len(self.windows)


class TransformersSpec(Struct, frozen=True, tag=True):
    """A model that only transformers can run, if anything can."""

    folder: str
    reason: str
    checkpoint_dtype: str
