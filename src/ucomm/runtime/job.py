"""A rank's state in a job: the objects that live from joining until leaving.

``runtime/init.py`` makes it. The *rendezvous* here is the ranks' meeting at the store as they start
(``runtime/rendezvous.py``), not UCX's protocol for large messages.
"""

import hmac
import os
import sys
import weakref
from contextlib import suppress
from functools import partial
from typing import Never

from ucomm._util.auth import token_key
from ucomm._util.format import calling_line
from ucomm.collectives.tasks.team import ContextIds
from ucomm.core.transport.admission import without_key
from ucomm.core.ucx.resource_limits import SHARED_MEMORY_REMEDY
from ucomm.core.ucx.tls import allows
from ucomm.core.worker.worker import Worker
from ucomm.errors import ConfigError, Error
from ucomm.runtime import finalize, ucx_select
from ucomm.runtime.remote_procs import Identity, RemoteProcs
from ucomm.runtime.rendezvous import JobMap, Rendezvous, Timeouts
from ucomm.runtime.watchdog import Watchdog

_forked_from_rank = False


class Job:
    """One rank's state in a job: its worker, watchdog and connection to the store.

    Every team refers to it. The rank leaves the job when the last is freed and its requests are
    done, or when ``leave`` is called.
    """

    is_world = False
    """Whether the job has all of the program's ranks."""

    def __init__(
        self, rank: int, job_map: JobMap, rendezvous: Rendezvous | None, timeouts: Timeouts
    ) -> None:
        self._rank = rank
        self.identity = job_map.job, rank
        self.size = len(job_map.hosts)
        self.timeouts = timeouts
        self.has_rings = job_map.has_rings(rank)
        self._monitor = None if rendezvous is None else rendezvous.monitor
        self.contexts = ContextIds(rank)
        self.store = None if rendezvous is None else rendezvous.store
        addresses: dict[Identity, bytes] = {}
        address = b""
        try:
            self.ip, settings = ucx_select.choose(self.store, job_map, rank, timeouts.failure)
            # Connecting over a network needs UCX's own thread, which a fork leaves behind.
            networked = any(allows(settings.get("TLS"), kind) for kind in ("tcp", "rc", "ud"))
            if _forked_from_rank and len(job_map.hosts) > 1 and networked:
                raise ConfigError(
                    "this process was forked from a rank, so it can join only a job on one host, "
                    "in shared memory; use multiprocessing's 'spawn' method, or fork earlier"
                )
            self.worker = Worker(
                partial(_address_of, addresses, rendezvous),
                settings,
                job_map.oversubscribed[job_map.hosts[rank]],
                timeouts.failure,
                key=None if self.store is None else _admission_key(job_map.job, self.store.token),
            )
            self.worker.limit_tracing()
            self.watchdog = Watchdog(
                self.worker, rank, self.size, self._monitor, timeouts.slow_wait, finalize.workers
            )
            self.leave = weakref.finalize(self, _leave, self.watchdog, rendezvous)
            self.leave.atexit = False
            finalize.register(self.worker, self.watchdog)
            self.worker.add_job(job_map.job, len(job_map.hosts), rank)
            self.remote_procs = RemoteProcs(self.worker, addresses)
            # The other ranks derive the key too.
            address = self._open_inboxes(job_map) + without_key(self.worker.address)
        finally:  # an empty address tells the other ranks that this one could not start UCX
            if rendezvous is not None:
                rendezvous.publish_address(address)
        if rendezvous is not None and job_map.hosts.count(job_map.hosts[rank]) > 1:
            self.worker.monitor_neighbors(*rendezvous.detach_liveness_sockets(job_map))
        if self._monitor is not None:
            self.worker.watch_store(self._monitor.detach_liveness_socket())

    def _open_inboxes(self, job_map: JobMap) -> bytes:
        """Make the rings for the ranks that share our memory, and return their address."""
        peers = job_map.ring_peers(self._rank)
        if not self.worker.open_inboxes(peers):
            raise ConfigError(
                f"rank {self._rank} has no shared memory or descriptor left for its messages. "
                f"{SHARED_MEMORY_REMEDY}"
            )
        return self.worker.inbox_address(peers[0]) if peers else b""

    def nccl_interface(self) -> str:
        """The interface that NCCL is to listen on: the job's own. Empty leaves the choice to NCCL.

        NCCL chooses once for the whole process, so a job of only some ranks must not decide.
        """
        return ucx_select.interface_with(self.ip) if self.is_world else ""

    def abort(self, status: int, reason: str = "") -> Never:
        """End the other ranks' processes, and then this one."""
        try:
            for stream in sys.stdout, sys.stderr:
                with suppress(Exception):
                    stream.flush()
            with suppress(OSError):
                reason = reason or f"called abort({status}) at {calling_line()}"
                os.write(2, os.fsencode(f"ucomm: rank {self._rank} {reason}\n"))
            if not self.worker.store_lost:
                finalize.run_exit_hooks()
            if self._monitor is not None and not self.worker.store_lost:
                with suppress(Error):  # the others then find this rank dead
                    self._monitor.abort(status)
        finally:
            os._exit(status)


def _admission_key(job: str, token: str) -> bytes:
    """The key by which a job's ranks admit each other's TCP connections."""
    return hmac.digest(token_key(token), f"admission {job}".encode(), "sha256")[:16]


def _address_of(
    remote_addresses: dict[Identity, bytes], rendezvous: Rendezvous | None, identity: Identity
) -> bytes | None:
    """The UCX address of a peer of any job, or None if it is not known yet."""
    if identity in remote_addresses or rendezvous is None:
        return remote_addresses.get(identity)
    return rendezvous.address_of(identity)


def _leave(watchdog: Watchdog, rendezvous: Rendezvous | None) -> None:
    """Stop the watchdog, and have the engine disconnect in the background."""
    finalize.run_exit_hooks(watchdog.worker)
    watchdog.stop()
    watchdog.worker.leave_soon()
    if rendezvous is not None:
        rendezvous.close()


def _note_fork() -> None:
    global _forked_from_rank
    _forked_from_rank |= bool(finalize.workers())


os.register_at_fork(after_in_child=_note_fork)
