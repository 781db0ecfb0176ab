"""`Store`, the client of the key-value store.

Its methods with an underscore are for ucomm's own modules. They are private only because the class
is part of the public API.
"""

import builtins
import marshal
import operator
import os
import weakref
from _thread import RLock
from collections.abc import Callable
from typing import Self

from ucomm._util.auth import token_key
from ucomm._util.framing import Frame, ProtocolError, pack_frame
from ucomm._util.timeouts import deadline_after
from ucomm.bootstrap.store import protocol
from ucomm.bootstrap.store.address import bound_address, format_address, listen, resolve
from ucomm.bootstrap.store.connection import Connection, connect_with_retry
from ucomm.errors import ClosedError, ConfigError, TimeoutError, TransportError


class Store:
    """A connection to a key-value store through which processes find each other.

    ``address`` is ``"host:port"`` or ``"[IPv6]:port"``. The store may start later: connecting is
    retried for ``timeout`` seconds. Each method has its own ``timeout``, unlimited by default.
    Threads may share a Store; a forked child must make its own.
    """

    address: str
    """Where the store listens."""
    token: str
    """The secret that admits a client."""
    local_ip: str
    """This host's address on the route to the store."""

    def __init__(self, address: str, token: str, *, timeout: float | None = 60) -> None:
        deadline = deadline_after(timeout)
        self._key = token_key(token)
        self._targets = resolve(address)
        if self._targets[0][1][1] == 0:
            raise ConfigError(f"store address {address!r} needs the port that the store listens on")
        self.address = address
        self.token = token
        # Each call in progress has a connection to itself, so calls never wait for each other.
        self._lock = RLock()
        self._idle: list[Connection] = []
        self._busy: list[Connection] = []
        # Interrupted mid-call. Open until replaced, since a store may exit with its last client.
        self._abandoned: list[Connection] = []
        self._liveness: list[Connection] = []  # liveness sockets, until they are detached
        self._closed_reason = ""
        self._failure_seconds: float | None = None
        self._stop_server: Callable[[], None] | None = None
        self._close_server_sockets: Callable[[], None] | None = None
        _stores.add(self)
        connection = self._acquire(deadline, wait_for_server=True)
        self.local_ip = connection.local_ip
        self._release(connection, self._idle)

    @classmethod
    def serve(cls, address: str = "127.0.0.1:0", token: str | None = None) -> Self:
        """Run a store in a thread of this process, and return a client; closing it ends the store.

        Port 0 picks a free port, and the token is random unless given. Other processes need the
        result's ``address`` and ``token``.
        """
        import threading

        from ucomm.bootstrap.store.server import StoreServer

        token = os.urandom(16).hex() if token is None else token
        key = token_key(token)
        listener = listen(address)
        server = StoreServer([listener], key)
        thread = threading.Thread(target=server.serve, name="ucomm-store", daemon=True)

        def stop() -> None:
            server.stop()
            thread.join()

        thread.start()
        try:
            store = cls(bound_address(listener), token)
        except BaseException:
            stop()
            raise
        store._stop_server, store._close_server_sockets = stop, server.close
        return store

    def set(self, key: str, value: bytes, *, timeout: float | None = None) -> None:
        """Store ``value`` under ``key``, waking those who wait for it."""
        self._call("set", protocol.SET, key, [_check_value(value)], timeout)

    def get(self, key: str, *, timeout: float | None = None) -> bytes:
        """Return the value of ``key``, waiting until it has one."""
        return self._call("get", protocol.GET, key, [], timeout)[0]

    def add(self, key: str, amount: int, *, timeout: float | None = None) -> int:
        """Atomically add to a counter, held in decimal and starting at 0; return the sum."""
        return int(
            self._call("add", protocol.ADD, key, [b"%d" % operator.index(amount)], timeout)[0]
        )

    def compare_and_set(
        self, key: str, expected: bytes | None, value: bytes, *, timeout: float | None = None
    ) -> bytes | None:
        """Store ``value`` if ``key`` holds ``expected``; return what it holds afterwards.

        None stands for no value, both as ``expected`` and as the result.
        """
        fields = [_check_value(value)]
        if expected is not None:
            fields.append(_check_value(expected))
        current = self._call("compare_and_set", protocol.COMPARE_AND_SET, key, fields, timeout)
        return current[0] if current else None

    def delete(self, key: str, *, timeout: float | None = None) -> bool:
        """Remove ``key``; return whether it had a value."""
        return bool(self._call("delete", protocol.DELETE, key, [], timeout))

    def barrier(self, name: str, count: int, *, timeout: float | None = None) -> None:
        """Wait until ``count`` callers wait at ``name``, which can then be used again.

        A caller that times out, is interrupted or dies no longer counts.
        """
        if not 1 <= operator.index(count) < 1 << 63:
            raise ValueError(f"a barrier's count must be a positive 64-bit integer, not {count}")
        self._call("barrier", protocol.BARRIER, name, [b"%d" % count], timeout)

    def close(self) -> None:
        """Disconnect. Calls that wait in other threads raise ClosedError."""
        with self._lock:
            self._closed_reason = self._closed_reason or "was closed"
            for connection in self._busy:
                connection.interrupt()  # its own thread closes it
            _close_all(self._idle, self._abandoned, self._liveness)
            stop_server, self._stop_server = self._stop_server, None
        if stop_server:
            stop_server()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Store at {self.address}{', closed' if self._closed_reason else ''}>"

    def __reduce__(self) -> str:
        raise TypeError("a Store cannot be pickled; pass its address and token instead")

    def _peek(self, key: str, timeout: float | None = None) -> bytes | None:
        """Return the value of ``key`` without waiting; None if it has none."""
        return self.compare_and_set(key, b"", b"", timeout=timeout)

    def _peek_range(
        self, prefix: str, numbers: range, timeout: float | None = None
    ) -> list[bytes | None]:
        """Like `_peek` for the keys that consist of ``prefix`` and each number, in few requests."""
        values: list[bytes | None] = []
        for start in numbers[:: protocol.MAX_RANGE]:
            fields = [b"%d" % start, b"%d" % (numbers.stop - start)]
            [reply] = self._call("get", protocol.PEEK_RANGE, prefix, fields, timeout)
            values += marshal.loads(reply)
        return values

    def _setdefault(self, key: str, value: bytes) -> bytes:
        """Set ``key`` unless it has a value, and return the value that it then has."""
        return self.compare_and_set(key, None, value) or value

    def _numeric_address(self) -> str:
        """The IP address and port at which the store was reached."""
        return format_address(*self._targets[0][1][:2])

    def _close_unused_listeners(self) -> None:
        """Make the store stop listening where no client has come. All hosts must have connected."""
        self._request(protocol.CLOSE_UNUSED_LISTENERS, [], None)

    def _keep_alive(self, seconds: float) -> None:
        """Make later calls fail within ``seconds`` if the store's host stops answering."""
        with self._lock:
            self._failure_seconds = seconds
            for connection in self._idle:
                connection.keep_alive(seconds)

    def _call(
        self, method: str, code: int, key: str, fields: list[bytes], timeout: float | None
    ) -> list[bytes]:
        """Make a key-value request. Returns the reply's fields, or raises its error."""
        call = f"{method}({key!r}) on the store at {self.address}"
        outcome, reply = self._request(code, [_encode_key(key), *fields], timeout, call)
        if outcome == protocol.INVALID:
            raise ValueError(f"{call}: {reply[0].decode()}")
        if outcome == protocol.CANCELLED:
            state = "nobody set the key"
            if code == protocol.BARRIER:
                state = f"only {int(reply[0])} of {int(fields[0])} arrived"
            raise TimeoutError(f"{call} timed out after {timeout} s: {state}")
        return reply

    def _request(
        self,
        code: int,
        fields: list[bytes],
        timeout: float | None,
        call: str = "",
        keep_in: list[Connection] | None = None,
    ) -> Frame:
        """Send one request on a pooled connection, and return the reply.

        ``call`` describes it in error messages. With ``keep_in``, the connection goes to that list
        afterwards, and not back to the pool.
        """
        deadline = deadline_after(timeout)
        connection = self._acquire(deadline)
        destination = self._abandoned
        try:
            reply = connection.request(pack_frame(code, fields), deadline)
            destination = self._idle if keep_in is None else keep_in
        except (OSError, ProtocolError) as error:
            self._check_open()
            call = call or f"a request to the store at {self.address}"
            if isinstance(error, builtins.TimeoutError) and error.errno is None:
                if deadline is None:
                    raise  # not ours, but a signal handler's
                raise TimeoutError(f"{call} got no answer in {timeout} s") from None
            raise TransportError(f"{call} failed: {error.args[-1]}") from None
        finally:
            self._release(connection, destination)
        return reply

    def _acquire(self, deadline: float | None, *, wait_for_server: bool = False) -> Connection:
        """Take an idle connection from the pool, or open a new one."""
        with self._lock:
            self._check_open()
            reused = bool(self._idle)
            connection = self._idle.pop() if reused else Connection()
            self._busy.append(connection)
        if reused:
            return connection
        try:
            reached = connect_with_retry(
                connection,
                self.address,
                self._targets,
                self._key,
                deadline,
                wait_for_server=wait_for_server,
                check=self._check_open,
            )
            if self._failure_seconds is not None:
                connection.keep_alive(self._failure_seconds)
            self._check_open()
        except BaseException:
            self._release(connection, None)
            raise
        with self._lock:
            self._targets = [reached]
            _close_all(self._abandoned)
        return connection

    def _release(self, connection: Connection, destination: list[Connection] | None) -> None:
        """Put a busy connection in ``destination``, or close it if that is None."""
        with self._lock:
            self._busy.remove(connection)
            if destination is None or self._closed_reason:
                connection.close()
            else:
                destination.append(connection)

    def _check_open(self) -> None:
        if self._closed_reason:
            raise ClosedError(f"this Store for {self.address} {self._closed_reason}")

    def _close_after_fork(self) -> None:
        """Close a forked child's copies of the sockets. The parent's connections stay usable."""
        self._lock = RLock()
        self._closed_reason = "belongs to the parent process; make a new one after a fork"
        self._stop_server = None
        _close_all(self._idle, self._abandoned, self._liveness, list(self._busy))
        if self._close_server_sockets:
            self._close_server_sockets()


def _close_all(*groups: list[Connection]) -> None:
    for group in groups:
        while group:
            group.pop().close()


def _encode_key(key: str) -> bytes:
    if not isinstance(key, str):
        raise TypeError(f"a store key is a string, not {type(key).__name__}")
    encoded = key.encode(errors="surrogatepass")
    if len(encoded) > protocol.MAX_KEY_BYTES:
        raise ValueError(
            f"a store key has at most {protocol.MAX_KEY_BYTES} bytes, not {len(encoded)}"
        )
    return encoded


def _check_value(value: bytes) -> bytes:
    if not isinstance(value, bytes | bytearray | memoryview):
        raise TypeError(f"a store value is bytes, not {type(value).__name__}")
    size = memoryview(value).nbytes
    if size > protocol.MAX_VALUE_BYTES:
        raise ValueError(f"a store value has at most {protocol.MAX_VALUE_BYTES} bytes, not {size}")
    return bytes(value)


def _close_all_after_fork() -> None:
    for store in list(_stores):
        store._close_after_fork()


_stores: "weakref.WeakSet[Store]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_close_all_after_fork)
