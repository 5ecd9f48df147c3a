"""What a model's own files say about generating: where a reply ends, and how to sample unless told otherwise."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from stallwatch.engine.config import EngineConfig
from stallwatch.engine.errors import RequestError, SetupError
from stallwatch.engine.loading.checkpoint import CONFIG_FILE, read_json
from stallwatch.engine.sampling_params import SamplingParams

_GENERATION_FILE = "generation_config.json"
_PARAM_BY_KEY = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "max_new_tokens": "max_tokens",
}


def eos_token_ids(folder: Path, of_tokenizer: int | None) -> frozenset[int]:
    ends = [of_tokenizer]
    files = [read_json(path) for path in (folder / CONFIG_FILE, folder / _GENERATION_FILE) if path.exists()]
    for settings in (*files, *(each["text_config"] for each in files if each.get("text_config"))):
        listed = settings.get("eos_token_id")
        ends += listed if isinstance(listed, list) else [listed]
    return frozenset(token for token in ends if isinstance(token, int))


def sampling_defaults(folder: Path, config: EngineConfig) -> dict[str, Any]:
    """Arguments for `SamplingParams`."""
    path, overrides = folder / _GENERATION_FILE, config.override_generation_config or {}
    if unknown := overrides.keys() - _PARAM_BY_KEY:
        raise SetupError(f"--override-generation-config can't set {min(unknown)}. Use {', '.join(_PARAM_BY_KEY)}.")
    given = (read_json(path) if config.generation_config == "auto" and path.exists() else {}) | overrides
    defaults = {name: given[key] for key, name in _PARAM_BY_KEY.items() if given.get(key) is not None}
    try:
        SamplingParams(**defaults)
    except (RequestError, TypeError) as error:
        raise SetupError(
            f"The sampling defaults {defaults} can't be used ({error}). Correct {_GENERATION_FILE} or "
            "--override-generation-config, or use --generation-config vllm."
        ) from None
    return defaults
