"""A registry accepts TCP connections but never answers the TLS handshake."""

import os
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPSConnection

PORT = int(os.environ["PORT"])


def fetch_manifest():
    connection = HTTPSConnection("127.0.0.1", PORT)
    connection.request("GET", "/manifest")  # guilty
    return connection.getresponse().read()


if sys.argv[1:]:
    server = socket.create_server(("127.0.0.1", PORT))
    time.sleep(3600)
else:
    time.sleep(2)
    with ThreadPoolExecutor() as pool:
        print(pool.submit(fetch_manifest).result())
