"""Joining a job: register with its store, start the engine, and make the team of all ranks."""

import os
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from ucomm._util import env_vars
from ucomm._util.arguments import as_integer
from ucomm._util.env_registry import is_profiling_requested, warn_of_unknown
from ucomm._util.format import parse_natural, warn
from ucomm._util.timeouts import deadline_after, join_seconds, time_left
from ucomm.bootstrap.monitor.protocol import MAX_JOB_SIZE
from ucomm.bootstrap.store.address import AddressInUseError, parse_address
from ucomm.bootstrap.store.client import Store
from ucomm.bootstrap.wireup.environment import RankInfo, read_rank_info
from ucomm.bootstrap.wireup.launcher_env import ExternalRankInfo
from ucomm.collectives.algorithms import selection
from ucomm.collectives.tasks.team import Team
from ucomm.core.fault.finalize import await_at_exit
from ucomm.core.ucx import resource_limits
from ucomm.core.worker.worker import can_share_memory
from ucomm.errors import ClosedError, ConfigError, TransportError
from ucomm.runtime.gpu_check import watch_first_context
from ucomm.runtime.job import Job
from ucomm.runtime.rendezvous import JobMap, Rendezvous, Timeouts

_STORE_ATTEMPTS = 3

_process_token = os.urandom(16).hex()
_world: Team | weakref.ref[Team] | None = None
_world_lock = threading.Lock()


def _secure_descriptors(rank: int, size: int) -> None:
    warning = resource_limits.secure_descriptors(size)
    if warning and rank == 0:
        warn(warning)


def _join(store: Store | None, rank: int, size: int, deadline: float | None) -> Team:
    """Register with a store, or without one form a job of one rank; return the job's team."""
    rendezvous = None
    try:
        forced = selection.parse_overrides(os.environ.get("UCOMM_ALGORITHMS", ""))
        timeouts = Timeouts.from_environment()
        if store is None:
            job_map = JobMap(os.urandom(8).hex(), [0], [False], [0 if can_share_memory() else None])
        else:
            rendezvous = Rendezvous(store, rank, size, deadline)
            job_map = rendezvous.agree_on_map(timeouts, can_share_memory())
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
    """Join the job that a launcher's variables describe; without any, a job of one rank."""
    warn_of_unknown()
    info = read_rank_info()
    if info is None:
        if env_vars.LAUNCHER_STORE in os.environ:
            from ucomm.bootstrap.wireup.copies import note_job_of_one

            note_job_of_one()
        _secure_descriptors(0, 1)
        team = _join(None, 0, 1, None)
    else:
        _secure_descriptors(info.rank, info.size)
        with _keep_store_alive_under_slurm(info) as ranks_done_fd:
            team = _join_as(info, ranks_done_fd)
        if info.size > 1:
            watch_first_context(info.rank)
    team.job.is_world = True
    return team


def world_team() -> Team:
    """Return the team of all ranks that the launcher has started, joining on the first call."""
    global _world
    with _world_lock:
        if _world is None:
            _world = _join_from_environment()
        team = _world if isinstance(_world, Team) else _world()
        if team is None:
            raise ClosedError("this communicator has been freed")
        return team


def release_world() -> None:
    """Leave it to the communicators to keep `world_team`, so that freeing them leaves the job."""
    global _world
    _world = weakref.ref(world_team())


def join_at(store: str, rank: int, size: int, token: str | None, timeout: float | None) -> Team:
    """Join a job that is started by hand, and return its team. ``ucomm.init`` has the details."""
    rank, size = as_integer(rank, "init", "rank"), as_integer(size, "init", "size")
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
    global _world, _world_lock
    _world, _world_lock = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_world)
