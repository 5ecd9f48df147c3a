"""Producers block on a full queue that a rate-limited consumer keeps draining."""

import queue
import threading
import time

work = queue.Queue(maxsize=2)


def produce():
    for item in range(40):
        work.put(item)


for _ in range(3):
    threading.Thread(target=produce).start()
total = 0
for _ in range(120):
    total += work.get()
    time.sleep(1)
print(total)
