"""A client's authenticated TCP connection to a store or a port, and the loops that open one."""

import builtins
import errno
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from ucomm._util import auth
from ucomm._util.framing import Frame, pack_frame, take_frame
from ucomm._util.timeouts import deadline_after
from ucomm.bootstrap.store import protocol
from ucomm.bootstrap.store.address import SocketAddress, format_address, keep_alive, resolve
from ucomm.errors import ConfigError, TimeoutError, TransportError

_ATTEMPT_SECONDS = 5.0  # per address, so that a dead one does not hide the others
_REPLY_SECONDS = 1.0  # a live store gets this long to answer, however short the timeout
# An address that drops packets must not delay the next by much, but a busy store gets its time.
_PROBE_SECONDS = (2.0, 30.0)
# A signal that comes just before a wait, or to another thread, is handled only when that ends.
_SIGNAL_SECONDS = 1.0
_UNUSABLE = (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL, errno.EACCES, errno.EPERM, errno.EINVAL)
_CANCEL = pack_frame(protocol.CANCEL)


def _at_least(deadline: float | None, seconds: float) -> float | None:
    """Move a deadline, if need be, to ``seconds`` from now."""
    return None if deadline is None else max(deadline, time.monotonic() + seconds)


class Connection:
    """A blocking client socket that carries one request at a time.

    Methods raise OSError when the socket fails or times out.
    """

    def __init__(self) -> None:
        self._socket: socket.socket | None = None
        self._received = bytearray()
        self.local_ip = ""

    def __del__(self) -> None:
        self.close()

    def close(self) -> None:
        """Release this process's descriptor."""
        if self._socket is not None:
            self._socket.close()

    def interrupt(self) -> None:
        """Shut the connection down from another thread, which wakes the thread that waits on it."""
        if self._socket is not None:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def open(self, family: int, target: SocketAddress, key: bytes, deadline: float | None) -> None:
        """Connect and authenticate. Raises ConfigError if the server is not the expected one."""
        self.close()
        self._received.clear()
        self._socket = socket.socket(family, socket.SOCK_STREAM)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        # The kernel may give this socket the store's port. The store must still be able to bind it.
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        deadline = _at_least(deadline, _REPLY_SECONDS)
        attempt_ends = time.monotonic() + _ATTEMPT_SECONDS
        self._socket_until(min(deadline or attempt_ends, attempt_ends)).connect(target)
        if self._socket.getsockname() == self._socket.getpeername():  # connected to itself
            raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")
        self.local_ip = self._socket.getsockname()[0]
        if self._read(len(protocol.MAGIC), deadline) != protocol.MAGIC:
            raise ConfigError("what listens there is not a ucomm store")
        challenge = auth.Challenge(key, is_server=False)
        server_nonce = self._read(auth.NONCE_BYTES, deadline)
        self._write(challenge.nonce + challenge.prove(server_nonce), deadline)
        if self._read(1, deadline) != auth.ACCEPTED:
            raise ConfigError("it refused the token; every rank of a job needs the same one")
        if not challenge.verify(server_nonce, self._read(auth.PROOF_BYTES, deadline)):
            raise ConfigError("it could not prove that it holds the token")

    def request(self, frame: bytes, deadline: float | None) -> Frame:
        """Send a request and return its reply, which is CANCELLED if the deadline has passed.

        The store decides between success and cancellation, so a barrier never counts a client that
        gave up. After an exception the connection must not be used again.
        """
        self._write(frame, _at_least(deadline, _REPLY_SECONDS))
        try:
            return self._read_frame(deadline)
        except builtins.TimeoutError:
            if deadline is None:
                raise
        except BaseException:
            with suppress(OSError):
                self._write(_CANCEL, time.monotonic())
            raise
        deadline = _at_least(deadline, _REPLY_SECONDS)
        self._write(_CANCEL, deadline)
        return self._read_frame(deadline)

    def keep_alive(self, seconds: float) -> None:
        """Make the connection fail within ``seconds`` if the store's host stops answering."""
        keep_alive(self._socket_until(None), seconds)

    def detach(self, last_frame: bytes) -> int:
        """Send a frame that has no reply, and give the caller the descriptor, which blocks."""
        self._write(last_frame, None)
        return self._socket_until(None).detach()

    def _socket_until(self, deadline: float | None) -> socket.socket:
        """Return the socket, with its timeout set to end at the deadline."""
        assert self._socket is not None
        seconds = None if deadline is None else max(deadline - time.monotonic(), 1e-6)
        self._socket.settimeout(seconds)
        return self._socket

    def _write(self, data: bytes, deadline: float | None) -> None:
        self._socket_until(deadline).sendall(data, socket.MSG_NOSIGNAL)

    def _receive(self, deadline: float | None, most: int = 1 << 16) -> None:
        data = None
        while data is None:
            until = time.monotonic() + _SIGNAL_SECONDS
            is_last = deadline is not None and deadline <= until
            try:
                data = self._socket_until(deadline if is_last else until).recv(most)
            except builtins.TimeoutError as error:
                if is_last or error.errno is not None:  # which is the kernel's: the host is lost
                    raise
        if not data:
            raise ConnectionResetError(errno.ECONNRESET, "the store closed the connection")
        self._received += data

    def _read(self, count: int, deadline: float | None) -> bytes:
        while len(self._received) < count:  # no read-ahead: the socket may be detached
            self._receive(deadline, count - len(self._received))
        data = bytes(self._received[:count])
        del self._received[:count]
        return data

    def _read_frame(self, deadline: float | None) -> Frame:
        while (frame := take_frame(self._received, protocol.MAX_FRAME_BYTES)) is None:
            self._receive(deadline)
        return frame


def connect_with_retry(
    connection: Connection,
    address: str,
    targets: list[tuple[int, SocketAddress]],
    key: bytes,
    deadline: float | None,
    *,
    wait_for_server: bool = False,
    check: Callable[[], None] = lambda: None,
) -> tuple[int, SocketAddress]:
    """Try each target in turn, with backoff, and return the first that works. ``check`` may raise.

    With ``wait_for_server``, a refused connection means that the server has not started yet.
    Without, it means that the server has exited, and raises TransportError.
    """
    prefix = f"cannot join the store at {address!r}"
    usable = list(targets)
    delay = 0.002
    while True:
        for target in list(usable):
            check()
            try:
                connection.open(*target, key, deadline)
            except ConfigError as error:
                raise ConfigError(f"{prefix}: {error}") from None
            except OSError as error:
                problem = error.strerror or "no answer"
                is_down = error.errno == errno.ECONNREFUSED and not wait_for_server
                if is_down or error.errno in (errno.EMFILE, errno.ENFILE):
                    raise TransportError(f"{prefix}: {problem}") from None
                no_ipv6 = error.errno == errno.ENETUNREACH and target[0] == socket.AF_INET6
                if no_ipv6 or error.errno in _UNUSABLE:
                    usable.remove(target)
                if not usable:
                    raise ConfigError(f"{prefix}: this host cannot reach it ({problem})") from None
            else:
                return target
        left = delay if deadline is None else deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError(
                f"{prefix} in time ({problem}); check the address, and that rank 0 has started"
            )
        time.sleep(min(delay, left))
        delay = min(delay * 1.5, 0.2)


def first_reachable(ips: list[str], port: int, token: str) -> str:
    """Return the first of a host's addresses at which a store proves that it holds the token.

    The proof matters because a private address may lead to another machine from here. Raises
    TransportError if there is none.
    """
    key = auth.token_key(token)
    untried = [format_address(ip, port) for ip in ips]
    problems: dict[str, str] = {}
    for seconds in _PROBE_SECONDS:
        addresses, untried = untried, []
        for address in addresses:
            connection = Connection()
            try:
                connection.open(*resolve(address)[0], key, deadline_after(seconds))
            except (builtins.TimeoutError, ConnectionResetError):
                problems[address] = "no answer"
                untried.append(address)
            except (OSError, ConfigError) as error:
                problems[address] = getattr(error, "strerror", None) or str(error)
            else:
                return address
            finally:
                connection.close()
    tried = ", ".join(f"{address} ({problem})" for address, problem in problems.items())
    raise TransportError(f"cannot reach the job's store at {tried}; is a firewall in the way?")
