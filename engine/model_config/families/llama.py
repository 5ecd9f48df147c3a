"""Llama, and the many models that borrow its name, such as SmolLM."""

from stallwatch.engine.model_config.family import Family, Fields, RawConfig, llama_fields


def _describe(raw: RawConfig) -> Fields:
    return llama_fields({"max_position_embeddings": 2048} | raw)


FAMILY = Family({"llama": "LlamaForCausalLM"}, _describe)
