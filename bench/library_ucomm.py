"""The operations as a ucomm program writes them."""

from functools import cached_property
from timeit import Timer

import numpy as np

import ucomm
from bench.cases import SCALING, Case
from bench.library import compile_call
from bench.workloads import ONE_SIDED, Array, Workload

# Element i of `xs` and `ys` is message i's. Unexpected messages are received last first.
_SCALING = {
    "requests": "wait_all([irecv(peer, i, out=y) for i, y in ys]"
    " + [isend(x, peer, i) for i, x in xs])",
    "unexpected": "sends = [isend(x, peer, i) for i, x in xs]; barrier()\n"
    "for i, y in reversed(ys): recv(peer, i, out=y)\n"
    "wait_all(sends)",
    "communicators": "comms = [dup() for _ in xs]\n"
    "for comm, (_, x), (_, y) in zip(comms, xs, ys): comm.allreduce(x, out=y)\n"
    "for comm in comms: comm.free()",
}


class UcommLibrary:
    """A `Library` on ucomm's own API."""

    def __init__(self) -> None:
        self._world = ucomm.world()
        self.rank: int = self._world.rank
        self.size: int = self._world.size
        self._window: ucomm.Window | None = None

    @cached_property
    def _ring(self) -> "ucomm.Comm":
        return self._world.cart((self.size,), periods=True)

    @cached_property
    def _row(self) -> "ucomm.Comm":
        return self._world.cart((1, self.size), periods=True)

    def _comm(self, operation: str) -> "ucomm.Comm":
        if operation.startswith("neighbor_"):
            return self._ring
        return self._row if operation == "halo_exchange" else self._world

    def barrier(self) -> None:
        self._world.barrier()

    def maxima(self, values: Array) -> Array:
        return self._world.allreduce(values, op="max")

    def calls(self, case: Case, work: Workload) -> dict[str, Timer]:
        if case.operation in ONE_SIDED:
            return {"": self._one_sided_call(case.operation, work)}
        if case.operation == "partitioned":  # which only MPI's API has
            return {}
        comm = self._comm(case.operation)
        names = {name: getattr(comm, name) for name in dir(comm) if not name.startswith("_")}
        names |= {"x": work.x, "y": work.y, "sent": work.send_parts, "received": work.recv_parts}
        names |= {"arrived": work.arrived, "copy": np.copyto, "wait_all": ucomm.wait_all}
        names["counts"] = [len(part) for part in work.send_parts]
        names["recv_counts"] = [len(part) for part in work.recv_parts]
        if case.operation in SCALING:
            names["xs"], names["ys"] = (list(enumerate(a.reshape(-1, 1))) for a in (work.x, work.y))
            return {"": compile_call(_SCALING[case.operation], peer=1 - self.rank, **names)}
        statement = self._statement(case.operation)
        if case.nonblocking:
            statement = "; ".join(f"i{call}.wait()" for call in statement.split("; "))
        return {"": compile_call(statement, **names)}

    def _statement(self, operation: str) -> str:
        first = self.rank == 0
        match operation:
            case "oneway":
                return "send(x, 1); recv(1, out=y)" if first else "recv(0, out=y); send(x, 0)"
            case "send_dict":
                send = f"send({{'step': 1, 'array': x}}, {1 - self.rank})"
                receive = f"arrived[:] = [recv({1 - self.rank})]"
                return f"{send}; {receive}" if first else f"{receive}; {send}"
            case "sendrecv":
                left, right = (self.rank - 1) % self.size, (self.rank + 1) % self.size
                return f"sendrecv(x, dest={right}, source={left}, out=y)"
            case "recv":
                return "send(x, 1)" if first else "recv(0, out=y)"
            case "copy" | "copy_on_each":
                return "copy(y, x)"
            case "barrier":
                return "barrier()"
            case "bcast":
                return "bcast(x, 0, out=x)"
            case "allreduce_in_place":
                return "allreduce(x, out=x)"
            case "gradients":
                return "allreduce(sent, out=received)"
            case "reduce":
                return "reduce(x, 'sum', out=y)" if first else "reduce(x, 'sum')"
            case "reduce_scatterv":
                return "reduce_scatter(x, 'sum', counts, out=y)"
            case "gather" | "gatherv" if not first:
                return f"{operation}(x)"
            case "scatter" | "scatterv" if not first:
                return f"{operation}(None, out=y)"
            case "scatterv":
                return "scatterv(x, counts, out=y)"
            case "gatherv" | "allgatherv" | "neighbor_allgatherv":
                return f"{operation}(x, recv_counts=recv_counts, out=y)"
            case "alltoallv" | "neighbor_alltoallv":
                return f"{operation}(x, counts, recv_counts=recv_counts, out=y)"
            case "alltoallw" | "neighbor_alltoallw":
                return f"{operation}(sent, received)"
            case "halo_exchange":
                return "halo_exchange(x, (0, 1))"
        return f"{operation}(x, out=y)"

    def _one_sided_call(self, operation: str, work: Workload) -> Timer:
        memory = np.zeros(self.rank * (work.x.size + work.y.size), work.x.dtype)
        if operation.endswith("_existing"):
            window = self._world.window(memory)
        else:
            window = self._world.allocate_window(memory.shape, memory.dtype)
        self._window = window
        window.lock_all()
        if self.rank == 1:
            work.move_into(window.array)
            return compile_call("pass")
        statement = {
            "put": "put(x, 1); flush(1)",
            "get": "get(y, 1)",
            "fetch_and_op": "y[0] = fetch_and_op(0, 1)",
        }[operation.removesuffix("_existing")]
        methods = {name: getattr(window, name) for name in ("put", "get", "fetch_and_op", "flush")}
        return compile_call(statement, x=work.x, y=work.y, **methods)

    def end_case(self) -> None:
        if self._window is not None:
            self._window.unlock_all()
            self._window.free()
            self._window = None

    def call_counts(self, operation: str) -> dict[str, int]:
        prefix = f"{_family(operation)}."
        return {
            key.removeprefix(prefix): count
            for key, count in self._comm(operation).counters().items()
            if key.startswith(prefix)
        }

    def algorithms(self, operation: str) -> list[str]:
        return list(self._comm(operation).algorithms().get(_family(operation), []))

    def force(self, operation: str, algorithm: str | None) -> None:
        self._comm(operation).set_algorithm(_family(operation), algorithm)


def _family(operation: str) -> str:
    """The collective whose algorithms an operation uses."""
    others = {"halo_exchange": "neighbor_alltoall", "gradients": "allreduce"}
    return others.get(operation, operation.rstrip("vw"))
