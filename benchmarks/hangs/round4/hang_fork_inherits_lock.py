"""Pool workers are forked while a refresh thread holds the vocabulary lock."""

import multiprocessing
import threading
import time

vocab_lock = threading.Lock()


def refresh():
    with vocab_lock:
        time.sleep(2)


def encode(text):
    with vocab_lock:  # guilty
        return len(text)


threading.Thread(target=refresh).start()
time.sleep(0.2)
with multiprocessing.get_context("fork").Pool(2) as pool:  # guilty
    print(pool.map(encode, ["a", "bb", "ccc"]))
