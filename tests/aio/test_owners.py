"""Without a token, both ends must be the same user on the same host."""

import asyncio
import os
import socket
import struct
import sys
from pathlib import Path

import pytest
from support.endpoints import PRELUDE, accepting, in_loop, line_of
from support.networks import Network, address, require_namespaces

from ucomm import aio
from ucomm._util import netlink
from ucomm._util.auth import proof
from ucomm.aio import context, handshake, socket_owner

NOBODY = 65534


def places(connection):
    return connection.getsockname()[:2], connection.getpeername()[:2]


@pytest.fixture(params=["netlink", "table"])
def source(request, monkeypatch):
    if request.param == "table":
        monkeypatch.setattr(netlink, "tcp_socket", lambda *_: None)
    else:
        monkeypatch.setattr(socket_owner, "_scan", lambda *_: (0, 0, 0))


@pytest.mark.parametrize("host", ["127.0.0.1", "::ffff:127.0.0.1", "::1"])
@pytest.mark.parametrize("linger", [0, 1])
def test_only_an_open_socket_has_an_owner(source, host, linger):
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family, dualstack_ipv6="ffff" in host) as server:
        client = socket.create_connection((host.removeprefix("::ffff:"), server.getsockname()[1]))
        with client, server.accept()[0] as accepted:
            ends = places(accepted)
            assert socket_owner.is_own_user(ends) and socket_owner.is_own_user(places(client))
            assert not socket_owner.is_own_user([(host, 1), ends[0]])  # where only our listener is
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", linger, 0))
            client.close()
            assert not socket_owner.is_own_user(ends)


@in_loop
async def test_each_side_checks_the_other_before_ucx_starts(source, monkeypatch):
    other = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other)
    async with accepting() as (listener, accepted):
        with pytest.raises(aio.UCXRejectedError, match=r"one user on one host.*UCOMM_AIO_TOKEN"):
            await aio.create_endpoint(listener.ip, listener.port)
        reader, writer = await asyncio.open_connection(listener.ip, listener.port)
        nonce = handshake.HELLO.unpack(await reader.readexactly(handshake.HELLO.size))[1]
        ours = proof(b"", b"aio client", nonce, bytes(16))
        writer.write(handshake.RESPONSE.pack(bytes(16), ours, bytes(16), True))
        assert await reader.read(1) == handshake.FOREIGN
        writer.close()
        assert accepted.empty() and not context.get_app_context().connections


def test_the_number_that_a_namespace_gives_all_outsiders_is_no_user(python):
    require_namespaces()
    code = """
async def main():
    listener = ucp.create_listener(print)
    try:
        await ucp.create_endpoint(listener.ip, listener.port)
    except ucp.UCXRejectedError:
        print(os.geteuid())
asyncio.run(main())
"""
    output = python(PRELUDE + code, before=["unshare", "--user"]).succeed()
    assert output == Path("/proc/sys/kernel/overflowuid").read_text()


@pytest.mark.cluster
@in_loop
async def test_another_user_needs_the_token_both_ways(python):
    code = f"""
async def echo(endpoint):
    await endpoint.send(await endpoint.recv_obj())
async def visit(port, token):
    try:
        async with ucp.get_endpoint("127.0.0.1", port, token=token) as endpoint:
            await endpoint.send(b"served")
            print((await endpoint.recv_obj()).decode(), flush=True)
    except ucp.UCXRejectedError:
        print("refused", flush=True)
async def main():
    with ucp.create_listener(echo) as own:  # loads what the other user may be unable to read
        await visit(own.port, None)
    await asyncio.to_thread(int)
    ucp.reset()
    os.setuid({NOBODY})
    ucp.reset()
    await visit(int(sys.argv[1]), None)
    await visit(int(sys.argv[2]), "secret")
    with ucp.create_listener(echo) as own:
        print(own.port, flush=True)
        await asyncio.to_thread(sys.stdin.read)
asyncio.run(main())
"""
    async with accepting() as (private, intruders), accepting(token="secret") as (shared, guests):
        process = python(PRELUDE + code, private.port, shared.port)
        guest = await guests.get()
        await guest.send(await guest.recv_obj())
        assert [await line_of(process) for _ in range(3)] == ["served", "refused", "served"]
        assert intruders.empty()
    with pytest.raises(aio.UCXRejectedError, match="one user"):
        await aio.create_endpoint("127.0.0.1", int(await line_of(process)))
    await asyncio.to_thread(process.succeed)


def test_another_host_needs_the_token_and_ucx_keeps_to_the_listeners_interface():
    """The listener's address is on its one wired interface, and then on lo as a routed host's."""
    server = """
import socket, subprocess
subprocess.run("ip link add public up type veth peer name far; ip link set far up;"
    "ip address add 198.51.100.1/24 dev public; ip address add 203.0.113.1/32 dev lo",
    shell=True, check=True)
async def tell(endpoint):
    rows = [row.split() for row in open("/proc/net/tcp")][1:]
    ips = {socket.inet_ntoa(bytes.fromhex(row[1][:8])[::-1]) for row in rows if row[3] == "0A"}
    await endpoint.send(" ".join(sorted(ips)).encode())
async def main():
    listeners = [ucp.create_listener(tell, port, host=host, token=token) for port, host, token in
        [(1, "192.0.2.1", None), (2, "192.0.2.1", "t"), (3, "203.0.113.1", "t")]]
    print(flush=True)
    await asyncio.to_thread(sys.stdin.read)
asyncio.run(main())
"""
    client = f"""
os.system("ip route add 203.0.113.1 via {address(0)}")
async def visit(host, port, token):
    try:
        print((await ucp.get_endpoint(host, port, token=token).recv_obj()).decode())
    except ucp.UCXRejectedError:
        print("refused")
for place in ("192.0.2.1", 1, None), ("192.0.2.1", 2, "t"), ("203.0.113.1", 3, "t"):
    asyncio.run(visit(*place))
    ucp.reset()
"""
    with Network(2) as network:

        def start(host, code):
            inside = network._inside(network._hosts[host])
            return network._start([*inside, sys.executable, "-c", PRELUDE + code])

        start(0, server).read_until(b"\n")
        assert start(1, client).succeed().splitlines() == [
            "refused",
            *["192.0.2.1 203.0.113.1"] * 2,
        ]
