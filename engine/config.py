"""The options of one engine, spelt as vLLM spells them. Standard library only."""

from __future__ import annotations

from dataclasses import dataclass

from stallwatch.engine.errors import SetupError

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
    "device": ("auto", "cpu", "cuda"),
    "load_format": ("auto", "safetensors", "dummy"),
    "start_method": ("spawn", "fork", "forkserver"),
}
_COUNTS = (
    "tensor_parallel_size",
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "kv_cache_memory_bytes",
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

    def __post_init__(self) -> None:
        for name, allowed in CHOICES.items():
            if getattr(self, name) not in allowed:
                self._refuse(name, f"one of {', '.join(allowed)}")
        for name in _COUNTS:
            if getattr(self, name) is not None and getattr(self, name) < 1:
                self._refuse(name, "1 or more")
        if not 0 < self.gpu_memory_utilization <= 1:
            self._refuse("gpu_memory_utilization", "a share above 0 and up to 1, such as 0.9")

    @property
    def needs_weights(self) -> bool:
        return self.load_format != "dummy"

    def _refuse(self, name: str, wanted: str) -> None:
        raise SetupError(f"--{name.replace('_', '-')} is {getattr(self, name)!r}. Use {wanted}.")


@dataclass(frozen=True)
class ServerConfig:
    engine: EngineConfig
    served_model_names: tuple[str, ...] = ()
