"""What c10d calls a backend: it hands each call on a group's tensors to a ucomm communicator."""

from collections.abc import Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ucomm.comm.communicator import Comm
from ucomm.core.worker.request import Request
from ucomm.errors import Error, MismatchError
from ucomm.integrations.torch.arguments import CallArgs, as_numpy
from ucomm.integrations.torch.streams import GroupStreams, StreamWork
from ucomm.integrations.torch.work import Finish, FutureThread, Work, backend_error
from ucomm.runtime.p2p.requests import Status
from ucomm.runtime.p2p.wildcard import ANY, Wildcard

Step = tuple[tuple[Any, ...], dict[str, Any]]
"""The positional and keyword arguments of one call to the communicator."""


class Backend:
    """The counterpart of ``c10d::Backend``, which Python cannot subclass before PyTorch 2.14.

    The names and arguments are PyTorch's. A call returns a *work*, which is PyTorch's request.
    ``devices`` are the types of device that it serves. ``seconds`` is the default timeout, or None.
    """

    supports_splitting = True
    supports_coalescing = supports_shrinking = supports_time_estimate = False

    def __init__(self, comm: Comm, devices: Sequence[str], seconds: float | None) -> None:
        self.comm = comm
        self.devices = devices
        self.seconds = seconds
        self.streams = GroupStreams()
        self.calls = 0
        self.done = Work([])  # for every blocking call on the CPU, since making one is slow
        self._future_thread = FutureThread()
        self._unfinished: set[Work] = set()  # on the CPU, with something left for PyTorch to do

    def _run(
        self,
        call: CallArgs,
        collective: str,
        steps: Sequence[Step],
        outputs: Sequence[Tensor],
        finish: Finish | None = None,
    ) -> Work:
        """Call one of the communicator's collectives once for each step, and return the work."""
        self.calls += 1
        if finish is None and call.copies:
            finish = call.write_back
        try:
            stream = call.stream()
            if not call.blocking:
                start = getattr(self.comm, f"i{collective}")
                requests = [start(*given, **named, stream=stream) for given, named in steps]
                work = self._work(call, stream, outputs, requests, finish, self._future_thread)
                if isinstance(work, StreamWork):
                    work.add_to_pending()
                elif finish is not None:
                    self._unfinished.add(work)
                    work.get_future().add_done_callback(lambda _: self._unfinished.discard(work))
                return work
            if stream is not None:
                self.streams.await_pending(call.seconds)  # which runs on another stream
            run = getattr(self.comm, collective)
            results = [
                run(*given, **named, stream=stream, timeout=call.seconds) for given, named in steps
            ]
            if finish is not None:
                finish(results)
        except Error as error:
            raise backend_error(error) from error
        if stream is None:
            return self.done
        return StreamWork(self.streams, stream, list(outputs))

    def _work(
        self,
        call: CallArgs,
        stream: Any,
        outputs: Sequence[Tensor],
        requests: Sequence[Request[Any]],
        finish: Finish | None,
        future_thread: FutureThread | None = None,
        status: Status | None = None,
    ) -> Work:
        """Wrap requests that have started, on the CPU or on a stream."""
        common = list(outputs), requests, call.seconds, finish
        if stream is None:
            work = Work(*common, future_thread, status)
        else:
            copies = [copy for _, copy in call.copies]
            work = StreamWork(self.streams, stream, *common, copies, future_thread, status)
        work.register_in_flight()
        return work

    # Reductions

    def _reduce(
        self,
        call: CallArgs,
        collective: str,
        steps: Sequence[tuple[Any, Any, dict[str, Any]]],
        outputs: Sequence[Tensor],
        has_result: bool = True,
    ) -> Work:
        """Run a reduction. Each step is the data, its ``out``, and further arguments."""
        operator = call.operator(outputs)
        finish = None
        if operator == "mean" and not all(_is_inexact(tensor) for tensor in outputs):
            operator, size = "sum", self.comm.size

            def finish(results: object) -> None:
                call.write_back()
                with torch.inference_mode():
                    for tensor in outputs if has_result else ():
                        tensor.div_(size, rounding_mode=None if _is_inexact(tensor) else "trunc")

        calls = [((data, operator), {"out": out, **named}) for data, out, named in steps]
        return self._run(call, collective, calls, outputs, finish)

    def allreduce(self, tensors: Any, *options: Any, **named: Any) -> Work:
        """Reduce one tensor, dense or sparse, in place on every rank."""
        call = CallArgs("all_reduce", self, options, named)
        tensor = call.only(tensors)
        if tensor.is_sparse:
            return self._allreduce_sparse(call, tensor)
        flat = as_numpy(call.output(tensor))
        return self._reduce(call, "allreduce", [(flat, flat, {})], [tensor])

    def _allreduce_sparse(self, call: CallArgs, tensor: Tensor) -> Work:
        if call.operator([tensor]) not in ("sum", "lor"):
            raise ValueError("all_reduce: sparse tensors can only be summed")
        call.admit(tensor, is_copied=True)
        own = tensor.detach().coalesce()
        kind = f"{own.dtype} of shape {tuple(own.shape)} with {own.sparse_dim()} sparse dimensions"

        def finish(results: list[Any]) -> None:
            kinds, indices, values = zip(*results[0], strict=True)
            for rank, other in enumerate(kinds):
                if other != kinds[0]:
                    raise MismatchError(
                        f"all_reduce: rank 0 passed {kinds[0]}, but rank {rank} passed {other}"
                    )
            total = torch.sparse_coo_tensor(
                torch.cat(indices, 1), torch.cat(values), own.shape, check_invariants=False
            )
            with torch.no_grad():
                tensor.copy_(total.coalesce())

        share = kind, own.indices(), own.values()
        return self._run(call, "allgather", [((share,), {})], [tensor], finish)

    def allreduce_coalesced(self, tensors: list[Tensor], *options: Any, **named: Any) -> Work:
        """Reduce several tensors in place, fused into one collective."""
        call = CallArgs("all_reduce_coalesced", self, options, named)
        flats = [call.output(tensor) for tensor in tensors]
        return self._reduce(call, "allreduce", [(flats, flats, {})], tensors)

    def reduce(self, tensors: Any, *options: Any, **named: Any) -> Work:
        """Reduce into the root's tensor, and leave the other ranks' as they are."""
        call = CallArgs("reduce", self, options, named)
        tensor = call.only(tensors)
        is_root = call.root == self.comm.rank
        flat = call.output(tensor) if is_root else call.input(tensor)
        return self._reduce(call, "reduce", [(flat, flat, {"root": call.root})], [tensor], is_root)

    def reduce_scatter(self, outputs: Any, inputs: Any, *options: Any, **named: Any) -> Work:
        """Reduce a list with a tensor for each rank, and give each rank its own."""
        call = CallArgs("reduce_scatter", self, options, named)
        output = call.only(outputs)
        blocks = [
            call.input(block, is_copied=True) for block in call.per_rank(inputs, self.comm.size)
        ]
        step = torch.cat(blocks), call.output(output), {"counts": [len(block) for block in blocks]}
        return self._reduce(call, "reduce_scatter", [step], [output])

    def reduce_scatter_single(
        self, output: Tensor, input: Tensor, *options: Any, **named: Any
    ) -> Work:
        """Reduce one tensor, and give each rank an equal share."""
        return self.reduce_scatter_single_coalesced([output], [input], *options, **named)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], *options: Any, **named: Any
    ) -> Work:
        """`reduce_scatter_single` for each pair of tensors, as one piece of work."""
        call = CallArgs("reduce_scatter_single", self, options, named)
        steps: list[tuple[Any, Any, dict[str, Any]]] = []
        for output, whole in zip(outputs, inputs, strict=True):
            call.require_multiple(whole, output, self.comm.size)
            steps.append((call.input(whole), call.output(output), {}))
        return self._reduce(call, "reduce_scatter", steps, outputs)

    # Moving data

    def barrier(self, *options: Any, **named: Any) -> Work:
        """Wait for the group's earlier collectives, for every rank, and for its current stream."""
        call = CallArgs("barrier", self, options, named)
        unfinished = self._unfinished.copy()
        has_gpu = (self.streams.device or self.streams.given_device) is not None
        if not (unfinished or has_gpu):
            return self._run(call, "barrier", [((), {})], [])
        if has_gpu:
            self.streams.drain_current()
        pending = self.streams.pending

        def finish(results: object) -> None:
            # The ranks have agreed on all of these, or they would not be here.
            for work in unfinished:
                work.settle(call.seconds)
            for stream_work in pending:
                stream_work.await_gpu()

        return self._run(call, "barrier", [((), {})], [], finish)

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """Run a plain barrier, whose timeout already names the ranks that it waits for."""
        self.barrier(timeout).wait()

    def broadcast(self, tensors: Any, *options: Any, **named: Any) -> Work:
        """Overwrite every rank's tensor with the root's."""
        call = CallArgs("broadcast", self, options, named)
        tensor = call.only(tensors)
        flat = (
            call.input(tensor).contiguous() if call.root == self.comm.rank else call.output(tensor)
        )
        return self._run(call, "bcast", [((flat, call.root), {"out": flat})], [tensor])

    def allgather(self, outputs: Any, inputs: Any, *options: Any, **named: Any) -> Work:
        """Fill a list with each rank's tensor. Their sizes may differ."""
        call = CallArgs("all_gather", self, options, named)
        blocks = call.per_rank(outputs, self.comm.size)
        step = (call.input(call.only(inputs)),), {"out": [call.output(block) for block in blocks]}
        return self._run(call, "allgather", [step], blocks)

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], *options: Any, **named: Any
    ) -> Work:
        """Gather several tensors. ``outputs`` has a list like ``inputs`` for each rank."""
        call = CallArgs("all_gather_coalesced", self, options, named)
        if [len(row) for row in outputs] != [len(inputs)] * self.comm.size:
            raise ValueError(
                f"all_gather_coalesced needs {self.comm.size} output lists of {len(inputs)} tensors"
            )
        steps = [
            ((call.input(tensor),), {"out": [call.output(row[index]) for row in outputs]})
            for index, tensor in enumerate(inputs)
        ]
        return self._run(call, "allgather", steps, [block for row in outputs for block in row])

    def all_gather_single(self, output: Tensor, input: Tensor, *options: Any, **named: Any) -> Work:
        """Fill ``output`` with the ranks' inputs, end to end."""
        return self.all_gather_single_coalesced([output], [input], *options, **named)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], *options: Any, **named: Any
    ) -> Work:
        """`all_gather_single` for each pair of tensors, as one piece of work."""
        call = CallArgs("all_gather_single", self, options, named)
        steps = []
        for output, block in zip(outputs, inputs, strict=True):
            call.require_multiple(output, block, self.comm.size)
            steps.append(((call.input(block),), {"out": call.output(output)}))
        return self._run(call, "allgather", steps, outputs)

    def gather(self, outputs: Any, inputs: Any, *options: Any, **named: Any) -> Work:
        """Fill the root's list with each rank's tensor."""
        call = CallArgs("gather", self, options, named)
        blocks = call.per_rank(outputs, self.comm.size) if call.root == self.comm.rank else []
        out = [call.output(block) for block in blocks] or None
        step = (call.input(call.only(inputs)), call.root), {"out": out}
        return self._run(call, "gather", [step], blocks)

    def gather_single(self, output: Tensor, input: Tensor, *options: Any, **named: Any) -> Work:
        """Fill the root's ``output`` with the ranks' inputs, end to end."""
        call = CallArgs("gather_single", self, options, named)
        out = None
        if call.root == self.comm.rank:
            call.require_multiple(output, input, self.comm.size)
            out = call.output(output)
        return self._run(call, "gather", [((call.input(input), call.root), {"out": out})], [output])

    def scatter(self, outputs: Any, inputs: Any, *options: Any, **named: Any) -> Work:
        """Give each rank its tensor from the root's list."""
        call = CallArgs("scatter", self, options, named)
        output = call.only(outputs)
        blocks = call.per_rank(inputs, self.comm.size) if call.root == self.comm.rank else []
        flats = [call.input(block) for block in blocks] or None
        step = (flats, call.root), {"out": call.output(output)}
        return self._run(call, "scatter", [step], [output])

    def alltoall(
        self, outputs: list[Tensor], inputs: list[Tensor], *options: Any, **named: Any
    ) -> Work:
        """Send ``inputs[r]`` to rank r, and receive ``outputs[r]`` from it."""
        call = CallArgs("all_to_all", self, options, named)
        sent = [call.input(block) for block in call.per_rank(inputs, self.comm.size)]
        out = [call.output(block) for block in call.per_rank(outputs, self.comm.size)]
        return self._run(call, "alltoall", [((sent,), {"out": out})], outputs)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        *options: Any,
        **named: Any,
    ) -> Work:
        """Exchange rows. This is always ``alltoallv``, since only some ranks may give sizes."""
        call = CallArgs("all_to_all_single", self, options, named)
        sent, out = call.input(input), call.output(output)
        counts = call.counts(input, sent, input_split_sizes, self.comm.size)
        recv_counts = call.counts(output, out, output_split_sizes, self.comm.size)
        step = (sent, counts), {"recv_counts": recv_counts, "out": out}
        return self._run(call, "alltoallv", [step], [output])

    # Messages

    def send(self, tensors: list[Tensor], dstRank: int, tag: int = 0) -> Work:
        """Start a send. Ranks are numbered within the group."""
        call = CallArgs("send", self, (), {})
        sent = call.input(call.only(tensors))
        return self._start_message(call, tensors, "isend", sent, dstRank, tag)

    def recv(self, tensors: list[Tensor], srcRank: int | Wildcard, tag: int = 0) -> Work:
        """Start a receive, which a timeout does not cancel."""
        call = CallArgs("recv", self, (), {})
        out, status = call.output(call.only(tensors)), Status()
        return self._start_message(call, tensors, "irecv", srcRank, tag, out=out, status=status)

    def _start_message(
        self, call: CallArgs, tensors: list[Tensor], name: str, *arguments: Any, **named: Any
    ) -> Work:
        start, status = getattr(self.comm, name), named.get("status")
        finish = call.write_back if call.copies else None
        try:
            stream = call.stream()
            request = start(*arguments, **named, stream=stream)
        except Error as error:
            raise backend_error(error) from error
        self.calls += 1
        work = self._work(call, stream, tensors, [request], finish, status=status)
        if finish is not None and stream is None:
            work.get_future()  # which copies the result back though nobody waits
        return work

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> Work:
        """Start a receive from any rank. The work's ``source_rank()`` says which it was."""
        return self.recv(tensors, ANY, tag)

    # Properties and lifetime

    def name(self) -> str:
        """Return "ucomm"."""
        return "ucomm"

    def rank(self) -> int:
        """Return this process's rank in the group."""
        return self.comm.rank

    def size(self) -> int:
        """Return the number of ranks."""
        return self.comm.size

    @property
    def options(self) -> SimpleNamespace:
        """The fields of PyTorch's ``Backend.Options`` that have a meaning here."""
        return SimpleNamespace(backend=self.name(), _timeout=timedelta(seconds=self.seconds or 0))

    def supports_tensor_alloc(self, device: Any) -> bool:
        """Return False, so that FSDP allocates its buffers itself."""
        return False

    def _get_sequence_number_for_group(self) -> int:
        return self.calls

    def _set_sequence_number_for_group(self) -> None:
        """Do nothing: every rank counts from zero."""

    def set_timeout(self, timeout: timedelta) -> None:
        """Limit the waits of later calls; zero is no limit."""
        self.seconds = timeout.total_seconds() or None

    def shutdown(self) -> None:
        """Free the communicator. Pending work still completes."""
        self.comm.free()

    abort = shutdown
    _get_backend_name = name
    _set_default_timeout = set_timeout


def _is_inexact(tensor: Tensor) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())
