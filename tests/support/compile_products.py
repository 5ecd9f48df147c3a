"""Launches the kernels of `triton_products.py` at the shapes of real models, for `compile_kernels.py` to compile."""

from collections import namedtuple

import torch

from stallwatch.engine.kernels.fp8 import FP8
from stallwatch.engine.kernels.products import SigmoidGate
from stallwatch.engine.kernels.triton_products import TritonProducts, _multiply, _Stack

Shape = namedtuple("Shape", "kind experts per_token rows columns")
PRODUCTS = {
    "llama-8b-awq": Shape("awq", 1, 1, 4096, 14336),
    "qwen3-30b": Shape("plain", 128, 8, 1536, 2048),
    "qwen3-30b-fp8": Shape("fp8", 128, 8, 2048, 768),
    "qwen3-next-gptq": Shape("gptq", 512, 10, 1024, 2048),
    "gpt-oss-20b": Shape("mxfp4", 32, 4, 5760, 2880),
}


def empty_stack(shape, dtype):
    """Nothing runs, so one matrix's memory stands for all."""
    kind, experts, _, rows, _ = shape

    def empty(dtype):
        return torch.empty(1, 16, dtype=dtype).expand(experts, -1)

    if kind == "plain":
        return _Stack(empty(dtype), rows)
    if kind == "fp8":
        return _Stack(empty(FP8), rows, empty(torch.float32))
    scales, group_size = (empty(torch.uint8), 32) if kind == "mxfp4" else (empty(torch.float16), 128)
    return _Stack(empty(torch.int32), rows, scales, empty(torch.uint8) if kind == "awq" else None, None, group_size)


def launch_every_product(shape, dtype):
    products, stack = TritonProducts(), empty_stack(shape, dtype)
    biases = torch.empty(shape.experts, shape.rows, dtype=dtype) if shape.kind == "mxfp4" else None
    for tokens in (1, 16, 19, 2048, 2051):
        x, scores = (torch.empty(tokens, width, dtype=dtype) for width in (shape.columns, shape.experts))
        routing = products.route(scores, shape.per_token, True, None) if shape.experts > 1 else None
        product = _multiply(stack, biases, x, routing)
        if shape.kind == "mxfp4":
            products.sigmoid_gate(SigmoidGate(1.702, limit=7, offset=1), product)
        if shape.kind == "fp8":
            products.quantise_to_fp8(torch.empty(tokens, 2 * 28672, dtype=dtype), gates=True)  # Llama-70B's
