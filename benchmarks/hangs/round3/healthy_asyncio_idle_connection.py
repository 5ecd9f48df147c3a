"""An asyncio gateway has one connected client that has nothing to ask after its greeting."""

import asyncio
import os
import socket
import sys
import time

PORT = int(os.environ["PORT"])


async def handle(reader, writer):
    while line := await reader.readline():
        writer.write(line)
        await writer.drain()
    writer.close()


async def main():
    async with await asyncio.start_server(handle, "127.0.0.1", PORT) as server:
        await server.serve_forever()


if sys.argv[1:] == ["client"]:
    connection = socket.socket()
    for _ in range(180):
        if connection.connect_ex(("127.0.0.1", PORT)) == 0:
            break
        time.sleep(0.5)
    connection.sendall(b"hello\n")
    connection.recv(100)
    time.sleep(600)
else:
    asyncio.run(main())
