"""Facts about processes, stacks, GPUs, NCCL and the hub cache. Probes never judge."""
