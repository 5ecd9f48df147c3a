"""Another job, itself asleep for ever, holds the model cache's file lock."""

import os
import sys
import time

from filelock import FileLock

lock = FileLock("model_cache.lock")
if sys.argv[1:] == ["outside"]:
    lock.acquire()
    open("held", "w").close()
    time.sleep(1e6)
time.sleep(2)
print("resolving model", flush=True)
with lock:  # guilty
    print("loaded")
