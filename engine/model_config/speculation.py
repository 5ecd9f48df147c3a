"""Where drafts come from, and the shape of a checkpoint's layer for multi-token prediction (MTP)."""

from __future__ import annotations

from msgspec import Struct
from msgspec.structs import replace

from stallwatch.engine.config import EngineConfig
from stallwatch.engine.model_config.spec import ModelSpec


class DraftModel(Struct, frozen=True):
    """A small model that drafts, or the served model's own MTP layer."""

    spec: ModelSpec
    config: EngineConfig
    """As if it were served by itself, on one rank."""
    folder: str


class Speculation(Struct, frozen=True):
    """The defaults are those of a server without `--speculative-config`."""

    max_draft_len: int = 31
    min_match_len: int = 1
    draft_model: DraftModel | None = None
    """Without one, drafts come from the prompt."""


def mtp_spec(spec: ModelSpec) -> ModelSpec:
    """Qwen3.5's and Qwen3-Next's: one layer of full attention, which shares the model's embedding and LM head."""
    names = replace(spec.names, layer="mtp.layers.{}", final_norm="mtp.norm", unused=r".*")
    experts = spec.experts and replace(spec.experts, layers=(0,))
    return replace(spec, mixers=(spec.attentions[0],), names=names, experts=experts, vision=None, is_mtp_layer=True)
