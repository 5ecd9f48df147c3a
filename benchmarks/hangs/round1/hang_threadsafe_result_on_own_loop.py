"""A synchronous wrapper waits for a coroutine on the very loop that it is running on."""

import asyncio


async def fetch_config():
    return {"max_tokens": 16}


def get_config(loop):
    return asyncio.run_coroutine_threadsafe(fetch_config(), loop).result()  # guilty


async def main():
    print("starting engine", flush=True)
    print(get_config(asyncio.get_running_loop()))  # guilty


asyncio.run(main())
