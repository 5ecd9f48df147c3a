"""A vLLM worker, for `--worker-cls`, that hangs on rank 1 in the function that HANG_IN names, once HANG_IF exists."""

import os
import pkgutil
import time
from pathlib import Path

from vllm.v1.worker.cpu_worker import CPUWorker


def hang() -> None:
    with Path(os.environ["STRUCK"]).open("a") as struck:
        struck.write(f"{time.monotonic()}\n")
    time.sleep(100_000)


class Worker(CPUWorker):
    def __init__(self, *args, **kwargs) -> None:
        super().__init__(*args, **kwargs)
        if self.parallel_config.data_parallel_index * self.parallel_config.world_size + self.rank != 1:
            return
        if not os.environ["HANG_IN"]:
            hang()
        path, _, name = os.environ["HANG_IN"].rpartition(".")
        owner = pkgutil.resolve_name(path)
        function = getattr(owner, name)

        def faulty(*args, **kwargs):
            if Path(os.environ["HANG_IF"]).exists():
                hang()
            return function(*args, **kwargs)

        setattr(owner, name, faulty)
