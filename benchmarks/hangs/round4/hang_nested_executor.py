"""Shard tasks occupy every worker and wait for chunk tasks queued on the same executor."""

import time
from concurrent.futures import ThreadPoolExecutor

pool = ThreadPoolExecutor(3)


def load_shard(name):
    time.sleep(0.3)
    return sum(pool.map(len, [name + "a", name + "b"]))  # guilty


print(list(pool.map(load_shard, "abcdef")))
