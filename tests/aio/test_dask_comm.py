"""Dask over endpoints."""

import asyncio
import errno
import logging
import os
import signal

import numpy as np
import pytest
from support.endpoints import in_loop, pattern, until
from support.networks import ISOLATED, require_namespaces

pytestmark = pytest.mark.libraries

ANYWHERE = "ucomm://127.0.0.1:0"


@pytest.fixture(autouse=True)
def fresh_start():
    """The cluster's endpoints last from one test to the next."""


@pytest.fixture(scope="module")
def client():
    from distributed import Client, LocalCluster

    options = {"dashboard_address": "127.0.0.1:0", "silence_logs": logging.CRITICAL}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, protocol="ucomm", **options) as cluster,
        Client(cluster) as client,
    ):
        yield client
    from ucomm import aio

    aio.reset()


def test_the_cluster_talks_through_shared_memory_on_loopback(client):
    def seen_by(dask_worker):
        return dask_worker.address, dask_worker.batched_stream.comm.extra_info

    assert client.scheduler.address.startswith("ucomm://127.0.0.1:")
    seen = client.run(seen_by).values()
    assert [(address[:18], info) for address, info in seen] == [
        ("ucomm://127.0.0.1:", {"transport": "shm"})
    ] * 2


def test_transpose_and_sum(client):
    import dask.array as da

    grid = np.random.default_rng(0).integers(0, 1000, (800, 800))
    spread = da.from_array(grid, chunks=(200, 800)).persist()
    assert np.array_equal((spread + spread.T).compute(), grid + grid.T)
    assert (spread + spread.T).sum().compute() == 2 * grid.sum()
    moved = client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total)
    assert sum(moved.values()) > grid.nbytes


@pytest.mark.parametrize("method", ["p2p", "tasks"])
def test_a_shuffle(client, method):
    import dask.dataframe as dd
    import pandas as pd

    keys = np.random.default_rng(1).integers(0, 50, 100_000)
    table = pd.DataFrame({"key": keys, "value": np.arange(len(keys)), "text": keys.astype(str)})
    shuffled = dd.from_pandas(table, 6).shuffle("key", shuffle_method=method, force=True)
    parts = client.compute(shuffled.to_delayed(), sync=True)
    assert sum(part.key.nunique() for part in parts) == 50
    together = pd.concat(parts).sort_values("value")
    assert together.values.tolist() == table.values.tolist()


def test_work_outlasts_a_killed_worker(client):
    import dask.array as da
    from distributed import wait

    grid = da.random.default_rng(2).integers(0, 1000, (2000, 2000), chunks=(250, 2000)).persist()
    expected = 2 * grid.sum().compute()
    pids = client.run(os.getpid)
    wait(grid)
    victim = max(pids, key=lambda worker: len(client.has_what()[worker]))
    total = client.compute((grid + grid.T).sum())
    os.kill(pids[victim], signal.SIGKILL)
    assert total.result(60) == expected
    assert (grid + grid.T).sum().compute() == expected
    client.wait_for_workers(2, timeout=60)
    assert victim not in client.run(os.getpid)


@in_loop
async def test_a_comm_keeps_dasks_contract():
    from distributed.comm import CommClosedError, connect, listen
    from distributed.protocol import to_serialize

    accepted = asyncio.Queue()
    async with listen(ANYWHERE, accepted.put) as listener:
        ours, theirs = await connect(listener.contact_address), await accepted.get()
        with pytest.raises(OSError) as caught:
            await listen(listener.listen_address, accepted.put)
        assert caught.value.errno == errno.EADDRINUSE
    assert (ours.local_address, ours.peer_address) == (theirs.peer_address, theirs.local_address)
    data = pattern(3_000_000).reshape(1000, -1).T
    written, got = await asyncio.gather(ours.write({"x": to_serialize(data)}), theirs.read())
    assert written > data.nbytes and np.array_equal(got["x"], data) and got["x"].flags.writeable
    await ours.write("last")
    await ours.close()
    await asyncio.sleep(0.01)
    assert ours.closed() and not theirs.closed() and await theirs.read() == "last"
    await until(theirs.closed)
    for late in theirs.read(), theirs.write(1), ours.write(1), ours.read():
        with pytest.raises(CommClosedError):
            await late
    with pytest.raises(OSError, match="Timed out"):
        await connect(listener.contact_address, timeout=0.05)
    with pytest.raises(RuntimeError, match="requires encryption"):
        await listen(ANYWHERE, accepted.put, require_encryption=True)


def test_without_a_host_only_a_token_opens_a_listener_to_the_network(python):
    require_namespaces()
    code = """
        import asyncio, os
        from distributed.comm import listen
        async def main():
            for more in {}, {"UCOMM_AIO_TOKEN": "secret"}, {"UCOMM_AIO_HOST": "127.0.0.3"}:
                os.environ.update(more)
                async with listen("ucomm://:0", print) as listener:
                    print(listener.get_host_port()[0])
        asyncio.run(main())
    """
    assert python(code, before=ISOLATED).succeed().split() == ["127.0.0.1", "0.0.0.0", "127.0.0.3"]
