"""The operations as a ucomm program writes them."""

from functools import cached_property
from timeit import Timer

import numpy as np

import ucomm
from bench.library import compile_call
from bench.workloads import ONE_SIDED, Workload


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
        if operation == "neighbor_alltoall":
            return self._ring
        return self._row if operation == "halo_exchange" else self._world

    def barrier(self) -> None:
        self._world.barrier()

    def maximum(self, value: float) -> float:
        return float(self._world.allreduce(np.array([value], np.float64), op="max")[0])

    def calls(self, operation: str, work: Workload) -> dict[str, Timer]:
        if operation in ONE_SIDED:
            return {"": self._one_sided_call(operation, work)}
        comm, first = self._comm(operation), self.rank == 0
        names: dict[str, object] = {"x": work.x, "y": work.y}
        match operation:
            case "oneway":
                statement = "send(x, 1); recv(1, out=y)" if first else "recv(0, out=y); send(x, 0)"
            case "recv":
                statement = "send(x, 1)" if first else "recv(0, out=y)"
            case "barrier":
                statement = "barrier()"
            case "bcast":
                statement = "bcast(x, 0, out=x)"
            case "allreduce_in_place":
                statement = "allreduce(x, out=x)"
            case "reduce":
                statement = "reduce(x, 'sum', out=y)" if first else "reduce(x, 'sum')"
            case "gather":
                statement = "gather(x, out=y)" if first else "gather(x)"
            case "scatter":
                statement = "scatter(x, out=y)" if first else "scatter(None, out=y)"
            case "alltoallv":
                statement = "alltoallv(x, counts, recv_counts=recv_counts, out=y)"
                names["counts"] = [len(part) for part in work.send_parts]
                names["recv_counts"] = [len(part) for part in work.recv_parts]
            case "alltoallw":
                statement = "alltoallw(send_views, recv_views)"
                names = {"send_views": work.send_parts, "recv_views": work.recv_parts}
            case "halo_exchange":
                statement = "halo_exchange(x, (0, 1))"
            case _:
                statement = f"{operation}(x, out=y)"
        for call in statement.split("; "):
            method = call.partition("(")[0]
            names[method] = getattr(comm, method)
        return {"": compile_call(statement, **names)}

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
    return "neighbor_alltoall" if operation == "halo_exchange" else operation.rstrip("vw")
