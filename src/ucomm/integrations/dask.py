"""A job whose ranks are the workers of a running Dask cluster."""

import os
import pickle
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self, TypeVar

import cloudpickle
import distributed
from distributed.comm import get_address_host

from ucomm._util import version
from ucomm._util.format import name_ranks
from ucomm._util.timeouts import deadline_after, time_left
from ucomm.core.ucx import loader
from ucomm.errors import (
    ClosedError,
    ConfigError,
    MismatchError,
    RankFailedError,
    TimeoutError,
    is_secondary,
)
from ucomm.integrations import rendezvous

if TYPE_CHECKING:
    from ucomm.comm.communicator import Comm

__all__ = ["Job"]

Result = TypeVar("Result")

_POLL_SECONDS = 0.25  # between checks of which workers are still there
_CAUSE_SECONDS = 5.0  # how long to wait for the root cause, after a secondary failure
_LEAVE_SECONDS = 30.0
_PRIORITY = 1 << 30  # ranks wait for each other, so they go before queued tasks


class Job:
    """A communicator over a cluster's workers, with a rank on each.

    ``workers`` lists addresses or names in rank order. By default the job takes all the workers
    that there are now, in order of their addresses. Forming it may take ``timeout`` seconds.
    """

    def __init__(
        self,
        client: distributed.Client,
        workers: Iterable[str | int] | None = None,
        *,
        timeout: float | None = 300,
    ) -> None:
        if not isinstance(client, distributed.Client):
            raise TypeError(f"Job needs a distributed.Client, not {type(client).__name__}")
        if client.asynchronous:
            raise TypeError("Job needs a blocking Client, not one with asynchronous=True")
        self._client = client
        self._workers = _choose_workers(client, workers)
        self._join_seconds = timeout
        self._name: str | None = None  # of the communicator that the workers hold now
        self._closed = False
        self._lock = threading.Lock()
        deadline = deadline_after(timeout)
        _require_same_ucomm(client, self._workers)
        self._form(deadline)

    @property
    def workers(self) -> tuple[str, ...]:
        """The workers' addresses, by rank."""
        return self._workers

    @property
    def size(self) -> int:
        """The number of ranks."""
        return len(self._workers)

    def run(
        self,
        fn: Callable[..., Result],
        args: Sequence[Any] = (),
        *,
        each: Sequence[Any] | None = None,
        timeout: float | None = None,
    ) -> list[Result]:
        """Call ``fn(comm, *args)`` on every worker, and return the results by rank.

        With ``each``, which has an item for each rank, the call is ``fn(comm, item, *args)``.
        Futures among the arguments arrive as their values. If a rank raises, its exception is
        raised here, and the next call gets a new communicator. A lost worker gives
        RankFailedError, and a call that takes over ``timeout`` seconds gives TimeoutError.
        """
        if not callable(fn):
            raise TypeError(f"Job.run needs a function to call, not {type(fn).__name__}")
        if not isinstance(args, tuple | list):
            raise TypeError(f"args must be a tuple of arguments, not {type(args).__name__}")
        if each is not None and len(each) != self.size:
            raise ValueError(f"each has {len(each)} items, but the job has {self.size} ranks")
        deadline = deadline_after(timeout)
        pickled = cloudpickle.dumps(fn)  # a worker that cannot unpickle a task itself shuts down
        own = [()] * self.size if each is None else [(item,) for item in each]
        with self._lock:
            if self._closed:
                raise ClosedError("this Job has been closed")
            if self._name is None:
                self._form(deadline or deadline_after(self._join_seconds))
            calls = [(self._name, pickled, *items, *args) for items in own]
            return self._on_ranks("Job.run", _call, calls, deadline)

    def close(self) -> None:
        """Have the workers leave the job. Leaving a ``with`` block does this too."""
        self._closed = True
        self._leave_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<ucomm Dask Job of {self.size} ranks{', closed' * self._closed}>"

    def _form(self, deadline: float | None) -> None:
        name = self._name = os.urandom(8).hex()
        what, token = "forming a Job", os.urandom(16).hex()
        locations = self._on_ranks(what, _locate, [(name,)] * self.size, deadline)
        [store] = self._on_ranks(what, rendezvous.open_store, [(locations, token)], deadline)
        seconds = time_left(deadline)
        calls = [(name, store, rank, self.size, token, seconds) for rank in range(self.size)]
        self._on_ranks(what, _join, calls, deadline)

    def _on_ranks(
        self,
        what: str,
        task: Callable[..., Any],
        calls: Sequence[tuple[Any, ...]],
        deadline: float | None,
    ) -> list[Any]:
        """Run a task on one rank for each of ``calls``. If any fails, all leave the job."""
        futures: list[distributed.Future[Any]] = []
        try:
            for worker, call in zip(self._workers, calls, strict=False):
                key = f"ucomm-{task.__name__.strip('_').replace('_', '-')}-{os.urandom(16).hex()}"
                futures.append(
                    self._client.submit(
                        task, *call, key=key, workers=[worker], retries=0, priority=_PRIORITY
                    )
                )
            with self._client.as_current():
                self._await(what, futures, deadline)
            return [self._result(what, future, deadline) for future in futures]
        except BaseException:
            with suppress(Exception):  # the cluster may be gone
                self._client.cancel(futures)
            self._leave_all()
            raise

    def _await(self, what: str, futures: list[Any], deadline: float | None) -> None:
        """Wait for the futures. Raise a rank's own error in preference to those that it caused."""
        first_failure = None
        while True:
            pending = [future for future in futures if not future.done()]
            failures = [
                (is_secondary(error), rank, error)
                for rank, future in enumerate(futures)
                if future not in pending and (error := _error_of(future)) is not None
            ]
            if failures:
                secondary, rank, error = min(failures)
                first_failure = first_failure or time.monotonic()
                if not (secondary and pending) or time.monotonic() - first_failure > _CAUSE_SECONDS:
                    self._require_workers(what)
                    error.add_note(f"{what}: raised on rank {rank}, {self._workers[rank]}")
                    raise error
            if not pending:
                return
            try:
                distributed.wait(pending, _POLL_SECONDS, return_when="FIRST_COMPLETED")
            except distributed.TimeoutError:
                self._require_workers(what)
                if time_left(deadline) == 0:
                    late = name_ranks(futures.index(future) for future in pending)
                    raise TimeoutError(f"{what} timed out, waiting for {late}") from None

    def _result(self, what: str, future: Any, deadline: float | None) -> Any:
        """Fetch a result in short tries, since Dask would wait for ever if its worker had gone."""
        seconds = 1.0
        while True:
            with suppress(distributed.TimeoutError):
                return future.result(seconds)
            self._require_workers(what)
            if time_left(deadline) == 0:
                raise TimeoutError(f"{what} timed out, fetching the results")
            seconds *= 4  # each try starts the transfer anew

    def _require_workers(self, what: str) -> None:
        present = self._client.nthreads()
        if lost := [rank for rank, worker in enumerate(self._workers) if worker not in present]:
            addresses = ", ".join(self._workers[rank] for rank in lost)
            raise RankFailedError(
                f"{what}: the cluster has lost {name_ranks(lost)} ({addresses}); "
                "make a new Job of the workers that it has now",
                lost,
            )

    def _leave_all(self) -> None:
        name, self._name = self._name, None
        if name is not None and self._client.status == "running":
            # Unlike a task, this reaches a worker whose threads are all busy.
            with suppress(OSError, distributed.CancelledError):
                if present := list(self._client.nthreads().keys() & self._workers):
                    self._client.run(
                        _leave,
                        name,
                        workers=present,
                        on_error="ignore",
                        callback_timeout=_LEAVE_SECONDS,
                    )


def _choose_workers(client: distributed.Client, wanted: Any) -> tuple[str, ...]:
    present = client.scheduler_info(n_workers=-1)["workers"]
    if isinstance(wanted, str | int):
        raise TypeError(f"workers must be a list of addresses or names, not {wanted!r}")
    addresses = {info["name"]: address for address, info in present.items()}
    addresses |= {address: address for address in present}
    chosen: list[str] = []
    for worker in sorted(present) if wanted is None else wanted:
        if worker not in addresses:
            raise ValueError(f"the cluster has no worker {worker!r}")
        if addresses[worker] in chosen:
            raise ValueError(f"workers lists {addresses[worker]} twice, but each is one rank")
        chosen.append(addresses[worker])
    if not chosen:
        raise ConfigError("a Job needs a worker at least; see client.wait_for_workers()")
    return tuple(chosen)


def _require_same_ucomm(client: distributed.Client, workers: Sequence[str]) -> None:
    """Check the workers' versions. A task won't do: it would shut down a worker without ucomm."""
    for worker, found in client.run(_version, workers=list(workers), on_error="return").items():
        if found != version.VERSION:
            has = f"ucomm {found}" if isinstance(found, str) else f"no ucomm that works ({found!r})"
            raise ConfigError(f"worker {worker} has {has}; install {version.VERSION} there")


def _error_of(future: Any) -> BaseException | None:
    try:
        error: BaseException | None = future.exception()
    except distributed.CancelledError as cancelled:
        return cancelled  # type: ignore[no-any-return]
    return error and error.with_traceback(future.traceback())


# What follows runs on the workers, several of which may share a process.

_ranks: dict[tuple[str, str], "Comm | None"] = {}  # by job and worker; None until it has joined
_ranks_lock = threading.Lock()


def _version() -> str:
    return version.VERSION


def _locate(name: str) -> tuple[str, str]:
    loader.load()
    worker = distributed.get_worker()
    _ranks[name, worker.address] = None
    in_process = worker.scheduler.address.startswith("inproc:")
    return rendezvous.locate(
        "127.0.0.1" if in_process else get_address_host(worker.scheduler.address)
    )


def _join(name: str, store: str, rank: int, size: int, token: str, seconds: float | None) -> None:
    from ucomm.comm.join import init

    key = name, distributed.get_worker().address
    distributed.secede()
    comm = init(store=store, rank=rank, size=size, token=token, timeout=seconds)
    with _ranks_lock:
        if key in _ranks:  # unless the client has given up meanwhile
            _ranks[key] = comm


def _call(name: str, pickled: bytes, *arguments: Any) -> Any:
    from ucomm.comm.communicator import comm_of

    comm = _ranks.get((name, distributed.get_worker().address))
    if comm is None:
        raise RankFailedError("this worker has left the job")
    fn = pickle.loads(pickled)
    distributed.secede()  # or waiting ranks could starve the tasks that the others wait for
    result = fn(comm_of(comm._team), *arguments)  # a handle of its own, which it may free
    try:
        comm.barrier()  # a worker lives on, so nothing else would end a collective that it skipped
    except MismatchError as error:
        error.add_note("The barrier is the one that follows the function: it has returned there.")
        raise
    return result


def _leave(name: str, dask_worker: Any) -> None:
    with _ranks_lock:
        comm = _ranks.pop((name, dask_worker.address), None)
    if comm is not None:
        comm._team.job.leave()
