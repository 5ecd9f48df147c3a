"""The ceilings of the machine in use. Run as a script, so that the driver never holds the device."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path


@dataclass(frozen=True)
class Hardware:
    name: str
    bytes_per_s: float
    flops: float

    def __str__(self) -> str:
        return f"{self.name}: {self.bytes_per_s / 1e9:,.1f} GB/s, {self.flops / 1e9:,.0f} GFLOP/s"

    def ceiling(self, config: dict, clients: int, prompt_len: int, output_len: int) -> tuple:
        """Tokens a second, overall and while decoding, for a Llama with 16-bit weights and KV cache.

        A prefill is bound by arithmetic. A decode step reads or multiplies the weights, whichever takes longer, and
        reads the KV cache.
        """
        hidden, layers = config["hidden_size"], config["num_hidden_layers"]
        kv_width = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
        in_layers = layers * hidden * (2 * hidden + 2 * kv_width + 3 * config["intermediate_size"])
        weights = in_layers + hidden * config["vocab_size"]
        attention = layers * hidden * prompt_len  # two products, each with half of the prompt on average
        prefill_s = clients * prompt_len * 2 * (in_layers + attention) / self.flops
        cache_bytes = clients * (prompt_len + output_len / 2) * layers * 2 * kv_width * 2
        step_s = (
            max(2 * weights / self.bytes_per_s, clients * 2 * weights / self.flops) + cache_bytes / self.bytes_per_s
        )
        return clients * output_len / (prefill_s + (output_len - 1) * step_s), clients / step_s


def run_script(name: str, *arguments: object):
    command = [sys.executable, Path(__file__).with_name(name), *arguments]
    return json.loads(subprocess.check_output(list(map(str, command))).splitlines()[-1])


def measure_hardware(device: str, is_toy: bool = False) -> Hardware:
    return Hardware(**run_script("hardware.py", device, *["toy"] * is_toy))


def _measure(device: str, is_toy: bool) -> Hardware:
    import torch

    on_gpu = device == "cuda"

    def best_s(work: Callable[[], object], repeats: int) -> float:
        times = []
        for _ in range(6):
            began = time.perf_counter()
            for _ in range(repeats):
                work()
            if on_gpu:
                torch.cuda.synchronize()
            times.append((time.perf_counter() - began) / repeats)
        return min(times)

    dtype, size, repeats = (torch.float16, 8192, 100) if on_gpu else (torch.float32, 1536, 2)
    size, num_values = (32, 1 << 10) if is_toy else (size, 1 << 30 if on_gpu else 1 << 28)
    data = torch.ones(num_values, device=device)
    a, b = torch.randn(2, size, size, dtype=dtype, device=device)
    flops = 2 * size**3 / best_s(lambda: a @ b.T, repeats)
    bytes_per_s = data.nbytes / best_s(data.sum, repeats)
    if not on_gpu:  # the best of torch's libraries and our kernel
        from stallwatch.engine.kernels.cpu.linear import PackedLinear

        packed = torch.ops.quantized.linear_prepack_fp16(b, None)
        ours, large = (PackedLinear(each, None, torch.bfloat16, True) for each in (b, data.view(-1, 1024)))
        products = lambda: torch.ops.quantized.linear_dynamic_fp16(a, packed), lambda: ours(a)
        flops = max(flops, *(2 * size**3 / best_s(product, repeats) for product in products))
        bytes_per_s = max(bytes_per_s, 2 * len(data) / best_s(lambda: large(data[None, :1024]), repeats))
    name = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU threads"
    return Hardware(f"{name}, torch {torch.__version__}", bytes_per_s, flops)


if __name__ == "__main__":
    json.dump(asdict(_measure(sys.argv[1], "toy" in sys.argv[2:])), sys.stdout)
