"""A server with an engine thread answers one request and then has no more traffic."""

import http.client
import os
import queue
import sys
import threading
import time
from concurrent.futures import Future

PORT = int(os.environ["PORT"])
pending = queue.Queue()


def engine():
    while True:
        prompt, future = pending.get()
        future.set_result(prompt.upper())


if sys.argv[1:] == ["client"]:
    for _ in range(180):
        try:
            connection = http.client.HTTPConnection("127.0.0.1", PORT)
            connection.request("GET", "/generate?prompt=hello")
            connection.getresponse().read()
            break
        except OSError:
            time.sleep(0.5)
else:
    import uvicorn
    from fastapi import FastAPI

    app = FastAPI()

    @app.get("/generate")
    def generate(prompt: str):
        future = Future()
        pending.put((prompt, future))
        return future.result()

    threading.Thread(target=engine, daemon=True).start()
    uvicorn.run(app, host="127.0.0.1", port=PORT)
