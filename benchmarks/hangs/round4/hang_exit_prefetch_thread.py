"""Training stops early, but the non-daemon prefetcher blocks on its full queue and the process cannot exit."""

import queue
import threading

batches = queue.Queue(maxsize=2)


def prefetch():
    for batch in range(1000):
        batches.put(batch)  # guilty


threading.Thread(target=prefetch).start()  # guilty
for step in range(5):
    print("step", batches.get(), flush=True)
print("early stop, training finished", flush=True)
