"""A timer signal's checkpoint handler takes the state lock that the interrupted code already holds."""

import signal
import threading
import time

state = threading.Lock()


def on_preempt(signum, frame):
    with state:  # guilty
        print("checkpoint saved")


signal.signal(signal.SIGALRM, on_preempt)
for step in range(100):
    with state:
        if step == 3:
            signal.setitimer(signal.ITIMER_REAL, 0.05)
        time.sleep(0.3)
    print("step", step, flush=True)
