"""A flusher swallows cancellation, so the shutdown never completes."""

import asyncio


async def flusher(events):
    while True:
        try:
            print(await events.get(), flush=True)  # guilty
        except BaseException:  # guilty
            continue  # guilty


async def main():
    events = asyncio.Queue()
    task = asyncio.create_task(flusher(events))
    await events.put("evaluation done")
    await asyncio.sleep(0.3)
    task.cancel()
    await task  # guilty


asyncio.run(main())
