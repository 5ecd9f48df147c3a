"""A server and its engine thread are idle after serving one request."""

import os
import queue
import threading
from concurrent.futures import Future

import uvicorn
from fastapi import FastAPI

app = FastAPI()
pending = queue.Queue()


def engine():
    while True:
        pending.get().set_result("generated")


@app.get("/generate")
def generate():
    reply = Future()
    pending.put(reply)
    return reply.result()


threading.Thread(target=engine, daemon=True).start()
uvicorn.run(app, host="127.0.0.1", port=int(os.environ["PORT"]))
