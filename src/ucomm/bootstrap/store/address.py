"""TCP addresses of the form ``host:port``: parsing, resolving, listening and keepalive."""

import errno
import socket
from contextlib import suppress
from typing import Any

from ucomm.errors import ConfigError

SocketAddress = tuple[Any, ...]
LOOPBACK = "127.0.0.1"
ANY_HOST = "*"  # as the host to listen on: every interface, with IPv4 and IPv6


class AddressInUseError(ConfigError):
    """Something already listens on the port."""


def parse_address(address: str) -> tuple[str, int]:
    """Split ``host:port`` or ``[IPv6]:port``."""
    if not isinstance(address, str):
        raise TypeError(f"a store address is a string such as '127.0.0.1:29400', not {address!r}")
    host, _, port = address.rpartition(":")
    if host.startswith("[") and host.endswith("]"):
        host = host[1:-1]
    elif ":" in host:
        host = ""
    if not (host and host.isprintable() and port.isascii() and port.isdigit()):
        raise ConfigError(f"store address {address!r} is not 'host:port' or '[IPv6 address]:port'")
    if len(port) > 5 or int(port) > 65535:
        raise ConfigError(f"store address {address!r} has a port above 65535")
    return host, int(port)


def format_address(host: str, port: int) -> str:
    """The inverse of `parse_address`."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(ip: str) -> bool:
    """Whether a numeric address is a loopback address."""
    return ip == "::1" or ip.removeprefix("::ffff:").startswith("127.")


def is_wildcard(ip: str) -> bool:
    """Whether a listener with this address accepts connections on every interface."""
    return ip in ("0.0.0.0", "::")


def is_numeric(host: str) -> bool:
    """Whether ``host`` is an IP address, as opposed to a name."""
    return _family_of(host) is not None


def _family_of(host: str) -> int | None:
    for family in (socket.AF_INET, socket.AF_INET6):
        with suppress(OSError):
            socket.inet_pton(family, host)
            return family
    return None


def resolve(address: str) -> list[tuple[int, SocketAddress]]:
    """Return an address's (family, socket address) pairs, IPv4 first.

    A numeric host is not looked up, so a job on one host works without a name service.
    """
    host, port = parse_address(address)
    if family := _family_of(host):
        return [(family, (host, port))]
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"cannot resolve {host!r} in store address {address!r} ({error}); "
            "check the name, or give a numeric address"
        ) from None
    return sorted(((entry[0], entry[4]) for entry in found), key=lambda pair: pair[0])


def listen(address: str) -> socket.socket:
    """Listen on ``address``; port 0 picks a free one."""
    problem = ""
    host, port = parse_address(address)
    both = host == ANY_HOST and socket.has_dualstack_ipv6()
    if host == ANY_HOST:
        host = "::" if both else "0.0.0.0"
    for family, target in resolve(format_address(host, port)):
        try:
            return socket.create_server(target, family=family, backlog=65535, dualstack_ipv6=both)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise AddressInUseError(
                    f"cannot serve a store on {address!r}: the port is in use; choose another"
                ) from None
            problem = str(error.strerror).partition(" (while")[0]
            if error.errno == errno.EADDRNOTAVAIL:
                problem = "that is not an address of this host"
    raise ConfigError(f"cannot serve a store on {address!r}: {problem}")


def keep_alive(connection: socket.socket, seconds: float) -> None:
    """Turn on TCP keepalive, so that the connection fails within ``seconds`` if its peer dies.

    The kernel sends the probes and answers them, so a busy or stopped process still counts as
    alive.
    """
    probe_interval = min(max(1, int(seconds / 10)), 3600)
    user_timeout = max(seconds - 2 * probe_interval, seconds / 2)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, probe_interval)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, probe_interval)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(user_timeout * 1000))


def bound_address(listener: socket.socket) -> str:
    """The numeric address that a socket listens on."""
    return format_address(*listener.getsockname()[:2])
