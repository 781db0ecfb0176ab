"""How the launchers of a job with ``--nnodes`` find each other and number their ranks.

Node 0 starts the store. Each node stores its host and number of ranks, and the last to arrive
publishes the table of all. A node that finds an error publishes its text instead.
"""

import json
import os
import signal
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from ucomm._util.format import name_ranks
from ucomm._util.timeouts import deadline_after, failure_seconds, join_seconds, time_left
from ucomm._util.version import VERSION, describe_mismatch
from ucomm.bootstrap.launcher.job_spec import MAX_RANKS
from ucomm.bootstrap.launcher.output import print_error
from ucomm.bootstrap.launcher.supervisor import TERMINATION_SIGNALS
from ucomm.bootstrap.monitor import protocol
from ucomm.bootstrap.store.address import (
    LOOPBACK,
    AddressInUseError,
    is_numeric,
    parse_address,
    resolve,
)
from ucomm.bootstrap.store.client import Store
from ucomm.bootstrap.store.daemon import held_store_process
from ucomm.bootstrap.store.monitor_client import MonitorClient
from ucomm.bootstrap.wireup.interfaces import ips_behind
from ucomm.errors import ConfigError, Error, TimeoutError, TransportError

_WARNING_SECONDS = 10.0
_RETRY_SECONDS = 0.25
_LINGER_SECONDS = 1.0  # lets nodes that are between two attempts learn why the job has stopped
_REPLY_SECONDS = 5.0


class NodeRendezvous:
    """The connection of launcher ``node`` of ``count`` to the store, and its keys there."""

    store: Store
    monitor: MonitorClient
    events: socket.socket
    """The liveness socket, on which the monitor's events about the other launchers arrive."""

    def __init__(self, address: str, token: str, node: int, count: int) -> None:
        self.name = f"node {node} on host {os.uname().nodename}"
        self._address, self._token = address, token
        self._node, self._count = node, count
        self._seconds = join_seconds()
        self._deadline = deadline_after(self._seconds)
        self._own_store: Store | None = None

    def join(self, size: int) -> list[tuple[str, int]]:
        """Wait for all nodes, and return each one's host and number of ranks."""
        failure_timeout = failure_seconds()
        self._connect()
        self.store._keep_alive(failure_timeout)
        try:
            self._register(size, failure_timeout)
            node_table = self._await_node_table()
        except ConfigError as error:
            node_table = str(error)
            self.setdefault("table", node_table)  # a job that has formed already goes on
        except KeyboardInterrupt:
            self.setdefault("table", f"{self.name} was told to stop")
            raise
        if isinstance(node_table, str):
            time.sleep(_LINGER_SECONDS if self._own_store else 0)
            raise ConfigError(node_table)
        return list(node_table)

    def setdefault(self, name: str, value: object) -> Any:
        """Set a key to a JSON value unless it has one, and return the value that it then has."""
        return json.loads(self.store._setdefault(f"nodes/{name}", json.dumps(value).encode()))

    def get(self, name: str, timeout: float | None = None) -> Any:
        """Wait for a key's value."""
        return json.loads(self.store.get(f"nodes/{name}", timeout=timeout))

    def _peek(self, name: str) -> Any:
        return json.loads(self.store._peek(f"nodes/{name}") or b"null")

    def _connect(self) -> None:
        warn_at = time.monotonic() + _WARNING_SECONDS
        while problem := self._try_to_connect():
            if not time_left(self._deadline):
                raise TimeoutError(f"{self.name} found no node 0 in {self._seconds:g} s: {problem}")
            if time.monotonic() > warn_at:
                warn_at = float("inf")
                print_error(f"ucomm.run: {self.name} is waiting for node 0: {problem}")
            time.sleep(_RETRY_SECONDS)

    def _try_to_connect(self) -> str:
        """Make one attempt to connect. Returns why to try again, or "" on success."""
        try:
            resolved = [target[0] for _, target in resolve(self._address)]
        except ConfigError as error:  # a pod has no name until it runs
            return str(error)
        if self._node == 0 and self._own_store is None:
            with _deferred_signals():  # a store that has had no client would wait for one
                self._own_store = self._serve(resolved)
        try:
            self.store = Store(self._address, self._token, timeout=0)
            if self._peek("status") is None:
                return ""
        except (TimeoutError, TransportError) as error:
            return str(error).partition("; check")[0].replace(" in time", "")
        except ConfigError as error:
            raise ConfigError(f"{self.name} {error}") from None
        self.store.close()
        return f"an earlier job still uses the store at {self._address}"

    def _serve(self, resolved: list[str]) -> Store | None:
        """On node 0: start the store and connect to it; None if the port already has a store.

        That one belongs to a second node 0, which is reported later, or to an earlier job, which
        will end. ``resolved`` has the addresses of the store's host, as this one sees them.
        """
        host, port = parse_address(self._address)
        address, more_ips = self._address, []
        if not is_numeric(host) and host != "localhost":
            address, more_ips = f"{LOOPBACK}:{port}", ips_behind(resolved)
        try:
            with held_store_process(address, self._token, more_ips=more_ips):
                return Store(address, self._token)
        except AddressInUseError:
            return None
        except ConfigError as error:
            with suppress(Error), Store(self._address, self._token, timeout=_REPLY_SECONDS):
                return None  # this is a second node 0, as both will find
            raise ConfigError(f"{self.name} {error}") from None

    def _register(self, size: int, failure_timeout: float) -> None:
        """Add this node to the store, and check that it agrees with the others."""
        first, version, count = self.setdefault("first", [self.name, VERSION, self._count])
        if version != VERSION:
            raise ConfigError(describe_mismatch(first, version, self.name))
        if count != self._count:
            raise ConfigError(f"{first} has --nnodes {count}, but {self.name} has {self._count}")
        host, nonce = os.uname().nodename, os.urandom(8).hex()
        first_host, _, first_nonce = self.setdefault(f"node/{self._node}", [host, size, nonce])
        if first_nonce != nonce:
            raise ConfigError(
                f"--node-rank {self._node} was given twice, on host {first_host} and on host {host}"
            )
        self.monitor = MonitorClient(self.store, protocol.LAUNCHERS, self._node)
        self.monitor.register(self._count, failure_timeout, _REPLY_SECONDS)
        self.events = socket.socket(fileno=self.monitor.detach_liveness_socket())
        if self.store.add("nodes/present", 1) == self._count:
            node_table = [self._peek(f"node/{node}")[:2] for node in range(self._count)]
            if sum(size for _, size in node_table) > MAX_RANKS:
                raise ConfigError(f"the nodes have more than {MAX_RANKS} ranks together")
            self.store._close_unused_listeners()
            self.setdefault("table", node_table)

    def _await_node_table(self) -> Any:
        if (time_left(self._deadline) or 0) > _WARNING_SECONDS:
            with suppress(TimeoutError):
                return self.get("table", _WARNING_SECONDS)
            print_error(f"ucomm.run: {self.name} is waiting for {self._missing()}")
        with suppress(TimeoutError):
            return self.get("table", time_left(self._deadline))
        raise ConfigError(f"{self.name} waited {self._seconds:g} s for {self._missing()}")

    def _missing(self) -> str:
        nodes = [node for node in range(self._count) if self._peek(f"node/{node}") is None]
        return name_ranks(nodes).replace("rank", "node") if nodes else "the last node"


@contextmanager
def _deferred_signals() -> Iterator[None]:
    """Delay termination signals until the block ends.

    This swaps the handlers, because the store's process would inherit a signal mask.
    """
    received: list[int] = []
    handled = [number for number in TERMINATION_SIGNALS if callable(signal.getsignal(number))]
    try:
        with signal_handler(handled, lambda number, _: received.append(number)):
            yield
    finally:
        if received:
            signal.raise_signal(received[0])


@contextmanager
def signal_handler(
    numbers: Sequence[int], handler: Callable[[int, object], None]
) -> Iterator[None]:
    """Install a handler for some signals, and restore their former ones when the block ends."""
    former = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, each in former.items():
            signal.signal(number, each)
