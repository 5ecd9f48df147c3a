"""A tiny Llama that counts: after the token `7` comes `8`. It is written without torch.

Each step of the count is one unit of the MLP, and the ranks hold equal shares of those units and of the
vocabulary. So the whole count comes out right only if every rank's part arrives.
"""

from __future__ import annotations

import json
from array import array
from collections.abc import Callable
from pathlib import Path

NUM_TOKENS = 64
PROMPT = "0"
ANSWER = [str(number) for number in range(1, NUM_TOKENS)]
_HEAD_SIZE = 32


def write_counting_model(folder: Path, num_heads: int) -> None:
    folder.mkdir()
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        **dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size"), NUM_TOKENS),
        "num_hidden_layers": 1,
        "num_attention_heads": num_heads,
        "head_dim": _HEAD_SIZE,
        "max_position_embeddings": 2 * NUM_TOKENS,
    }
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": {str(n): n for n in range(NUM_TOKENS)}, "unk_token": PROMPT},
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "model.safetensors").write_bytes(_as_safetensors(_weights(num_heads * _HEAD_SIZE)))


_Tensor = tuple[list[int], list[float]]


def _weights(width: int) -> dict[str, _Tensor]:
    def matrix(rows: int, columns: int, value: Callable[[int, int], float]) -> _Tensor:
        return [rows, columns], [value(row, column) for row in range(rows) for column in range(columns)]

    size, layer = NUM_TOKENS, "model.layers.0"
    ones: _Tensor = [size], [1.0] * size
    identity = matrix(size, size, lambda row, column: row == column)
    into_heads = matrix(width, size, lambda row, column: 0.1 * (row % size == column))
    return {
        "model.embed_tokens.weight": identity,
        f"{layer}.input_layernorm.weight": ones,
        **{f"{layer}.self_attn.{name}_proj.weight": into_heads for name in "qkv"},
        # Attention is too faint to change the answer, unless its kernel gives garbage.
        f"{layer}.self_attn.o_proj.weight": matrix(size, width, lambda row, column: (column % size == row) / width),
        f"{layer}.post_attention_layernorm.weight": ones,
        f"{layer}.mlp.gate_proj.weight": identity,
        f"{layer}.mlp.up_proj.weight": identity,
        f"{layer}.mlp.down_proj.weight": matrix(size, size, lambda row, column: row == column + 1),
        "model.norm.weight": ones,
        "lm_head.weight": identity,
    }


def _as_safetensors(tensors: dict[str, _Tensor]) -> bytes:
    header, data = {}, b""
    for name, (shape, values) in tensors.items():
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [len(data), len(data) + 4 * len(values)]}
        data += array("f", values).tobytes()
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text + data
