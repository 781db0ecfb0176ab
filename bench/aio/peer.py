"""One side of a ping-pong: ``peer.py LIBRARY LOOP CORES [PORT]``. Without a port it is the server.

It runs in any contender's environment, so it imports nothing of the benchmark's.
"""

import asyncio
import importlib
import json
import os
import sys
import time

import numpy as np

SIZES = {"8B": 8, "64KiB": 64 << 10, "4MiB": 4 << 20}
SAMPLES = 7
SAMPLE_SECONDS = 0.03
HOST = "127.0.0.1"


class Stream:
    """asyncio's streams, with an endpoint's two calls. They cannot read into a buffer."""

    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer

    async def send(self, buffer):
        self.writer.write(memoryview(buffer))
        await self.writer.drain()

    async def recv(self, buffer):
        return await self.reader.readexactly(len(buffer))

    async def close(self):
        self.writer.close()


async def receive(endpoint, buffer):
    data = await endpoint.recv(buffer)
    return data if isinstance(data, bytes) else buffer


async def serve(endpoint):
    while True:
        size, count = np.frombuffer(await receive(endpoint, np.empty(16, "u1")), "i8").tolist()
        if not count:
            return
        buffer = np.zeros(size, "u1")
        send, recv = endpoint.send, endpoint.recv
        await send(buffer[:1])
        for _ in range(count):
            data = await recv(buffer)
            await send(data if type(data) is bytes else buffer)


async def one_way_seconds(endpoint, size, count):
    data, buffer = np.random.default_rng().integers(0, 256, size, "u1"), np.ones(size, "u1")
    send, recv = endpoint.send, endpoint.recv
    await send(np.array([size, count], "i8").view("u1"))
    await recv(np.empty(1, "u1"))
    await send(data)  # the first also touches the server's new pages
    await recv(buffer)
    began = time.perf_counter()
    for _ in range(count - 1):
        await send(data)
        answer = await recv(buffer)
    seconds = time.perf_counter() - began
    if (answer if isinstance(answer, bytes) else buffer.tobytes()) != data.tobytes():
        sys.exit(f"the echo of {size} bytes is wrong")
    return seconds / (count - 1) / 2


async def measure(endpoint):
    samples = {}
    for name, size in SIZES.items():
        count = 4
        for _ in range(2):
            count = max(4, int(SAMPLE_SECONDS / 2 / await one_way_seconds(endpoint, size, count)))
        samples[name] = [await one_way_seconds(endpoint, size, count) for _ in range(SAMPLES)]
    await endpoint.send(np.zeros(16, "u1"))
    print(json.dumps(samples), flush=True)


async def main(library, port):
    clients = asyncio.Queue()
    if library == "streams" and port:
        endpoint = Stream(*await asyncio.open_connection(HOST, port, limit=8 << 20))
    elif library == "streams":
        listener = await asyncio.start_server(
            lambda *ends: clients.put_nowait(Stream(*ends)), HOST, 0, limit=8 << 20
        )
        print(listener.sockets[0].getsockname()[1], flush=True)
    elif port:
        endpoint = await importlib.import_module(library).create_endpoint(HOST, port)
    else:
        listener = importlib.import_module(library).create_listener(clients.put_nowait)
        print(listener.port, flush=True)
    await (measure(endpoint) if port else serve(await clients.get()))
    await asyncio.sleep(0.05)
    os._exit(0)  # UCXX's threads may not let go


if __name__ == "__main__":
    library, loop, cores, *port = sys.argv[1:]
    os.sched_setaffinity(0, map(int, cores.split(",")))
    run = asyncio.run if loop == "asyncio" else importlib.import_module(loop).run
    run(main(library, int(port[0]) if port else 0))
