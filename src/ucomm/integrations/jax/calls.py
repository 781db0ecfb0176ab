"""What each call does to its buffers, what shapes it gives, and which call is its transpose."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import ucomm

_TRANSPOSES = {
    "allreduce": "allreduce",
    "bcast": "reduce",
    "reduce": "bcast",
    "allgather": "reduce_scatter",
    "reduce_scatter": "allgather",
    "alltoall": "alltoall",
    "sendrecv": "sendrecv",
}


class Call(NamedTuple):
    """A call of a communicator's method, with everything but its arrays."""

    name: str
    comm: ucomm.Comm
    paths: tuple[str, ...]  # of the arrays in the user's pytree; a bare array's is empty
    origin: str  # the user's file:line
    op: str = "sum"
    root: int = 0
    dest: int | None = None
    source: int | None = None
    tag: int | str = 0

    @property
    def has_result(self) -> bool:
        """Whether anything arrives on this rank."""
        if self.name == "sendrecv":
            return self.source is not None
        return self.name != "reduce" or self.comm.rank == self.root

    def transposed(self) -> "Call":
        """Return the call that takes the cotangents of this one's results to its inputs."""
        return self._replace(name=_TRANSPOSES[self.name], dest=self.source, source=self.dest)

    def result_shape(self, path: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of the result for one array."""
        size = self.comm.size
        if self.name == "alltoall" and shape[0] % size:
            raise ValueError(
                f"alltoall: x{path} has the shape {shape}, "
                f"which cannot be split along axis 0 among {size} ranks"
            )
        if self.name == "allgather":
            return size, *shape
        return (1, *shape[1:]) if self.name == "reduce_scatter" else shape

    def run(self, inputs: Sequence[Any], outputs: Sequence[Any], stream: object) -> None:
        """Make the call, which fills the outputs."""
        comm, is_bare = self.comm, self.paths == ("",)
        if self.name in ("allgather", "alltoall", "reduce_scatter"):
            if not is_bare:
                comm.allreduce(dict.fromkeys(self.paths))  # only compares the ranks' pytrees
            for x, out in zip(inputs, outputs, strict=True):
                getattr(comm, self.name)(x, out=out, stream=stream)
            return
        x, out = (
            arrays[0] if is_bare else dict(zip(self.paths, arrays, strict=True))
            for arrays in (inputs, outputs)
        )
        if self.name == "allreduce":
            comm.allreduce(x, self.op, out=out, stream=stream)  # type: ignore[call-overload]
        elif self.name == "reduce":
            comm.reduce(x, root=self.root, out=out, stream=stream)
        elif self.name == "bcast":
            comm.bcast(x, self.root, out=out, stream=stream)
        else:
            self._sendrecv(x, out, stream)

    def _sendrecv(self, x: Any, out: Any, stream: Any) -> None:
        arrived = self.comm.sendrecv(
            x, dest=self.dest, source=self.source, tag=self.tag, out=out, stream=stream
        )
        if self.source is not None and _shapes(arrived) != _shapes(out):  # a shorter one fits too
            raise ucomm.errors.ShapeMismatchError(
                f"sendrecv from rank {self.source}: the data has the shape {_shapes(arrived)}, "
                f"but x has {_shapes(out)}"
            )


def _shapes(payload: Any) -> object:
    if isinstance(payload, dict):
        return {path: array.shape for path, array in payload.items()}
    return payload.shape
