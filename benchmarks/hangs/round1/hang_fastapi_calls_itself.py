"""An async endpoint makes a blocking request to its own server, which freezes the event loop."""

import os
import sys
import time

import requests

port = int(os.environ["PORT"])
base = f"http://127.0.0.1:{port}"
if sys.argv[1:] == ["outside"]:
    while True:
        try:
            requests.get(base + "/generate")
            break
        except requests.ConnectionError:
            time.sleep(0.3)
    sys.exit()
import fastapi
import uvicorn

app = fastapi.FastAPI()


@app.get("/tokenize")
async def tokenize():
    return [1, 2, 3]


@app.get("/generate")
async def generate():
    tokens = requests.get(base + "/tokenize").json()  # guilty
    return {"n": len(tokens)}


uvicorn.run(app, host="127.0.0.1", port=port)
