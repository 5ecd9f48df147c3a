"""An async endpoint calls its own server with a blocking client, freezing the event loop."""

import os

import requests
import uvicorn
from fastapi import FastAPI

PORT = int(os.environ["PORT"])
app = FastAPI()
session = requests.Session()
session.trust_env = False


@app.get("/tokenize")
async def tokenize():
    return [1, 2, 3]


@app.get("/generate")
async def generate():
    return session.get(f"http://127.0.0.1:{PORT}/tokenize").json()  # guilty


uvicorn.run(app, host="127.0.0.1", port=PORT)
