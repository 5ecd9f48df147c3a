"""Every thread of a pool waits for a subtask queued on the same pool."""

import time
from concurrent.futures import ThreadPoolExecutor

pool = ThreadPoolExecutor(3)


def load_shard(name):
    time.sleep(0.2)
    return pool.submit(len, name).result()  # guilty


print("loading shards", flush=True)
print(list(pool.map(load_shard, ["a", "bb", "ccc", "dddd"])))
