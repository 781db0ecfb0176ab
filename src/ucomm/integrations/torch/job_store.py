"""Presents a ucomm job's store to PyTorch, for programs that its launchers did not start."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist

from ucomm._util.timeouts import deadline_after, time_left
from ucomm.bootstrap.store.client import Store
from ucomm.comm.join import world
from ucomm.errors import ConfigError, Error

_stores: list["JobStore"] = []  # PyTorch keeps only their C++ halves alive


def join_job(url: str) -> tuple["JobStore", int, int]:
    """Join the job, and return a store with this rank and the job's size."""
    comm = world()
    given = dict(parse_qsl(urlparse(url).query))
    for name, actual in ("rank", comm.rank), ("world_size", comm.size):
        if int(given.get(name, -1)) not in (-1, actual):
            raise ConfigError(
                f"init_process_group: {name} is {given[name]}, but this process is rank "
                f"{comm.rank} of a job of {comm.size}. Leave {name} out, or set MASTER_ADDR and "
                "MASTER_PORT to form another job"
            )
    if interface := comm._team.job.nccl_interface():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)  # or it would go by the host's name
    # A prefix for each rendezvous keeps a later group from finding an earlier one's keys.
    prefix = comm.bcast(f"torch/{os.urandom(8).hex()}/")
    _stores.append(JobStore(comm._team.job.store or Store.serve(), prefix))
    return _stores[-1], comm.rank, comm.size


def _as_bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)


@contextmanager
def _store_errors() -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise dist.DistStoreError(str(error)) from error


class JobStore(dist.Store):
    """A ``dist.Store`` on ucomm's store, with the methods that backends need to start."""

    def __init__(self, store: Store, prefix: str) -> None:
        super().__init__()
        self._store = store
        self._prefix = prefix

    def clone(self) -> "JobStore":
        """Return the store itself, which threads can share."""
        return self

    def num_keys(self) -> int:
        """Refuse, as the job's store has other keys than PyTorch's."""
        raise NotImplementedError("the job's store cannot count keys; make a TCPStore for that")

    @_store_errors()
    def set(self, key: str, value: str | bytes) -> None:
        self._store.set(self._prefix + key, _as_bytes(value))

    @_store_errors()
    def get(self, key: str) -> bytes:
        """Wait for a key, for up to the store's timeout."""
        return self._store.get(self._prefix + key, timeout=self.timeout.total_seconds() or None)

    @_store_errors()
    def add(self, key: str, amount: int) -> int:
        """Add to a counter, which starts at zero, and return its new value."""
        return self._store.add(self._prefix + key, amount)

    @_store_errors()
    def compare_set(self, key: str, expected: str | bytes, desired: str | bytes) -> bytes:
        """Set a key if it has the expected value, or is unset and that is empty."""
        expected = _as_bytes(expected)
        held = self._store.compare_and_set(self._prefix + key, expected or None, _as_bytes(desired))
        return expected if held is None else held

    @_store_errors()
    def delete_key(self, key: str) -> bool:
        """Delete a key, and return whether it was there."""
        return self._store.delete(self._prefix + key)

    @_store_errors()
    def check(self, keys: list[str]) -> bool:
        """Whether all of the keys are set. Does not wait."""
        return all(self._store._peek(self._prefix + key) is not None for key in keys)

    @_store_errors()
    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        """Wait until all of the keys are set."""
        deadline = deadline_after((timeout or self.timeout).total_seconds() or None)
        for key in keys:
            self._store.get(self._prefix + key, timeout=time_left(deadline))
