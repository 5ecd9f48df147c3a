"""Rank 0 runs a long silent evaluation while rank 1 rightly waits at a barrier."""

import time

import torch
import torch.distributed as dist

torch.set_num_threads(1)
dist.init_process_group("gloo")
model = torch.nn.Sequential(torch.nn.Linear(128, 128), torch.nn.ReLU(), torch.nn.Linear(128, 1))
dist.barrier()
if dist.get_rank() == 0:
    print("evaluating", flush=True)
    total, end = 0.0, time.monotonic() + 150
    with torch.no_grad():
        while time.monotonic() < end:
            total += model(torch.randn(256, 128)).mean().item()
dist.barrier()
dist.destroy_process_group()
