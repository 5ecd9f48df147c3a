"""A worker skips task_done for a bad record, so Queue.join never returns."""

import queue
import threading

q = queue.Queue()


def work():
    while True:
        rec = q.get()
        if rec == 7:
            continue  # guilty
        print("indexed", rec, flush=True)
        q.task_done()


for _ in range(3):
    threading.Thread(target=work, daemon=True).start()
for i in range(12):
    q.put(i)
q.join()  # guilty
