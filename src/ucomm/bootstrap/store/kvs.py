"""The store's key-value table and barriers. The server does the I/O."""

import marshal
from collections.abc import Callable, Hashable

from ucomm._util.framing import Frame, ProtocolError, pack_frame
from ucomm.bootstrap.store import protocol

Client = Hashable  # a TypeVar would import typing, and delay every job


class KeyValueTable:
    """The stored values, and the clients that are blocked on a key or in a barrier.

    It sends an encoded reply by calling ``reply(client, frame)``.
    """

    def __init__(self, reply: Callable[..., None]) -> None:
        self._reply = reply
        self._values: dict[bytes, bytes] = {}
        # Queues are named by (request code, key); each maps its clients to their barrier count.
        self._queues: dict[tuple[int, bytes], dict[Client, int]] = {}
        self._queue_of: dict[Client, tuple[int, bytes]] = {}

    def handle(self, client: Client, request: Frame) -> None:
        """Carry out one request. If the request must wait, a later one triggers its reply."""
        if client in self._queue_of and request[0] != protocol.CANCEL:
            raise ProtocolError("a request before the last one was answered")
        match request:
            case protocol.SET, [key, value]:
                self._assign(key, value)
                self._reply_done(client)
            case protocol.GET, [key] if key in self._values:
                self._reply_done(client, self._values[key])
            case protocol.GET, [key]:
                self._enqueue(client, (protocol.GET, key))
            case protocol.PEEK_RANGE, [prefix, start, count] if _are_counts(start, count):
                numbers = range(int(start), int(start) + min(int(count), protocol.MAX_RANGE))
                values = [self._values.get(b"%s%d" % (prefix, number)) for number in numbers]
                self._reply_done(client, marshal.dumps(values))
            case protocol.ADD, [key, amount]:
                self._add(client, key, amount)
            case protocol.COMPARE_AND_SET, [key, value, *expected]:
                if self._lookup(key) == expected:
                    self._assign(key, value)
                self._reply_done(client, *self._lookup(key))
            case protocol.DELETE, [key]:
                self._reply_done(client, *([] if self._values.pop(key, None) is None else [b""]))
            case protocol.BARRIER, [name, count] if _are_counts(count):
                self._enter_barrier(client, name, int(count))
            case protocol.CANCEL, []:
                if waiting := self.cancel(client):
                    self._reply(client, pack_frame(protocol.CANCELLED, [b"%d" % waiting]))
            case _:
                raise ProtocolError("an unknown request")

    def cancel(self, client: Client) -> int:
        """Remove a client from the queue that it waits in, and return that queue's former length.

        Returns 0 if the client was not waiting.
        """
        name = self._queue_of.pop(client, None)
        if name is None:
            return 0
        queue = self._queues[name]
        del queue[client]
        if not queue:
            del self._queues[name]
        return len(queue) + 1

    def _lookup(self, key: bytes) -> list[bytes]:
        """The key's value as a list of reply fields, which is empty if there is no value."""
        return [self._values[key]] if key in self._values else []

    def _assign(self, key: bytes, value: bytes) -> None:
        self._values[key] = value
        self._wake((protocol.GET, key), value)

    def _add(self, client: Client, key: bytes, amount: bytes) -> None:
        try:
            total = b"%d" % (int(self._values.get(key, b"0")) + int(amount))
        except ValueError:
            self._reject(client, "the key holds something other than a decimal integer")
        else:
            self._assign(key, total)
            self._reply_done(client, total)

    def _enter_barrier(self, client: Client, name: bytes, count: int) -> None:
        barrier = (protocol.BARRIER, name)
        agreed = next(iter(self._queues.get(barrier, {}).values()), count)
        if count != agreed:
            self._reject(client, f"count is {count}, but those already waiting gave {agreed}")
            return
        self._enqueue(client, barrier, count)
        if len(self._queues[barrier]) >= count:
            self._wake(barrier)

    def _enqueue(self, client: Client, name: tuple[int, bytes], count: int = 0) -> None:
        self._queues.setdefault(name, {})[client] = count
        self._queue_of[client] = name

    def _wake(self, name: tuple[int, bytes], *fields: bytes) -> None:
        """Reply to all clients in a queue, and remove it."""
        if name in self._queues:
            frame = pack_frame(protocol.DONE, fields)
            for client in self._queues.pop(name):
                del self._queue_of[client]
                self._reply(client, frame)

    def _reply_done(self, client: Client, *fields: bytes) -> None:
        self._reply(client, pack_frame(protocol.DONE, fields))

    def _reject(self, client: Client, reason: str) -> None:
        self._reply(client, pack_frame(protocol.INVALID, [reason.encode()]))


def _are_counts(*fields: bytes) -> bool:
    return all(field.isdigit() and len(field) < 20 for field in fields)
