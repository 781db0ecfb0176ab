"""Joining a job."""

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
from ucomm.runtime.remote_procs import Guests, Identity
from ucomm.runtime.rendezvous import Patience, Placement, Rendezvous
from ucomm.runtime.watchdog import Watcher

_STORE_ATTEMPTS = 3

_process_token = os.urandom(16).hex()
_world: weakref.ref[Team] | None = None  # the communicators keep it, and so the job
_world_lock = threading.Lock()
_forked_from_rank = False


class Job:
    """One rank's membership. It ends when its last communicator and request are gone."""

    def __init__(
        self, rank: int, placement: Placement, rendezvous: Rendezvous | None, patience: Patience
    ) -> None:
        self._rank = rank
        self.identity = placement.job, rank
        self.size = len(placement.hosts)
        self.patience = patience
        self._monitor = None if rendezvous is None else rendezvous.monitor
        self.contexts = ContextIds(rank)
        self.store = None if rendezvous is None else rendezvous.store
        addresses: dict[Identity, bytes] = {}
        address = b""
        try:
            self.ip, settings = ucx_select.choose(self.store, placement, rank, patience.failure)
            # Connecting over a network needs UCX's own thread, which a fork leaves behind.
            networked = any(allows(settings.get("TLS"), kind) for kind in ("tcp", "rc", "ud"))
            if _forked_from_rank and len(placement.hosts) > 1 and networked:
                raise ConfigError(
                    "this process was forked from a rank, so it can join only a job on one host, "
                    "in shared memory; use multiprocessing's 'spawn' method, or fork earlier"
                )
            self.worker = Worker(
                partial(_address_of, addresses, rendezvous),
                settings,
                placement.crowded[placement.hosts[rank]],
                patience.failure,
                mends=True,
                key=None if self.store is None else _key_of(placement.job, self.store.token),
            )
            if not placement.mends:
                self.worker.stop_mending()
            self.watcher = Watcher(self.worker, rank, self.size, self._monitor, patience.slow_wait)
            self.leave = weakref.finalize(self, _leave, self.watcher, rendezvous)
            self.leave.atexit = False
            finalize.watch(self.worker, self.watcher)
            self.worker.add_job(placement.job, len(placement.hosts), rank)
            self.guests = Guests(self.worker, addresses)
            address = without_key(self.worker.address)  # the other ranks derive it too
        finally:
            if rendezvous is not None:
                rendezvous.publish_address(address)
        if rendezvous is not None and placement.hosts.count(placement.hosts[rank]) > 1:
            self.worker.watch_neighbors(*rendezvous.hand_over_lifelines(placement))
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
                finalize.say_last_words()
            if self._monitor is not None and not self.worker.store_lost:
                with suppress(Error):  # the others then find this rank dead
                    self._monitor.abort(status)
        finally:
            os._exit(status)


def _key_of(job: str, token: str) -> bytes:
    """The key by which a job's ranks admit each other's TCP connections."""
    return hmac.digest(token_key(token), f"admission {job}".encode(), "sha256")[:16]


def _address_of(
    of_guests: dict[Identity, bytes], rendezvous: Rendezvous | None, identity: Identity
) -> bytes | None:
    if identity in of_guests or rendezvous is None:
        return of_guests.get(identity)
    return rendezvous.address_of(identity)


def _secure_descriptors(rank: int, size: int) -> None:
    warning = resource_limits.secure_descriptors(size)
    if warning and rank == 0:
        warn(warning)


def _leave(watcher: Watcher, rendezvous: Rendezvous | None) -> None:
    finalize.say_last_words(watcher.worker)
    watcher.stop()
    watcher.worker.leave_soon()
    if rendezvous is not None:
        rendezvous.close()


def _join(store: Store | None, rank: int, size: int, deadline: float | None) -> Team:
    rendezvous = None
    try:
        forced = selection.parse_overrides(os.environ.get("UCOMM_ALGORITHMS", ""))
        patience = Patience.from_environment()
        if store is None:
            lacking = resource_limits.lacking_kinds([resource_limits.measure_shared_memory()])
            placement = Placement(os.urandom(8).hex(), [0], [False], [lacking])
        else:
            rendezvous = Rendezvous(store, rank, size, deadline)
            placement = rendezvous.agree_on_placement(patience)
        job = Job(rank, placement, rendezvous, patience)
        if is_profiling_requested():
            session = import_module("ucomm.profiling.session")  # which is above both APIs
            session.begin(job.worker, rank, size, store, rendezvous.turn if rendezvous else 0)
    except BaseException:
        if opened := rendezvous or store:
            opened.close()
        raise
    return Team(job, job.worker, 0, range(size), rank, placement.hosts, forced)


def _open_store(
    address: str, token: str, serve: bool, deadline: float | None, vacancy: int | None = None
) -> Store:
    """Connect; with ``serve``, first start a store unless this job's is there already."""
    serve = serve and address != os.environ.get(env_vars.LAUNCHER_STORE)
    for attempt in range(_STORE_ATTEMPTS if serve else 0):
        from ucomm.bootstrap.store.daemon import held_store_process

        try:
            with held_store_process(address, token, vacancy) as bound:
                return Store(bound, token, timeout=time_left(deadline))
        except AddressInUseError as in_use:
            try:
                return Store(address, token, timeout=1)
            except (TimeoutError, TransportError):  # an earlier job's store, on its way out
                if attempt == _STORE_ATTEMPTS - 1:
                    raise in_use from None
    return Store(address, token, timeout=time_left(deadline))


def _join_as(member: RankInfo | ExternalRankInfo, vacancy: int | None) -> Team:
    deadline = time.monotonic() + join_seconds()
    if isinstance(member, RankInfo):
        store = _open_store(member.store, member.token, member.rank == 0, deadline, vacancy)
        return _join(store, member.rank, member.size, None)
    from ucomm.bootstrap.wireup.store_exchange import connect_to_store

    with connect_to_store(member, deadline, vacancy) as store:
        return _join(store, member.rank, member.size, deadline)


@contextmanager
def _outstaying_the_others(member: RankInfo | ExternalRankInfo) -> Iterator[int | None]:
    """Slurm ends all of a host's processes with its last task, and so would end rank 0's store.

    So rank 0's exit waits for a child, which waits for the store to close the descriptor given.
    """
    is_in_step = parse_natural(os.environ.get("SLURM_STEP_NUM_NODES", "")) > 1
    if member.rank != 0 or not is_in_step or env_vars.LAUNCHER_STORE in os.environ:
        yield None
        return
    waiting_end, vacancy = os.pipe()
    try:
        yield vacancy
        actions = [(os.POSIX_SPAWN_DUP2, waiting_end, 0)]
        command = ["sh", "-c", "trap '' USR1 USR2; read end"]  # checkpoints must not end it
        child = os.posix_spawn("/bin/sh", command, {}, file_actions=actions)
        await_at_exit(child, False)
    finally:
        os.close(waiting_end)
        os.close(vacancy)


def _join_from_environment() -> Team:
    warn_of_unknown()
    member = read_rank_info()
    if member is None:
        _secure_descriptors(0, 1)
        team = _join(None, 0, 1, None)
    else:
        _secure_descriptors(member.rank, member.size)
        with _outstaying_the_others(member) as vacancy:
            team = _join_as(member, vacancy)
        if member.size > 1:
            watch_first_context(member.rank)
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
