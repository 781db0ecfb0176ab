"""A process that ends before its receiver has taken what it sent: that arrives, or it fails."""

import asyncio
import subprocess

import pytest
from support.endpoints import LARGE, PRELUDE, ROUTES, accepting, in_loop, pattern

COUNT = 500
SMALL_SENDS = f"for seed in range({COUNT}): await endpoint.send(pattern(100, seed))"
CLOSING = (
    f"task = asyncio.create_task(endpoint.send(pattern({LARGE}))); await endpoint.close(period=1)"
)
IN_A_CHILD = """
import multiprocessing
child = multiprocessing.get_context("fork").Process(target=run)
child.start()
child.join()
sys.exit(child.exitcode)
"""


@pytest.fixture
def sender(python):
    """Starts a process that sends once told to, and returns it with our end."""

    async def sender(sending, ending="run()", **variables):
        async with accepting() as (listener, accepted):
            code = f"""
async def main():
    endpoint = await ucp.create_endpoint("127.0.0.1", {listener.port})
    await endpoint.recv_obj()
    print("connected", flush=True)
    os.read(0, 1)
    {sending}
def run():
    asyncio.run(main())
    print("sent", flush=True)
{ending}
"""
            process = python(PRELUDE + code, env=variables)
            endpoint = await accepted.get()
        await endpoint.send(b"")
        await asyncio.to_thread(process.read_until, b"connected\n")
        return process, endpoint

    return sender


def tell_to_send(process):
    process.stdin.write(b"\n")
    process.stdin.flush()
    process.read_until(b"sent\n")


@pytest.mark.parametrize("route", ROUTES)
@in_loop
async def test_the_exit_waits_for_a_busy_receiver(sender, route):
    process, endpoint = await sender(SMALL_SENDS, **ROUTES[route])
    tell_to_send(process)
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.2)
    for seed in range(COUNT):
        assert await endpoint.recv_obj() == pattern(100, seed).tobytes()
    await asyncio.to_thread(process.succeed)


@pytest.mark.parametrize("ending", ["run()", "run(); ucp.reset()"])
@in_loop
async def test_a_send_that_close_has_left_in_the_background_is_delivered(sender, ending):
    process, endpoint = await sender(CLOSING, ending)
    tell_to_send(process)
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.2)
    assert await endpoint.recv_obj() == pattern(LARGE).tobytes()
    await asyncio.to_thread(process.succeed)


@in_loop
async def test_a_receiver_that_closes_is_not_waited_for(sender):
    process, endpoint = await sender(CLOSING)
    tell_to_send(process)
    await endpoint.close()
    await asyncio.to_thread(process.succeed)


@pytest.mark.lengthy
@in_loop
async def test_giving_up_on_a_receiver_is_a_failure(sender):
    statuses = {"run()": 1, "run(); sys.exit(7)": 7, IN_A_CHILD: 1, "run(); ucp.reset()": 1}
    senders = await asyncio.gather(
        *(sender(SMALL_SENDS, ending, UCOMM_FAILURE_TIMEOUT="3") for ending in statuses)
    )
    for process, _ in senders:
        tell_to_send(process)
    for (process, _), status in zip(senders, statuses.values(), strict=True):
        assert process.finish().returncode == status
        assert "messages may be lost: their receiver has taken none for 3 s" in process.err
    assert "ConnectionLost: reset: " in process.err


@in_loop
async def test_interrupting_the_wait_is_a_failure(sender):
    ending = """
from ucomm.aio.context import ApplicationContext
def interrupt(_):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.raise_signal(signal.SIGINT)
run()
ApplicationContext.progress = interrupt
"""
    process, _ = await sender(SMALL_SENDS, ending)
    tell_to_send(process)
    assert process.finish().returncode == 1 and "KeyboardInterrupt" in process.err
