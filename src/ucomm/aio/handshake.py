"""How an endpoint comes about, over a TCP connection::

    listener: MAGIC, nonce, its identity, a digest of its host
    client:   nonce, proof, its identity, whether they share the host
    listener: ACCEPTED, proof, offer        (or REFUSED, FOREIGN or UNABLE)
    client:   offer
              (on a new link, a ping and its answer through UCX)
    listener: KEEP, DONE, AGAIN or UNABLE

The proofs are those of the store. Without a token their key is empty, and each side asks its kernel
whether the other is the same user. Nothing of UCX's starts, or is told, before that. An offer names
a link's end and the new channel.
"""

import asyncio
import hashlib
import hmac
import os
import secrets
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ucomm._util.auth import ACCEPTED, NONCE_BYTES, PROOF_BYTES, REFUSED, proof
from ucomm.aio.channel import NUMBER_BITS, Channel
from ucomm.aio.context import Hub
from ucomm.aio.exceptions import (
    UCXConfigError,
    UCXError,
    UCXNotConnected,
    UCXRejectedError,
    UCXTimedOutError,
    UCXUnreachable,
)
from ucomm.aio.peer_connection import Link
from ucomm.aio.recv_queue import LOCK, Bell
from ucomm.aio.socket_owner import is_own_user
from ucomm.bootstrap.store.address import format_address, is_loopback

MAGIC = b"ucomm/a1"
KEEP = b"k"  # the socket, as a lifeline
DONE = b"d"
AGAIN = b"a"  # the listener had a link that the client has lost
UNABLE = b"u"
FOREIGN = b"f"  # there is no token, and the client is not known to be the same user

GREETING = struct.Struct(f"<8s{NONCE_BYTES}s16s16s")
ANSWER = struct.Struct(f"<{NONCE_BYTES}s{PROOF_BYTES}s16s?")
OFFER = struct.Struct("<?8siQH")  # and then an address of that length

_ATTEMPTS = 3
_NEEDS_TOKEN = (
    "without a token, only processes of one user on one host can connect; give both sides the "
    "same token= or UCOMM_AIO_TOKEN"
)


class Offer(NamedTuple):
    shares_host: bool
    stamp: bytes
    slot: int
    channel: int
    address: bytes


class Line:
    """The socket of a handshake. It is closed at the end, unless a link has adopted it."""

    def __init__(self, hub: Hub, connection: socket.socket) -> None:
        self.hub = hub
        self.socket = connection
        self.is_adopted = False
        self.places: tuple[tuple[str, int], ...] = ()
        self.loop = asyncio.get_running_loop()

    def note_places(self) -> None:
        self.places = self.socket.getsockname()[:2], self.socket.getpeername()[:2]

    def close(self) -> None:
        if not self.is_adopted:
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

    async def read_offer(self) -> Offer:
        shares_host, stamp, slot, channel, length = OFFER.unpack(await self.read(OFFER.size))
        if slot < 0 or not 0 < channel < 1 << NUMBER_BITS:
            raise UCXRejectedError("the other side's offer is malformed")
        return Offer(shares_host, stamp, slot, channel, await self.read(length))

    def name_of(self, identity: bytes, role: bytes) -> bytes:
        """A process that connects to itself has a link for each end."""
        return identity + role if identity == self.hub.identity else identity

    @contextmanager
    def link_to(self, name: bytes, shares_host: bool) -> Iterator[Link]:
        """The link, which lasts at least as long as the block, unless it breaks."""
        with LOCK:
            link = self.hub.links.get(name) or self.hub.new_link(
                name, shares_host, self.places[0][0], self.places[1][0]
            )
            link.handshakes += 1
        try:
            link.attend(self.loop)
            yield link
        finally:
            with LOCK:
                link.handshakes -= 1
                link.end_if_loose()

    def describe(self, channel: Channel) -> None:
        channel.transport = channel.pipe.transport
        channel.places = self.places

    def hand_to(self, link: Link, *, accepted: bool) -> None:
        with LOCK:
            if not link.pipe.severed:
                link.adopt(self.socket, accepted=accepted)
                self.is_adopted = True


def _host_digest(hub: Hub, nonce: bytes) -> bytes:
    facts = f"{hub.host} {hub.settings.shared_memory()[:1]}"
    return hashlib.blake2b(os.fsencode(facts), key=nonce, digest_size=16).digest()


def _offer(link: Link, channel: int) -> bytes:
    address = link.pipe.worker.address
    return OFFER.pack(link.shares_host, link.stamp, link.pipe.slot, channel, len(address)) + address


def _is_stale(link: Link, offer: Offer) -> bool:
    """Whether the other side has made a new link since this one."""
    return link.shares_host != offer.shares_host or link.other_side not in (
        None,
        (offer.stamp, offer.slot, offer.address),
    )


async def admit(line: Line, key: bytes, peer_name: str) -> Channel:
    """The listener's part. Raises OSError or UCXError unless it ends in a channel."""
    hub, nonce = line.hub, os.urandom(NONCE_BYTES)
    await line.write(GREETING.pack(MAGIC, nonce, hub.identity, _host_digest(hub, nonce)))
    theirs, given, identity, shares_host = ANSWER.unpack(await line.read(ANSWER.size))
    if not hmac.compare_digest(given, proof(key, b"aio client", nonce, theirs)):
        await line.write(REFUSED)
        raise UCXRejectedError("it has another token")
    if not (key or is_own_user(line.places)):
        await line.write(FOREIGN)
        raise UCXRejectedError(_NEEDS_TOKEN)
    try:
        with line.link_to(line.name_of(identity, b"client"), shares_host) as link:
            number = 1 + secrets.randbelow((1 << NUMBER_BITS) - 1)
            channel = link.channels[number] = Channel(link, number, peer_name)
            try:
                opening = ACCEPTED + proof(key, b"aio listener", nonce, theirs)
                await line.write(opening + _offer(link, number))
                offer = await line.read_offer()
                await _wire_up(line, link, offer)
                _conclude(line, link, offer)
                line.describe(channel)
            except BaseException:
                channel.release(abandon=True)
                raise
            return channel
    except (UCXUnreachable, UCXConfigError):
        await line.write(UNABLE)
        raise


async def _wire_up(line: Line, link: Link, offer: Offer) -> None:
    """UCX holds back a new link's sends until both sides have run. Later, a loop may be blocked."""
    bell, hang_ups = Bell(), []

    def hear_hang_up() -> None:  # the client has no more to say
        hang_ups.append(ConnectionResetError("the other side has hung up"))
        bell.ring()

    with LOCK:
        if link.pings_answered or link.pipe.severed or _is_stale(link, offer):
            return
        link.connect(offer.stamp, offer.slot, offer.address)
        link.ping(bell)
    line.loop.add_reader(line.socket, hear_hang_up)
    try:
        while not (link.pings_answered or link.pipe.severed or hang_ups):
            await bell.pause()
    finally:
        line.loop.remove_reader(line.socket)
    if hang_ups:
        raise hang_ups[0]


def _conclude(line: Line, link: Link, offer: Offer) -> None:
    """Never pauses, so that no handshake is left half concluded."""
    with LOCK:
        if link.pipe.severed or _is_stale(link, offer):
            link.fail()
            line.socket.send(AGAIN, socket.MSG_NOSIGNAL)
            raise UCXNotConnected("its link is not the one that we had")
        needs_lifeline = True not in link.lifelines.values()
        line.socket.send(KEEP if needs_lifeline else DONE, socket.MSG_NOSIGNAL)
        if needs_lifeline:
            line.hand_to(link, accepted=True)


async def dial(hub: Hub, host: str, port: int, key: bytes, seconds: float) -> Channel:
    """Connect to a listener."""
    name = format_address(host, port)
    hub.attend(asyncio.get_running_loop())
    try:
        async with asyncio.timeout(seconds):
            for _ in range(_ATTEMPTS):
                line = await _reach(hub, host, port)
                try:
                    if channel := await _ask(line, key, name):
                        return channel
                finally:
                    line.close()
            raise UCXNotConnected("the link to it keeps breaking")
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


async def _reach(hub: Hub, host: str, port: int) -> Line:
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
        line = Line(hub, socket.socket(family, kind))
        try:
            prepare(line.socket)
            await loop.sock_connect(line.socket, target)
            line.note_places()
            return line
        except BaseException as error:
            line.close()
            if not isinstance(error, OSError):
                raise
            problem = os.strerror(error.errno) if error.errno else str(error)
            if isinstance(error, ConnectionRefusedError) and not is_loopback(str(target[0])):
                problem += ". A listener keeps to 127.0.0.1 unless host= or UCOMM_AIO_HOST is set."
    raise UCXUnreachable(problem)


def prepare(connection: socket.socket) -> None:
    connection.setblocking(False)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


async def _ask(line: Line, key: bytes, peer_name: str) -> Channel | None:
    """The client's part. None if it is to be tried again."""
    hub, nonce = line.hub, os.urandom(NONCE_BYTES)
    if await line.read(len(MAGIC)) != MAGIC:
        raise UCXRejectedError("what listens there is no ucomm listener of this version")
    _, theirs, identity, digest = GREETING.unpack(
        MAGIC + await line.read(GREETING.size - len(MAGIC))
    )
    if not (key or is_own_user(line.places)):
        raise UCXRejectedError(_NEEDS_TOKEN)
    name = line.name_of(identity, b"listener")
    known = hub.links.get(name)
    shares_host = known.shares_host if known else digest == _host_digest(hub, theirs)
    ours = proof(key, b"aio client", theirs, nonce)
    await line.write(ANSWER.pack(nonce, ours, hub.identity, shares_host))
    if (verdict := await line.read(1)) == UNABLE:
        raise UCXUnreachable("the listener could not start UCX; its log says why")
    if verdict == FOREIGN:
        raise UCXRejectedError(_NEEDS_TOKEN)
    if verdict != ACCEPTED:
        raise UCXRejectedError("the listener has refused us; both sides need the same token")
    expected = proof(key, b"aio listener", theirs, nonce)
    if not hmac.compare_digest(await line.read(PROOF_BYTES), expected):
        raise UCXRejectedError("the listener could not prove that it holds the token")
    offer = await line.read_offer()
    with LOCK:
        if (known := hub.links.get(name)) and _is_stale(known, offer):
            known.fail()
    with line.link_to(name, offer.shares_host) as link:
        return await _accept_offer(line, link, offer, peer_name)


async def _accept_offer(line: Line, link: Link, offer: Offer, peer_name: str) -> Channel | None:
    with LOCK:
        if offer.channel in link.channels:
            raise UCXRejectedError("the other side's offer is malformed")
        link.connect(offer.stamp, offer.slot, offer.address)
        channel = link.channels[offer.channel] = Channel(link, offer.channel, peer_name)
        line.describe(channel)
    verdict = None
    try:
        await line.write(_offer(link, offer.channel))
        verdict = await line.read(1)
    except asyncio.CancelledError:
        line.hand_to(link, accepted=False)  # the listener may be keeping it
        raise
    finally:
        if verdict not in (KEEP, DONE):
            channel.release(abandon=True)
    if verdict == UNABLE:
        raise UCXUnreachable("its UCX has no transport to us; see UCX_TLS and UCX_NET_DEVICES")
    if verdict == KEEP:
        line.hand_to(link, accepted=False)
    return channel if verdict in (KEEP, DONE) else None
