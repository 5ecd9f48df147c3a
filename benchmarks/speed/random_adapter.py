"""Writes a random LoRA adapter for all of a Llama's layers, as PEFT would save it."""

import json
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import save_file


def write_adapter(folder: Path, model: str, rank: int, seed: int, overrides: dict | None = None) -> Path:
    """`overrides` are the server's --hf-overrides."""
    source = model if Path(model).is_dir() else snapshot_download(model, allow_patterns=["config.json"])
    config = json.loads(Path(source, "config.json").read_text()) | (overrides or {})
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    head_dim = config.get("head_dim") or hidden // config["num_attention_heads"]
    queries, keys = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
    shapes = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    chance, tensors = np.random.default_rng(seed), {}
    for layer in range(config["num_hidden_layers"]):
        for name, (outputs, inputs) in shapes.items():
            for side, shape in {"A": (rank, inputs), "B": (outputs, rank)}.items():
                values = 0.02 * chance.standard_normal(shape, np.float32)
                tensors[f"base_model.model.model.layers.{layer}.{name}.lora_{side}.weight"] = values
    folder.mkdir(parents=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    options = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": "all-linear"}
    (folder / "adapter_config.json").write_text(json.dumps(options))
    return folder
