"""Connecting, listening and closing, within one process."""

import asyncio
import logging
import socket
import threading

import numpy as np
import pytest
from support.endpoints import (
    EAGER,
    LARGE,
    SIZES,
    accepting,
    descriptors,
    in_loop,
    pair,
    pattern,
    started,
    until,
)

import ucomm
from ucomm import aio


async def echo(endpoint):
    while True:
        await endpoint.send(await endpoint.recv_obj())


async def round_trip(endpoint, data=b"ping"):
    await endpoint.send(data)
    assert await endpoint.recv_obj() == data


@in_loop
async def test_a_listener_says_where_it_is_and_its_endpoints_outlive_it():
    listener = aio.create_listener(echo)
    assert (listener.ip, listener.closed, listener.closed()) == ("127.0.0.1", False, False)
    async with await aio.create_endpoint(aio.get_address(), listener.port) as endpoint:
        await round_trip(endpoint)
        assert listener.active_clients == 1
        listener.close()
        listener.close()
        assert listener.closed and listener.closed() is True
        await round_trip(endpoint)
        assert endpoint.alive and not endpoint.closed and endpoint.closed() is False
    assert endpoint.closed and endpoint.closed() is True and not endpoint.alive
    await until(lambda: listener.active_clients == 0)
    with pytest.raises(aio.UCXUnreachable, match=f"127.0.0.1:{listener.port}: Connection refused"):
        await aio.create_endpoint("127.0.0.1", listener.port)


@in_loop
async def test_a_port_is_taken_until_its_listener_is_dropped():
    listener = aio.create_listener(echo, None, host="127.0.0.2")
    port = listener.port
    await round_trip(await aio.create_endpoint("127.0.0.2", port))
    with pytest.raises(ucomm.ConfigError, match=f"127.0.0.2:{port}: Address already in use"):
        aio.create_listener(echo, port, host="127.0.0.2")
    del listener
    assert aio.create_listener(echo, port, host="127.0.0.2").port == port


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: aio.create_listener(None), TypeError, "a function"),
        (lambda: aio.create_listener(echo, 65536), ValueError, "65536"),
        (lambda: aio.create_listener(echo, "80"), TypeError, "a port is an integer"),
        (lambda: aio.create_listener(echo, token=""), ucomm.ConfigError, "token is empty"),
        (lambda: aio.create_listener(echo, max_message_size=-1), ucomm.ConfigError, "size is -1"),
        (lambda: aio.get_endpoint(None, 1), TypeError, "a host is"),
        (lambda: aio.get_endpoint("127.0.0.1", 1, True, 0), ucomm.ConfigError, "timeout is 0"),
        (lambda: aio.get_address("absent0"), OSError, "absent0"),
        (aio.Endpoint, TypeError, "come from"),
        (aio.Listener, TypeError, "come from"),
    ],
)
def test_bad_arguments_are_named(call, error, text):
    with pytest.raises(error, match=text):
        call()


@in_loop
async def test_a_lazy_endpoint_connects_on_first_use_and_keeps_the_order():
    async with accepting() as (listener, accepted):
        unused = aio.get_endpoint("localhost", listener.port)
        endpoint = aio.get_endpoint("localhost", listener.port)
        uid = endpoint.uid
        await asyncio.sleep(0.01)
        assert accepted.empty() and not endpoint.closed and not endpoint.tag_probe()
        sends = [asyncio.create_task(endpoint.send(bytes([n]))) for n in range(5)]
        await endpoint.close()
        await asyncio.gather(*sends)
        server = await accepted.get()
        assert [(await server.recv_obj())[0] for _ in range(5)] == [0, 1, 2, 3, 4]
        assert len({uid, endpoint.uid, unused.uid, server.uid}) == 3
        await unused.close()
        with pytest.raises(aio.UCXCloseError):
            await unused.send(b"")
        assert accepted.empty()
        assert (await aio.get_endpoint(listener.ip, listener.port)).transport == "shm"


@in_loop
async def test_a_lazy_endpoint_that_cannot_connect_fails_every_use(unused_address):
    endpoint = aio.get_endpoint("127.0.0.1", int(unused_address.partition(":")[2]))
    calls = []
    endpoint.set_close_callback(calls.append, [1])
    for use in endpoint.send(b""), endpoint.recv_future():
        with pytest.raises(aio.UCXUnreachable, match="refused"):
            await use
    await endpoint.close()
    assert endpoint.closed and calls == [1]


@in_loop
async def test_a_listener_that_never_answers_times_out():
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        pytest.raises(aio.UCXTimedOutError, match=r"no answer in 0\.05 s"),
    ):
        await aio.create_endpoint(*silent.getsockname(), connect_timeout=0.05)


@pytest.mark.parametrize("transport", ["sysv", "tcp"])
@in_loop
async def test_what_was_sent_before_close_is_delivered(transport):
    aio.init({"TLS": transport})
    client, server = await pair()
    sends = [asyncio.create_task(client.send(pattern(size))) for size in SIZES]
    closing = await started(client.close())
    await until(lambda: server.closed)
    assert not closing.done()
    for size in SIZES:
        assert await server.recv_obj() == pattern(size).tobytes()
    await asyncio.gather(closing, *sends)
    for late in server.recv_obj(), server.send(b""), client.send(b""), client.recv_multi():
        with pytest.raises(aio.UCXCloseError):
            await late


@in_loop
async def test_close_gives_a_send_only_its_period_but_does_not_drop_it():
    client, server = await pair()
    send = await started(client.send(pattern(LARGE)))
    await client.close(period=10**6)
    assert await server.recv_obj() == pattern(LARGE).tobytes()
    await send


@pytest.mark.parametrize("ending", ["close", "abort", "drop"])
@in_loop
async def test_the_end_fails_what_is_pending_and_calls_back_once(ending):
    client, server = await pair()
    calls = []
    client.set_close_callback(calls.append, ["client"])
    server.set_close_callback(lambda side: calls.append(side), cb_kwargs={"side": "server"})
    pending = [server.recv(bytearray(1)), server.recv_obj(), server.am_recv(), server.recv_multi()]
    pending += [server.stream_recv(bytearray(1)), server.send(pattern(LARGE), tag=1)]
    pending += [server.recv(bytearray(1), tag=1, force_tag=True)]
    if ending != "drop":
        pending.append(client.recv_obj())
    tasks = [await started(each) for each in pending]
    if ending == "close":
        await client.close()
    if ending == "abort":
        client.abort()
    del client
    for outcome in await asyncio.gather(*tasks, return_exceptions=True):
        assert isinstance(outcome, aio.UCXCanceled) and isinstance(outcome, ucomm.ClosedError)
    await server.close()
    server.abort()
    server.set_close_callback(calls.append, ["late"])
    await asyncio.sleep(0)
    assert sorted(calls) == ["client", "late", "server"]


@in_loop
async def test_both_ends_close_with_sends_that_the_other_never_takes():
    ends = await pair()
    sends = [await started(end.send(pattern(LARGE))) for end in ends]
    await asyncio.gather(*(end.close(period=10**12) for end in ends))
    for send in sends:
        with pytest.raises(aio.UCXCloseError):
            await send


@in_loop
async def test_an_aborted_send_never_arrives_with_later_contents():
    client, server = await pair()
    data = pattern(LARGE)
    await client.send(b"before")
    send = await started(client.send(data))
    client.abort()
    with pytest.raises(aio.UCXCloseError):
        await send
    data[:] = 0
    assert await server.recv_obj() == b"before"
    with pytest.raises(aio.UCXConnectionReset, match=f"{LARGE} bytes is lost"):
        await server.recv_obj()


@in_loop
async def test_unread_messages_of_closed_endpoints_give_their_credit_back():
    for _ in range(5):
        client, server = await pair()
        for _ in range(15):
            await client.send(pattern(EAGER))  # these would wait for ever once the credit is gone
        await server.close()
        await until(lambda client=client: client.closed)


@in_loop
async def test_closing_after_a_number_of_receives():
    client, server = await pair()
    for _ in range(3):
        await client.send(b"x")
    await server.recv(bytearray(1))
    with pytest.raises(aio.UCXError, match="since 1 are done"):
        server.close_after_n_recv(0, count_from_ep_creation=True)
    server.close_after_n_recv(1)
    assert not server.closed
    await server.recv_obj()
    assert server.closed


@in_loop
async def test_a_handlers_exception_is_logged_and_ends_only_its_client(caplog):
    async def divide(endpoint):
        await endpoint.send(bytes([12 // (await endpoint.recv_obj())[0]]))

    listener = aio.create_listener(divide)
    unlucky, lucky = [await aio.create_endpoint(listener.ip, listener.port) for _ in range(2)]
    await unlucky.send(b"\0")
    with pytest.raises(aio.UCXCloseError):
        await unlucky.recv_obj()
    for endpoint in lucky, await aio.create_endpoint(listener.ip, listener.port):
        await endpoint.send(b"\4")
        assert await endpoint.recv_obj() == b"\3"
        await until(endpoint.closed)  # since the handler has let go of its end
    [record] = [each for each in caplog.records if each.levelno >= logging.WARNING]
    assert record.exc_info[0] is ZeroDivisionError


def test_listeners_and_endpoints_serve_one_run_after_another():
    async def connect():
        listener = aio.create_listener(ends.append)
        return listener, await aio.create_endpoint(listener.ip, listener.port)

    @in_loop
    async def use():
        another = await aio.create_endpoint(listener.ip, listener.port)
        await until(lambda: len(ends) == 2)
        for client, server in (endpoint, ends[0]), (another, ends.pop()):
            _, got = await asyncio.gather(client.send(pattern(LARGE)), server.recv_future())
            assert np.array_equal(got, pattern(LARGE))
        await started(ends[0].recv_obj())  # which the run's end cancels

    ends = []
    listener, endpoint = asyncio.run(connect())
    use()
    before = descriptors()
    for _ in range(5):
        use()
    assert descriptors() == before


@in_loop
async def test_loops_in_several_threads_share_the_process():
    async def client(port, seed):
        for round_ in range(10):
            async with aio.get_endpoint("127.0.0.1", port) as endpoint:
                for size in SIZES:
                    await round_trip(endpoint, pattern(size // 4, seed + round_).tobytes())

    def run(seed):
        try:
            asyncio.run(asyncio.wait_for(client(listener.port, seed), 60))
        except BaseException as error:
            failures.append(error)

    listener, failures = aio.create_listener(echo), []
    threads = [threading.Thread(target=run, args=[100 * n]) for n in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        await asyncio.to_thread(thread.join)
    assert failures == []


@in_loop
async def test_reset_closes_everything_and_starts_afresh():
    aio.progress()
    before = descriptors()
    listener = aio.create_listener(echo)
    endpoint = await aio.create_endpoint(listener.ip, listener.port)
    receives = [await started(endpoint.recv_obj()), await started(endpoint.send(pattern(LARGE), 1))]
    with pytest.raises(RuntimeError, match="call reset"):
        aio.init()
    aio.reset()
    assert listener.closed and endpoint.closed
    for receive in receives:
        with pytest.raises(aio.UCXCloseError):
            await receive
    del endpoint, receives, receive
    await until(lambda: descriptors() <= before)
    aio.init({"TLS": "tcp"})
    assert (await pair())[0].transport == "tcp"
