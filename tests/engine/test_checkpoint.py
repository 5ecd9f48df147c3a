import pytest
import torch
from safetensors.torch import load_file, save_file

from stallwatch.engine.errors import SetupError
from stallwatch.engine.loading.checkpoint import locate_tensors, read_json
from stallwatch.engine.model_config.parsing import parse_spec
from support.models import altered_copy

NORM = "model.norm.weight"


def rewrite_bytes(change):
    return lambda path: path.write_bytes(change(path.read_bytes()))


def rewrite_tensors(**changes):
    def rewrite(path):
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()} | changes
        save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path)

    return rewrite


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (rewrite_bytes(lambda content: content[:-1]), "model.safetensors is truncated.*download it again"),
        (rewrite_bytes(lambda content: content[:50]), "truncated: 50 bytes"),
        (rewrite_bytes(lambda content: b""), "truncated: 0 bytes"),
        (rewrite_bytes(lambda content: content + b"x"), "longer than its header"),
        (rewrite_bytes(lambda content: b"<html>403 Forbidden</html>"), "not a safetensors file"),
        (rewrite_bytes(lambda content: content[:8] + b"[" + content[9:]), "not a safetensors file"),
        (lambda path: path.rename(path.with_name("pytorch_model.bin")), "no .safetensors.*--load-format dummy"),
        (rewrite_tensors(**{NORM: None}), f"lack 1 tensors, such as {NORM}"),
        (rewrite_tensors(**{NORM: torch.ones(5)}), r"shape \[5\].*implies \[48\]"),
        (rewrite_tensors(**{NORM: torch.ones(48, dtype=torch.int8)}), "quantised"),
        (rewrite_tensors(extra=torch.ones(1)), "holds extra"),
    ],
)
def test_damaged_weights_are_named_with_a_remedy(tiny_model, tmp_path, damage, message):
    folder = altered_copy(tiny_model, tmp_path / "model")
    damage(folder / "model.safetensors")
    with pytest.raises(SetupError, match=message):
        locate_tensors(folder, parse_spec(read_json(folder / "config.json")))


@pytest.mark.parametrize(("content", "message"), [("{", "not valid JSON"), ("[]", "no JSON object")])
def test_a_damaged_config_is_named(tmp_path, content, message):
    (tmp_path / "config.json").write_text(content)
    with pytest.raises(SetupError, match=f"config.json .*{message}"):
        read_json(tmp_path / "config.json")


def test_a_tied_models_stored_head_must_be_a_copy_of_its_embedding(tiny_model, tmp_path):
    folder = altered_copy(tiny_model, tmp_path / "model", tie_word_embeddings=True)
    spec, path = parse_spec(read_json(folder / "config.json")), folder / "model.safetensors"
    with pytest.raises(SetupError, match=r"holds another, lm_head.weight.*--hf-overrides"):
        locate_tensors(folder, spec)
    rewrite_tensors(**{"lm_head.weight": load_file(path)["model.embed_tokens.weight"].clone()})(path)
    assert "lm_head.weight" not in locate_tensors(folder, spec)
