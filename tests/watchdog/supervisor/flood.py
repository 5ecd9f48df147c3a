"""Floods the heartbeat channel at the given address in every way at once. It prints a line after each round."""

import contextlib
import json
import os
import random
import socket
import sys
from collections import deque

BEAT = json.dumps({"work": 1, "stages": []}).encode()
GARBAGE = [b"\xff", b"[" * 60_000, b"{}", b'{"work": "x"}', random.Random(0).randbytes(100_000)]
held = deque()


def call(*messages):
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
    held.append(connection)
    with contextlib.suppress(OSError):
        connection.connect(sys.argv[1])
        for message in messages:
            connection.send(message)


def in_another_process(work):
    if os.fork() == 0:
        work()
        os._exit(0)
    os.wait()


while True:
    for number in range(100):
        call(*[GARBAGE[number % len(GARBAGE)]] * 50)
    for _ in range(10):
        in_another_process(lambda: call(*[BEAT] * 100))
    while len(held) > 600:
        held.popleft().close()
    print(flush=True)
