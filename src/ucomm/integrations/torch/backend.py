"""What c10d calls a backend: it hands each call on a group's tensors to a ucomm communicator."""

from collections.abc import Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ucomm.comm.communicator import Comm
from ucomm.errors import MismatchError
from ucomm.integrations.torch.call import Call
from ucomm.integrations.torch.streams import GroupStreams
from ucomm.integrations.torch.work import FutureThread, Work
from ucomm.runtime.p2p.requests import Status
from ucomm.runtime.p2p.wildcard import ANY, Wildcard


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
        self.future_thread = FutureThread()
        self.unfinished: set[Work] = set()  # on the CPU, with something left for PyTorch to do

    # Reductions

    def allreduce(self, tensors: Any, *options: Any, **named: Any) -> Work:
        """Reduce one tensor, dense or sparse, in place on every rank."""
        call = Call("all_reduce", self, options, named)
        tensor = call.only(tensors)
        if tensor.is_sparse:
            return self._allreduce_sparse(call, tensor)
        flat = call.output(tensor)
        return call.reduce("allreduce", [((flat,), {"out": flat})], [tensor])

    def _allreduce_sparse(self, call: Call, tensor: Tensor) -> Work:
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
        return call.run("allgather", [((share,), {})], [tensor], finish)

    def allreduce_coalesced(self, tensors: list[Tensor], *options: Any, **named: Any) -> Work:
        """Reduce several tensors in place, fused into one collective."""
        call = Call("all_reduce_coalesced", self, options, named)
        flats = [call.output(tensor) for tensor in tensors]
        return call.reduce("allreduce", [((flats,), {"out": flats})], tensors)

    def reduce(self, tensors: Any, *options: Any, **named: Any) -> Work:
        """Reduce into the root's tensor, and leave the other ranks' as they are."""
        call = Call("reduce", self, options, named)
        tensor = call.only(tensors)
        is_root = call.root == self.comm.rank
        flat = call.output(tensor) if is_root else call.input(tensor)
        step = (flat,), {"root": call.root, "out": flat}
        return call.reduce("reduce", [step], [tensor], is_root)

    def reduce_scatter(self, outputs: Any, inputs: Any, *options: Any, **named: Any) -> Work:
        """Reduce a list with a tensor for each rank, and give each rank its own."""
        call = Call("reduce_scatter", self, options, named)
        output = call.only(outputs)
        blocks = [call.flatten(block, is_copied=True) for block in call.per_rank(inputs)]
        step = (torch.cat(blocks),), {"out": call.output(output), "counts": [*map(len, blocks)]}
        return call.reduce("reduce_scatter", [step], [output])

    def reduce_scatter_single(
        self, output: Tensor, input: Tensor, *options: Any, **named: Any
    ) -> Work:
        """Reduce one tensor, and give each rank an equal share."""
        return self.reduce_scatter_single_coalesced([output], [input], *options, **named)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], *options: Any, **named: Any
    ) -> Work:
        """`reduce_scatter_single` for each pair of tensors, as one piece of work."""
        call = Call("reduce_scatter_single", self, options, named)
        steps = []
        for output, whole in zip(outputs, inputs, strict=True):
            call.require_multiple(whole, output)
            out = call.output(output)
            steps.append(((call.input(whole, out, self.comm.rank),), {"out": out}))
        return call.reduce("reduce_scatter", steps, outputs)

    # Moving data

    def barrier(self, *options: Any, **named: Any) -> Work:
        """Wait for the group's earlier collectives, for every rank, and for its current stream."""
        call = Call("barrier", self, options, named)
        unfinished = self.unfinished.copy()
        has_gpu = (self.streams.device or self.streams.given_device) is not None
        if not (unfinished or has_gpu):
            return call.run("barrier", [((), {})], [])
        if has_gpu:
            self.streams.drain_current()
        pending = self.streams.pending

        def finish(results: object) -> None:
            # The ranks have agreed on all of these, or they would not be here.
            for work in unfinished:
                work.settle(call.seconds)
            for stream_work in pending:
                stream_work.await_gpu()

        return call.run("barrier", [((), {})], [], finish)

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """Run a plain barrier, whose timeout already names the ranks that it waits for."""
        self.barrier(timeout).wait()

    def broadcast(self, tensors: Any, *options: Any, **named: Any) -> Work:
        """Overwrite every rank's tensor with the root's."""
        call = Call("broadcast", self, options, named)
        tensor = call.only(tensors)
        if call.root == self.comm.rank and not (tensor.is_sparse or tensor.is_contiguous()):
            flat = call.flatten(tensor, is_copied=True).contiguous()  # it may be an expanded view
        else:
            flat = call.output(tensor)
        return call.run("bcast", [((flat, call.root), {"out": flat})], [tensor])

    def allgather(self, outputs: Any, inputs: Any, *options: Any, **named: Any) -> Work:
        """Fill a list with each rank's tensor. Their sizes may differ."""
        call = Call("all_gather", self, options, named)
        blocks = call.per_rank(outputs)
        out = [call.output(block) for block in blocks]
        step = (call.input(call.only(inputs), out[self.comm.rank]),), {"out": out}
        return call.run("allgather", [step], blocks)

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], *options: Any, **named: Any
    ) -> Work:
        """Gather several tensors. ``outputs`` has a list like ``inputs`` for each rank."""
        call = Call("all_gather_coalesced", self, options, named)
        if [len(row) for row in outputs] != [len(inputs)] * self.comm.size:
            raise ValueError(
                f"all_gather_coalesced needs {self.comm.size} output lists of {len(inputs)} tensors"
            )
        columns = [[call.output(block) for block in each] for each in zip(*outputs, strict=True)]
        steps = [
            ((call.input(tensor),), {"out": out})
            for tensor, out in zip(inputs, columns, strict=True)
        ]
        return call.run("allgather", steps, [block for row in outputs for block in row])

    def all_gather_single(self, output: Tensor, input: Tensor, *options: Any, **named: Any) -> Work:
        """Fill ``output`` with the ranks' inputs, end to end."""
        return self.all_gather_single_coalesced([output], [input], *options, **named)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], *options: Any, **named: Any
    ) -> Work:
        """`all_gather_single` for each pair of tensors, as one piece of work."""
        call = Call("all_gather_single", self, options, named)
        steps = []
        for output, block in zip(outputs, inputs, strict=True):
            call.require_multiple(output, block)
            out = call.output(output)
            steps.append(((call.input(block, out, self.comm.rank),), {"out": out}))
        return call.run("allgather", steps, outputs)

    def gather(self, outputs: Any, inputs: Any, *options: Any, **named: Any) -> Work:
        """Fill the root's list with each rank's tensor."""
        call = Call("gather", self, options, named)
        blocks = call.per_rank(outputs) if call.root == self.comm.rank else []
        out = [call.output(block) for block in blocks] or None
        step = (call.input(call.only(inputs), out and out[call.root]), call.root), {"out": out}
        return call.run("gather", [step], blocks)

    def gather_single(self, output: Tensor, input: Tensor, *options: Any, **named: Any) -> Work:
        """Fill the root's ``output`` with the ranks' inputs, end to end."""
        call = Call("gather_single", self, options, named)
        out = None
        if call.root == self.comm.rank:
            call.require_multiple(output, input)
            out = call.output(output)
        step = (call.input(input, out, call.root), call.root), {"out": out}
        return call.run("gather", [step], [output])

    def scatter(self, outputs: Any, inputs: Any, *options: Any, **named: Any) -> Work:
        """Give each rank its tensor from the root's list."""
        call = Call("scatter", self, options, named)
        output = call.only(outputs)
        blocks = call.per_rank(inputs) if call.root == self.comm.rank else []
        out = call.output(output)
        flats = [
            call.input(block, out if rank == call.root else None)
            for rank, block in enumerate(blocks)
        ]
        step = (flats or None, call.root), {"out": out}
        return call.run("scatter", [step], [output])

    def alltoall(
        self, outputs: list[Tensor], inputs: list[Tensor], *options: Any, **named: Any
    ) -> Work:
        """Send ``inputs[r]`` to rank r, and receive ``outputs[r]`` from it."""
        call = Call("all_to_all", self, options, named)
        out = [call.output(block) for block in call.per_rank(outputs)]
        sent = [call.input(block) for block in call.per_rank(inputs)]
        return call.run("alltoall", [((sent,), {"out": out})], outputs)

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
        call = Call("all_to_all_single", self, options, named)
        out = call.output(output)
        sent = call.input(input)
        counts = call.counts(input, sent, input_split_sizes)
        recv_counts = call.counts(output, out, output_split_sizes)
        step = (sent, counts), {"recv_counts": recv_counts, "out": out}
        return call.run("alltoallv", [step], [output])

    # Messages

    def send(self, tensors: list[Tensor], dstRank: int, tag: int = 0) -> Work:
        """Start a send. Ranks are numbered within the group."""
        call = Call("send", self, (), {})
        sent = call.input(call.only(tensors))
        return call.start_message("isend", ((sent, dstRank, tag), {}), tensors)

    def recv(self, tensors: list[Tensor], srcRank: int | Wildcard, tag: int = 0) -> Work:
        """Start a receive, which a timeout does not cancel."""
        call = Call("recv", self, (), {})
        named = {"out": call.output(call.only(tensors)), "status": Status()}
        return call.start_message("irecv", ((srcRank, tag), named), tensors)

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
