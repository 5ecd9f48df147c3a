"""One last long task computes in a process pool while the other workers and the parent wait."""

import hashlib
import time
from concurrent.futures import ProcessPoolExecutor


def fingerprint(seconds):
    digest, end = b"seed", time.monotonic() + seconds
    while time.monotonic() < end:
        digest = hashlib.sha256(digest).digest()
    return digest.hex()


if __name__ == "__main__":
    with ProcessPoolExecutor(3) as pool:
        print(list(pool.map(fingerprint, [0.1, 0.1, 180, 0.1])))
