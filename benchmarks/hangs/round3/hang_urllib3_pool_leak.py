"""Streamed responses are never released, so the blocking connection pool runs dry on the third shard."""

import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import urllib3


class Shards(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Length", "1000")
        self.end_headers()
        self.wfile.write(b"x" * 1000)


port = int(os.environ["PORT"])
server = ThreadingHTTPServer(("127.0.0.1", port), Shards)
threading.Thread(target=server.serve_forever, daemon=True).start()
pool = urllib3.HTTPConnectionPool("127.0.0.1", port, maxsize=2, block=True)
responses = []
for shard in range(10):
    responses.append(pool.request("GET", f"/shard/{shard}", preload_content=False))  # guilty
    print("opened shard", shard, flush=True)
