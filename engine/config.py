"""The options of one engine, under vLLM's names. Standard library only."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NoReturn

from stallwatch.engine.errors import SetupError

AUTO_MAX_LEN = -1
"""As `max_model_len`: the model's own limit, or less if the KV cache can't hold that."""
DTYPE_NAMES = {
    "auto": "auto",
    "bfloat16": "bfloat16",
    "float16": "float16",
    "half": "float16",
    "float32": "float32",
    "float": "float32",
}
CHOICES = {
    "dtype": tuple(DTYPE_NAMES),
    "kv_cache_dtype": ("auto", "fp8", "fp8_e4m3"),
    "device": ("auto", "cpu", "cuda"),
    "load_format": ("auto", "safetensors", "dummy"),
    "start_method": ("spawn", "fork", "forkserver"),
    "distributed_executor_backend": ("mp", "ray", "uni", "external_launcher"),
    "generation_config": ("auto", "vllm"),
    "model_impl": ("auto", "vllm", "transformers"),
    "attention_backend": ("auto", "TRITON_ATTN", "TORCH_SDPA"),
    "quantization": ("fp8", "int4", "compressed-tensors", "awq", "awq_marlin", "gptq", "gptq_marlin", "mxfp4"),
    "runner": ("auto", "generate", "pooling"),
    "convert": ("auto", "none", "embed", "classify"),
    "task": ("auto", "generate", "embed", "embedding", "classify", "score"),
    "tool_call_parser": (
        "gemma4",
        "glm45",
        "glm47",
        "hermes",
        "llama3_json",
        "mistral",
        "openai",
        "phi4_mini_json",
        "qwen3_coder",
        "qwen3_xml",
    ),
    "reasoning_parser": ("deepseek_r1", "gemma4", "glm45", "mistral", "openai_gptoss", "qwen3"),
}
# A command line is for all to see. The watchdog redacts the value of any variable that ends like this.
_KEY_VARIABLE = "STALLWATCH_FRONT_{}_API_KEY"
_SHORTEST_REDACTABLE_KEY = 8  # unless it directly follows the flag
_MAX_IMAGES = 32
_COUNTS = (
    "tensor_parallel_size",
    "max_num_seqs",
    "max_num_batched_tokens",
    "kv_cache_memory_bytes",
    "max_logprobs",
    "max_loras",
    "max_lora_rank",
)


@dataclass(frozen=True)
class EngineConfig:
    """None means: choose what suits the model and the device."""

    model: str
    revision: str | None = None
    download_dir: str | None = None
    load_format: str = "auto"
    tensor_parallel_size: int = 1
    device: str = "auto"
    share_gpus: bool = False
    start_method: str = "spawn"
    dtype: str = "auto"
    max_model_len: int | None = None
    gpu_memory_utilization: float = 0.9
    kv_cache_memory_bytes: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    enable_prefix_caching: bool = True
    async_scheduling: bool | None = None
    enforce_eager: bool = False
    disable_custom_all_reduce: bool = False
    chat_template: str | None = None
    generation_config: str = "auto"
    override_generation_config: dict[str, Any] | None = None
    max_logprobs: int = 20
    seed: int | None = None
    quantization: str | None = None
    model_impl: str = "auto"
    attention_backend: str = "auto"
    hf_overrides: dict[str, Any] | None = None
    distributed_executor_backend: str = "mp"
    """vLLM's `uni` and `external_launcher` mean `mp` here."""
    kv_cache_dtype: str = "auto"
    enable_lora: bool = False
    max_loras: int = 4
    max_lora_rank: int = 16
    runner: str = "auto"
    convert: str = "auto"
    task: str = "auto"
    """vLLM's older name for `runner` and `convert` together."""
    pooler_config: dict[str, Any] | None = None
    language_model_only: bool = False
    limit_mm_per_prompt: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    enable_speculative_decoding: bool = True
    speculative_config: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.quantization not in (None, *CHOICES["quantization"]):
            _refuse(self, "quantization", "fp8 or int4 to round the weights, or leave it out")
        _check_choices(self)
        for name in _COUNTS:
            if getattr(self, name) is not None and getattr(self, name) < 1:
                _refuse(self, name, "1 or more")
        if self.max_model_len is not None and self.max_model_len < 1 and self.max_model_len != AUTO_MAX_LEN:
            _refuse(self, "max_model_len", "1 or more, or auto")
        if not 0 < self.gpu_memory_utilization <= 1:
            _refuse(self, "gpu_memory_utilization", "a share above 0 and up to 1, such as 0.9")
        if type(self.max_images) is not int or self.max_images < 0:
            _refuse(self, "limit_mm_per_prompt", 'a count, as in {"image": 4}')
        if self.uses_ray and self.share_gpus:
            raise SetupError("Ray gives each rank a GPU of its own. Leave out --share-gpus, or use the mp backend.")
        if self.uses_ray and self.start_method != "spawn":
            _refuse(self, "start_method", "spawn, the only way in which ranks start on Ray")

    @property
    def uses_ray(self) -> bool:
        return self.distributed_executor_backend == "ray"

    @property
    def needs_weights(self) -> bool:
        return self.load_format != "dummy"

    @property
    def max_images(self) -> int:
        """In one prompt."""
        limit: Any = 0 if self.language_model_only else (self.limit_mm_per_prompt or {}).get("image", _MAX_IMAGES)
        return limit.get("count", _MAX_IMAGES) if isinstance(limit, dict) else limit  # type: ignore[no-any-return]

    @property
    def has_fp8_cache(self) -> bool:
        return self.kv_cache_dtype != "auto"

    def with_hf_overrides(self, raw: dict[str, Any]) -> dict[str, Any]:
        """Of config.json. As in vLLM, a `text_config` is merged, and any other value replaced."""
        overridden = raw | (self.hf_overrides or {})
        if isinstance(raw.get("text_config"), dict) and isinstance(overridden["text_config"], dict):
            overridden["text_config"] = raw["text_config"] | overridden["text_config"]
        return overridden

    def read_chat_template(self) -> str | None:
        """`chat_template` is a file's name, or the template itself."""
        if self.chat_template is None or "{{" in self.chat_template or "{%" in self.chat_template:
            return self.chat_template
        try:
            return Path(self.chat_template).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise SetupError(f"--chat-template can't be read ({error}). Name a Jinja file in UTF-8.") from None


@dataclass(frozen=True)
class ServerConfig:
    """It goes on the API server's command line, so it holds no secret."""

    engine: EngineConfig
    served_model_names: Sequence[str] = ()
    enable_auto_tool_choice: bool = False
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    default_chat_template_kwargs: dict[str, Any] | None = None
    max_num_queued_reqs: int = 1024
    max_body_bytes: int = 8 << 20
    shutdown_timeout: float = 3
    max_pause: float = 300
    allowed_origins: Sequence[str] = ()
    allowed_methods: Sequence[str] = ("*",)
    allowed_headers: Sequence[str] = ("*",)
    allow_credentials: bool = False
    allowed_media_domains: Sequence[str] = ()
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    ssl_ca_certs: str | None = None
    ssl_cert_reqs: int = 0
    ssl_ciphers: str | None = None
    lora_modules: Sequence[str] = ()

    def __post_init__(self) -> None:
        _check_choices(self)
        if self.enable_auto_tool_choice and not self.tool_call_parser:
            parsers = ", ".join(CHOICES["tool_call_parser"])
            raise SetupError(f"--enable-auto-tool-choice needs --tool-call-parser: {parsers}.")
        for name in ("max_num_queued_reqs", "max_body_bytes"):
            if getattr(self, name) < 1:
                _refuse(self, name, "1 or more")
        for name in ("shutdown_timeout", "max_pause"):
            if not 0 <= getattr(self, name) < math.inf:
                _refuse(self, name, "0 or more seconds")
        if not all(re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\sA-Z]+", origin) for origin in self.allowed_origins):
            _refuse(self, "allowed_origins", "origins as a browser sends them, like https://app.example:3000, or *")
        hosts = self.allowed_media_domains
        if isinstance(hosts, str) or not all(re.fullmatch(r"[\w.-]+|[0-9a-f]*(:[0-9a-f]*){2,}", h) for h in hosts):
            _refuse(self, "allowed_media_domains", "a list of hosts, like images.example.com, without scheme or port")
        if self.named_adapters() and not self.engine.enable_lora:
            raise SetupError("--lora-modules needs --enable-lora. Add that.")

    def named_adapters(self) -> dict[str, str]:
        """Return the location of each of `lora_modules` by its name."""
        locations: dict[str, str] = {}
        for module in self.lora_modules:
            name, location = _name_and_location(module)
            if name in locations or name in self.model_names:
                raise SetupError(f"--lora-modules uses the name `{name}`, which is taken. Give each model its own.")
            locations[name] = location
        return locations

    @property
    def model_names(self) -> Sequence[str]:
        return self.served_model_names or (self.engine.model,)


def export_api_keys(keys: Sequence[str]) -> None:
    """For the API server, which is this process or a child."""
    if not all(key.strip() == key != "" for key in keys):
        raise SetupError("An --api-key is empty, or has space around it. Check the variable that it came from.")
    if any(len(key) < _SHORTEST_REDACTABLE_KEY for key in keys[1:]):
        raise SetupError(
            f"Give each further --api-key {_SHORTEST_REDACTABLE_KEY} characters, or reports could show it."
        )
    for number in range(len(keys), len(exported_api_keys())):
        del os.environ[_KEY_VARIABLE.format(number)]
    os.environ.update({_KEY_VARIABLE.format(number): key for number, key in enumerate(keys)})


def exported_api_keys() -> list[str]:
    keys: list[str] = []
    while key := os.environ.get(_KEY_VARIABLE.format(len(keys))):
        keys.append(key)
    return keys


def _name_and_location(module: str) -> tuple[str, str]:
    name, _, location = module.partition("=")
    try:
        if module.lstrip().startswith("{"):
            name, location = (json.loads(module).get(key) for key in ("name", "path"))
    except ValueError:
        name = ""
    if not all(part and isinstance(part, str) for part in (name, location)):
        raise SetupError(f'--lora-modules has {module!r}. Use NAME=FOLDER, or {{"name": ..., "path": ...}}.')
    return name, location


def _check_choices(config: EngineConfig | ServerConfig) -> None:
    for field in fields(config):
        if field.name in CHOICES and getattr(config, field.name) not in (field.default, *CHOICES[field.name]):
            _refuse(config, field.name, f"one of {', '.join(CHOICES[field.name])}")


def _refuse(config: object, name: str, wanted: str) -> NoReturn:
    raise SetupError(f"--{name.replace('_', '-')} is {getattr(config, name)!r}. Use {wanted}.")
