"""Quantises a model with a format's own tool: `python benchmarks/quantised/make.py FORMAT FOLDER`.

Run it in an environment that has the tool: llmcompressor, gptqmodel, or autoawq with transformers 4.51. It writes
FOLDER/FORMAT, and FOLDER/FORMAT-dequantised, which has the tool's own reading of those weights in float32.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

GROUP_SIZE = 64  # SmolLM2-135M's width, 576, is no multiple of the usual 128
NUM_SAMPLES, SAMPLE_TOKENS = 4, 256  # far fewer than for a checkpoint that one would publish
Samples = list[list[int]]
Matrices = dict[str, torch.Tensor]


def with_llmcompressor(model: str, samples: Samples, target: Path) -> Matrices:
    from compressed_tensors.quantization import preset_name_to_scheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier
    from transformers import CompressedTensorsConfig

    scheme = preset_name_to_scheme("W4A16_ASYM", ["Linear"])
    scheme.weights.group_size = GROUP_SIZE
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    dataset = Dataset.from_dict({"input_ids": samples, "attention_mask": [[1] * SAMPLE_TOKENS] * len(samples)})
    recipe = GPTQModifier(config_groups={"group_0": scheme}, ignore=["lm_head"], dampening_frac=0.1)
    oneshot(model=loaded, dataset=dataset, recipe=recipe, num_calibration_samples=len(samples))
    loaded.bfloat16().save_pretrained(target, save_compressed=True)
    decompressing = CompressedTensorsConfig(run_compressed=False)
    wide = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32, quantization_config=decompressing)
    return {name: each.weight.data for name, each in wide.named_modules() if name.endswith("_proj")}


def with_autoawq(model: str, samples: Samples, target: Path) -> Matrices:
    from awq import AutoAWQForCausalLM
    from awq.utils.packing_utils import dequantize_gemm

    loaded = AutoAWQForCausalLM.from_pretrained(model, torch_dtype=torch.float32)
    # Its search backs weights up with `.cpu()`, which copies nothing on a CPU, and then changes them in place.
    for module in loaded.model.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module._register_state_dict_hook(_copy_weight)
    settings = {"w_bit": 4, "q_group_size": GROUP_SIZE, "zero_point": True, "version": "GEMM"}
    # Its search tries 20 scales on every sample, and clipping would take longer still.
    loaded.quantize(None, settings, calib_data=[samples[0][:64]], max_calib_seq_len=64, apply_clip=False)
    loaded.model.half()
    loaded.save_quantized(str(target))
    stored = load_file(target / "model.safetensors")
    names = [name.removesuffix(".qweight") for name in stored if name.endswith(".qweight")]
    return {
        n: dequantize_gemm(
            stored[f"{n}.qweight"], stored[f"{n}.qzeros"], stored[f"{n}.scales"].float(), 4, GROUP_SIZE
        ).T
        for n in names
    }


def _copy_weight(_module: torch.nn.Module, state: Matrices, prefix: str, _metadata: object) -> None:
    state[f"{prefix}weight"] = state[f"{prefix}weight"].clone()


def with_gptqmodel(model: str, samples: Samples, target: Path) -> Matrices:
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    settings = QuantizeConfig(
        bits=4,
        group_size=GROUP_SIZE,
        sym=False,
        desc_act=True,
        act_group_aware=False,
        damp_percent=0.1,
        device="cpu",
        pack_impl="original",
        offload_to_disk=False,
    )
    loaded = GPTQModel.load(model, settings, dtype=torch.float32)
    loaded.quantize([{"input_ids": each, "attention_mask": [1] * len(each)} for each in samples], backend=BACKEND.TORCH)
    loaded.save(str(target))
    matrices = {}
    for name, module in GPTQModel.load(
        str(target), backend=BACKEND.TORCH, device="cpu", dtype=torch.float16
    ).model.named_modules():
        if hasattr(module, "qweight"):
            module.scales = module.scales.float()
            matrices[name] = module.dequantize_weight().T
    return matrices


TOOLS: dict[str, Callable[[str, Samples, Path], Matrices]] = {
    "compressed-tensors": with_llmcompressor,
    "awq": with_autoawq,
    "gptq": with_gptqmodel,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("format", choices=TOOLS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id or a folder")
    options = parser.parse_args()
    model = (
        options.model
        if Path(options.model).is_dir()
        else snapshot_download(options.model, allow_patterns=["*.json", "*.safetensors"])
    )
    tokenizer: Any = AutoTokenizer.from_pretrained(model)
    token_ids = tokenizer(" ".join(topics["types"].split())).input_ids  # the comparison reads other topics
    samples = [token_ids[n * SAMPLE_TOKENS : (n + 1) * SAMPLE_TOKENS] for n in range(NUM_SAMPLES)]
    target = options.folder / options.format
    matrices = TOOLS[options.format](model, samples, target)
    tokenizer.save_pretrained(target)

    wide = AutoModelForCausalLM.from_pretrained(model).float()
    wide.load_state_dict(load_file(target / "model.safetensors"), strict=False)  # AWQ changes the norms too
    for name, matrix in matrices.items():
        wide.get_submodule(name).weight.data = matrix.float().contiguous()
    wide.save_pretrained(f"{target}-dequantised")


if __name__ == "__main__":
    main()
