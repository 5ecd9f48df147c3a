"""Weights trickle in from a throttled mirror during a single silent read."""

import os
import socket
import sys
import time

PORT = int(os.environ["PORT"])

if sys.argv[1:] == ["server"]:
    listener = socket.create_server(("127.0.0.1", PORT))
    peer, _ = listener.accept()
    peer.recv(65536)
    peer.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 200000\r\n\r\n")
    for _ in range(200):
        peer.sendall(b"w" * 1000)
        time.sleep(1)
else:
    import requests
    from urllib3.util import Retry

    session = requests.Session()
    session.trust_env = False
    session.mount("http://", requests.adapters.HTTPAdapter(max_retries=Retry(total=8, backoff_factor=0.3)))
    print(len(session.get(f"http://127.0.0.1:{PORT}/weights", stream=True).raw.read()))
