"""Hosts, ports and tokens of listeners, and the worker address that packs all three."""

import fcntl
import ipaddress
import operator
import os
import socket
import struct
import zlib
from contextlib import suppress
from typing import Any, Self

from ucomm.aio.exceptions import UCXConfigError
from ucomm.bootstrap.store.address import LOOPBACK, is_loopback, is_wildcard

_SIOCGIFADDR = 0x8915
_MAGIC = b"ucomm/w1"
_WORKER_ADDRESS = struct.Struct("<8sH32s46s")  # magic, port, token, numeric host; then a checksum


def default_host() -> str:
    """Return the address that a listener binds when it is given none."""
    if host := os.environ.get("UCOMM_AIO_HOST"):
        return host
    name = os.environ.get("UCXPY_IFNAME")
    return _address_of(name) if name else LOOPBACK


def get_address(ifname: str | None = None, use_ipv6: bool = False) -> str:
    """Return the IP address of an interface; by default, one at which listeners are reached."""
    if ifname is None:
        host = default_host()
        if not is_wildcard(host):
            return "::1" if use_ipv6 and host == LOOPBACK else host
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                if not is_loopback(address := _address_of(name, use_ipv6)):
                    return address
        ifname = "lo"
    return _address_of(ifname, use_ipv6)


def _address_of(interface: str, use_ipv6: bool = False) -> str:
    with suppress(OSError):
        if use_ipv6:
            with open("/proc/net/if_inet6") as table:
                for digits, *_, name in map(str.split, table):
                    address = ipaddress.IPv6Address(int(digits, 16))
                    if name == interface and not address.is_link_local:
                        return str(address)
        elif len(os.fsencode(interface)) < 16:
            with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
                request = struct.pack("40s", os.fsencode(interface))
                return socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, request)[20:24])
    names = ", ".join(name for _, name in socket.if_nameindex())
    kind = "IPv6" if use_ipv6 else "IPv4"
    raise OSError(f"no interface named {interface!r} has an {kind} address; there are {names}")


def checked_host(host: Any) -> str:
    if isinstance(host, bytes):
        host = host.decode(errors="replace")
    if not isinstance(host, str):
        raise TypeError(f"a host is a name or an IP address as text, not {host!r}")
    return host[1:-1] if host.startswith("[") and host.endswith("]") else host


def checked_port(port: Any) -> int:
    try:
        number = operator.index(port)
    except TypeError:
        raise TypeError(f"a port is an integer, not {port!r}") from None
    if not 0 <= number <= 65535:
        raise ValueError(f"port {number} is not between 0 and 65535")
    return number


def checked_token(token: Any) -> bytes:
    """Return the handshake's key: the token or else UCOMM_AIO_TOKEN; empty without either."""
    token = os.environ.get("UCOMM_AIO_TOKEN") or None if token is None else token
    if not isinstance(token, str | bytes | None):
        raise TypeError(f"a token is a string, not a {type(token).__name__}")
    if token is not None and not token:
        raise UCXConfigError("the token is empty; give both sides the same random string")
    return token.encode(errors="surrogatepass") if isinstance(token, str) else token or b""


class UCXAddress(bytes):
    """A process's address, as bytes that can be pickled or sent.

    It contains a token, so whoever has it can connect.
    """

    __slots__ = ()

    def __new__(cls, buffer: Any) -> Self:
        data = bytes(memoryview(buffer))
        body, checksum = data[:-4], int.from_bytes(data[-4:], "little")
        if len(body) != _WORKER_ADDRESS.size or body[:8] != _MAGIC or zlib.crc32(body) != checksum:
            raise ValueError("a worker address must be what get_worker_address returned, unchanged")
        return super().__new__(cls, data)

    def __repr__(self) -> str:
        host, port, _ = unpack_worker_address(self)
        return f"<UCXAddress of {host} port {port}>"

    __str__ = __repr__

    @property
    def length(self) -> int:
        """The size in bytes, which is the same for every address."""
        return len(self)


def pack_worker_address(host: str, port: int, token: bytes) -> UCXAddress:
    body = _WORKER_ADDRESS.pack(_MAGIC, port, token, host.encode())
    return UCXAddress(body + zlib.crc32(body).to_bytes(4, "little"))


def unpack_worker_address(address: UCXAddress) -> tuple[str, int, bytes]:
    _, port, token, host = _WORKER_ADDRESS.unpack_from(address)
    return host.rstrip(b"\0").decode(errors="replace"), port, token
