"""Adds the processes of other jobs to a rank's table of peers."""

import socket
import threading
from collections.abc import Iterable, Mapping

from ucomm.core.ucx import resource_limits
from ucomm.core.worker.worker import Worker
from ucomm.errors import ConfigError

Identity = tuple[str, int]  # a job's name, and a rank in it


class RemoteProcs:
    """The processes of other jobs that a rank knows.

    All ranks of a job get consecutive peer indices when the first of them is added. ``addresses``
    gets the address of each that is introduced, and ``watched`` holds those that have had a
    liveness socket.
    """

    def __init__(self, worker: Worker, addresses: dict[Identity, bytes]) -> None:
        self._worker = worker
        self._lock = threading.Lock()
        self._first_indices = {worker.identities[0][0]: 0}
        self._addresses = addresses
        self.watched: set[Identity] = set()

    def reserve_indices(self, sizes: Mapping[str, int], peers: int) -> dict[str, int]:
        """Return the first peer index of each job, and make sure of descriptors for ``peers``."""
        resource_limits.secure_descriptors(peers)
        with self._lock:
            for job, size in sizes.items():
                if job not in self._first_indices:
                    first = len(self._worker.identities)
                    self._worker.add_job(job, size, -1)
                    self._first_indices[job] = first
        return {job: self._first_indices[job] for job in sizes}

    def index_of(self, identity: Identity) -> int:
        """Return the peer index of a process of any job."""
        return self._first_indices[identity[0]] + identity[1]

    def open_inboxes(self, identities: Iterable[Identity]) -> list[bytes]:
        """Make rings for processes that share our memory, and return the address for each."""
        indices = list(map(self.index_of, identities))
        if not self._worker.open_inboxes(indices):
            raise ConfigError(
                "there is no shared memory or descriptor left for the other group's messages. "
                f"{resource_limits.SHARED_MEMORY_REMEDY}"
            )
        return list(map(self._worker.inbox_address, indices))

    def introduce(self, identity: Identity, address: bytes, our_index: int) -> None:
        """Make a process reachable. ``our_index`` is this rank's peer index in that one's table."""
        self._worker.introduce(self.index_of(identity), our_index)
        self._addresses[identity] = address

    def watch(self, sockets: Mapping[Identity, socket.socket]) -> None:
        """Take over a liveness socket to each of these processes, which closes when it ends."""
        for connection in sockets.values():
            connection.setblocking(True)
        if sockets:
            self.watched.update(sockets)
            self._worker.monitor_neighbors(
                -1,
                {
                    self.index_of(identity): connection.detach()
                    for identity, connection in sockets.items()
                },
            )
