"""A large download trickles in steadily with no output."""

import os
import socket
import sys
import time

port = int(os.environ["PORT"])
if sys.argv[1:] == ["outside"]:
    srv = socket.create_server(("127.0.0.1", port))
    conn, _ = srv.accept()
    conn.recv(65536)
    conn.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 600000\r\n\r\n")
    for _ in range(300):
        conn.sendall(b"w" * 2000)
        time.sleep(1)
    sys.exit()
import requests

time.sleep(1)
print(len(requests.get(f"http://127.0.0.1:{port}/weights").content))
