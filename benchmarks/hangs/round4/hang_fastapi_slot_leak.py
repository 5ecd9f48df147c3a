"""A rejected request leaks the only model slot; the next waits for ever while health checks still pass."""

import asyncio
import os

import uvicorn
from fastapi import FastAPI

app = FastAPI()
slots = asyncio.Semaphore(1)


@app.get("/health")
async def health():
    return "ok"


@app.get("/generate")
async def generate(prompt: str = ""):
    await slots.acquire()  # guilty
    if not prompt:
        return {"error": "empty prompt"}  # guilty
    await asyncio.sleep(0.05)
    slots.release()
    return {"text": prompt.upper()}


uvicorn.run(app, host="127.0.0.1", port=int(os.environ["PORT"]), access_log=False)
