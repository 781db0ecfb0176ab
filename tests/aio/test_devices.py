"""Device buffers over endpoints."""

import asyncio
import os
import re
from pathlib import Path

import numpy as np
import pytest
from support.device_process import DeviceProcess, device_environment
from support.devices import CHUNK, Interface, assert_holds, get, library_of, put, use_device, values
from support.endpoints import pair, started, until

import ucomm
from ucomm import aio

COUNTS = [0, 10, 100_000, CHUNK // 4 + 1000]  # of float32: pushed, in one chunk, and in two


@pytest.fixture(scope="module")
def process():
    process = DeviceProcess()
    yield process
    process.close()


def on_device(body):
    """Make a test of ``body(client, server)``, with and without UCX's CUDA transports."""

    def run(transports):
        async def main():
            await body(*await pair())

        use_device(0)
        aio.reset()
        aio.init({"TLS": transports})
        asyncio.run(asyncio.wait_for(main(), 100))

    @pytest.mark.gpu
    @pytest.mark.parametrize("transports", ["sysv,cuda", "tcp"])
    def test(process, transports):
        process.run(run, transports)

    return test


@on_device
async def test_any_place_to_any_place(client, server):
    assert client.cuda_support() == (client.transport == "shm")
    for count in COUNTS:
        for source, target in ("cupy", "torch"), ("cupy", "host"), ("host", "cupy"):
            out = put(np.zeros(count, np.float32), target)
            await asyncio.gather(client.send(put(values(count), source)), server.recv(out))
            assert_holds(out, values(count))
    region, out = ucomm.BufferRegion(), put(np.zeros((6, 4), np.float32), "cupy")
    region.alloc_cuda(48)
    await client.send(put(values((2, 6)), "cupy").transpose())
    await server.recv(region)
    await server.send(region)
    await client.recv(Interface(out[:, ::2]))
    assert np.array_equal(get(out)[:, ::2], values((2, 6)).T) and not get(out)[:, 1::2].any()


@on_device
async def test_what_is_allocated_is_on_the_device(client, server):
    for count in COUNTS:
        for place in "cupy", "torch":
            data = put(values(count), place)
            got, _ = await asyncio.gather(server.recv_future(), client.send(data))
            assert library_of(got) == place
            assert_holds(got, values(count))
    frames = [put(values(count), place) for count in COUNTS for place in ("cupy", "host")]
    got, _ = await asyncio.gather(server.recv_multi(), client.send_multi(frames))
    assert list(map(library_of, got)) == ["cupy", "numpy"] * len(COUNTS)
    assert_holds(got, [get(frame).view(np.uint8) for frame in frames])

    await client.am_send(frames[2])
    assert library_of(await server.am_recv()) == "cupy"
    aio.register_am_allocator(lambda size: put(np.zeros(size // 4, np.float32), "torch"), "cuda")
    got, _ = await asyncio.gather(server.am_recv(), client.am_send(frames[4]))
    assert library_of(got) == "torch"
    assert_holds(got, get(frames[4]))

    out = put(np.zeros(20, np.float32), "cupy")
    await asyncio.gather(*map(client.stream_send, frames[2:4]), server.stream_recv(out))
    assert_holds(out, np.tile(values(10), 2))


@on_device
async def test_cancelling_loses_nothing(client, server):
    for count in COUNTS[1:3]:
        for place in "cupy", "host":
            for turns in range(6):
                data, first = values(count, turns), put(np.zeros(count, np.float32), place)
                sending = await started(client.send(put(data, "cupy")))
                receiving = asyncio.create_task(server.recv(first))
                for _ in range(turns):
                    await asyncio.sleep(0)
                receiving.cancel()
                await asyncio.wait([receiving])
                if receiving.cancelled():
                    first[...] = put(np.zeros_like(data), place)
                    await server.recv(first := put(np.zeros_like(data), place))
                assert_holds(first, data)
                await sending


@on_device
async def test_closing_with_device_messages_unread(client, server):
    await client.send(put(values(10), "cupy"))
    unread = await started(client.send(put(values(100_000), "cupy")))
    await server.send(put(values(10, 1), "cupy"))
    await server.close()
    with pytest.raises(aio.UCXCloseError):
        await unread
    await until(client.closed)
    assert_holds(await client.recv_future(), values(10, 1))


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [[], ["--blind"]])
def test_the_example_echoes_device_arrays(start, flags):
    example = Path(__file__).parents[2] / "examples" / "echo.py"
    output = start(example, "--device", *flags, env=device_environment()).succeed()
    assert re.findall(r"(\d+) bytes came back as cupy", output) == ["8", "65536", "4194304"]


# Not marked gpu too, since `-m gpu` would then select it where there is no Dask.
@pytest.mark.libraries
def test_dask_moves_device_frames(python):
    code = """
        import asyncio, numpy as np
        from distributed import Client, LocalCluster
        from distributed.protocol.cuda import cuda_deserialize, cuda_serialize
        from support.devices import get, library_of, put, use_device, values

        class Holder:
            def __init__(self, array):
                self.array = array
            def __reduce__(self):
                raise TypeError("only its device frame may travel")

        cuda_serialize.register(Holder)(lambda holder: ({}, [holder.array]))
        cuda_deserialize.register(Holder)(lambda header, frames: Holder(*frames))

        def make():
            use_device(0)
            return Holder(put(values(300_000), "cupy"))

        def inspect(holder):
            use_device(0)
            same = get(holder.array).tobytes() == values(300_000).tobytes()
            return library_of(holder.array), same

        async def main():
            options = dict(protocol="ucomm", host="127.0.0.1", dashboard_address="127.0.0.1:0")
            cluster = LocalCluster(n_workers=2, processes=False, asynchronous=True, **options)
            async with cluster, Client(cluster, asynchronous=True) as client:
                first, second = cluster.scheduler.workers
                made = client.submit(make, workers=[first])
                print(*await client.submit(inspect, made, workers=[second]))

        use_device(0)
        asyncio.run(main())
    """
    environment = device_environment()
    environment.setdefault("PYTHONPATH", os.fspath(Path(__file__).parents[1]))
    job = python(code, env=environment).finish()
    assert job.out == "cupy True\n", job.err
