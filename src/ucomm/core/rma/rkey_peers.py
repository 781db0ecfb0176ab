"""Connects the process of a remote key to its handle's owner by rings, if they share a host.

The owner listens on an abstract Unix socket, for processes of its own user. Each connection adds
a peer to both workers, and then stays as their liveness socket.
"""

import os
import socket
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from ucomm.core.worker.worker import Worker

NAME_BYTES = 16

_CREDENTIALS = struct.Struct("iII")  # pid, uid and gid
_LONGEST_PACKET = 65536
_RETRY_SECONDS = 0.1

_table_lock = threading.Lock()


def listen(worker: Worker, seconds: float) -> bytes:
    """Accept peers for a worker from now on, and return the name that they need."""
    name = os.urandom(NAME_BYTES)
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(_address(name))
    listener.listen(socket.SOMAXCONN)
    os.register_at_fork(after_in_child=listener.close)  # or keys would wait for a dead owner
    _start_thread(_accept, listener, worker, seconds)
    return name


def connect(worker: Worker, name: bytes, seconds: float) -> int:
    """Return the peer index of the worker that listens under a name.

    Raises OSError if no ring reaches it: ConnectionRefusedError if nothing listens there.
    """
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.connect(_address(name))
        if not _is_own_user(connection):
            raise PermissionError("it belongs to another user")
        return _add_peer(worker, connection, seconds)


def _address(name: bytes) -> str:
    return f"\0ucomm-handles-{name.hex()}"


def _start_thread(target: Callable[..., None], *arguments: object) -> None:
    """Start a thread under a name that the deadlock detector knows to be none of the program's."""
    threading.Thread(name="ucomm-handles", target=target, args=arguments, daemon=True).start()


def _is_own_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())


def _accept(listener: socket.socket, worker: Worker, seconds: float) -> None:
    """Thread body. Each connection gets a thread, so that a paused process delays no other."""

    def answer(connection: socket.socket) -> None:
        with connection, suppress(OSError):
            _add_peer(worker, connection, seconds)

    while True:
        try:
            connection, _ = listener.accept()
            if _is_own_user(connection):
                _start_thread(answer, connection)
            else:
                connection.close()
        except (OSError, RuntimeError):  # no descriptor or thread is left
            time.sleep(_RETRY_SECONDS)


def _add_peer(worker: Worker, connection: socket.socket, seconds: float) -> int:
    """Connect to the other end's worker, which does the same. Raises OSError on failure."""

    def exchange(packet: bytes) -> bytes:
        try:
            connection.send(packet, socket.MSG_NOSIGNAL)
            if answer := connection.recv(_LONGEST_PACKET):
                return answer
        except TimeoutError:
            raise OSError(f"it has not answered for {seconds:g} s") from None
        except ConnectionError:
            pass
        raise OSError("it has ended, or has no descriptor or shared memory left")

    with _table_lock:
        index = len(worker.identities)
        worker.add_job("", 1, -1)
    try:
        connection.settimeout(seconds)
        worker.open_inboxes([index])
        worker.introduce(index, int(exchange(b"%d" % index)))
        if not worker.connect(index, exchange(worker.inbox_address(index) + worker.address)):
            raise OSError("the two could not map each other's shared memory")
        exchange(b"connected")
    except BaseException:
        connection.shutdown(socket.SHUT_RDWR)  # so both ends give the peer up
        raise
    finally:
        connection.setblocking(True)
        worker.monitor_neighbors(-1, {index: connection.detach()})
    return index


def _renew_lock() -> None:
    global _table_lock
    _table_lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)
