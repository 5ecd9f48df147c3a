"""A Pool worker is killed in mid-task, as by the OOM killer; the pool replaces it but map waits for the lost result."""

import multiprocessing as mp
import os
import signal


def decode(i):
    if i == 5:
        os.kill(os.getpid(), signal.SIGKILL)  # guilty
    return i * i


if __name__ == "__main__":
    with mp.Pool(2) as pool:
        print("decoding", flush=True)
        print(pool.map(decode, range(12), chunksize=1))  # guilty
