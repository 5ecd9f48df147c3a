import contextlib
import http.client
import http.server
import json
import sys
import textwrap
import threading

import pytest

from support.marked_jobs import QUICKLY
from support.server import free_port

PRELUDE = "import asyncio, concurrent.futures, os, queue, subprocess, sys, threading, time, urllib.request\n"


class Peer(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.send_response(int(self.path.strip("/")))
        self.send_header("content-length", "300")
        self.end_headers()
        self.wfile.write(bytes(300))

    def do_POST(self):
        """Streams keep-alives or tokens, or refuses."""
        if self.path == "/400":
            self.do_GET()
            return
        self.send_response(200)
        self.end_headers()
        token = json.dumps({"choices": [{"text": "a"}], "model": "m" * 100})
        with contextlib.suppress(OSError):
            while not self.server.is_closed.wait(0.6 if self.path == "/pings" else 0.25):
                self.wfile.write(b": ping\n\n" if self.path == "/pings" else f"data: {token}\n\n".encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def peer():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Peer) as server:
        server.is_closed = threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield f"127.0.0.1:{server.server_port}"
        server.is_closed.set()
        server.shutdown()


@pytest.fixture
def start(watch, tmp_path, peer):
    def start(code, *options, shell=None):
        script = tmp_path / ("entry.sh" if shell else "app.py")
        script.write_text(("" if shell else PRELUDE) + textwrap.dedent(code))
        port = free_port()
        env = {"PEER": f"http://{peer}", "PORT": str(port), "NO_PROXY": "127.0.0.1", "PY": sys.executable}
        job = watch([shell or sys.executable, script], *(options or QUICKLY), env=env)
        lines = enumerate(script.read_text().split("\n"), 1)
        job.marked = [f"{script.name}:{number})" for number, line in lines if "# here" in line]
        job.own_port = port
        return job

    return start
