"""Reads `--speculative-config`, which has vLLM's form, and finds the draft model's files.

Drafts change only speed. So what can't be done here gets a notice, and drafts then come from the prompt.
"""

from __future__ import annotations

import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import msgspec

from stallwatch.engine.config import EngineConfig
from stallwatch.engine.errors import SetupError
from stallwatch.engine.loading.checkpoint import CONFIG_FILE, TensorLocation, locate_tensors, read_headers, read_json
from stallwatch.engine.loading.source import find_source
from stallwatch.engine.model_config.family import NotNative
from stallwatch.engine.model_config.multimodal import language_model_of
from stallwatch.engine.model_config.parsing import parse_spec
from stallwatch.engine.model_config.quantization import check_flag
from stallwatch.engine.model_config.spec import ModelSpec, TransformersSpec
from stallwatch.engine.model_config.speculation import DraftModel, Speculation, mtp_spec

_Count = Annotated[int, msgspec.Meta(ge=1)]
_LOOKUP_METHODS = ("ngram", "[ngram]", "ngram_gpu")
_OTHER_METHODS = re.compile("eagle|medusa|dflash|dspark|speculator", re.IGNORECASE)
"""Without `method`, vLLM too goes by the model's name."""
_EXAMPLE = '{"method": "ngram", "num_speculative_tokens": 5}'
_NOTICE = "--speculative-config has no effect here: %s. Drafts come from the prompt."

logger = logging.getLogger(__name__)


class _Options(msgspec.Struct):
    method: str | None = None
    model: str | None = None
    num_speculative_tokens: _Count | None = None
    prompt_lookup_min: _Count | None = None
    revision: str | None = None
    quantization: str | None = None

    @property
    def inferred_method(self) -> str:
        if self.method or not self.model or self.model in _LOOKUP_METHODS:
            return self.method or "ngram"
        other = _OTHER_METHODS.search(Path(self.model).name)
        return other[0].lower() if other else "draft_model"


class _Unsupported(Exception):
    """Its message goes into the notice."""


def find_speculation(config: EngineConfig, spec: ModelSpec | TransformersSpec, folder: Path) -> Speculation:
    """`spec` and `folder` are the served model's."""
    given = config.speculative_config or {}
    try:
        options = msgspec.convert(given, _Options)
    except msgspec.ValidationError as error:
        raise SetupError(f"--speculative-config can't be used ({error}). Write it like '{_EXAMPLE}'.") from None
    if spec.pooler or not config.enable_speculative_decoding:
        return Speculation()
    try:
        draft_model = _find_draft_model(options, config, spec, folder)
    except _Unsupported as reason:
        logger.warning(_NOTICE, reason)
        return Speculation()
    if unused := sorted(given.keys() - _Options.__struct_fields__):
        logger.warning("In --speculative-config, these have no effect here: %s.", ", ".join(unused))
    max_draft_len = options.num_speculative_tokens or Speculation().max_draft_len
    return Speculation(max_draft_len, options.prompt_lookup_min or 1, draft_model)


def check_draft_weights(draft: DraftModel) -> None:
    """Call this once its files are there, so that a bad one is named before any rank reads it."""
    if lacks_weights(draft):
        logger.warning(_NOTICE, "the checkpoint has no MTP layer")
    else:
        locate_draft_weights(draft)


def lacks_weights(draft: DraftModel) -> bool:
    """transformers drops the MTP layer when it saves a model, so most fine-tunes have none."""
    if not (draft.spec.is_mtp_layer and draft.config.needs_weights):
        return False
    return not any(name.startswith("mtp.") for header in read_headers(Path(draft.folder)).values() for name in header)


def locate_draft_weights(draft: DraftModel) -> dict[str, TensorLocation] | None:
    return locate_tensors(Path(draft.folder), draft.spec) if draft.config.needs_weights else None


def on_this_host(draft: DraftModel) -> DraftModel:
    """Under Ray, rank 0 needn't share the API server's files."""
    if Path(draft.folder).exists():
        return draft
    source = find_source(replace(draft.config, revision=Path(draft.folder).name))
    folder = source.fetch_config()
    source.fetch_rest(folder)
    return msgspec.structs.replace(draft, folder=str(folder))


def _find_draft_model(
    options: _Options, config: EngineConfig, spec: ModelSpec | TransformersSpec, folder: Path
) -> DraftModel | None:
    method = options.inferred_method
    if method in _LOOKUP_METHODS:
        return None
    if method == "draft_model":
        return _separate_model(options, config, folder)
    if not method.endswith("mtp"):
        raise _Unsupported(f"the method `{method}` is not implemented")
    if not (isinstance(spec, ModelSpec) and spec.may_have_mtp_layer and spec.attentions):
        raise _Unsupported("only the MTP layers of Qwen3.5 and Qwen3-Next are implemented")
    return DraftModel(mtp_spec(spec), config, str(folder))


def _separate_model(options: _Options, config: EngineConfig, served_folder: Path) -> DraftModel:
    if not options.model:
        raise SetupError('--speculative-config names no draft model. Add "model", with a hub id or a folder.')
    own = replace(config, model=options.model, revision=options.revision, quantization=options.quantization)
    folder = find_source(own).fetch_config()
    try:
        spec = parse_spec(read_json(folder / CONFIG_FILE))
    except NotNative as reason:
        raise _Unsupported(f"in the draft model, {reason}") from None
    check_flag(own.quantization, spec.quantization)
    if len(spec.attentions) < spec.num_layers:
        raise _Unsupported("a draft model can't have recurrent layers")
    served = language_model_of(config.with_hf_overrides(read_json(served_folder / CONFIG_FILE)))
    if spec.vocab_size != served.get("vocab_size"):
        raise _Unsupported(f"the draft model has {spec.vocab_size} tokens, and the model {served.get('vocab_size')}")
    return DraftModel(spec, own, str(folder))
