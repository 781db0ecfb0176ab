"""TCP addresses of the form ``host:port``: parsing, resolving, listening and keepalive."""

import errno
import socket
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from ucomm.errors import ConfigError

TYPE_CHECKING = False  # importing typing would delay the launcher
if TYPE_CHECKING:
    from typing import Any

SocketAddress = tuple["Any", ...]
LOOPBACK = "127.0.0.1"
_PORT_ATTEMPTS = 16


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
    for family, target in resolve(address):
        try:
            return socket.create_server(target, family=family, backlog=65535)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise AddressInUseError(
                    f"cannot serve a store on {address!r}: the port is in use; choose another"
                ) from None
            problem = str(error.strerror).partition(" (while")[0]
            if error.errno == errno.EADDRNOTAVAIL:
                problem = "that is not an address of this host"
    raise ConfigError(f"cannot serve a store on {address!r}: {problem}")


def listen_on_all(address: str, more_ips: Sequence[str]) -> list[socket.socket]:
    """Listen on ``address``, and at the same port on those of ``more_ips`` that can be bound."""
    attempts = _PORT_ATTEMPTS if more_ips and parse_address(address)[1] == 0 else 1
    for _ in range(attempts - 1):
        with suppress(AddressInUseError):  # a port that is free on one address need not be on all
            return _listen_at_one_port(address, more_ips)
    return _listen_at_one_port(address, more_ips)


def _listen_at_one_port(address: str, more_ips: Sequence[str]) -> list[socket.socket]:
    with ExitStack() as on_error:
        listeners = [on_error.enter_context(listen(address))]
        first_ip, port = listeners[0].getsockname()[:2]
        for ip in dict.fromkeys(ip for ip in more_ips if ip != first_ip):
            try:
                listeners.append(on_error.enter_context(listen(format_address(ip, port))))
            except AddressInUseError:
                raise
            except ConfigError:  # such as an IPv6 address that is still tentative
                continue
        on_error.pop_all()
    return listeners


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
