"""The operations as a careful mpi4py program writes them.

Methods are bound, and buffer specifications and datatypes built, before the clock starts.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from timeit import Timer

import numpy as np
from mpi4py import MPI

from bench.library import compile_call
from bench.workloads import ONE_SIDED, Array, Workload

_SEND_THEN_RECEIVE = {
    "allreduce": "Allreduce",
    "reduce": "Reduce",
    "scan": "Scan",
    "reduce_scatter": "Reduce_scatter_block",
    "gather": "Gather",
    "scatter": "Scatter",
    "allgather": "Allgather",
    "alltoall": "Alltoall",
}


def _element(array: Array) -> MPI.Datatype:
    return MPI.Datatype.fromcode(array.dtype.char)


def _spec(array: Array, count: int) -> tuple[object, ...]:
    """Of all the forms, this is the one that mpi4py parses fastest."""
    return MPI.buffer(array), count, _element(array)


def _v_spec(array: Array, parts: list[Array]) -> tuple[object, ...]:
    counts = [len(part) for part in parts]
    return MPI.buffer(array), counts, [0, *accumulate(counts[:-1])], _element(array)


def _offset(view: Array, array: Array) -> int:
    return view.ctypes.data - array.ctypes.data


def _w_spec(array: Array, blocks: list[Array]) -> tuple[object, ...]:
    corner = [0] * array.ndim
    block = _element(array).Create_subarray(array.shape, blocks[0].shape, corner).Commit()
    offsets = [_offset(view, array) for view in blocks]
    return MPI.buffer(array), [1] * len(blocks), offsets, [block] * len(blocks)


class Mpi4pyLibrary:
    """A `Library` on whichever MPI this environment holds."""

    def __init__(self) -> None:
        self._world = MPI.COMM_WORLD
        self.rank = self._world.rank
        self.size = self._world.size
        self._window: MPI.Win | None = None

    @cached_property
    def _ring(self) -> MPI.Cartcomm:
        return self._world.Create_cart([self.size], periods=[True])

    def barrier(self) -> None:
        self._world.Barrier()

    def maximum(self, value: float) -> float:
        values = np.array([value], np.float64)
        self._world.Allreduce(MPI.IN_PLACE, values, MPI.MAX)
        return float(values[0])

    def calls(self, operation: str, work: Workload) -> dict[str, Timer]:
        if operation in ONE_SIDED:
            return {"": self._one_sided_call(operation, work)}
        if operation == "halo_exchange":
            return self._halo_calls(work.x)
        if operation == "neighbor_alltoall":
            return self._neighbor_calls(work)
        comm, first = self._world, self.rank == 0
        count = max((part.size for part in work.send_parts + work.recv_parts), default=0)
        x: object = _spec(work.x, count) if work.x.size else None
        y = _spec(work.y, count) if work.y.size else None
        statement = "call(x, y)"
        call: object = None
        match operation:
            case "oneway":
                statement = "Send(x, 1); Recv(y, 1, 0)" if first else "Recv(y, 0, 0); Send(x, 0)"
            case "recv":
                statement = "Send(x, 1)" if first else "Recv(y, 0, 0)"
            case "barrier":
                call, statement = comm.Barrier, "call()"
            case "bcast":
                call, statement = comm.Bcast, "call(x)"
            case "allreduce_in_place":
                call, x = comm.Allreduce, MPI.IN_PLACE
            case "alltoallv":
                call = comm.Alltoallv
                x, y = _v_spec(work.x, work.send_parts), _v_spec(work.y, work.recv_parts)
            case "alltoallw":
                call = comm.Alltoallw
                x, y = _w_spec(work.x, work.send_parts), _w_spec(work.y, work.recv_parts)
            case _:
                call = getattr(comm, _SEND_THEN_RECEIVE[operation])
        return {"": compile_call(statement, call=call, x=x, y=y, Send=comm.Send, Recv=comm.Recv)}

    def _neighbor_calls(self, work: Workload) -> dict[str, Timer]:
        count = work.x.size // 2
        x, y = _spec(work.x, count), _spec(work.y, count)
        whole = compile_call("call(x, y)", call=self._ring.Neighbor_alltoall, x=x, y=y)
        parts = [_spec(part, count) for part in work.send_parts + work.recv_parts]
        return {"Neighbor_alltoall": whole, **self._point_to_point_calls(parts)}

    def _halo_calls(self, grid: Array) -> dict[str, Timer]:
        memory, (rows, columns) = MPI.buffer(grid), grid.shape
        column = _element(grid).Create_vector(rows, 1, columns).Commit()
        edges = [_offset(grid[:, index], grid) for index in (1, -2)]
        ghosts = [_offset(grid[:, index], grid) for index in (0, -1)]
        x, y = ((memory, [1, 1], offsets, [column] * 2) for offsets in (edges, ghosts))
        whole = compile_call("call(x, y)", call=self._ring.Neighbor_alltoallw, x=x, y=y)
        parts = [(memory[offset:], 1, column) for offset in edges + ghosts]
        return {"Neighbor_alltoallw": whole, **self._point_to_point_calls(parts)}

    def _point_to_point_calls(self, parts: Sequence[object]) -> dict[str, Timer]:
        """The exchange with both neighbours on the ring, without a collective."""
        ring = self._ring
        left, right = ring.Shift(0, 1)
        names = dict(zip(("to_left", "to_right", "from_left", "from_right"), parts, strict=True))
        names |= {method: getattr(ring, method) for method in ("Sendrecv", "Isend", "Irecv")}
        names["Waitall"] = MPI.Request.Waitall
        statements = {
            "Sendrecv": f"Sendrecv(to_left, {left}, 0, from_right, {right}, 0);"
            f"Sendrecv(to_right, {right}, 1, from_left, {left}, 1)",
            "Isend": f"Waitall([Irecv(from_right, {right}, 0), Irecv(from_left, {left}, 1),"
            f"Isend(to_left, {left}, 0), Isend(to_right, {right}, 1)])",
        }
        return {name: compile_call(text, **names) for name, text in statements.items()}

    def _one_sided_call(self, operation: str, work: Workload) -> Timer:
        count = work.x.size + work.y.size
        memory = np.zeros(count, work.x.dtype)
        if operation.endswith("_existing"):
            window = MPI.Win.Create(memory, memory.itemsize, comm=self._world)
        else:
            window = MPI.Win.Allocate(memory.nbytes, memory.itemsize, comm=self._world)
            memory = np.frombuffer(window.tomemory(), memory.dtype)
        self._window = window
        window.Lock_all()
        if self.rank == 1:
            work.move_into(memory)
            return compile_call("pass")
        statement = {
            "put": "Put(x, 1); Flush(1)",
            "get": "Get(y, 1); Flush_local(1)",
            "fetch_and_op": "Fetch_and_op(zero, y, 1); Flush_local(1)",
        }[operation.removesuffix("_existing")]
        names = "Put", "Get", "Fetch_and_op", "Flush", "Flush_local"
        return compile_call(
            statement,
            x=_spec(work.x, work.x.size),
            y=_spec(work.y, work.y.size),
            zero=_spec(np.zeros(1, memory.dtype), 1),
            **{name: getattr(window, name) for name in names},
        )

    def end_case(self) -> None:
        if self._window is not None:
            self._window.Unlock_all()
            self._window.Free()
            self._window = None

    def call_counts(self, operation: str) -> dict[str, int]:
        return {}

    def algorithms(self, operation: str) -> list[str]:
        return []

    def force(self, operation: str, algorithm: str | None) -> None:
        raise ValueError("only ucomm's algorithms can be forced")
