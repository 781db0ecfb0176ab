"""The processes of other jobs that a rank has met."""

import socket
import threading
from collections.abc import Mapping

from ucomm.core.ucx import resource_limits
from ucomm.core.worker.worker import Worker

Identity = tuple[str, int]


class Guests:
    """A job's ranks take consecutive slots, from when the first of them is met.

    ``addresses`` gets those that are introduced, and ``watched`` holds those that have had a line.
    """

    def __init__(self, worker: Worker, addresses: dict[Identity, bytes]) -> None:
        self._worker = worker
        self._lock = threading.Lock()
        self._first_slots = {worker.identities[0][0]: 0}
        self._addresses = addresses
        self.watched: set[Identity] = set()

    def make_room(self, sizes: Mapping[str, int], peers: int) -> dict[str, int]:
        """Return the first slot of each of these jobs, of which ``peers`` ranks will be met."""
        resource_limits.secure_descriptors(peers)
        with self._lock:
            for job, size in sizes.items():
                if job not in self._first_slots:
                    first = len(self._worker.identities)
                    self._worker.add_job(job, size, -1)
                    self._first_slots[job] = first
        return {job: self._first_slots[job] for job in sizes}

    def slot_of(self, identity: Identity) -> int:
        """Where a process, of whichever job, is in the worker's table."""
        return self._first_slots[identity[0]] + identity[1]

    def introduce(self, identity: Identity, address: bytes, our_slot: int) -> None:
        """From now on the process may be talked to."""
        self._worker.introduce(self.slot_of(identity), our_slot)
        self._addresses[identity] = address

    def watch(self, lines: Mapping[Identity, socket.socket]) -> None:
        """Take over a connection to each of these, which ends when that process does."""
        for line in lines.values():
            line.setblocking(True)
        if lines:
            self.watched.update(lines)
            self._worker.watch_neighbors(
                -1, {self.slot_of(identity): line.detach() for identity, line in lines.items()}
            )
