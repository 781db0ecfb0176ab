"""The ``Work`` of calls on CUDA tensors, which follows the stream rules of PyTorch's NCCL backend.

Waiting for it blocks the host only until the ranks have agreed and the work is enqueued. It is the
current stream that waits for the result. What PyTorch has to do afterwards, such as copying into a
strided tensor, runs on a stream of the group's own, from whichever thread gets to it.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch

from ucomm.core.worker.request import Request
from ucomm.core.worker.wait_any import wait_all
from ucomm.integrations.torch.dynamo import never_compiled
from ucomm.integrations.torch.work import Finish, FutureThread, Work, have_ended
from ucomm.runtime.p2p.requests import Status


class GroupStreams:
    """A group's own streams, and its asynchronous collectives that nobody has waited for yet.

    ucomm keeps its calls in order, but does not see the copies that PyTorch makes around them.
    ``pending`` orders those, so that a call may use an earlier one's result, as on NCCL.
    """

    def __init__(self) -> None:
        self.device: Any = None  # the latest that the group has used
        self.given_device: Any = None  # as ``device_id``
        self.pending: tuple[StreamWork, ...] = ()
        self._by_device: dict[Any, Any] = {}
        self._lock = threading.Lock()

    def own(self, device: Any) -> Any:
        """Return the group's stream on that device."""
        if device not in self._by_device:
            # PyTorch deals streams from two pools, and programs mostly use the other one.
            self._by_device.setdefault(device, torch.cuda.Stream(device, priority=-1))
        return self._by_device[device]

    def add(self, work: "StreamWork") -> None:
        """Append a work to ``pending``, and drop those that have ended."""
        for earlier in self.pending:
            if not earlier.is_completed():
                break
            self.drop_through(earlier)
        work.follow([earlier for earlier in self.pending if earlier.writes_back])
        with self._lock:
            self.pending += (work,)

    def drop_through(self, work: "StreamWork") -> None:
        """Remove a work from ``pending``, with all before it."""
        with self._lock:
            if work in self.pending:
                self.pending = self.pending[self.pending.index(work) + 1 :]

    def await_writers(self, tensor: torch.Tensor, is_copied: bool) -> None:
        """Make the current stream wait for pending writes to a tensor that ucomm cannot see."""
        for work in self.pending:
            if (is_copied or work.writes_back) and work.writes(tensor) and not _is_capturing():
                work.wait()

    def await_pending(self, seconds: float | None) -> None:
        """Make the current stream wait for all pending work. Each keeps its own error."""
        if (pending := self.pending) and not _is_capturing():
            pending[-1].order_current_stream(seconds)

    def drain_current(self) -> None:
        """Wait on the host for the current stream of the group's device."""
        if torch.cuda.is_initialized():
            torch.cuda.current_stream(self.given_device or self.device).synchronize()


@never_compiled
class StreamWork(Work):
    """The work of calls with ``stream=``. Without requests, they are enqueued on it already."""

    def __init__(
        self,
        streams: GroupStreams,
        stream: Any,
        outputs: list[torch.Tensor],
        requests: Sequence[Request[Any]] = (),
        seconds: float | None = None,
        finish: Finish | None = None,
        copies: Sequence[torch.Tensor] = (),
        future_thread: FutureThread | None = None,
        status: Status | None = None,
    ) -> None:
        super().__init__(outputs, requests, seconds, finish, future_thread, status)
        self.writes_back = finish is not None
        self._streams = streams
        self._stream = stream
        self._device = stream.device
        self._own_stream = streams.own(self._device)
        self._copies = copies
        self._earlier: Sequence[StreamWork] = ()
        self._end: Any = None  # an event on the group's stream, if anything has to be done there
        self._is_captured = bool(requests) and _is_capturing()

    def add_to_pending(self) -> None:
        """Put an asynchronous collective behind the group's earlier ones."""
        if not self._is_captured:
            self._streams.add(self)
        elif self.writes_back:  # the pending list would outlast the capture
            self.wait()

    def follow(self, earlier: Sequence["StreamWork"]) -> None:
        """Make this work count as ended only when these have ended too."""
        self._earlier = [work for work in earlier if work._error is None]

    def writes(self, tensor: torch.Tensor) -> bool:
        """Return whether one of the outputs shares the tensor's storage."""
        written = [part for output in self._outputs for part in _dense_blocks(output)]
        return not _storages(written).isdisjoint(_storages(_dense_blocks(tensor)))

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Make the current stream wait. Only with a timeout does the host wait for the GPU."""
        seconds = timeout.total_seconds() if timeout else self._seconds
        self.order_current_stream(seconds)
        if timeout:
            self.await_gpu(seconds)
        return self._conclude()

    def await_gpu(self, seconds: float | None = None) -> None:
        """Wait on the host for the results, raising nothing but a timeout."""
        seconds = seconds or self._seconds
        with self._recording_errors():
            wait_all(self._requests, seconds)
            if self._needs_own_stream():
                self._finalize(seconds).synchronize()
        self._streams.drop_through(self)

    def order_current_stream(self, seconds: float | None = None) -> None:
        """Make the current stream wait for the results, raising nothing but a timeout."""
        current = torch.cuda.current_stream(self._device)
        if not self._requests:
            if current.cuda_stream != self._stream.cuda_stream:
                current.wait_stream(self._stream)
            return
        seconds = seconds or self._seconds
        with self._recording_errors():
            if self._needs_own_stream():
                current.wait_event(self._finalize(seconds))
                # The parts of a sparse result were allocated on the group's stream.
                _record_stream(current, [output for output in self._outputs if output.is_sparse])
            else:
                for request in self._requests:
                    request.wait(seconds, stream=current)
        self._streams.drop_through(self)

    def _needs_own_stream(self) -> bool:
        # ``_finalize`` sets the event before it forgets the earlier works.
        return bool(self.writes_back or self._earlier or self._end or not self._requests)

    def _finalize(self, seconds: float | None) -> Any:
        """Enqueue ``finish`` behind the calls, on the group's stream. Return the event after it."""
        if self._end is not None:
            return self._end
        if self._error is not None:
            raise self._error
        own = self._own_stream
        results = [request.wait(seconds, stream=own) for request in self._requests]
        for work in self._earlier:  # on which the ranks have agreed before
            work.settle(None)
        with self._lock, torch.cuda.stream(own):
            if self._end is None:
                if not self._requests:
                    own.wait_stream(self._stream)
                if self._finish is not None:
                    _record_stream(own, [*self._outputs, *self._copies, *_tensors_in(results)])
                    self._finish(results)
                self._end = own.record_event()
                self._finish, self._copies, self._earlier = None, (), ()
        return self._end

    def settle(self, seconds: float | None) -> None:
        """Wait until the ranks have agreed, and enqueue what puts the results in place."""
        if self._error is None:
            with self._recording_errors():
                self._finalize(seconds)

    def is_completed(self) -> bool:
        """Whether the GPU has finished, or the calls have failed. Does not wait."""
        if self._error is not None:
            return True
        if not have_ended(self._requests):
            return False
        if not self._needs_own_stream():
            with self._recording_errors():
                wait_all(self._requests)
            return True
        self.settle(None)
        return self._error is not None or bool(self._end.query())

    def _devices(self) -> list[Any]:
        return [self._device]

    def _can_fulfil(self) -> bool:
        # Another thread must not touch a capture, and there the ranks have agreed already.
        return self._is_captured or not self._requests or self._end is not None

    def _await_in_background(self) -> None:
        # Leaving a stream's block starts the device that the thread was on: for a new one, 0.
        torch.cuda.set_device(self._device)
        for request in self._requests:
            request.wait(self._seconds, stream=self._own_stream)

    def _set(self, trigger: Any, outcome: Any) -> None:
        """Complete a future. It records an event only if its value has a tensor on the device."""
        with torch.cuda.stream(self._own_stream):
            trigger.set_result(outcome or [torch.empty((0,), device=self._device)])

    @contextmanager
    def _recording_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._record_error(error)


def _is_capturing() -> bool:
    return bool(torch.cuda.is_current_stream_capturing())


def _dense_blocks(tensor: torch.Tensor) -> list[torch.Tensor]:
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    return [getattr(tensor, "elem", tensor)]  # the result of a functional collective has one inside


def _storages(tensors: Sequence[torch.Tensor]) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}


def _tensors_in(tree: Any) -> list[torch.Tensor]:
    if isinstance(tree, list | tuple):
        return [tensor for item in tree for tensor in _tensors_in(item)]
    return [tree] if isinstance(tree, torch.Tensor) and tree.is_cuda else []


def _record_stream(stream: Any, tensors: Sequence[torch.Tensor]) -> None:
    """Keep PyTorch from reusing the tensors' memory until the stream has finished with it."""
    for tensor in tensors:
        for part in _dense_blocks(tensor):
            part.detach().record_stream(stream)
