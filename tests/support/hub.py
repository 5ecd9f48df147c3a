"""A model hub on loopback, which can go silent or trickle."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REPO = "acme/tiny"
COMMIT = "c0ffee" * 6 + "c0de"
WEIGHTS = "model.safetensors"


class Hub:
    def __init__(self, model, scratch):
        self.files = {path.name: path.read_bytes() for path in model.iterdir()}
        self._etags = {name: hashlib.sha256(content).hexdigest() for name, content in self.files.items()}
        self.requests = []
        self.answering = threading.Event()
        """While clear, no request gets an answer."""
        self.weights_flowing = threading.Event()
        """While clear, the weights get their first half and then only `trickle_bytes` ten times a second."""
        self.trickle_bytes = 0
        self.answering.set()
        self.weights_flowing.set()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        self.cache = scratch / "hf-home" / "hub"
        self.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self._server.server_port}",
            "HF_HOME": str(self.cache.parent),
            "HF_HUB_CACHE": str(self.cache),
            "HF_HUB_DOWNLOAD_TIMEOUT": "300",
            "HF_HUB_OFFLINE": "0",
            "NO_PROXY": "127.0.0.1",
        }

    def etag(self, name):
        return self._etags[name]

    def cache_path(self, *parts):
        return self.cache.joinpath(*(part.format(repo="models--acme--tiny") for part in parts))

    def close(self):
        self.answering.set()
        self.weights_flowing.set()
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server.hub
        hub.requests.append((self.command, self.path))
        hub.answering.wait()
        repo, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        with contextlib.suppress(ConnectionError):
            if self.path.startswith(f"/api/models/{REPO}"):
                self._describe(hub)
            elif repo == "acme/gated":
                self._answer(401, {"X-Error-Code": "GatedRepo"})
            elif repo == "acme/popular":
                self._answer(429, {"RateLimit": '"resolvers";r=0;t=300'})
            elif repo != REPO:
                self._answer(401, {"X-Error-Code": "RepoNotFound"})
            elif revision not in ("main", "v1", COMMIT):
                self._answer(404, {"X-Error-Code": "RevisionNotFound"})
            elif name not in hub.files:
                self._answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
            elif part := re.fullmatch(r"bytes=0-(\d+)", self.headers.get("Range", "")):
                self._answer(206, {}, len(opening := hub.files[name][: int(part[1]) + 1]))
                self.wfile.write(opening)
            else:
                self._answer(200, {"X-Repo-Commit": COMMIT, "ETag": f'"{hub.etag(name)}"'}, len(hub.files[name]))
                if self.command == "GET":
                    self._send_file(hub, name)

    do_HEAD = do_GET

    def _describe(self, hub):
        files = [{"type": "file", "path": name, "size": len(hub.files[name]), "oid": COMMIT} for name in hub.files]
        info = {"id": REPO, "sha": COMMIT, "siblings": [{"rfilename": name} for name in hub.files]}
        body = json.dumps([] if "templates" in self.path else files if "/tree/" in self.path else info).encode()
        self._answer(200, {}, len(body))
        self.wfile.write(body)

    def _answer(self, status, headers, length=0):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": length}.items():
            self.send_header(name, value)
        self.end_headers()

    def _send_file(self, hub, name):
        content = hub.files[name]
        sent = self.wfile.write(content[: len(content) // 2])
        while name == WEIGHTS and not hub.weights_flowing.wait(0.1):
            sent += self.wfile.write(content[sent : sent + hub.trickle_bytes])
        self.wfile.write(content[sent:])

    def log_message(self, *_):
        pass
