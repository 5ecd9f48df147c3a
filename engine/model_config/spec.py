"""A model's shape and parts, in terms that every family shares. The defaults are Llama's."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct, field

from stallwatch.engine.model_config.quantization import Quantization

_MULTIMODAL_PREFIXES = {"language_model.": "", "model.language_model.": "model.", "model.text_model.": "model."}
OF_THE_VISION_TOWER = (
    r"(model\.)?(visual|vision_(tower|model|embedder)|embed_vision|multi_modal_projector|connector|image_newline)\b.*"
)
UNUSED = rf".*rotary_emb\.inv_freq|(model\.)?(audio_tower|embed_audio)\b.*|{OF_THE_VISION_TOWER}"
"""A pattern for tensors that checkpoints hold and the decoder doesn't need, such as the towers of a multimodal one."""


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
    mscale: float | None = None
    mscale_all_dim: float | None = None
    partial_rotary_factor: float = 1.0
    short_factor: tuple[float, ...] = ()
    long_factor: tuple[float, ...] = ()
    llama_4_scaling_beta: float | None = None
    """Queries grow with the logarithm of how many original contexts precede them."""

    def rotary_dim(self, head_dim: int) -> int:
        """How many of a head's first values turn. The proportional kind pairs them all, and stops the slow pairs."""
        return head_dim if self.rope_type == "proportional" else int(head_dim * self.partial_rotary_factor)


class AttentionSpec(Struct, frozen=True, tag=True):
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: Rope | None
    window: int | None = None
    """How many tokens it looks at, or None for all."""
    query_scale: float = 1.0
    """On top of the usual division by the root of `head_dim`."""
    values_from_keys: bool = False
    """One matrix makes both."""
    kv_source: int | None = None
    """An earlier layer, whose keys and values it reads for lack of its own."""


class DeltaNetSpec(Struct, frozen=True, tag=True):
    """A gated delta net: linear attention, with a state of fixed size for each request."""

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    interleaved: bool = False
    """The checkpoint stacks the input matrices, one key head after another."""


MixerSpec = AttentionSpec | DeltaNetSpec
"""The part of a layer that mixes tokens."""


class MlpNames(Struct, frozen=True):
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    """The gate first, if there is one."""
    down: str = "mlp.down_proj"
    stacked: bool = False
    """The one matrix in `up` holds the gate's rows, and then the others."""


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
    prefixes: dict[str, str] = field(default_factory=_MULTIMODAL_PREFIXES.copy)
    """Other beginnings that checkpoints give these names, and what each stands for."""
    unused: str = UNUSED


class StackedExperts(Struct, frozen=True):
    """The tensors that hold all experts of a layer, in the checkpoints that don't keep each by itself."""

    up: str = "mlp.experts.gate_up_proj"
    down: str = "mlp.experts.down_proj"
    interleaved: bool = False
    """The gate has every other row, rather than the first half."""


class SharedExpert(Struct, frozen=True):
    """Every token goes through it. Its share is the sigmoid of the token's product with `gate`."""

    intermediate_size: int
    names: MlpNames = MlpNames(
        ("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"), "mlp.shared_expert.down_proj"
    )
    gate: str = "mlp.shared_expert_gate"


class Experts(Struct, frozen=True):
    count: int
    per_token: int
    intermediate_size: int
    renormalises: bool
    layers: tuple[int, ...]
    router: str
    names: MlpNames
    """With `{}` for the expert's number."""
    stacked: StackedExperts = StackedExperts()
    shared: SharedExpert | None = None
    router_bias: bool = False
    scales: str | None = None
    """The whole name of a tensor with a factor for each expert's share."""
    swiglu: tuple[float, float] | None = None
    """The slope and the limit of gpt-oss's clamped activation, in place of the model's."""
    beside_mlp: bool = False
    """These layers have a dense MLP too."""


class EncoderSpec(Struct, frozen=True):
    """Each token sees its whole sequence. The norms follow their sums, and `final_norm` follows the embeddings."""

    first_position: int
    num_segments: int


class PoolerSpec(Struct, frozen=True):
    """How a model that doesn't generate makes one vector of a prompt."""

    method: Literal["cls", "mean", "max", "last"]
    width: int
    """Of an embedding."""
    labels: tuple[str, ...]
    """A classifier's. Without any, the model embeds."""
    activation: Literal["none", "normalise", "sigmoid", "softmax"]
    activates: bool
    """Unless the request says otherwise."""
    has_segments: bool
    """It tells the two texts of a pair apart. A token then travels as its id plus its segment times `vocab_size`."""
    usual_len: int | None
    """The length that it was trained for, which is the limit without --max-model-len."""
    prefix: str
    """Goes before each text."""
    lowercases: bool
    is_causal: bool = False
    """Our decoder runs it, so its prompts can be chunked."""
    classifier: tuple[str, ...] = ()
    """The checkpoint's names for the layers that follow the pooling."""

    @property
    def reuses_prefixes(self) -> bool:
        return self.is_causal and self.method == "last"


class VisionSpec(Struct, frozen=True):
    """How the decoder treats an image's tokens. The tower that makes their embeddings is transformers'."""

    folder: str
    rope_axes: tuple[int, ...] = ()
    """Under M-RoPE, whether each pair of a head turns by time (0), row (1) or column (2)."""
    two_way_layers: Literal["none", "with_window", "all"] = "none"
    """Where an image's tokens also attend to its later ones."""
    stand_in_token_id: int = 0
    """Whose per-layer embeddings an image's tokens get."""


class ModelSpec(Struct, frozen=True, tag=True):
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    mixers: tuple[MixerSpec, ...]
    """One for each layer."""
    max_len: int
    norm_eps: float
    tied_embeddings: bool
    checkpoint_dtype: str
    names: Names = Names()
    may_lack_head: bool = False
    """If the checkpoint has none, the embedding is read in its place."""
    rotates_neighbours: bool = False
    """Otherwise a value pairs with the one half a head away."""
    norm: Literal["rms", "rms_plus_one", "layer"] = "rms"
    qk_norm: Literal["none", "shared", "per_head"] = "none"
    normalises_values: bool = False
    attention_gate: bool = False
    """Each query head is followed by as many rows, whose sigmoid multiplies what it attends to."""
    attention_sinks: bool = False
    """Each head has a learned logit that joins its softmax, and has no value."""
    activation: Literal["silu", "gelu", "gelu_tanh", "relu"] = "silu"
    norm_bias: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    embedding_scale: float = 1.0
    per_layer_input_size: int = 0
    """The width of a further embedding that each layer has of a token."""
    scales_layers: bool = False
    """A learned number multiplies each layer's output."""
    double_wide_layers: tuple[int, ...] = ()
    """Their MLP has twice `intermediate_size`."""
    logit_scale: float = 1.0
    logit_cap: float | None = None
    overflows_float16: bool = False
    may_have_mtp_layer: bool = False
    is_mtp_layer: bool = False
    experts: Experts | None = None
    quantization: Quantization | None = None
    encoder: EncoderSpec | None = None
    pooler: PoolerSpec | None = None
    vision: VisionSpec | None = None
    """None if no images are served."""

    @property
    def num_layers(self) -> int:
        return len(self.mixers)

    @property
    def attentions(self) -> list[AttentionSpec]:
        return [mixer for mixer in self.mixers if isinstance(mixer, AttentionSpec)]

    @property
    def rope_switch_len(self) -> int | None:
        """LongRoPE turns all tokens of a longer sequence differently, so what was cached of it is void."""
        ropes = (each.rope for each in self.attentions if each.rope and each.rope.rope_type == "longrope")
        return next((rope.original_max_position_embeddings for rope in ropes), None)


class TransformersSpec(Struct, frozen=True, tag=True):
    """A model that only transformers can run, if anything can."""

    folder: str
    reason: str
    checkpoint_dtype: str
    pooler: PoolerSpec | None = None
