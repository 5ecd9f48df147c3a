"""A worker waits for the cache lock while its sibling steadily builds the cache."""

import multiprocessing
import os
import time

from filelock import FileLock


def ensure_cache():
    with FileLock("cache.lock"):
        if os.path.exists("cache.bin"):
            return
        with open("cache.bin", "wb", buffering=0) as cache:
            for _ in range(400):
                cache.write(os.urandom(8192))
                time.sleep(0.3)


if __name__ == "__main__":
    workers = [multiprocessing.Process(target=ensure_cache) for _ in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
