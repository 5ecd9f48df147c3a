"""A job to practise on: rank 1 waits for a batch that never comes, and the others wait for rank 1.

stallwatch watch -- torchrun --nproc-per-node 3 examples/hang.py
"""

import queue

import torch
import torch.distributed as dist


def next_batch(step: int) -> torch.Tensor:
    if dist.get_rank() == 1 and step == 3:
        queue.Queue().get()
    return torch.ones(8)


dist.init_process_group("gloo")
for step in range(10):
    dist.all_reduce(next_batch(step))
