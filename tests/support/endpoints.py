"""Endpoints for tests: both ends in this process, or with an echo server in another."""

import asyncio
import contextlib
import functools
import gc
import os
import time

import numpy as np

from ucomm import aio

LIMIT = 90
SMALL, EAGER, LARGE = 8, 200_000, 3_000_001  # bytes: in one piece, in fragments, by rendezvous
SIZES = [0, SMALL, EAGER, LARGE]

# What a process needs in order to take this one for another host's, and so use TCP on loopback.
ROUTES = {"shm": {}, "tcp": {"UCOMM_HOST": "elsewhere"}}

PRELUDE = """\
import asyncio, os, signal, sys, time
import numpy as np
import ucomm.aio as ucp
def pattern(nbytes, seed=0):
    return np.random.default_rng(seed).integers(0, 256, nbytes, np.uint8)
"""

ECHO_SERVER = f"""{PRELUDE}
async def echo(endpoint):
    while True:
        await endpoint.send(await endpoint.recv_future())
async def main():
    listener = ucp.create_listener(echo)
    print(listener.port, flush=True)
    await asyncio.to_thread(sys.stdin.read)
asyncio.run(main())
"""


def pattern(nbytes, seed=0):
    return np.random.default_rng(seed).integers(0, 256, nbytes, np.uint8)


def in_loop(test):
    """Run a coroutine function as a test. Anything that the loop would only log fails it."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        complaints = []

        async def main():
            asyncio.get_running_loop().set_exception_handler(lambda _, c: complaints.append(c))
            async with asyncio.timeout(LIMIT):
                await test(*args, **kwargs)

        asyncio.run(main())
        assert complaints == []

    return run


@contextlib.asynccontextmanager
async def accepting(**options):
    """A listener, and a queue of the endpoints that it has accepted."""
    accepted = asyncio.Queue()
    with aio.create_listener(accepted.put_nowait, **options) as listener:
        yield listener, accepted


async def pair(**options):
    """A client's end and the listener's, which the options are for."""
    async with accepting(**options) as (listener, accepted):
        return await aio.create_endpoint(listener.ip, listener.port), await accepted.get()


async def until(condition):
    deadline = time.monotonic() + LIMIT / 3
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.002)


async def started(awaitable):
    """A task that has run up to its first pause."""
    task = asyncio.ensure_future(awaitable)
    await asyncio.sleep(0)
    return task


async def line_of(process):
    return (await asyncio.to_thread(process.read_until, b"\n")).decode().strip()


def descriptors():
    gc.collect()
    return len(os.listdir("/proc/self/fd"))
