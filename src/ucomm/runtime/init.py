"""Joining a job: register with its store, start the engine, and make the team of all ranks."""

import hmac
import os
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from typing import Never

from ucomm._util import env_vars
from ucomm._util.auth import token_key
from ucomm._util.env_registry import is_profiling_requested, warn_of_unknown
from ucomm._util.format import calling_line, parse_natural, warn
from ucomm._util.timeouts import deadline_after, join_seconds, time_left
from ucomm.bootstrap.monitor.protocol import MAX_JOB_SIZE
from ucomm.bootstrap.store.address import AddressInUseError, parse_address
from ucomm.bootstrap.store.client import Store
from ucomm.bootstrap.wireup.environment import RankInfo, read_rank_info
from ucomm.bootstrap.wireup.launcher_env import ExternalRankInfo
from ucomm.collectives.algorithms import selection
from ucomm.collectives.tasks.team import Team
from ucomm.core.fault.finalize import await_at_exit
from ucomm.core.transport.admission import without_key
from ucomm.core.ucx import resource_limits
from ucomm.core.ucx.tls import allows
from ucomm.core.worker.worker import Worker
from ucomm.errors import ClosedError, ConfigError, Error, TransportError
from ucomm.runtime import finalize, ucx_select
from ucomm.runtime.contexts import ContextIds
from ucomm.runtime.gpu_check import watch_first_context
from ucomm.runtime.group import integer
from ucomm.runtime.remote_procs import Identity, RemoteProcs
from ucomm.runtime.rendezvous import JobMap, Rendezvous, Timeouts
from ucomm.runtime.watchdog import Watchdog

_STORE_ATTEMPTS = 3

_process_token = os.urandom(16).hex()
_world: weakref.ref[Team] | None = None  # the communicators keep it, and so the job
_world_lock = threading.Lock()
_forked_from_rank = False


class Job:
    """One rank's part in a job: its worker, watchdog and connection to the store.

    Every team refers to it. The rank leaves the job when the last is freed and its requests are
    done, or when ``leave`` is called.
    """

    def __init__(
        self, rank: int, job_map: JobMap, rendezvous: Rendezvous | None, timeouts: Timeouts
    ) -> None:
        self._rank = rank
        self.identity = job_map.job, rank
        self.size = len(job_map.hosts)
        self.timeouts = timeouts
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
                mends=True,
                key=None if self.store is None else _admission_key(job_map.job, self.store.token),
            )
            if not job_map.repairs_queues:
                self.worker.stop_mending()
            self.watchdog = Watchdog(
                self.worker, rank, self.size, self._monitor, timeouts.slow_wait
            )
            self.leave = weakref.finalize(self, _leave, self.watchdog, rendezvous)
            self.leave.atexit = False
            finalize.register(self.worker, self.watchdog)
            self.worker.add_job(job_map.job, len(job_map.hosts), rank)
            self.remote_procs = RemoteProcs(self.worker, addresses)
            address = without_key(self.worker.address)  # the other ranks derive it too
        finally:
            if rendezvous is not None:
                rendezvous.publish_address(address)
        if rendezvous is not None and job_map.hosts.count(job_map.hosts[rank]) > 1:
            self.worker.watch_neighbors(*rendezvous.detach_liveness_sockets(job_map))
        if self._monitor is not None:
            self.worker.watch_store(self._monitor.detach_liveness_socket())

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


def _secure_descriptors(rank: int, size: int) -> None:
    warning = resource_limits.secure_descriptors(size)
    if warning and rank == 0:
        warn(warning)


def _leave(watchdog: Watchdog, rendezvous: Rendezvous | None) -> None:
    """Stop the watchdog, and have the engine disconnect in the background."""
    finalize.run_exit_hooks(watchdog.worker)
    watchdog.stop()
    watchdog.worker.leave_soon()
    if rendezvous is not None:
        rendezvous.close()


def _join(store: Store | None, rank: int, size: int, deadline: float | None) -> Team:
    """Register with a store, or without one form a job of one rank; return the job's team."""
    rendezvous = None
    try:
        forced = selection.parse_overrides(os.environ.get("UCOMM_ALGORITHMS", ""))
        timeouts = Timeouts.from_environment()
        if store is None:
            lacking = resource_limits.lacking_kinds([resource_limits.measure_shared_memory()])
            job_map = JobMap(os.urandom(8).hex(), [0], [False], [lacking])
        else:
            rendezvous = Rendezvous(store, rank, size, deadline)
            job_map = rendezvous.agree_on_map(timeouts)
        job = Job(rank, job_map, rendezvous, timeouts)
        if is_profiling_requested():
            session = import_module("ucomm.profiling.session")  # which is above both APIs
            session.begin(job.worker, rank, size, store, rendezvous.turn if rendezvous else 0)
    except BaseException:
        if opened := rendezvous or store:
            opened.close()
        raise
    return Team(job, job.worker, 0, range(size), rank, job_map.hosts, forced)


def _open_store(
    address: str, token: str, serve: bool, deadline: float | None, ranks_done_fd: int | None = None
) -> Store:
    """Connect to a store. With ``serve``, first start it unless this job's is there already."""
    serve = serve and address != os.environ.get(env_vars.LAUNCHER_STORE)
    for attempt in range(_STORE_ATTEMPTS if serve else 0):
        from ucomm.bootstrap.store.daemon import held_store_process

        try:
            with held_store_process(address, token, ranks_done_fd) as bound:
                return Store(bound, token, timeout=time_left(deadline))
        except AddressInUseError as in_use:
            try:
                return Store(address, token, timeout=1)
            except (TimeoutError, TransportError):  # an earlier job's store, on its way out
                if attempt == _STORE_ATTEMPTS - 1:
                    raise in_use from None
    return Store(address, token, timeout=time_left(deadline))


def _join_as(info: RankInfo | ExternalRankInfo, ranks_done_fd: int | None) -> Team:
    """Join as the rank that a launcher has named."""
    deadline = time.monotonic() + join_seconds()
    if isinstance(info, RankInfo):
        store = _open_store(info.store, info.token, info.rank == 0, deadline, ranks_done_fd)
        return _join(store, info.rank, info.size, None)
    from ucomm.bootstrap.wireup.store_exchange import connect_to_store

    with connect_to_store(info, deadline, ranks_done_fd) as store:
        return _join(store, info.rank, info.size, deadline)


@contextmanager
def _keep_store_alive_under_slurm(info: RankInfo | ExternalRankInfo) -> Iterator[int | None]:
    """Make rank 0's exit wait for its store. Yields a descriptor for the store to close.

    Slurm ends all of a host's processes with its last task, which would end the store while other
    hosts need it. So rank 0 waits for a child, which waits for that descriptor to close.
    """
    is_in_step = parse_natural(os.environ.get("SLURM_STEP_NUM_NODES", "")) > 1
    if info.rank != 0 or not is_in_step or env_vars.LAUNCHER_STORE in os.environ:
        yield None
        return
    waiting_end, ranks_done_fd = os.pipe()
    try:
        yield ranks_done_fd
        actions = [(os.POSIX_SPAWN_DUP2, waiting_end, 0)]
        command = ["sh", "-c", "trap '' USR1 USR2; read end"]  # checkpoints must not end it
        child = os.posix_spawn("/bin/sh", command, {}, file_actions=actions)
        await_at_exit(child, False)
    finally:
        os.close(waiting_end)
        os.close(ranks_done_fd)


def _join_from_environment() -> Team:
    warn_of_unknown()
    info = read_rank_info()
    if info is None:
        _secure_descriptors(0, 1)
        team = _join(None, 0, 1, None)
    else:
        _secure_descriptors(info.rank, info.size)
        with _keep_store_alive_under_slurm(info) as ranks_done_fd:
            team = _join_as(info, ranks_done_fd)
        if info.size > 1:
            watch_first_context(info.rank)
    return team


def world_team() -> Team:
    """Return the team of all ranks that the launcher has started, joining on the first call."""
    global _world
    with _world_lock:
        if _world is None:
            _world = weakref.ref(team := _join_from_environment())
            return team
        if (joined := _world()) is None:
            raise ClosedError("this communicator has been freed")
        return joined


def join_at(store: str, rank: int, size: int, token: str | None, timeout: float | None) -> Team:
    """Join a job that is started by hand, and return its team. ``ucomm.init`` has the details."""
    rank, size = integer("init: rank", rank), integer("init: size", size)
    if not 0 <= rank < size:
        raise ValueError(f"init: rank is {rank} and size is {size}, but 0 <= rank < size must hold")
    if size > MAX_JOB_SIZE:
        raise ValueError(f"init: size is {size}, but a job has at most {MAX_JOB_SIZE} ranks")
    if parse_address(store)[1] == 0 and size > 1:
        raise ConfigError(f"init: store is {store!r}, but the other ranks need a fixed port")
    deadline = deadline_after(timeout)
    warn_of_unknown()
    _secure_descriptors(rank, size)
    secret = os.environ.get(env_vars.TOKEN, _process_token) if token is None else token
    try:
        connection = _open_store(store, secret, rank == 0, deadline)
    except ConfigError as error:
        if secret is _process_token and "token" in str(error):
            error.add_note("Ranks in different processes need the same token= or UCOMM_TOKEN.")
        raise
    return _join(connection, rank, size, deadline)


def _forget_world() -> None:
    global _forked_from_rank, _world, _world_lock
    _forked_from_rank |= bool(finalize.workers())
    _world, _world_lock = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_world)
