"""A receive may be cancelled at any point, and no message is lost or changed by that."""

import asyncio
import itertools

import numpy as np
import pytest
from support.endpoints import EAGER, LARGE, SMALL, in_loop, pair, pattern, started

from ucomm import aio


async def sized(endpoint, nbytes):
    out = np.zeros(nbytes, np.uint8)
    try:
        await endpoint.recv(out)
        return out.copy()
    finally:
        out[:] = 255  # it is the caller's again
        given_back.append(out)


async def streamed(endpoint, nbytes):
    await endpoint.stream_recv(out := np.zeros(nbytes, np.uint8))
    return out


async def framed(endpoint, _nbytes):
    return np.concatenate(await endpoint.recv_multi())


async def in_halves(endpoint, data):
    await asyncio.gather(*map(endpoint.stream_send, np.array_split(data, 2)))


given_back = []
WAYS = {
    "recv": (lambda e, data: e.send(data), sized),
    "recv_future": (lambda e, data: e.send(data), lambda e, _: e.recv_future()),
    "recv_obj": (lambda e, data: e.send_obj(data), lambda e, _: e.recv_obj()),
    "am_recv": (lambda e, data: e.am_send(data), lambda e, _: e.am_recv()),
    "recv_multi": (lambda e, data: e.send_multi(np.array_split(data, 3)), framed),
    "stream_recv": (in_halves, streamed),
}


@pytest.mark.lengthy
@pytest.mark.parametrize("transport", ["sysv", "tcp"])
@pytest.mark.parametrize("nbytes", [SMALL, EAGER, LARGE])
@pytest.mark.parametrize("way", WAYS)
@in_loop
async def test_a_receive_is_cancelled_at_every_turn_of_the_loop(way, nbytes, transport):
    aio.init({"TLS": transport})
    send, receive = WAYS[way]
    client, server = await pair()
    for turns in itertools.chain(range(8), (2**power for power in itertools.count(3))):
        data = pattern(nbytes, turns)
        first = asyncio.ensure_future(receive(server, nbytes))
        sending = asyncio.ensure_future(send(client, data))
        for _ in range(turns):
            await asyncio.sleep(0)
        was_in_time = first.cancel()
        await asyncio.wait([first])
        got = await receive(server, nbytes) if first.cancelled() else first.result()
        assert bytes(got) == data.tobytes()
        await sending
        assert all((out == 255).all() for out in given_back)
        given_back.clear()
        if not was_in_time:
            break
    assert turns > 0


@in_loop
async def test_timeouts_around_a_trickle_lose_and_reorder_nothing():
    client, server = await pair()

    async def trickle():
        for number in range(150):
            await asyncio.sleep(0.0005 * (number % 5))
            await client.send(np.full(1 if number % 3 else 100_000, number))

    sending = asyncio.create_task(trickle())
    got, timeouts, out = [], 0, np.zeros(100_000, int)
    while len(got) < 150:
        try:
            await asyncio.wait_for(server.recv(out), 0.0005)
            got.append(int(out[0]))
        except TimeoutError:
            timeouts += 1
    await sending
    assert got == list(range(150)) and timeouts


@in_loop
async def test_a_future_that_finishes_as_its_awaiter_is_cancelled_loses_nothing():
    client, server = await pair()
    got = []

    async def collect():
        future = server.recv_future()
        future.add_done_callback(lambda _: task.cancel())
        got.append(await future)
        await asyncio.Event().wait()

    task = await started(collect())
    await client.send(b"just in time")
    await asyncio.wait([task])
    assert got == [b"just in time"] and task.cancelled()


@in_loop
async def test_the_next_in_line_gets_a_cancelled_receives_message():
    client, server = await pair()
    first, second = await started(server.recv_obj()), await started(server.recv_obj())
    never_started = server.recv_future()
    never_started.cancel()
    third = await started(server.recv_obj())
    await client.send(b"1")
    await client.send(b"2")
    first.cancel()
    assert [await second, await third] == [b"1", b"2"]


@in_loop
async def test_a_cancelled_send_is_still_delivered():
    client, server = await pair()
    (await started(client.send(pattern(LARGE)))).cancel()
    await client.send(b"after")
    assert await server.recv_obj() == pattern(LARGE).tobytes()
    assert await server.recv_obj() == b"after"


@in_loop
async def test_connecting_is_cancelled_at_every_turn_of_the_loop():
    ends = []
    listener = aio.create_listener(ends.append)
    kept = None
    for has_link in False, True:
        for turns in range(14):
            connecting = asyncio.create_task(aio.create_endpoint(listener.ip, listener.port))
            for _ in range(turns):
                await asyncio.sleep(0)
            connecting.cancel()
            await asyncio.wait([connecting])
        del connecting
        if not has_link:
            kept = await aio.create_endpoint(listener.ip, listener.port)
    await kept.send(b"alive")
    outcomes = await asyncio.gather(*(end.recv_obj() for end in ends), return_exceptions=True)
    assert [each for each in outcomes if not isinstance(each, aio.UCXCanceled)] == [b"alive"]
