"""Evicting a cache entry runs its finalizer, which takes the lock that the evictor holds."""

import threading

lock = threading.Lock()
usage = {"bytes": 0}


class Buffer:
    def __del__(self):
        with lock:  # guilty
            usage["bytes"] -= 1024


cache = {"prefix": Buffer()}
print("evicting", flush=True)
with lock:
    cache.clear()  # guilty
