"""A batching engine waits for more cache blocks than exist, so the request never gets its answer."""

import os
import queue
import threading
from concurrent.futures import Future

import uvicorn
from fastapi import FastAPI

app = FastAPI()
pending = queue.Queue()
blocks_freed = threading.Condition()
FREE_BLOCKS = 64


def engine():
    while True:
        blocks, reply = pending.get()
        with blocks_freed:
            while FREE_BLOCKS < blocks:  # guilty
                blocks_freed.wait()  # guilty
        reply.set_result("generated")


@app.get("/generate")
def generate(blocks: int = 100):
    reply = Future()
    pending.put((blocks, reply))
    return reply.result()


threading.Thread(target=engine, daemon=True).start()
uvicorn.run(app, host="127.0.0.1", port=int(os.environ["PORT"]))
