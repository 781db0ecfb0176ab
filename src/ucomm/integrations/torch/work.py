"""PyTorch's handle on calls under way, and the threads that complete its futures."""

import atexit
import queue
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ucomm.core.worker.request import Request
from ucomm.core.worker.wait_any import wait_all
from ucomm.errors import Error, TimeoutError
from ucomm.integrations.torch.dynamo import never_compiled
from ucomm.runtime.p2p.requests import Status

Finish = Callable[[list[Any]], None]
"""What is left to do with the calls' results, once they have all ended."""

_SECONDS_FOR_CALLBACKS = 5.0  # at exit

_c10d = torch._C._distributed_c10d
_busy: set[threading.Thread] = set()  # those that are inside PyTorch
_exiting = False


def backend_error(error: Error) -> Exception:
    """Convert ucomm's error to PyTorch's, since programs written for Gloo catch RuntimeError."""
    text = f"ucomm.{type(error).__name__}: {error}"
    if isinstance(error, TimeoutError):
        text += " (the limit is the timeout of the call, or else of its process group)"
    converted: Exception = dist.DistBackendError(text)
    return converted


def have_ended(requests: Sequence[Request[Any]]) -> bool:
    """Return whether all have finished or failed.

    A receive from a rank that has left counts as failed, because PyTorch cannot cancel it.
    """
    return all(request.test() or request._awaits_finished_ranks() for request in requests)


@never_compiled
class Work(dist.Work):
    """PyTorch's handle on ucomm requests, which progress by themselves. With none, it is done."""

    def __init__(
        self,
        outputs: list[torch.Tensor],
        requests: Sequence[Request[Any]] = (),
        seconds: float | None = None,
        finish: Finish | None = None,
        future_thread: "FutureThread | None" = None,
        status: Status | None = None,
    ) -> None:
        super().__init__()
        self._outputs = outputs
        self._requests = requests
        self._seconds = seconds
        self._finish = finish
        self._future_thread = future_thread
        self._status = status
        self._error: Exception | None = None
        self._future: Any = None
        self._is_registered = False
        self._lock = threading.Lock()

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Wait for the calls. After a timeout they go on, and can be waited for again."""
        if self._requests:
            self.settle(timeout.total_seconds() if timeout else self._seconds)
        return self._conclude()

    def register_in_flight(self) -> None:
        """Let compiled code wait for the outputs, if the program has asked PyTorch for that."""
        if _c10d._allow_inflight_collective_as_graph_input():
            self._is_registered = True
            for tensor in self._outputs:
                _c10d._register_work(tensor, self)

    def _conclude(self) -> bool:
        if self._is_registered:
            self._is_registered = False
            for tensor in self._outputs:  # the only way out of PyTorch's registry
                torch.ops._c10d_functional.wait_tensor(tensor)
        if self._error is not None:
            raise self._error
        return True

    def settle(self, seconds: float | None) -> None:
        """Wait, and put the results in place. Keeps an error for `wait`, unless it is a timeout."""
        try:
            results = wait_all(self._requests, seconds)
            with self._lock:
                finish, self._finish = self._finish, None
                if finish is not None:
                    finish(results)
        except Exception as error:
            self._record_error(error)

    def _record_error(self, error: Exception) -> None:
        """Store an error as the work's outcome. Raise a timeout instead, since the calls go on."""
        if isinstance(error, TimeoutError):
            raise backend_error(error) from error
        if isinstance(error, Error):
            converted = backend_error(error)
            converted.__cause__, error = error, converted
        self._error = error

    def is_completed(self) -> bool:
        """Whether the calls have ended, well or badly. Does not wait."""
        if self._error is None:
            if not have_ended(self._requests):
                return False
            self.settle(None)
        return True

    def is_success(self) -> bool:
        """Whether nothing has failed so far."""
        return self.exception() is None

    def exception(self) -> Exception | None:
        """What `wait` would raise, if the calls have failed."""
        self.is_completed()
        return self._error

    def result(self) -> list[torch.Tensor]:
        """Wait, and return the tensors that were written."""
        self.wait()
        return self._outputs

    def synchronize(self) -> None:
        """The same as `wait`."""
        self.wait()

    def source_rank(self) -> int:
        """Wait for a receive, and return its sender's rank in the group."""
        if self._status is None:
            raise ValueError("only the work of a receive has a source rank")
        self.wait()
        return self._status.source

    _source_rank = source_rank

    def get_future(self) -> Any:
        """Return a future of the outputs, which completes even if nobody waits."""
        with self._lock:
            if self._future is not None:
                return self._future
            # C++ callers see an error only if a callback raised it, not from ``set_exception``.
            trigger = torch.futures.Future(devices=self._devices())
            future = self._future = trigger.then(_unwrap)
        if self._can_fulfil():
            self._fulfil(trigger)
        elif self._future_thread is None or threading.current_thread() in _busy:
            # Messages end in any order, and a callback may wait for the future that it makes.
            _start_thread(self.complete_future, trigger)
        else:
            self._future_thread.add(self, trigger)
        return future

    def finish_unattended(self, unfinished: set["Work"]) -> None:
        """Have the results put in place though nobody waits. Until then, stay in ``unfinished``."""
        unfinished.add(self)
        self.get_future().add_done_callback(lambda _: unfinished.discard(self))

    def _devices(self) -> list[Any]:
        return []

    def _can_fulfil(self) -> bool:
        return self.is_completed()

    def _await_in_background(self) -> None:
        wait_all(self._requests, self._seconds)

    def complete_future(self, trigger: Any) -> None:
        """Wait for the calls and run the future's callbacks, in a background thread."""
        late = None
        try:
            self._await_in_background()
        except TimeoutError as error:
            late = backend_error(error)
        except Exception:
            pass  # ``_fulfil`` meets it again
        _busy.add(threading.current_thread())
        if _exiting:
            _busy.discard(threading.current_thread())
            threading.Event().wait()
        self._fulfil(trigger, late)

    def _fulfil(self, trigger: Any, error: Exception | None = None) -> None:
        if error is None:
            self.settle(None)
        self._set(trigger, error or self._error or self._outputs)

    def _set(self, trigger: Any, outcome: Any) -> None:
        trigger.set_result(outcome)


def _unwrap(trigger: Any) -> Any:
    outcome = trigger.value()
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


class FutureThread:
    """A thread that completes the futures of one group's collectives, in the order of the calls."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[tuple[Work, Any] | None] = queue.SimpleQueue()
        self._started = threading.Lock()

    def add(self, work: Work, trigger: Any) -> None:
        """Set ``trigger`` when the work has ended, after all that was added before."""
        self._queue.put((work, trigger))
        if self._started.acquire(blocking=False):
            _start_thread(_serve, self._queue)

    def __del__(self) -> None:
        self._queue.put(None)


def _serve(works: queue.SimpleQueue[tuple[Work, Any] | None]) -> None:
    while (item := works.get()) is not None:
        item[0].complete_future(item[1])
        del item
        _busy.discard(threading.current_thread())


def _start_thread(function: Callable[..., None], *arguments: Any) -> None:
    held = [function, arguments]

    def run() -> None:
        try:
            held[0](*held[1])  # type: ignore[operator, misc]
        finally:
            held.clear()  # freeing a tensor is inside PyTorch, too
            _busy.discard(threading.current_thread())

    threading.Thread(target=run, name="ucomm-futures", daemon=True).start()


@atexit.register
def _keep_threads_out_of_pytorch() -> None:
    """Stop the threads from entering PyTorch at exit, and wait for those inside.

    Python ends a daemon thread when it next takes the GIL, and inside C++ code that aborts.
    """
    global _exiting
    _exiting = True
    deadline = time.monotonic() + _SECONDS_FOR_CALLBACKS
    with suppress(KeyboardInterrupt):
        while _busy and time.monotonic() < deadline:
            time.sleep(0.001)
