"""One rank on each of two nodes, which meet over a socket. Rank 0 then serves. Files in its folder steer each.

Rank 1 loads until `loaded` is there, deadlocks if `hang` is, and exits with 7 once `crash` is.
"""

import os
import runpy
import socket
import sys
import threading
import time
from pathlib import Path

from stallwatch.watchdog.heartbeat import describe, stage

rank, lock = int(os.environ["NODE"]), threading.Lock()
describe(role="rank", rank=rank)
with Path("starts").open("a") as starts:
    print(os.getpid(), file=starts)


def load_weights():
    with stage("weight_load", unit="tensors") as loading:
        while rank == 1 and not Path("loaded").exists():
            if Path("hang").exists():
                Path("hang").unlink()
                with lock, lock:
                    pass
            loading.advance()
            time.sleep(0.05)


def meet():
    if rank == 0:
        return socket.create_server(("", 29500)).accept()[0]
    while True:
        try:
            return socket.create_connection(("node-0", 29500))
        except OSError:
            time.sleep(0.05)


with stage("rendezvous"):
    peer = meet()
load_weights()
with stage("warmup"):
    peer.sendall(b"x")
    peer.recv(1)
if rank == 0:
    runpy.run_path(str(Path(__file__).with_name("token_server.py")))
while not Path("crash").exists():
    time.sleep(0.05)
Path("crash").unlink()
sys.exit(7)
