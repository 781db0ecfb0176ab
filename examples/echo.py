"""An echo server and its client, on asyncio. The client checks every answer.

python examples/echo.py                      # both, each in a process of its own
python examples/echo.py --blind --device     # receivers allocate; CuPy arrays
python examples/echo.py --serve --port 9000  # then, in another terminal, --connect 127.0.0.1
"""

import argparse
import asyncio
import sys
import time

import numpy as np

import ucomm.aio as ucp

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
role = parser.add_mutually_exclusive_group()
role.add_argument("--serve", action="store_true", help="serve one client")
role.add_argument("--connect", metavar="HOST", help="be the client of a server")
parser.add_argument("--port", type=int, default=0)
parser.add_argument("--sizes", type=int, nargs="+", default=[8, 64 << 10, 4 << 20], help="bytes")
parser.add_argument("--blind", action="store_true", help="receive without knowing the size")
parser.add_argument("--device", action="store_true", help="send CuPy arrays")
options = parser.parse_args()

if options.device:
    import cupy as xp
else:
    xp = np


async def receive(endpoint, size):
    if options.blind:
        return await endpoint.recv_future()
    buffer = xp.empty(size, np.uint8)
    await endpoint.recv(buffer)
    return buffer


async def serve():
    clients = asyncio.Queue()
    with ucp.create_listener(clients.put_nowait, options.port) as listener:
        print(f"listening on {listener.ip} port {listener.port}", flush=True)
        endpoint = await clients.get()
    async with endpoint:
        for size in options.sizes:
            await endpoint.send(await receive(endpoint, size))


async def ask(host, port):
    async with await ucp.create_endpoint(host, port) as endpoint:
        for size in options.sizes:
            data = np.random.default_rng(size).integers(0, 256, size, np.uint8)
            began = time.perf_counter()
            await endpoint.send(xp.asarray(data))
            answer = await receive(endpoint, size)
            seconds = time.perf_counter() - began
            if not np.array_equal(answer.get() if options.device else answer, data):
                sys.exit(f"the echo of {size} bytes is wrong")
            kind = type(answer).__module__.partition(".")[0]
            print(f"{size} bytes came back as {kind} by {endpoint.transport} in {seconds:.6f} s")


async def both():
    server = await asyncio.create_subprocess_exec(
        sys.executable, *sys.argv, "--serve", stdout=asyncio.subprocess.PIPE
    )
    try:
        await ask(ucp.get_address(), int((await server.stdout.readline()).split()[-1]))
    except BaseException:
        server.terminate()
        raise
    finally:
        await server.wait()


asyncio.run(
    serve() if options.serve else ask(options.connect, options.port) if options.connect else both()
)
