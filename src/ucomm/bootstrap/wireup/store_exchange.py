"""Connects the ranks that another launcher has started to one store.

Rank 0 starts the store, and sends the others an *invitation* through an `OobExchange`. That is a
line with the store's port, a random token and its host's addresses. A token that the ranks know
already is never sent.
"""

import importlib.util
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ucomm._util import env_vars
from ucomm._util.format import parse_natural, warn
from ucomm._util.session_dir import pmix_session_folder
from ucomm._util.timeouts import slow_wait_seconds, time_left
from ucomm.bootstrap.store.address import LOOPBACK, is_numeric, parse_address
from ucomm.bootstrap.store.client import Store
from ucomm.bootstrap.store.connection import first_reachable
from ucomm.bootstrap.store.daemon import start_store_process
from ucomm.bootstrap.wireup import pmix
from ucomm.bootstrap.wireup.interfaces import advertised_ips
from ucomm.bootstrap.wireup.launcher_env import (
    LIKE_TORCHRUN,
    OPEN_MPI,
    PMI,
    SRUN,
    TORCHRUN,
    ExternalRankInfo,
)
from ucomm.bootstrap.wireup.oob import OobExchange, PrivateFile, TorchStore
from ucomm.bootstrap.wireup.pmi import Pmi
from ucomm.errors import ConfigError, TransportError

_MAX_ADDRESSES = 16  # PMI's values are short
_KNOWN_TOKEN = "-"  # sent in place of a token that the ranks know


@contextmanager
def connect_to_store(
    info: ExternalRankInfo, deadline: float, ranks_done_fd: int | None
) -> Iterator[Store]:
    """Yield a connection to the job's store. Rank 0 removes its invitation when the block ends.

    ``ranks_done_fd`` is passed to `start_store_process`.
    """
    oob = None
    try:
        try:
            oob = _choose_oob(info, deadline)
            if info.rank == 0:
                store = _start_store_and_invite(oob, info, deadline, ranks_done_fd)
            else:
                store = _await_invitation(oob, info, deadline)
            oob.on_connected(store, deadline)
        except ConfigError as error:
            raise info.join_error(str(error)) from None
        yield store
    finally:
        if oob is not None and info.rank == 0:
            oob.clear()


def _choose_oob(info: ExternalRankInfo, deadline: float) -> OobExchange:
    """Choose the out-of-band exchange that this launcher offers."""
    if "SLURM_PTY_PORT" in os.environ and info.launcher == SRUN and _is_in_a_shell():
        raise ConfigError("it was started from the shell of 'srun --pty', which only one task has")
    if info.launcher in (TORCHRUN, LIKE_TORCHRUN):
        if not (os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT")):
            raise ConfigError("MASTER_ADDR and MASTER_PORT are not set")
        # PyTorch's store admits anybody, so it is used only where a file may not do.
        if info.is_one_host or importlib.util.find_spec("torch") is None:
            return PrivateFile(info)
        return TorchStore(info, deadline)
    if info.launcher == PMI:
        return Pmi(deadline)
    if info.launcher == OPEN_MPI and info.is_one_host and (folder := pmix_session_folder()):
        return PrivateFile(info, folder)  # quicker than PMIx, and free of the race in pmix.py
    if "PMIX_NAMESPACE" in os.environ and (library := pmix.find_library()):
        return pmix.Pmix(library)
    return PrivateFile(info)


def _is_in_a_shell() -> bool:
    """Whether an interactive shell has started this process, in a process group of its own."""
    return os.isatty(2) and os.environ.get("SLURM_TASK_PID") != str(os.getpgrp())


def _start_store_and_invite(
    oob: OobExchange, info: ExternalRankInfo, deadline: float, ranks_done_fd: int | None
) -> Store:
    """On rank 0: start the store, connect to it, and publish the invitation."""
    known = oob.known_token()
    token = known or os.urandom(16).hex()
    ips = [] if info.is_one_host else advertised_ips()[:_MAX_ADDRESSES]
    address = start_store_process(f"{LOOPBACK}:0", token, ranks_done_fd, ips)
    port = parse_address(address)[1]
    store = Store(f"{LOOPBACK}:{port}", token, timeout=time_left(deadline))
    try:
        oob.put(",".join([str(port), _KNOWN_TOKEN if known else token, *ips]), deadline)
    except BaseException:
        store.close()
        raise
    return store


def _await_invitation(oob: OobExchange, info: ExternalRankInfo, deadline: float) -> Store:
    """On the other ranks: poll for an invitation that works, and return the connection."""
    began, delay = time.monotonic(), 0.002
    warn_at = began + slow_wait_seconds()
    problem = f"rank 0 has left no invitation in {oob.location}; {oob.advice}"
    while True:
        if (text := oob.get(deadline)) is not None:
            try:
                return _use_invitation(text, oob, deadline)
            except TransportError as error:
                if oob.is_per_job:
                    raise ConfigError(f"rank {info.rank} {error}") from None
                problem = f"rank {info.rank} {error}"
        if time.monotonic() > deadline:
            raise ConfigError(f"after {time.monotonic() - began:.0f} s, {problem}")
        if time.monotonic() > warn_at:
            warn_at = float("inf")
            warn(f"rank {info.rank} on host {os.uname().nodename} is still joining: {problem}")
        time.sleep(delay)
        delay = min(delay * 1.5, 0.25)


def _use_invitation(invitation: str, oob: OobExchange, deadline: float) -> Store:
    """Connect to the store that an invitation describes. Raises TransportError if it is stale."""
    port, _, rest = invitation.partition(",")
    token, *ips = rest.split(",")
    if not (0 < parse_natural(port) < 1 << 16 and token and all(map(is_numeric, ips))):
        raise TransportError("cannot read rank 0's invitation")
    if token == _KNOWN_TOKEN and not (token := oob.known_token()):
        raise ConfigError(f"rank 0 has {env_vars.TOKEN} set, but this rank has not")
    if ips == advertised_ips()[:_MAX_ADDRESSES] or not ips:
        ips = [LOOPBACK]  # so that the interface follows from where the other hosts are
    return Store(first_reachable(ips, int(port), token), token, timeout=time_left(deadline))
