"""Whether a model that our decoder can't run may go through transformers, as far as config.json and the flags tell."""

from __future__ import annotations

from stallwatch.engine.config import EngineConfig
from stallwatch.engine.errors import SetupError
from stallwatch.engine.model_config.families import FAMILIES
from stallwatch.engine.model_config.family import RawConfig
from stallwatch.engine.model_config.quantization import check_flag


def check_fallback(raw: RawConfig, config: EngineConfig, reason: str | None) -> None:
    """`reason` is why the model isn't native, if it isn't. One refusal names every obstacle."""
    stored = raw.get("quantization_config") or raw.get("compression_config")
    method = stored.get("quant_method", "unknown method") if isinstance(stored, dict) else stored
    checks = [
        (config.tensor_parallel_size > 1, "has only one rank", "--tensor-parallel-size 1"),
        (stored, f"takes no quantised checkpoint ({method})", "an unquantised checkpoint"),
        (config.model_impl == "vllm", "--model-impl vllm forbids", "--model-impl auto"),
    ]
    if not (found := [(obstacle, remedy) for applies, obstacle, remedy in checks if applies]):
        check_flag(config.quantization, None)
        return
    obstacles, remedies = (" and ".join(column) for column in zip(*found, strict=True))
    if reason is None:
        raise SetupError(f"The transformers back end {obstacles}. Leave out --model-impl transformers.")
    native = ", ".join(sorted(name.removesuffix("_text") for family in FAMILIES for name in family.architectures))
    raise SetupError(
        f"This model needs transformers ({reason}), which {obstacles}. "
        f"Use {remedies} if transformers knows the model, or a model of a native family: {native}."
    )
