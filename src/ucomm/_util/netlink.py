"""Netlink queries for the kernel's routes and TCP sockets. Nothing is sent over any network."""

import ipaddress
import socket
import struct

Address = ipaddress.IPv4Address | ipaddress.IPv6Address

_HEADER = struct.Struct("=IHHII")  # length, kind, flags, sequence, port
_ERROR, _REQUEST = 2, 1

_ROUTES, _GET_ROUTE = 0, 26
_ROUTE = struct.Struct("=BB10x")  # family, bits of the destination
_ATTRIBUTE = struct.Struct("=HH")  # length, kind
_DESTINATION, _OUTPUT_INTERFACE = 1, 4

_SOCKETS, _GET_SOCKET = 4, 20
_SOCKET_QUERY = struct.Struct("!BB2xIHH16s16s4xq")  # family, protocol, states, ports, ips, cookie
_SOCKET_REPLY = struct.Struct("=xB62xII")  # state, user, inode


def plain_address(ip: str | bytes) -> Address:
    """Parse a numeric address. Its scope is dropped, and an IPv4-mapped one becomes IPv4."""
    address = ipaddress.ip_address(ip.partition("%")[0] if isinstance(ip, str) else ip)
    return getattr(address, "ipv4_mapped", None) or address


def _family(address: Address) -> int:
    return socket.AF_INET if address.version == 4 else socket.AF_INET6


def _query(protocol: int, kind: int, request: bytes) -> bytes:
    """Send a netlink request, and return its reply's body; empty on any failure.

    The kernel replies within the send call, so this never waits.
    """
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, protocol) as kernel:
            kernel.send(_HEADER.pack(_HEADER.size + len(request), kind, _REQUEST, 0, 0) + request)
            reply, (sender, _) = kernel.recvfrom(8192, socket.MSG_DONTWAIT)
    except OSError:
        return b""
    length, kind, *_ = _HEADER.unpack_from(reply)
    return b"" if sender or kind == _ERROR else reply[_HEADER.size : length]


def interface_towards(address: Address) -> str:
    """The name of the interface by which packets to that address leave; empty if unknown."""
    request = _ROUTE.pack(_family(address), address.max_prefixlen)
    request += _ATTRIBUTE.pack(_ATTRIBUTE.size + len(address.packed), _DESTINATION)
    attributes = _query(_ROUTES, _GET_ROUTE, request + address.packed)[_ROUTE.size :]
    while attributes:
        length, kind = _ATTRIBUTE.unpack_from(attributes)
        if kind == _OUTPUT_INTERFACE:
            return socket.if_indextoname(struct.unpack_from("=I", attributes, _ATTRIBUTE.size)[0])
        attributes = attributes[length + 3 & -4 :]
    return ""


def tcp_socket(own: tuple[Address, int], peer: tuple[Address, int]) -> tuple[int, int, int] | None:
    """The state, user and inode of the socket with these ends, or of a listener at ``own``."""
    ends = own[1], peer[1], own[0].packed, peer[0].packed
    request = _SOCKET_QUERY.pack(_family(own[0]), socket.IPPROTO_TCP, 0xFFFFFFFF, *ends, -1)
    reply = _query(_SOCKETS, _GET_SOCKET, request)
    return _SOCKET_REPLY.unpack_from(reply) if reply else None
