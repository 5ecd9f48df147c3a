"""Loads a model through transformers, with no pickles, no code from a repository and no traffic."""

from __future__ import annotations

import inspect
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stallwatch.engine.config import AUTO_MAX_LEN, EngineConfig
from stallwatch.engine.errors import SetupError
from stallwatch.engine.loading.checkpoint import CONFIG_FILE, read_headers, read_json
from stallwatch.engine.model_config.parsing import choose_max_len
from stallwatch.engine.model_config.spec import TransformersSpec
from stallwatch.engine.models.transformers_longrope import rope_switch_len_of

_LEN_KEYS = ("max_position_embeddings", "max_seq_len", "seq_length", "context_length")
_LEN_IF_UNLIMITED = 8192
CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
PROBE_TOKEN_IDS = list(range(3, 11))


class TransformersModel:
    """Making one checks the config and reads no weights."""

    def __init__(self, spec: TransformersSpec, options: EngineConfig) -> None:
        transformers = import_offline()
        self._folder = spec.folder
        self._needs_weights = options.needs_weights
        raw = options.with_hf_overrides(read_json(Path(spec.folder) / CONFIG_FILE))
        self._auto = _auto_class_for(raw, transformers)
        self._config = config_of(raw, transformers)
        text = self._config.get_text_config()
        if raw.get("tie_word_embeddings"):  # a text half is built from its own config alone
            text.tie_word_embeddings = True
        limit = next((value for key in _LEN_KEYS if (value := getattr(text, key, None)) and value > 0), None)
        asked = None if options.max_model_len == AUTO_MAX_LEN else options.max_model_len
        self.max_len = choose_max_len(asked, limit or asked or _LEN_IF_UNLIMITED)
        # config.json could name kernels on the hub, so we always choose. Eager attention holds every score in memory,
        # but only it can cap them. Only eager experts take any size, on any device.
        attention = "eager" if getattr(text, "attn_logit_softcapping", None) else "sdpa"
        self._implementations = {"attn_implementation": attention, "experts_implementation": "eager"}
        with torch.device("meta"):
            try:
                skeleton = self._build(torch.float32)
            except ValueError:  # the model has no SDPA
                self._implementations["attn_implementation"] = "eager"
                skeleton = self._build(torch.float32)
        self.num_parameters = int(skeleton.num_parameters())
        self.rope_switch_len = rope_switch_len_of(getattr(text, "rope_parameters", None) or {}, skeleton)
        # An estimate, for the scheduler's accounting: the model keeps its cache in its own way.
        num_heads = getattr(text, "num_attention_heads", None)
        share_of_heads = (getattr(text, "num_key_value_heads", None) or num_heads) / num_heads if num_heads else 1
        self.cached_values_per_token = int(2 * text.num_hidden_layers * text.hidden_size * share_of_heads)

    def load(self, dtype: torch.dtype, device: torch.device, on_progress: Callable[[], None]) -> Any:
        model = self._read(dtype) if self._needs_weights else self._build(dtype)
        for module in reversed(list(model.modules())):  # leaves first, so that progress shows
            module.to(device)
            on_progress()
        return model.eval().requires_grad_(False)

    def _build(self, dtype: torch.dtype) -> Any:
        torch.manual_seed(0)
        return self._auto.from_config(self._config, dtype=dtype, trust_remote_code=False, **self._implementations)

    def _read(self, dtype: torch.dtype) -> Any:
        refuse_quantised(Path(self._folder))
        return read_model(self._auto, self._folder, self._config, dtype, self._implementations)


def cache_name_of(module: Any) -> str | None:
    """Return the name under which it takes its cache, if it takes one."""
    parameters = inspect.signature(module.forward).parameters
    return next((name for name in CACHE_NAMES if name in parameters), None)


def logits_agree(found: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Return whether each token's logits differ by no more than rounding in `dtype` explains."""
    tolerance = expected.float().std() * (1e-3 if dtype == torch.float32 else 0.1)
    return bool((found.float() - expected.float()).abs().mean(-1).max() <= tolerance)


def read_model(kind: Any, folder: str, config: Any, dtype: torch.dtype, implementations: dict[str, str]) -> Any:
    model, report = kind.from_pretrained(
        folder,
        config=config,
        dtype=dtype,
        trust_remote_code=False,
        use_safetensors=True,
        local_files_only=True,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        **implementations,
    )
    # transformers would go on with random values in their place.
    if bad := sorted(report["missing_keys"]) + sorted(name for name, *_ in report["mismatched_keys"]):
        raise SetupError(
            f"The weights in {folder} lack {len(bad)} tensors of the right shape, such as {bad[0]}. "
            "Download the whole model again, with its own config.json."
        )
    return model


def refuse_quantised(folder: Path, names: str = ".*") -> None:
    """Some checkpoints say so only in a file of their own, and transformers would read them without their scales."""
    for header in read_headers(folder).values():
        for name, entry in header.items():
            is_plain = entry.get("dtype") in ("BF16", "F16", "F32", "F64")
            if name.endswith(".weight") and not is_plain and re.fullmatch(names, name):
                raise SetupError(
                    f"{name} in {folder} is quantised ({entry.get('dtype')}), and transformers takes no quantisation "
                    "here. Use an unquantised checkpoint."
                )


def import_offline() -> Any:
    """Some models would fetch compiled kernels from the hub as they are imported."""
    os.environ |= {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}
    import huggingface_hub.constants
    import transformers

    huggingface_hub.constants.HF_HUB_OFFLINE = True  # a forked rank has read the variable already
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    return transformers


def _auto_class_for(raw: dict[str, Any], transformers: Any) -> Any:
    """A multimodal model that has no class for its text half is loaded whole, and given only text."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as MULTIMODAL

    model_type, named = str(raw.get("model_type")), raw.get("architectures") or []
    found = ", ".join(named) or model_type
    if model_type not in transformers.CONFIG_MAPPING:
        remedy = "Upgrade transformers, or use another model."
        if "auto_map" in raw:
            remedy = f"It comes with code of its own, which never runs, even with --trust-remote-code. {remedy}"
        raise SetupError(f"The architecture {found} is unknown to transformers {transformers.__version__}. {remedy}")
    generates = not named or any(n == CAUSAL.get(model_type) or n.endswith("ForConditionalGeneration") for n in named)
    if not (model_type in CAUSAL or model_type in MULTIMODAL) or not generates or raw.get("is_encoder_decoder"):
        raise SetupError(f"The architecture {found} ({model_type}) is not a causal language model. Use one that is.")
    return transformers.AutoModelForCausalLM if model_type in CAUSAL else transformers.AutoModelForImageTextToText


def config_of(raw: dict[str, Any], transformers: Any) -> Any:
    own = {key: value for key, value in raw.items() if key not in ("auto_map", "transformers_weights")}
    try:
        return transformers.CONFIG_MAPPING[raw["model_type"]].from_dict(
            json.loads(json.dumps(own), object_hook=_untagged)
        )
    except Exception as error:  # its validators raise what they like
        raise SetupError(f"config.json has a value that can't be used ({error}). Correct it.") from None


def _untagged(value: dict[str, Any]) -> Any:
    """JSON has no infinity, so transformers writes {"__float__": "Infinity"}."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value
