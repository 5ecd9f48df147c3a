"""The timed checkpoint handler interrupts a step that holds the weights lock."""

import signal
import threading
import time

weights_lock = threading.Lock()


def save(signum, frame):
    with weights_lock:  # guilty
        print("saved")


signal.signal(signal.SIGALRM, save)
with weights_lock:
    signal.alarm(1)
    for step in range(100):
        print("step", step, flush=True)
        time.sleep(0.3)
