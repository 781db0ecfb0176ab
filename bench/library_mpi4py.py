"""The operations as a careful mpi4py program writes them.

Methods are bound, and buffer specifications and datatypes built, before the clock starts.
"""

from collections.abc import Sequence
from functools import cache, cached_property
from itertools import accumulate
from timeit import Timer

import numpy as np
from mpi4py import MPI

from bench.cases import SCALING, Case
from bench.library import compile_call
from bench.workloads import ONE_SIDED, Array, Workload

_METHODS = {
    "allreduce_in_place": "Allreduce",
    "reduce_scatter": "Reduce_scatter_block",
    "reduce_scatterv": "Reduce_scatter",
}
_REDUCTIONS = ("allreduce", "reduce", "scan", "exscan", "reduce_scatter", "reduce_scatterv")

# Element i of `xs` and `ys` is message i's. Unexpected messages are received last first.
_SCALING = {
    "requests": "Waitall([Irecv(y, peer, i) for i, y in ys] + [Isend(x, peer, i) for i, x in xs])",
    "unexpected": "sends = [Isend(x, peer, i) for i, x in xs]; Barrier()\n"
    "for i, y in reversed(ys): Recv(y, peer, i)\n"
    "Waitall(sends)",
    "communicators": "comms = [Dup() for _ in xs]\n"
    "for comm, (_, x), (_, y) in zip(comms, xs, ys): comm.Allreduce(x, y)\n"
    "for comm in comms: comm.Free()",
}


@cache
def _adds_float16() -> bool:
    if MPI.FLOAT16_T == MPI.DATATYPE_NULL:
        return False
    part, total = np.full(1, 1.5, np.float16), np.full(1, 2, np.float16)
    try:
        MPI.SUM.Reduce_local(*((MPI.buffer(each), 1, MPI.FLOAT16_T) for each in (part, total)))
    except MPI.Exception:
        return False
    return bool(total[0] == 3.5)


def _element(array: Array) -> MPI.Datatype:
    if array.dtype == np.float16:
        return MPI.FLOAT16_T if _adds_float16() else MPI.UINT16_T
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


def _specs(operation: str, x: Array, y: Array, work: Workload) -> tuple[object, object]:
    """The buffer specifications of a collective. None stands for a buffer that this rank lacks."""

    def side(array: Array, parts: list[Array], is_cut: bool) -> object:
        if not array.size:
            return None
        if operation.endswith("w"):
            return _w_spec(array, parts)
        if operation == "reduce_scatterv" or not is_cut:
            return _spec(array, array.size)
        return _v_spec(array, parts) if operation.endswith("v") else _spec(array, parts[0].size)

    to_each = "scatter" in operation or "alltoall" in operation
    from_each = "gather" in operation or "alltoall" in operation
    return side(x, work.send_parts, to_each), side(y, work.recv_parts, from_each)


def _methods(comm: MPI.Comm) -> dict[str, object]:
    names = "Send", "Recv", "Isend", "Irecv", "Sendrecv", "Barrier", "Allreduce", "Dup"
    return {name: getattr(comm, name) for name in names} | {"Waitall": MPI.Request.Waitall}


class Mpi4pyLibrary:
    """A `Library` on whichever MPI this environment holds."""

    def __init__(self) -> None:
        self._world = MPI.COMM_WORLD
        self.rank = self._world.rank
        self.size = self._world.size
        self._window: MPI.Win | None = None
        self._requests: list[MPI.Prequest] = []

    @cached_property
    def _ring(self) -> MPI.Cartcomm:
        return self._world.Create_cart([self.size], periods=[True])

    def barrier(self) -> None:
        self._world.Barrier()

    def maxima(self, values: Array) -> Array:
        self._world.Allreduce(MPI.IN_PLACE, values, MPI.MAX)
        return values

    def calls(self, case: Case, work: Workload) -> dict[str, Timer]:
        operation = case.operation
        if operation in ONE_SIDED:
            return {"": self._one_sided_call(operation, work)}
        if operation in SCALING:
            return {"": self._scaling_call(operation, work)}
        if operation in ("oneway", "recv", "sendrecv"):
            return {"": self._message_call(case, work)}
        if operation == "partitioned":
            return {"": self._partitioned_call(case.count, work)}
        if operation == "send_dict":
            return self._dict_calls(work)
        if operation == "gradients":
            return self._gradient_calls(work)
        if operation == "halo_exchange":
            return self._halo_calls(work.x)
        if operation.startswith("neighbor_"):
            return self._neighbor_calls(operation, work)
        if operation in _REDUCTIONS and work.x.dtype == np.float16:
            native = {"float16": self._collective(case, work)} if _adds_float16() else {}
            return native | {"as float32": self._collective(case, work, widened=True)}
        return {"": self._collective(case, work)}

    def _collective(self, case: Case, work: Workload, widened: bool = False) -> Timer:
        """A widened one converts to float32 and back, in buffers that are made beforehand."""
        operation = case.operation
        method = _METHODS.get(operation, operation.capitalize())
        arguments = {"barrier": "", "bcast": "x", "reduce_scatterv": "x, y, counts"}
        statement = f"call({arguments.get(operation, 'x, y')})"
        if case.nonblocking:
            method, statement = f"I{method.lower()}", f"{statement}.Wait()"
        names = {"call": getattr(self._world, method), "counts": list(map(len, work.send_parts))}
        source, result = work.x, work.y
        if widened:
            source, result = (np.zeros(each.shape, np.float32) for each in (work.x, work.y))
            names |= {"source": source, "result": result, "half_x": work.x, "half_y": work.y}
            statement = f"source[...] = half_x; {statement}"
            statement += "; half_y[...] = result" if work.outputs else ""
        x, y = _specs(operation, source, result, work)
        x = MPI.IN_PLACE if operation == "allreduce_in_place" else x
        return compile_call(statement, x=x, y=y, **names)

    def _message_call(self, case: Case, work: Workload) -> Timer:
        left, right = (self.rank - 1) % self.size, (self.rank + 1) % self.size
        calls = [f"Send(x, {right})", f"Recv(y, {left}, 0)"]
        if case.operation == "sendrecv":
            calls = [f"Sendrecv(x, {right}, 0, y, {left}, 0)"]
        elif case.operation == "recv":
            calls = [calls[self.rank]]
        elif self.rank == 1:
            calls.reverse()
        if case.nonblocking:
            calls = [f"I{call.lower()}.Wait()" for call in calls]
        x, y = _spec(work.x, work.x.size), _spec(work.y, work.y.size)
        return compile_call("; ".join(calls), x=x, y=y, **_methods(self._world))

    def _partitioned_call(self, count: int, work: Workload) -> Timer:
        send = self._world.Psend_init(work.x, count, 1 - self.rank, 0)
        receive = self._world.Precv_init(work.y, count, 1 - self.rank, 0)
        self._requests = [send, receive]
        calls = ["send.Start()\nfor part in parts: Pready(part)\nsend.Wait()", "receive.Wait()"]
        statement = "\n".join(["receive.Start()", *(reversed(calls) if self.rank else calls)])
        names = {"send": send, "receive": receive, "Pready": send.Pready}
        return compile_call(statement, parts=list(range(count)), **names)

    def _dict_calls(self, work: Workload) -> dict[str, Timer]:
        from mpi4py.util import pkl5

        peer = 1 - self.rank
        calls = [f"send({{'step': 1, 'array': x}}, {peer})", f"arrived[:] = [recv(None, {peer})]"]
        statement = "; ".join(reversed(calls) if self.rank else calls)
        names = {"x": work.x, "arrived": work.arrived}
        return {
            name: compile_call(statement, send=comm.send, recv=comm.recv, **names)
            for name, comm in (("send", self._world), ("pkl5", pkl5.Intracomm(self._world)))
        }

    def _gradient_calls(self, work: Workload) -> dict[str, Timer]:
        sent, received = work.send_parts, work.recv_parts
        flat = np.concatenate(sent)
        pieces = np.split(flat, list(accumulate(map(len, sent)))[:-1])
        specs = [(_spec(x, x.size), _spec(y, y.size)) for x, y in zip(sent, received, strict=True)]
        loop = "for x, y in specs: Allreduce(x, y)"
        joined = (
            "join(sent, out=flat); Allreduce(IN_PLACE, whole)\nfor y, piece in back: y[...] = piece"
        )
        names = _methods(self._world) | {"join": np.concatenate, "IN_PLACE": MPI.IN_PLACE}
        names |= {"sent": sent, "flat": flat, "whole": _spec(flat, flat.size), "specs": specs}
        names["back"] = list(zip(received, pieces, strict=True))
        return {"loop": compile_call(loop, **names), "concatenated": compile_call(joined, **names)}

    def _scaling_call(self, operation: str, work: Workload) -> Timer:
        xs, ys = (
            [(index, _spec(element, 1)) for index, element in enumerate(array.reshape(-1, 1))]
            for array in (work.x, work.y)
        )
        names = _methods(self._world)
        return compile_call(_SCALING[operation], xs=xs, ys=ys, peer=1 - self.rank, **names)

    def _neighbor_calls(self, operation: str, work: Workload) -> dict[str, Timer]:
        method, (x, y) = operation.capitalize(), _specs(operation, work.x, work.y, work)
        whole = compile_call("call(x, y)", call=getattr(self._ring, method), x=x, y=y)
        if operation.endswith("w"):
            sides = _w_spec(work.x, work.send_parts), _w_spec(work.y, work.recv_parts)
            parts = [
                (memory[offset:], 1, types[0])
                for memory, _, offsets, types in sides
                for offset in offsets
            ]
        else:
            sent = work.send_parts * (2 if "allgather" in operation else 1)
            parts = [_spec(part, part.size) for part in sent + work.recv_parts]
        return {method: whole, **self._point_to_point_calls(parts)}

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
        names |= _methods(ring)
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
        while self._requests:
            self._requests.pop().Free()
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
