"""``await request`` in a job."""

import asyncio
import time

import numpy as np
import pytest
from support.endpoints import ECHO_SERVER, LARGE, descriptors, line_of, pattern

import ucomm
from ucomm import aio

LOOPS = ["asyncio", pytest.param("uvloop", marks=pytest.mark.libraries)]


def run_in(loop, body, *args):
    return __import__(loop).run(asyncio.wait_for(body(*args), 60))


def on_loops(*transports):
    """Make a test of a coroutine function, which two ranks run."""

    def decorate(body):
        @pytest.mark.parametrize("transport", transports or ["shm"])
        @pytest.mark.parametrize("loop", LOOPS)
        def test(job, loop, transport):
            job(2, transport).run(lambda comm: run_in(loop, body, comm))

        return test

    return decorate


@on_loops("shm", "tcp")
async def test_every_kind_of_request(comm):
    rank, other = comm.rank, 1 - comm.rank
    for count in 1, 1_000_000:
        request = comm.iallreduce(np.full(count, rank + 1))
        assert (await request == 3).all() and await request is request.wait()
    assert await comm.iallreduce({"a": 1, "b": 0.5}) == {"a": 2, "b": 1.0}
    assert await comm.iallgather(f"rank {rank}") == ["rank 0", "rank 1"]
    assert await comm.isendrecv(rank, dest=other, source=other) == other
    sent, got, _ = await asyncio.gather(
        comm.isend(pattern(LARGE, rank), other), comm.irecv(other), comm.ibarrier()
    )
    assert sent is None and np.array_equal(got, pattern(LARGE, other))
    assert (await comm.isplit(rank)).size == 1 and (await comm.ishrink()).size == 2
    window = comm.window(np.arange(4) + 10 * rank)
    with window.lock(other):
        assert (await window.iget(np.zeros(4, int), other) == np.arange(4) + 10 * other).all()
    window.free()
    handle = ucomm.core.MemoryHandle(np.full(3, rank))
    key = ucomm.core.RemoteKey(comm.allgather(handle.pack())[other])
    assert (await key.iget(np.empty(3, int)) == other).all()
    await comm.ibarrier()
    handle.close()


@on_loops()
async def test_the_loop_goes_on_and_sleeps_while_a_request_is_awaited(comm):
    if comm.rank:
        for call in lambda: comm.send("late", 0), comm.barrier:
            comm.recv(0)
            call()
        return
    before = descriptors()
    for request in comm.irecv(1), comm.ibarrier():
        waiting = asyncio.gather(request, asyncio.ensure_future(request))
        began = time.process_time()
        for _ in range(10):
            await asyncio.sleep(0.02)
        assert time.process_time() - began < 0.1 and not waiting.done()
        comm.send("go on", 1)
        assert await waiting == [request.wait()] * 2
    await asyncio.sleep(0.01)
    while descriptors() > before:  # the loop lets go of the engine
        await asyncio.sleep(0.01)


@on_loops()
async def test_a_cancelled_await_leaves_the_message_to_whoever_asks_next(comm):
    if comm.rank:
        for number in range(5):
            comm.recv(0)
            comm.send(np.full(2, number), 0)
        return await comm.ibarrier()
    asks = [
        lambda _: comm.recv(1),
        lambda request: request.wait(),
        lambda request: ucomm.wait_all([request])[0],
        lambda request: ucomm.wait_any([request])[1],
        None,
    ]
    for number, ask in enumerate(asks):
        request = comm.irecv(1, out=np.zeros(2, int))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(request, 0.01)
        comm.send("now", 1)
        comm.probe(1)
        assert ((ask(request) if ask else await request) == number).all()
    await comm.ibarrier()


@on_loops()
async def test_a_cancelling_that_comes_after_the_match_loses_nothing_and_still_ends_the_task(comm):
    got = []

    async def collect():
        while True:
            got.append(await comm.irecv(comm.rank))

    task = asyncio.create_task(collect())
    await asyncio.sleep(0)
    comm.send("just in time", comm.rank)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled() and got == ["just in time"]
    comm.send("next", comm.rank)
    assert comm.recv(comm.rank) == "next"


@on_loops()
async def test_timeouts_around_a_trickle_lose_nothing(comm):
    got = []
    for number in range(100 * comm.rank):
        time.sleep(0.0005 * (number % 5))
        comm.send(np.full(1 if number % 3 else 100_000, number), 0)
    while comm.rank == 0 and len(got) < 100:
        try:
            async with asyncio.timeout(0.0005):
                got.append((await comm.irecv(1))[0])
        except TimeoutError:
            pass
    assert got == list(range(100 * (1 - comm.rank)))


@on_loops()
async def test_a_collective_outlives_a_cancelled_await(comm):
    if comm.rank:
        comm.recv(0)
    request = comm.iallreduce(1)
    if not comm.rank:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(request, 0.01)
        comm.send("now", 1)
    assert await request == 2


@on_loops("shm", "tcp")
async def test_mismatches_are_raised(comm):
    with pytest.raises(ucomm.MismatchError, match="allreduce"):
        await comm.dup().iallreduce(np.ones(2 + comm.rank))
    with pytest.raises(ucomm.MismatchError, match="root"):  # where nothing travels
        await comm.dup().ibcast(np.ones(2), root=1 - comm.rank)


@pytest.mark.lengthy
def test_a_dead_rank_fails_what_is_awaited(launch):
    code = """
        import asyncio, ucomm
        comm = ucomm.world()
        comm.barrier()
        async def main():
            if rank == 2:
                await comm.irecv(0)
                os.kill(os.getpid(), signal.SIGKILL)
            requests = comm.irecv(2), comm.irecv(), comm.iallreduce(1)
            outcomes = asyncio.gather(*requests, return_exceptions=True)
            await asyncio.sleep(0.01)
            if rank == 0:
                comm.send("now", 2)
            print([(type(error).__name__, error.ranks) for error in await outcomes])
            print(await (await comm.ishrink()).iallreduce(1))
        asyncio.run(main())
    """
    job = launch(3, code, "--keep-going").finish()
    assert sorted(job.out.splitlines()) == ["2"] * 2 + [str([("RankFailedError", (2,))] * 3)] * 2


@pytest.mark.libraries
def test_endpoints_on_uvloop(python):
    server = python(ECHO_SERVER.replace("asyncio.run(", "__import__('uvloop').run("))

    async def talk(port):
        endpoint = await aio.create_endpoint("127.0.0.1", port)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(endpoint.recv_future(), 0.01)
        for size in 0, 8, LARGE:
            await endpoint.send(pattern(size))
            assert np.array_equal(await endpoint.recv_future(), pattern(size))
        return endpoint

    async def outlive(endpoint):
        server.kill()
        with pytest.raises(aio.UCXConnectionReset):
            await endpoint.recv_future()

    port = int(run_in("uvloop", line_of, server))
    run_in("uvloop", talk, port)
    run_in("uvloop", outlive, run_in("uvloop", talk, port))
