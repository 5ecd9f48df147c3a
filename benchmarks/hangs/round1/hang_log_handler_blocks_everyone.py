"""A log collector stops reading, so one thread blocks in the socket handler with its lock held and the others pile up behind it."""

import logging
import os
import socket
import sys
import threading
import time

port = int(os.environ["PORT"])
if sys.argv[1:] == ["outside"]:
    srv = socket.create_server(("127.0.0.1", port))
    conn, _ = srv.accept()
    time.sleep(1e6)


class Shipper(logging.Handler):
    def emit(self, record):
        sock.sendall(self.format(record).encode())  # guilty


time.sleep(1)
sock = socket.create_connection(("127.0.0.1", port))
log = logging.getLogger("serve")
log.addHandler(Shipper())


def serve():
    while True:
        log.warning("prompt=%s", "lorem " * 20000)


print("serving", flush=True)
ts = [threading.Thread(target=serve) for _ in range(4)]
for t in ts:
    t.start()
for t in ts:
    t.join()
