"""Endpoints between processes: crowds, long lives, deaths and exits."""

import asyncio
import contextlib
import os
import pickle
import random
import re
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support.endpoints import (
    EAGER,
    ECHO_SERVER,
    LARGE,
    PRELUDE,
    ROUTES,
    SIZES,
    accepting,
    descriptors,
    in_loop,
    line_of,
    pattern,
    started,
    until,
)

import ucomm
from ucomm import aio
from ucomm.aio import context

on_routes = pytest.mark.parametrize("route", ROUTES)


async def echo_server(python, route="shm"):
    process = python(ECHO_SERVER, env=ROUTES[route])
    return process, int(await line_of(process))


def client(python, port, body, route="shm"):
    """A process that runs the body with ``endpoint`` connected."""
    head = f"async def main():\n    endpoint = await ucp.create_endpoint('127.0.0.1', {port})\n"
    lines = "".join(f"    {line.strip()}\n" for line in body.strip().splitlines())
    return python(f"{PRELUDE}{head}{lines}asyncio.run(main())", env=ROUTES[route])


async def succeed(process):
    return await asyncio.to_thread(process.succeed)


async def round_trip(endpoint, data):
    await endpoint.send(data)
    await endpoint.recv(out := np.zeros_like(data))
    assert np.array_equal(out, data)


def status_of(pid, field):
    return int(re.search(rf"\n{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def descriptors_of(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))


@pytest.mark.lengthy
@on_routes
@in_loop
async def test_200_clients_at_once(python, route):
    server, port = await echo_server(python, route)
    before = descriptors()
    endpoints = await asyncio.gather(*(aio.create_endpoint("127.0.0.1", port) for _ in range(200)))
    assert {endpoint.transport for endpoint in endpoints} == {route}
    assert descriptors() - before < 30

    async def talk(seed, endpoint):
        async with endpoint:
            for size in 8, 30_000, 300_000:
                await round_trip(endpoint, pattern(size, seed))

    await asyncio.gather(*map(talk, range(200), endpoints))
    await succeed(server)


@in_loop
async def test_large_transfers_that_never_wait_still_let_the_loop_run(python):
    server, port = await echo_server(python)
    async with aio.get_endpoint("127.0.0.1", port) as endpoint:
        for data in pattern(EAGER), pattern(LARGE):
            await round_trip(endpoint, data)
            turn = asyncio.ensure_future(asyncio.sleep(0))
            for _ in range(50):
                await round_trip(endpoint, data)
            assert turn.done()
    await succeed(server)


@pytest.mark.slow
@pytest.mark.unsanitized
@in_loop
async def test_2000_connections_in_turn_leave_nothing_behind(python):
    server, port = await echo_server(python)
    data = pattern(100)

    async def usage_after(cycles):
        for number in range(cycles):
            endpoint = await aio.create_endpoint("127.0.0.1", port)
            await round_trip(endpoint, data)
            await endpoint.send(data, tag="never read")
            if number % 3:  # else it is just dropped
                await endpoint.close() if number % 3 == 1 else endpoint.abort()
        await round_trip(endpoint := await aio.create_endpoint("127.0.0.1", port), data)
        pids = os.getpid(), server.pid
        return [descriptors(), descriptors_of(server.pid)], [status_of(p, "RssAnon") for p in pids]

    open_before, kibibytes_before = await usage_after(300)
    open_after, kibibytes_after = await usage_after(2000)
    assert open_after == open_before
    assert max(np.subtract(kibibytes_after, kibibytes_before)) < 256  # 131 bytes for each
    await succeed(server)


@pytest.mark.lengthy
@pytest.mark.unsanitized
@on_routes
@in_loop
async def test_processes_that_come_and_go_leave_nothing_behind(python, route, monkeypatch):
    monkeypatch.setattr(context, "_QUARANTINE_SECONDS", 0)

    async def echo(endpoint):
        await endpoint.send(await endpoint.recv_future())
        slots.add(endpoint._channel.ep.peer_index)
        await endpoint.recv_obj()

    slots = set()
    listener = aio.create_listener(echo)
    code = f"""
async def visit(seed):
    endpoint = await ucp.create_endpoint("127.0.0.1", {listener.port})
    await endpoint.send(pattern(300_000, seed))
    assert (await endpoint.recv_future() == pattern(300_000, seed)).all()
    await endpoint.send(b"", tag="never read")
for visits in 2, 30:
    for seed in range(visits):
        asyncio.run(visit(seed))
        ucp.reset()  # which makes it a new process to its peers
    print(flush=True)
    input()
"""
    process = python(PRELUDE + code, env=ROUTES[route])
    usage = []
    for _ in range(2):
        await line_of(process)
        await until(lambda: not context.get_app_context().connections)
        await asyncio.sleep(0.01)
        usage.append((descriptors(), Path("/proc/self/maps").read_text().count("SYSV")))
        os.write(process.stdin.fileno(), b"\n")
    assert usage[0] == usage[1] and len(slots) < 10
    await succeed(process)


@in_loop
async def test_a_peer_that_has_gone_holds_no_descriptor_though_its_endpoint_is_kept(python):
    async with accepting() as (listener, accepted):
        await aio.create_endpoint(listener.ip, listener.port)  # UCX's first use opens some
        await accepted.get()
        before = descriptors()
        await succeed(client(python, listener.port, "await endpoint.send(b'unread')"))
        endpoint = await accepted.get()
        await until(lambda: descriptors() <= before)
        assert await endpoint.recv_obj() == b"unread"


@pytest.mark.lengthy
@in_loop
async def test_an_idle_listener_never_wakes(python):
    server, port = await echo_server(python)
    async with aio.get_endpoint("127.0.0.1", port) as endpoint:
        await round_trip(endpoint, pattern(LARGE))

        def switches():
            tasks = [f"{server.pid}/task/{task}" for task in os.listdir(f"/proc/{server.pid}/task")]
            kinds = "voluntary_ctxt_switches", "nonvoluntary_ctxt_switches"
            return sum(status_of(task, kind) for task in tasks for kind in kinds)

        def is_asleep():
            threads = Path(f"/proc/{server.pid}/task").glob("*/status")
            return all("\nState:\tS" in thread.read_text() for thread in threads)

        async with asyncio.timeout(30):
            before = None
            while before != (before := switches()) or not is_asleep():  # not just short of a core
                await asyncio.sleep(0.2)
        await asyncio.sleep(1.1)
        assert switches() == before
        assert is_asleep()
        await round_trip(endpoint, pattern(8))


@on_routes
@in_loop
async def test_a_death_fails_what_is_pending_and_calls_back_once(python, route):
    async with accepting() as (listener, accepted):
        body = f"""
            await endpoint.send(b"last words", tag="early")
            await endpoint.flush()
            unfinished = asyncio.create_task(endpoint.send(pattern({LARGE}), tag="large"))
            await asyncio.sleep(0)
            await endpoint.send(b"")
            if not os.fork(): sys.stdin.read(), os._exit(0)  # a child that outlives it
            await asyncio.sleep(100)
        """
        process = client(python, listener.port, body, route)
        endpoint = await accepted.get()
    calls = []
    endpoint.set_close_callback(lambda: calls.append(1))
    await endpoint.recv_obj()
    pending = [endpoint.recv(bytearray(1)), endpoint.recv_future(), endpoint.am_recv()]
    pending += [endpoint.send(pattern(LARGE)), endpoint.send_multi([pattern(LARGE)])]
    tasks = [await started(each) for each in [*pending, endpoint.flush()]]
    process.kill()  # and nobody reaps it
    for outcome in await asyncio.gather(*tasks, return_exceptions=True):
        assert isinstance(outcome, aio.UCXConnectionReset), outcome
        assert isinstance(outcome, ucomm.TransportError) and "has ended" in str(outcome)
    assert endpoint.closed
    assert await endpoint.recv_obj(tag="early") == b"last words"
    with pytest.raises(aio.UCXConnectionReset, match="is lost"):
        await endpoint.recv_obj(tag="large")
    with pytest.raises(aio.UCXConnectionReset):
        await endpoint.send(b"")
    await endpoint.close()
    assert calls == [1]


@pytest.mark.lengthy
@on_routes
@in_loop
async def test_clients_killed_in_mid_message_harm_no_other(python, route, capfd):
    server, port = await echo_server(python, route)
    endpoint = await aio.create_endpoint("127.0.0.1", port)
    body = """
        data = np.ones(32 << 20, "u1")
        print(flush=True)
        while True: await endpoint.send(data), await endpoint.recv(data)
    """
    for victim in [client(python, port, body) for _ in range(3)]:
        await line_of(victim)
        await asyncio.sleep(random.uniform(0.01, 0.05))
        victim.kill()
        await round_trip(endpoint, pattern(LARGE))
    await endpoint.close()
    await succeed(server)
    assert capfd.readouterr().err == ""


@on_routes
@in_loop
async def test_a_timeout_gives_the_buffer_back_though_the_sender_has_stopped(python, route):
    async with accepting() as (listener, accepted):
        body = f"""
            sending = asyncio.create_task(endpoint.send(pattern({LARGE})))
            await asyncio.sleep(0)
            await endpoint.send(b"", tag="announced")
            await endpoint.recv_obj()
            os.kill(os.getpid(), signal.SIGSTOP)
            await sending
            await endpoint.close()
        """
        process = client(python, listener.port, body, route)
        endpoint = await accepted.get()
    await endpoint.recv_obj(tag="announced")
    await endpoint.send(b"stop")
    await until(lambda: "\nState:\tT" in Path(f"/proc/{process.pid}/status").read_text())
    abandoned = np.zeros(LARGE, np.uint8)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(endpoint.recv(abandoned), 0.02)
    process.send_signal(signal.SIGCONT)
    assert await endpoint.recv_obj() == pattern(LARGE).tobytes()
    assert not abandoned.any()
    await succeed(process)


@pytest.mark.parametrize("ending", ["await endpoint.close(); os._exit(0)", "pass"])
@on_routes
@in_loop
async def test_what_a_process_sent_is_received_after_its_exit(python, route, ending):
    async with accepting() as (listener, accepted):
        body = f"for seed in range(30): await endpoint.send(pattern({EAGER}, seed))\n{ending}"
        await succeed(client(python, listener.port, body, route))
        endpoint = await accepted.get()
    await until(lambda: not context.get_app_context().connections)
    for seed in range(30):
        assert await endpoint.recv_obj() == pattern(EAGER, seed).tobytes()
    with pytest.raises(aio.UCXCanceled):
        await endpoint.recv_obj()


@in_loop
async def test_a_client_on_the_host_closes_and_exits_while_the_listeners_loop_is_blocked(python):
    async with accepting() as (listener, accepted):
        body = "await endpoint.send(b'bye')\nawait endpoint.close(period=10**12)"
        process = client(python, listener.port, body)
        endpoint = await accepted.get()
    process.succeed()
    assert await endpoint.recv_obj() == b"bye"


@in_loop
async def test_a_handler_that_blocks_at_once_does_not_hold_up_the_clients_first_send(python):
    accepted = asyncio.Queue()

    def block(endpoint):
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(30)
        accepted.put_nowait((endpoint, process.returncode))

    with aio.create_listener(block) as listener:
        body = "await endpoint.send(b'bye')\nawait endpoint.close(period=10**12)"
        process = client(python, listener.port, body)
        endpoint, status = await accepted.get()
    assert status == 0
    assert await endpoint.recv_obj() == b"bye"


@on_routes
@in_loop
async def test_worker_addresses_pickle_and_travel_as_buffers(python, route):
    address = aio.get_worker_address()
    assert address == aio.get_worker_address() and address.length == len(bytes(address))
    code = f"""
import pickle
async def main():
    endpoint = await ucp.create_endpoint_from_worker_address(pickle.loads({pickle.dumps(address)}))
    await endpoint.send(ucp.get_worker_address(), tag=0, force_tag=True)
    for size in {SIZES}:
        await endpoint.recv(out := np.empty(size, "u1"), tag=1, force_tag=True)
        assert (out == pattern(size)).all()
    await endpoint.send(b"bye", tag=2)
asyncio.run(main())
"""
    process = python(PRELUDE + code, env=ROUTES[route])
    await aio.recv(theirs := np.empty(address.length, np.uint8), tag=0)
    endpoint = await aio.create_endpoint_from_worker_address(
        aio.get_ucx_address_from_buffer(theirs)
    )
    with pytest.raises(ValueError, match="only tagged"):
        await endpoint.send(b"")
    for size in SIZES:
        await endpoint.send(pattern(size), tag=1, force_tag=True)
    await succeed(process)
    await until(endpoint.closed)
    await aio.recv(farewell := bytearray(3), tag=2)
    assert farewell == b"bye"
    with pytest.raises(aio.UCXUnreachable):
        await aio.create_endpoint_from_worker_address(theirs)


def test_a_forked_child_has_its_own_endpoints_and_not_the_parents(python):
    code = """
import multiprocessing
async def echo(endpoint):
    while True:
        await endpoint.send(await endpoint.recv_obj())
async def round_trip(endpoint):
    await endpoint.send(pattern(500_000))
    assert await endpoint.recv_obj() == pattern(500_000).tobytes()
async def in_child(port, inherited):
    try:
        await inherited.send(b"")
    except ucp.UCXCloseError as error:
        print(error, flush=True)
    await inherited.close()
    await round_trip(ucp.get_endpoint("127.0.0.1", port))
async def main():
    listener = ucp.create_listener(echo)
    endpoint = await ucp.create_endpoint("127.0.0.1", listener.port)
    run = lambda: asyncio.run(in_child(listener.port, endpoint))
    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    await asyncio.to_thread(child.join)
    await round_trip(endpoint)
    await round_trip(ucp.get_endpoint("127.0.0.1", listener.port))
    sys.exit(child.exitcode)
asyncio.run(main())
"""
    output = python(PRELUDE + code, env={"PYTHONWARNINGS": "ignore"}).succeed()
    assert output == "send: the endpoint belongs to the parent of this process\n"


@pytest.mark.parametrize("flags", [[], ["--blind"]])
def test_the_example_echoes(start, flags):
    example = Path(__file__).parents[2] / "examples" / "echo.py"
    output = start(example, *flags, stdin=subprocess.DEVNULL).succeed()
    assert re.findall(r"(\d+) bytes came back as numpy by shm", output) == ["8", "65536", "4194304"]
