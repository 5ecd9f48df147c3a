"""What the record of collectives costs a step, on two real ranks. Run it under the watchdog:

    stallwatch watch -- torchrun --master-addr 127.0.0.1 --nproc-per-node 2 benchmarks/record_cost.py gloo
    stallwatch watch -- python benchmarks/record_cost.py vllm [HUB_ID]

Steps differ by more than 1% among themselves, so the cost is timed where it arises: in the hook on vLLM's all-reduce,
and in the thread that saves, which holds the GIL. With `gloo`, TORCH_FR_BUFFER_SIZE=0 shows a step without Flight
Recorder. The machine must be quiet, or a longer step makes the shares look smaller.
"""

import os
import sys
import time
from pathlib import Path

import psutil

DURATION_S = 30


class Meter:
    """Runs in a rank. vLLM mixes it into its workers."""

    def start_metering(self) -> None:
        self.noting_s, self.num_notes, self.saved_s = 0.0, 0, _saving_s()

    def meter_all_reduce(self) -> None:
        """Time each call from outside the hook until it reaches the communicator."""
        from vllm.distributed import get_tp_group

        group = get_tp_group()
        hooked, communicate = group._all_reduce_out_place, group.device_communicator.all_reduce

        def enter(tensor: object) -> object:
            self.entered_at = time.perf_counter()
            return hooked(tensor)

        def arrive(tensor: object) -> object:
            self.noting_s += time.perf_counter() - self.entered_at
            self.num_notes += 1
            return communicate(tensor)

        group._all_reduce_out_place, group.device_communicator.all_reduce = enter, arrive

    def metered(self) -> tuple[int, float, float]:
        return self.num_notes, self.noting_s, _saving_s() - self.saved_s


def _saving_s() -> float:
    threads = (Path(f"/proc/self/task/{thread.id}") for thread in psutil.Process().threads())
    ours = (thread for thread in threads if (thread / "comm").read_text().startswith("stallwatch"))
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in ours) / 1e9


def show(num_steps: int, elapsed_s: float, num_notes: int, noting_s: float, saving_s: float) -> None:
    print(
        f"A step takes {1e3 * elapsed_s / num_steps:.1f} ms. Noting {num_notes / num_steps:.0f} calls takes "
        f"{noting_s / elapsed_s:.2%} of it, and stallwatch's threads {saving_s / elapsed_s:.2%}."
    )


def on_gloo() -> None:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    meter, elapsed, num_steps = Meter(), torch.zeros(1), 0
    meter.start_metering()
    began = time.monotonic()
    while elapsed < DURATION_S:
        for _ in range(100):
            elapsed.fill_(time.monotonic() - began)
            dist.all_reduce(elapsed, dist.ReduceOp.MAX)
        num_steps += 1
    if dist.get_rank() == 0:
        show(num_steps, float(elapsed), *meter.metered())
    dist.destroy_process_group()


def on_vllm(model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct") -> None:
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # or the first step compiles the sampler
    os.environ["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"  # or each rank needs a NUMA node of its own
    from vllm import LLM, SamplingParams

    # Eager mode is the costly one. In any other, a step is one call or none.
    options = {"enforce_eager": True, "max_model_len": 512, "tensor_parallel_size": 2}
    if "135M" in model:  # its 9 heads won't halve
        options["hf_overrides"] = {"num_attention_heads": 18, "num_key_value_heads": 6, "head_dim": 32}
    llm = LLM(model, worker_extension_cls="record_cost.Meter", **options)
    sampling = SamplingParams(max_tokens=50, ignore_eos=True)
    llm.generate("Hello", sampling)
    llm.collective_rpc("start_metering")
    llm.collective_rpc("meter_all_reduce")
    began, num_steps = time.monotonic(), 0
    while time.monotonic() - began < DURATION_S:
        llm.generate("Hello", sampling, use_tqdm=False)
        num_steps += sampling.max_tokens
    show(num_steps, time.monotonic() - began, *llm.collective_rpc("metered")[0])


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    {"gloo": on_gloo, "vllm": on_vllm}[sys.argv[1]](*sys.argv[2:])
