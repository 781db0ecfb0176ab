"""The handshake that creates an endpoint, over a TCP socket::

    listener: MAGIC, nonce, its identity, a digest of its host
    client:   nonce, proof, its identity, whether they share the host
    listener: ACCEPTED, proof, ConnectInfo        (or REFUSED, FOREIGN or UNABLE)
    client:   ConnectInfo
              (on a new connection, a ping and its answer through UCX)
    listener: KEEP, DONE, AGAIN or UNABLE

Each side proves that it has the token, as at the store. Without a token the key is empty, and each
side asks its kernel whether the other is the same user. No UCX worker starts, and no UCX address
is sent, before those checks have passed.
"""

import asyncio
import hashlib
import os
import secrets
import socket
import struct
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

from ucomm._util.auth import ACCEPTED, NONCE_BYTES, PROOF_BYTES, REFUSED, Challenge
from ucomm.aio.context import ApplicationContext
from ucomm.aio.exceptions import (
    UCXConfigError,
    UCXError,
    UCXNotConnected,
    UCXRejectedError,
    UCXTimedOutError,
    UCXUnreachable,
)
from ucomm.aio.peer_connection import Channel, PeerConnection
from ucomm.aio.recv_queue import LOCK, Waiter
from ucomm.aio.socket_owner import is_own_user
from ucomm.aio.tags import NUMBER_BITS
from ucomm.bootstrap.store.address import format_address, is_loopback, keep_alive

MAGIC = b"ucomm/a1"
KEEP = b"k"  # connected; keep this socket as a liveness socket
DONE = b"d"  # connected; close this socket
AGAIN = b"a"  # the listener had a connection that the client has lost
UNABLE = b"u"  # UCX cannot start, or has no transport
FOREIGN = b"f"  # there is no token, and the client is not known to be the same user

HELLO = struct.Struct(f"<8s{NONCE_BYTES}s16s16s")
RESPONSE = struct.Struct(f"<{NONCE_BYTES}s{PROOF_BYTES}s16s?")
CONNECT_INFO = struct.Struct("<?8siQH")  # and then an address of that length

_ROLES = b"aio listener", b"aio client"
_ATTEMPTS = 3
_NEEDS_TOKEN = (
    "without a token, only processes of one user on one host can connect; give both sides the "
    "same token= or UCOMM_AIO_TOKEN"
)


class ConnectInfo(NamedTuple):
    """What each side sends about its end of the connection, and the new channel's number."""

    shares_host: bool
    instance_id: bytes
    peer_index: int
    channel: int
    address: bytes


class HandshakeSocket:
    """The TCP socket of one handshake: closed afterwards, or kept as a liveness socket."""

    def __init__(self, app: ApplicationContext, sock: socket.socket) -> None:
        self.app = app
        self.socket = sock
        self.is_kept = False
        self.socket_addresses: tuple[tuple[str, int], ...] = ()
        self.loop = asyncio.get_running_loop()

    def record_addresses(self) -> None:
        self.socket_addresses = self.socket.getsockname()[:2], self.socket.getpeername()[:2]

    def close(self) -> None:
        if not self.is_kept:
            self.socket.close()

    async def write(self, data: bytes) -> None:
        await self.loop.sock_sendall(self.socket, data)

    async def read(self, count: int) -> bytes:
        data = b""
        while len(data) < count:
            if not (piece := await self.loop.sock_recv(self.socket, count - len(data))):
                raise ConnectionResetError("the other side has hung up")
            data += piece
        return data

    async def read_info(self) -> ConnectInfo:
        shares_host, instance_id, peer_index, channel, length = CONNECT_INFO.unpack(
            await self.read(CONNECT_INFO.size)
        )
        if peer_index < 0 or not 0 < channel < 1 << NUMBER_BITS:
            raise UCXRejectedError("the other side's connection info is malformed")
        return ConnectInfo(shares_host, instance_id, peer_index, channel, await self.read(length))

    def connection_name(self, identity: bytes, role: bytes) -> bytes:
        """Return the key of the connection to a process. A process's own has one for each end."""
        return identity + role if identity == self.app.identity else identity

    @contextmanager
    def connection_to(self, name: bytes, shares_host: bool) -> Iterator[PeerConnection]:
        """Find or create a connection, and keep it open during the block, unless it breaks."""
        with LOCK:
            connection = self.app.connections.get(name) or self.app.new_connection(
                name, shares_host, self.socket_addresses[0][0], self.socket_addresses[1][0]
            )
            connection.handshakes += 1
        try:
            connection.attach(self.loop)
            yield connection
        finally:
            with LOCK:
                connection.handshakes -= 1
                connection.fail_if_unmonitored()

    def annotate(self, channel: Channel) -> None:
        channel.transport = channel.ep.transport
        channel.socket_addresses = self.socket_addresses

    def keep_for_liveness(self, connection: PeerConnection, *, accepted: bool) -> None:
        with LOCK:
            if not connection.ep.is_disconnected:
                keep_alive(self.socket, self.app.settings.failure_seconds)
                connection.add_liveness_socket(self.socket, accepted=accepted)
                self.is_kept = True


def _host_digest(app: ApplicationContext, nonce: bytes) -> bytes:
    """Hash the host, the user and the shared-memory transport, which must all match to use it."""
    facts = f"{app.host} {app.settings.shared_memory()[:1]}"
    return hashlib.blake2b(os.fsencode(facts), key=nonce, digest_size=16).digest()


def _pack_info(connection: PeerConnection, channel: int) -> bytes:
    address = connection.ep.worker.address
    fields = connection.shares_host, connection.instance_id, connection.ep.peer_index, channel
    return CONNECT_INFO.pack(*fields, len(address)) + address


def _is_stale(connection: PeerConnection, info: ConnectInfo) -> bool:
    """Return whether the other side has replaced this connection with a new one."""
    return connection.shares_host != info.shares_host or connection.remote not in (
        None,
        (info.instance_id, info.peer_index, info.address),
    )


async def accept(sock: HandshakeSocket, key: bytes, peer_name: str) -> Channel:
    """Run the listener's side, and return the new channel. Raises OSError or UCXError."""
    app, challenge = sock.app, Challenge(key, is_server=True, roles=_ROLES)
    nonce = challenge.nonce
    await sock.write(HELLO.pack(MAGIC, nonce, app.identity, _host_digest(app, nonce)))
    theirs, given, identity, shares_host = RESPONSE.unpack(await sock.read(RESPONSE.size))
    if not challenge.verify(theirs, given):
        await sock.write(REFUSED)
        raise UCXRejectedError("it has another token")
    if not (key or is_own_user(sock.socket_addresses)):
        await sock.write(FOREIGN)
        raise UCXRejectedError(_NEEDS_TOKEN)
    try:
        with sock.connection_to(
            sock.connection_name(identity, b"client"), shares_host
        ) as connection:
            number = 1 + secrets.randbelow((1 << NUMBER_BITS) - 1)
            channel = connection.channels[number] = Channel(connection, number, peer_name)
            try:
                await sock.write(
                    ACCEPTED + challenge.prove(theirs) + _pack_info(connection, number)
                )
                info = await sock.read_info()
                await _wire_up(sock, connection, info)
                _finish_accept(sock, connection, info)
                sock.annotate(channel)
            except BaseException:
                channel.release(abort=True)
                raise
            return channel
    except (UCXUnreachable, UCXConfigError):
        await sock.write(UNABLE)
        raise


async def _wire_up(sock: HandshakeSocket, connection: PeerConnection, info: ConnectInfo) -> None:
    """Connect a new connection's UCX endpoint, and wait for the answer to a ping.

    UCX holds back sends until both sides have made progress. Doing that now means that a later send
    does not depend on a loop that may be blocked.
    """
    waiter, hang_ups = Waiter(), []

    def on_hang_up() -> None:  # the client has no more to say
        hang_ups.append(ConnectionResetError("the other side has hung up"))
        waiter.notify()

    with LOCK:
        if (
            connection.pings_answered
            or connection.ep.is_disconnected
            or _is_stale(connection, info)
        ):
            return
        connection.connect(info.instance_id, info.peer_index, info.address)
        connection.ping(waiter)
    sock.loop.add_reader(sock.socket, on_hang_up)
    try:
        while not (connection.pings_answered or connection.ep.is_disconnected or hang_ups):
            await waiter.wait()
    finally:
        sock.loop.remove_reader(sock.socket)
    if hang_ups:
        raise hang_ups[0]


def _finish_accept(sock: HandshakeSocket, connection: PeerConnection, info: ConnectInfo) -> None:
    """Send the final reply. This never awaits, so it cannot be cancelled halfway."""
    with LOCK:
        if connection.ep.is_disconnected or _is_stale(connection, info):
            connection.fail()
            sock.socket.send(AGAIN, socket.MSG_NOSIGNAL)
            raise UCXNotConnected("its connection is not the one that we had")
        needs_socket = True not in connection.liveness_sockets.values()
        sock.socket.send(KEEP if needs_socket else DONE, socket.MSG_NOSIGNAL)
        if needs_socket:
            sock.keep_for_liveness(connection, accepted=True)


async def connect(
    app: ApplicationContext, host: str, port: int, key: bytes, seconds: float
) -> Channel:
    """Connect to a listener, and return the new channel."""
    name = format_address(host, port)
    app.poller.attach(asyncio.get_running_loop())
    try:
        async with asyncio.timeout(seconds):
            for _ in range(_ATTEMPTS):
                with closing(await _open_socket(app, host, port)) as sock:
                    if channel := await _run_client(sock, key, name):
                        return channel
            raise UCXNotConnected("the connection to it keeps breaking")
    except UCXError as error:
        raise type(error)(f"cannot connect to {name}: {error}") from None
    except TimeoutError:
        raise UCXTimedOutError(
            f"cannot connect to {name}: no answer in {seconds:g} s. The listener's event loop "
            "must be running, and no firewall may block UCX's own ports; connect_timeout sets "
            "how long to wait."
        ) from None
    except OSError as error:
        raise UCXNotConnected(f"cannot connect to {name}: {error.strerror or error}") from None


async def _open_socket(app: ApplicationContext, host: str, port: int) -> HandshakeSocket:
    loop = asyncio.get_running_loop()
    try:
        try:
            found = socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM, 0, socket.AI_NUMERICHOST)
        except socket.gaierror:
            found = await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (socket.gaierror, ValueError) as error:
        raise UCXUnreachable(f"the name cannot be resolved ({error})") from None
    problem = ""
    for family, kind, _, _, target in sorted(found, key=lambda entry: entry[0]):
        sock = HandshakeSocket(app, socket.socket(family, kind))
        try:
            configure_socket(sock.socket)
            await loop.sock_connect(sock.socket, target)
            sock.record_addresses()
            return sock
        except BaseException as error:
            sock.close()
            if not isinstance(error, OSError):
                raise
            problem = os.strerror(error.errno) if error.errno else str(error)
            if isinstance(error, ConnectionRefusedError) and not is_loopback(str(target[0])):
                problem += ". A listener keeps to 127.0.0.1 unless host= or UCOMM_AIO_HOST is set."
    raise UCXUnreachable(problem)


def configure_socket(sock: socket.socket) -> None:
    sock.setblocking(False)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


async def _run_client(sock: HandshakeSocket, key: bytes, peer_name: str) -> Channel | None:
    """Run the client's side. Return the new channel, or None to try again."""
    app, challenge = sock.app, Challenge(key, is_server=False, roles=_ROLES)
    if await sock.read(len(MAGIC)) != MAGIC:
        raise UCXRejectedError("what listens there is no ucomm listener of this version")
    _, theirs, identity, digest = HELLO.unpack(MAGIC + await sock.read(HELLO.size - len(MAGIC)))
    if not (key or is_own_user(sock.socket_addresses)):
        raise UCXRejectedError(_NEEDS_TOKEN)
    name = sock.connection_name(identity, b"listener")
    known = app.connections.get(name)
    shares_host = known.shares_host if known else digest == _host_digest(app, theirs)
    await sock.write(
        RESPONSE.pack(challenge.nonce, challenge.prove(theirs), app.identity, shares_host)
    )
    if (reply := await sock.read(1)) == UNABLE:
        raise UCXUnreachable("the listener could not start UCX; its log says why")
    if reply == FOREIGN:
        raise UCXRejectedError(_NEEDS_TOKEN)
    if reply != ACCEPTED:
        raise UCXRejectedError("the listener has refused us; both sides need the same token")
    if not challenge.verify(theirs, await sock.read(PROOF_BYTES)):
        raise UCXRejectedError("the listener could not prove that it holds the token")
    info = await sock.read_info()
    with LOCK:
        if (known := app.connections.get(name)) and _is_stale(known, info):
            known.fail()
    with sock.connection_to(name, info.shares_host) as connection:
        return await _open_channel(sock, connection, info, peer_name)


async def _open_channel(
    sock: HandshakeSocket, connection: PeerConnection, info: ConnectInfo, peer_name: str
) -> Channel | None:
    with LOCK:
        if info.channel in connection.channels:
            raise UCXRejectedError("the other side's connection info is malformed")
        connection.connect(info.instance_id, info.peer_index, info.address)
        channel = connection.channels[info.channel] = Channel(connection, info.channel, peer_name)
        sock.annotate(channel)
    reply = None
    try:
        await sock.write(_pack_info(connection, info.channel))
        reply = await sock.read(1)
    except asyncio.CancelledError:
        sock.keep_for_liveness(connection, accepted=False)  # the listener may be keeping it
        raise
    finally:
        if reply not in (KEEP, DONE):
            channel.release(abort=True)
    if reply == UNABLE:
        raise UCXUnreachable("its UCX has no transport to us; see UCX_TLS and UCX_NET_DEVICES")
    if reply == KEEP:
        sock.keep_for_liveness(connection, accepted=False)
    return channel if reply in (KEEP, DONE) else None
