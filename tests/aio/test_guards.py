"""Whom a listener admits, where it listens, and what it refuses of those whom it has admitted."""

import asyncio
import contextlib
import ctypes
import os
import pickle
import socket
import struct
import tracemalloc

import numpy as np
import pytest
from support import forgery
from support.endpoints import (
    ECHO_SERVER,
    LARGE,
    PRELUDE,
    accepting,
    descriptors,
    in_loop,
    line_of,
    pair,
    pattern,
    started,
    until,
)
from support.networks import require_namespaces

from ucomm import aio
from ucomm._util.auth import proof
from ucomm.aio import address_check, context, handshake
from ucomm.aio.config import Scope, Settings
from ucomm.aio.peer_connection import ControlKind
from ucomm.aio.tags import Kind, context_of
from ucomm.core.ucx import loader

AS_BYTES, AS_OBJECT, OPAQUE, FOLLOWS = 3, 7, 255, 4
PING, PONG = (struct.pack("<BQ", word, 0) for word in (ControlKind.PING, ControlKind.PONG))
HeaderHandler = ctypes.CFUNCTYPE(ctypes.c_int8, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


class Stranger(forgery.Forger):
    """Goes through the handshake by hand, and then sends any envelope by a bare UCX worker."""

    def __init__(self):
        self._ucp = loader.load()
        self._ucp.ucp_am_send_nbx.restype = ctypes.c_ssize_t
        self._worker, self._endpoint = ctypes.c_void_p(), ctypes.c_void_p()
        self._kept = [HeaderHandler(self._hear)]
        self.is_pinged = False
        with loader.defaults_applied(Settings()._defaults(Scope.HOST)):
            self.address = bytes(forgery.SECRET_BYTES) + self._open()

    def _hear(self, _, header, length):
        self.is_pinged |= ctypes.string_at(header, length).endswith(PING)
        return 0

    async def knock(self, port, address):
        """Run the handshake up to the exchange of ConnectInfo."""
        self.reader, self.writer = await asyncio.open_connection("127.0.0.1", port)
        nonce = handshake.HELLO.unpack(await self.reader.readexactly(handshake.HELLO.size))[1]
        ours = proof(b"", b"aio client", nonce, bytes(16))
        self.writer.write(handshake.RESPONSE.pack(bytes(16), ours, os.urandom(16), True))
        info = (await self.reader.readexactly(33 + handshake.CONNECT_INFO.size))[33:]
        _, _, self.peer_index, self.channel, length = handshake.CONNECT_INFO.unpack(info)
        self.listeners_address = await self.reader.readexactly(length)
        self.writer.write(handshake.CONNECT_INFO.pack(True, bytes(8), 1, 1, len(address)) + address)

    async def enter(self, port):
        self.is_pinged = False
        await self.knock(port, self.address)
        self._kept.append(
            ctypes.create_string_buffer(self.listeners_address[forgery.SECRET_BYTES :])
        )
        remote = forgery._parameters("QPi", 0b11, ctypes.addressof(self._kept[-1]), 1)
        self._call("ucp_ep_create", self._worker, remote, ctypes.byref(self._endpoint))
        self._keep_going()
        await until(lambda: self.is_pinged)
        self._send_envelope(context_of(0, Kind.CONTROL), AS_BYTES, 0, label=PONG)
        assert await self.reader.read(1) == handshake.KEEP

    def _keep_going(self):
        self.progress()
        asyncio.get_running_loop().call_later(0.001, self._keep_going)

    def announce(self, *description, **details):
        self._send_envelope(context_of(self.channel, Kind.PLAIN), *description, **details)

    def _send_envelope(
        self, context, form, nbytes, data=b"", flags=0, dtype=OPAQUE, shape=(), label=b""
    ):
        context = context << 1 | 1  # the engine's, as for a team's collectives
        header = struct.pack("iiQq", self.peer_index, 0, context, 0)
        header += struct.pack(
            f"4BIq{len(shape)}q", form, dtype, len(shape), flags, 0, nbytes, *shape
        )
        self.send(forgery.ENVELOPE, header + label, data)


@pytest.fixture(scope="module")
def stranger():
    return Stranger()


@pytest.mark.parametrize(("ours", "theirs"), [("a", "b"), ("a", None), (None, "a")])
@in_loop
async def test_another_token_is_refused_before_ucx_starts(ours, theirs):
    async with accepting(token=ours) as (listener, accepted):
        with pytest.raises(aio.UCXRejectedError, match="same token"):
            await aio.create_endpoint(listener.ip, listener.port, token=theirs)
        assert accepted.empty() and not context.get_app_context().connections
        await aio.create_endpoint(listener.ip, listener.port, token=ours)


@in_loop
async def test_the_environment_gives_the_token_and_the_host(monkeypatch):
    monkeypatch.setenv("UCXPY_IFNAME", "lo")
    assert aio.get_address() == aio.get_address("lo") == "127.0.0.1"
    monkeypatch.setenv("UCOMM_AIO_TOKEN", "secret")
    monkeypatch.setenv("UCOMM_AIO_HOST", "127.0.0.3")
    async with accepting() as (listener, _):
        assert listener.ip == aio.get_address() == "127.0.0.3"
        await aio.create_endpoint(listener.ip, listener.port, token=b"secret")
        with pytest.raises(aio.UCXRejectedError):
            await aio.create_endpoint(listener.ip, listener.port, token="other")


@pytest.mark.parametrize(
    ("greeting", "text"),
    [
        (b"HTTP/1.1 400 Bad Request\r\n", "no ucomm listener"),
        (handshake.MAGIC + bytes(48) + b"+" + bytes(32), "could not prove"),
    ],
)
@in_loop
async def test_a_false_listener_is_refused(greeting, text):
    async def pretend(reader, writer):
        writer.write(greeting)
        with contextlib.suppress(ConnectionResetError):
            await reader.read(1000)
        writer.close()

    async with await asyncio.start_server(pretend, "127.0.0.1", 0) as server:
        with pytest.raises(aio.UCXRejectedError, match=text):
            await aio.create_endpoint(*server.sockets[0].getsockname(), token="secret")
        await until(lambda: len(asyncio.all_tasks()) == 1)


@in_loop
async def test_garbage_and_silence_do_not_keep_clients_out(monkeypatch):
    monkeypatch.setattr("ucomm.aio.listener.MAX_HANDSHAKES", 8)
    async with accepting(token="secret") as (listener, accepted):
        before = descriptors()
        strangers = [socket.create_connection((listener.ip, listener.port)) for _ in range(40)]
        for seed, each in enumerate(strangers[::2]):
            each.sendall(pattern(10 * seed, seed))
        await until(lambda: 40 < descriptors() - before <= 48)
        await aio.create_endpoint(listener.ip, listener.port, token="secret")
        await accepted.get()
        assert accepted.empty()
        for each in strangers:
            each.close()


@in_loop
async def test_a_silent_client_is_dropped_in_time():
    async with accepting(connect_timeout=0.05) as (listener, _):
        reader, writer = await asyncio.open_connection(listener.ip, listener.port)
        assert len(await reader.read()) == handshake.HELLO.size
        writer.close()


@in_loop
async def test_a_listener_without_descriptors_turns_clients_away_and_recovers(python):
    squeeze = """
    import resource
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
    hoard = [os.open("/", os.O_RDONLY) for _ in range(201 - len(os.listdir("/proc/self/fd")))]
    print(listener.port, flush=True)
    await asyncio.to_thread(input)
    for descriptor in hoard:
        os.close(descriptor)
    print(listener.port"""
    warmed = ECHO_SERVER.replace(
        "    listener =", "    await asyncio.to_thread(int)\n    listener ="
    )
    server = python(warmed.replace("\n    print(listener.port", squeeze))
    port = int(await line_of(server))
    with pytest.raises(aio.UCXNotConnected):
        await aio.create_endpoint("127.0.0.1", port)
    os.write(server.stdin.fileno(), b"\n")
    await line_of(server)
    await (await aio.create_endpoint("127.0.0.1", port)).close()
    assert "ulimit -n" in (await asyncio.to_thread(server.finish)).err


@in_loop
async def test_a_size_above_the_limit_is_refused_before_allocating():
    client, server = await pair(max_message_size=LARGE - 1)
    data = pattern(LARGE)
    sends = [client.send(data), client.am_send(data), client.stream_send(data)]
    sends += [client.send_multi([data[: LARGE // 2], data[LARGE // 2 :]])]
    sends = [await started(send) for send in sends]
    aio.register_am_allocator(lambda _: pytest.fail("it allocated"), "host")
    receives = [
        server.recv_future,
        lambda: server.recv_obj(allocator=lambda _: pytest.fail("it allocated")),
        server.am_recv,
        lambda: server.stream_recv(bytearray(1)),
        server.recv_multi,
    ]
    tracemalloc.start()
    try:
        for receive in receives:
            with pytest.raises(aio.UCXExceedsLimitError, match=f"max_message_size is {LARGE - 1}"):
                await receive()
        assert tracemalloc.get_traced_memory()[1] < LARGE // 4
    finally:
        tracemalloc.stop()
    await server.recv(out := np.zeros_like(data))  # the caller's own buffer may have any size
    assert np.array_equal(out, data)
    server.max_message_size = 2 * LARGE
    assert np.array_equal(np.concatenate(await server.recv_multi()), data)
    await server.close()
    outcomes = await asyncio.gather(*sends, return_exceptions=True)
    assert [isinstance(each, aio.UCXCloseError) for each in outcomes] == [False, True, True, False]


@in_loop
async def test_the_default_limit_refuses_an_empty_claim_of_a_petabyte(stranger):
    async with accepting() as (listener, accepted):
        await stranger.enter(listener.port)
        endpoint = await accepted.get()
    stranger.announce(AS_BYTES, 1 << 50, flags=FOLLOWS)
    with pytest.raises(aio.UCXExceedsLimitError, match=f"{1 << 50} bytes.* is {4 << 30}"):
        await endpoint.recv_future()
    stranger.writer.close()


class Trap:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


@pytest.mark.parametrize("receive", [lambda e: e.recv_future(), lambda e: e.recv(bytearray(999))])
@in_loop
async def test_a_message_that_calls_itself_a_pickle_ends_only_its_link(stranger, receive):
    client, server = await pair()
    async with accepting() as (listener, accepted):
        await stranger.enter(listener.port)
        endpoint = await accepted.get()
    trap = pickle.dumps(Trap())
    stranger.announce(AS_BYTES, len(trap), trap)
    assert await endpoint.recv_future() == trap
    stranger.announce(AS_OBJECT, len(trap), trap)
    with pytest.raises(aio.UCXConnectionReset):
        await receive(endpoint)
    assert await stranger.reader.read() == b""
    await client.send(b"fine")
    assert await server.recv_obj() == b"fine"
    stranger.writer.close()


@in_loop
async def test_a_shape_that_belies_the_size_gives_plain_bytes(stranger):
    async with accepting() as (listener, accepted):
        await stranger.enter(listener.port)
        endpoint = await accepted.get()
    for dtype, shape in (1, (1 << 40,)), (1, (-2, -4)), (200, (8,)), (1, (1 << 62, 1 << 62)):
        stranger.announce(0, 8, bytes(range(8)), dtype=dtype, shape=shape)
        np.testing.assert_array_equal(
            await endpoint.recv_future(), np.arange(8, dtype="u1"), strict=True
        )
    stranger.writer.close()


@pytest.mark.parametrize(
    "words", [[], [1], [1, 1 << 40], [1, -1], [-1, 0], [1, 1, 1 << 60, 0], [1, 1, -1, 0], [1, 0, 0]]
)
@in_loop
async def test_a_malformed_list_of_frames_ends_its_endpoint(words):
    client, server = await pair()
    key = context_of(client._channel.number, Kind.MULTI), 0
    client._channel.post("garbling", *key, np.array(words, "i8"))
    with pytest.raises(aio.UCXConnectionReset, match="malformed list"):
        await server.recv_multi()
    assert server.closed


@in_loop
async def test_a_malformed_ucx_address_never_reaches_ucx(stranger):
    good = stranger.address
    bad = [b"", good[:1], good[:20], good[:-1], good + b"\0", b"\xff" * 4000]
    bad.append(good[:16] + b"\x2f" + good[17:])  # UCX's part follows the worker's secret
    async with accepting() as (listener, accepted):
        for address in [*bad, *(pattern(len(good), seed).tobytes() for seed in range(5))]:
            await stranger.knock(listener.port, address)
            assert await stranger.reader.read(1) == handshake.UNABLE
            stranger.writer.close()
        assert accepted.empty() and not context.get_app_context().connections


@pytest.mark.parametrize(
    "options", [{}, {"ADDRESS_VERSION": "v2"}, {"ADDRESS_DEBUG_INFO": "y"}, {"UNIFIED_MODE": "y"}]
)
def test_each_format_of_ucx_address_is_sound_only_when_whole(options):
    from ucomm.core.transport.admission import ucx_address

    workers = [Settings(options).new_worker(scope) for scope in (None, Scope.HOST)]
    for address in [ucx_address(worker.address) for worker in workers]:
        assert address_check.is_valid(address, address)
        assert not any(
            address_check.is_valid(address[:cut], address) for cut in range(len(address))
        )
    for worker in workers:
        worker.leave()


@in_loop
async def test_a_damaged_worker_address_is_refused():
    good = aio.get_worker_address()
    for bad in b"", good[:-1], good + b"\0", good[:9] + bytes([good[9] ^ 1]) + good[10:]:
        with pytest.raises(ValueError, match="what get_worker_address returned"):
            await aio.create_endpoint_from_worker_address(bad)
    assert good[12:40].hex() not in repr(good) and "\\x" not in repr(good)


@pytest.mark.lengthy
def test_ucx_listens_only_as_far_as_its_peers_are(python):
    """In a network of its own, which has a second address."""
    code = """
import socket, subprocess
def listening():
    rows = [row.split() for row in open("/proc/net/tcp")][1:]
    return sorted(socket.inet_ntoa(bytes.fromhex(r[1][:8])[::-1]) for r in rows if r[3] == "0A")
async def visit(host, port):
    visitor = f'''
import asyncio, ucomm.aio as ucp
async def main():
    await ucp.get_endpoint({host!r}, {port}).recv_obj()
asyncio.run(main())
'''
    environment = os.environ | {"UCOMM_HOST": "elsewhere"}
    await asyncio.to_thread(
        subprocess.run, [sys.executable, "-c", visitor], env=environment, check=True)
async def main():
    greet = lambda endpoint: endpoint.send(b"hello")
    narrow = ucp.create_listener(greet)
    await ucp.get_endpoint(ucp.get_address(), narrow.port).recv_obj()
    print(*listening())
    try:
        await ucp.create_endpoint("192.0.2.1", narrow.port)
    except ucp.UCXUnreachable as error:
        print("UCOMM_AIO_HOST" in str(error))
    await visit("127.0.0.1", narrow.port)
    print(*listening())
    os.environ["UCOMM_AIO_HOST"] = "0.0.0.0"
    wide = ucp.create_listener(greet)
    print(ucp.get_address(), "|", *sorted(set(listening())))
    await visit("192.0.2.1", wide.port)
    print(*sorted(set(listening())))
asyncio.run(main())
"""
    require_namespaces()
    setup = (
        "mount -t sysfs none /sys && ip link add near type veth peer name far && "
        "ip address add 192.0.2.1/24 dev near && for n in lo near far; do ip link set $n up; done"
    )
    isolated = ["unshare", "-rnm", "sh", "-c", f'{setup} && exec "$@"', "-"]
    assert python(PRELUDE + code, before=isolated).succeed().splitlines() == [
        "127.0.0.1",
        "True",
        "127.0.0.1 127.0.0.1",
        "192.0.2.1 | 0.0.0.0 127.0.0.1",
        "0.0.0.0 127.0.0.1 192.0.2.1",
    ]
