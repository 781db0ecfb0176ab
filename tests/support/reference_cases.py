"""The table of calls that ucomm, mpi4py and NumPy must agree on: messages and collectives."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from support import reference
from support.reference import sample

DTYPES = [
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float32", "float64", "longdouble", "complex64", "complex128"),
]
ROWS = (1, 9000)  # of 3 int32 items: within a cell, and beyond what is sent eagerly


class Case(NamedTuple):
    name: str
    family: str  # the collective whose algorithms it runs, or "messages" or "communicators"
    input: Callable  # (rank)
    ucomm: Callable  # (comm, input)
    mpi4py: Callable  # (MPI, comm, input)
    numpy: Callable  # (every rank's input, rank)
    epsilons: int = 0
    nonblocking_too: bool = True


def filled(method, x, out, counts=None, **options):
    """Call an mpi4py method, and return the array that it has received into."""
    method(x, out if counts is None else [out, counts], **options)
    return out


def items(counts, x):
    """MPI counts items where ucomm counts rows."""
    return [count * int(np.prod(x.shape[1:])) for count in counts]


def new_rows(rows, x):
    return np.zeros((rows, *x.shape[1:]), x.dtype)


def concatenated(parts):
    return np.concatenate(parts), [len(part) for part in parts]


def cut(x, counts):
    return np.split(x, np.cumsum(counts)[:-1])


def uneven(size, scale, shift=0):
    """Counts that differ, with zeros among them."""
    return [scale * ((2 * rank + shift + 1) % 3) for rank in range(size)]


def reduction(size, kind, op, dtype, shape, counts=None):
    root = size - 1
    options = {} if counts is None else {"counts": counts}

    def with_mpi4py(MPI, comm, x):
        rows = counts or [len(part) for part in np.array_split(x, size)]
        out = new_rows(rows[comm.rank] if kind == "reduce_scatter" else len(x), x)
        more = {"reduce": {"root": root}, "reduce_scatter": {"recvcounts": items(rows, x)}}
        mpi_op = getattr(MPI, "SUM" if op == "mean" else op.upper())
        getattr(comm, kind.capitalize())(x, out, op=mpi_op, **more.get(kind, {}))
        if (kind == "reduce" and comm.rank != root) or (kind == "exscan" and comm.rank == 0):
            return None
        return out / size if op == "mean" else out

    return Case(
        f"{kind} {op} {dtype} {shape} {counts}",
        kind,
        lambda rank: sample(rank, shape, dtype),
        lambda comm, x: reference.call(comm, kind, x, op, **options),
        with_mpi4py,
        lambda inputs, rank: reference.answer(kind, op, inputs, rank, counts),
        0 if op in ("min", "max") else reference.rounding(size),
    )


def object_reduction(size, kind):
    def join(first, second):
        return f"{first} {second}"

    def with_mpi4py(MPI, comm, x):
        return getattr(comm, kind)(x, op=join, **({"root": size - 1} if kind == "reduce" else {}))

    return Case(
        f"{kind} with a function",
        "gather" if kind == "reduce" else "allgather",
        lambda rank: f"rank{rank}",
        lambda comm, x: reference.call(comm, kind, x, join),
        with_mpi4py,
        lambda inputs, rank: " ".join(reference.contributions(kind, inputs, rank)) or None,
    )


def reductions(size):
    for dtype in DTYPES:
        for op in reference.UFUNCS:
            # MPI gives bools the logical ops alone, and leaves a lone integer as it is.
            if reference.suits(op, np.dtype(dtype)) and (dtype == "bool") == op.startswith("l"):
                yield reduction(size, "allreduce", op, dtype, (37,))._replace(nonblocking_too=False)
    for kind in reference.REDUCTIONS:
        yield reduction(size, kind, "sum", "int64", (1,))
        yield reduction(size, kind, "sum", "float32", (70_001,))
        yield reduction(size, kind, "prod", "complex128", (11, 3))
        yield reduction(size, kind, "max", "int16", (5, 7, 60))
        yield reduction(size, kind, "bxor", "uint8", (1001,))
        yield reduction(size, kind, "lor", "bool", (20,))
        if kind != "reduce_scatter":
            yield object_reduction(size, kind)
    for rows in ROWS:
        counts = uneven(size, rows)
        yield reduction(size, "reduce_scatter", "sum", "int32", (sum(counts), 3), counts)
    yield Case(
        "barrier",
        "barrier",
        lambda rank: None,
        lambda comm, x: comm.barrier(),
        lambda MPI, comm, x: comm.Barrier(),
        lambda inputs, rank: None,
    )


def messages(size, rows):
    def block(rank):
        return sample(rank, (rows, 3), "int32")

    def around(comm, x, send, receive):
        request = send(x, (comm.rank + 1) % size, 5)
        received = receive((comm.rank - 1) % size)
        request.wait()
        return received

    def probing(comm, x):
        def receive(source):
            status = comm.probe(source)
            return status.source, status.tag, status.nbytes, comm.recv(source, status.tag)

        return around(comm, x, comm.isend, receive)

    def probing_with_mpi4py(MPI, comm, x):
        def receive(source):
            status, out = MPI.Status(), np.empty_like(x)
            comm.Probe(source, status=status)
            comm.Recv(out, source, status.tag)
            return status.source, status.tag, status.count, out

        return around(comm, x, comm.Isend, receive)

    def posted_first(comm, x):
        requests = [comm.irecv((comm.rank - 1) % size, tag) for tag in (2, 1, 1)]
        for tag, part in (1, x), (1, ~x), (2, x[::-1]):
            comm.send(part, (comm.rank + 1) % size, tag)
        return [request.wait() for request in requests]

    def posted_first_with_mpi4py(MPI, comm, x):
        outs = [np.empty_like(x) for _ in range(3)]
        source = (comm.rank - 1) % size
        requests = [comm.Irecv(out, source, tag) for out, tag in zip(outs, (2, 1, 1), strict=True)]
        for tag, part in (1, x), (1, ~x), (2, x[::-1].copy()):
            comm.Send(part, (comm.rank + 1) % size, tag)
        MPI.Request.Waitall(requests)
        return outs

    def swapping_with_mpi4py(MPI, comm, x):
        out = np.empty_like(x)
        comm.Sendrecv(x, (comm.rank - 1) % size, recvbuf=out, source=(comm.rank + 1) % size)
        return out

    yield Case(
        f"isend, probe and recv {rows}",
        "messages",
        block,
        probing,
        probing_with_mpi4py,
        lambda inputs, rank: ((rank - 1) % size, 5, 12 * rows, inputs[rank - 1]),
    )
    yield Case(
        f"irecv and send {rows}",
        "messages",
        block,
        posted_first,
        posted_first_with_mpi4py,
        lambda inputs, rank: [inputs[rank - 1][::-1], inputs[rank - 1], ~inputs[rank - 1]],
    )
    yield Case(
        f"sendrecv {rows}",
        "messages",
        block,
        lambda comm, x: comm.sendrecv(
            x, dest=(comm.rank - 1) % size, source=(comm.rank + 1) % size
        ),
        swapping_with_mpi4py,
        lambda inputs, rank: inputs[(rank + 1) % size],
    )


def spreading(size, rows):
    root = size // 2
    counts = uneven(size, rows)

    def broadcast_with_mpi4py(MPI, comm, x):
        comm.Bcast(x, root)
        return x

    yield Case(
        f"bcast {rows}",
        "bcast",
        lambda rank: sample(rank, (rows, 3), "int32"),
        lambda comm, x: comm.bcast(x, root),
        broadcast_with_mpi4py,
        lambda inputs, rank: inputs[root],
    )
    yield Case(
        f"scatter {rows}",
        "scatter",
        lambda rank: sample(rank, (size * rows, 3), "int32"),
        lambda comm, x: comm.scatter(x, root),
        lambda MPI, comm, x: filled(comm.Scatter, x, new_rows(rows, x), root=root),
        lambda inputs, rank: np.split(inputs[root], size)[rank],
    )
    yield Case(
        f"scatterv {rows}",
        "scatter",
        lambda rank: sample(rank, (sum(counts), 3), "int32"),
        lambda comm, x: comm.scatterv(x, counts, root),
        lambda MPI, comm, x: filled(
            comm.Scatterv, [x, items(counts, x)], new_rows(counts[comm.rank], x), root=root
        ),
        lambda inputs, rank: cut(inputs[root], counts)[rank],
    )


def gathering(size, rows, kind):
    root = {"root": size // 2} if kind == "gather" else {}
    counts = uneven(size, rows)

    def where_wanted(rank, result):
        return result if rank == root.get("root", rank) else None

    def stacking_with_mpi4py(MPI, comm, x):
        out = np.empty((size, *x.shape), x.dtype)
        return where_wanted(comm.rank, filled(getattr(comm, kind.capitalize()), x, out, **root))

    def concatenating_with_mpi4py(MPI, comm, x):
        method = getattr(comm, f"{kind.capitalize()}v")
        out = filled(method, x, new_rows(sum(counts), x), items(counts, x), **root)
        return where_wanted(comm.rank, (out, counts))

    yield Case(
        f"{kind} {rows}",
        kind,
        lambda rank: sample(rank, (rows, 3), "int32"),
        lambda comm, x: getattr(comm, kind)(x, out=np.empty((size, *x.shape), x.dtype), **root),
        stacking_with_mpi4py,
        lambda inputs, rank: where_wanted(rank, np.stack(inputs)),
    )
    for known in None, counts:
        yield Case(
            f"{kind}v {rows} with recv_counts {known}",
            kind,
            lambda rank: sample(rank, (counts[rank], 3), "int32"),
            lambda comm, x, known=known: getattr(comm, f"{kind}v")(x, recv_counts=known, **root),
            concatenating_with_mpi4py,
            lambda inputs, rank: where_wanted(rank, concatenated(inputs)),
        )


def column_types(MPI, matrix):
    """What ``Alltoallw`` needs to treat each column as a part."""
    rows, columns = matrix.shape
    column = MPI.INT32_T.Create_vector(rows, 1, columns).Commit()
    return [matrix, [1] * columns, list(range(0, 4 * columns, 4)), [column] * columns]


def row_types(MPI, matrix):
    rows, columns = matrix.shape
    offsets = [4 * columns * row for row in range(rows)]
    return [matrix, [columns] * rows, offsets, [MPI.INT32_T] * rows]


def exchanging(size, rows):
    def incoming(rank):
        return [uneven(size, rows, source)[rank] for source in range(size)]

    def rows_with_mpi4py(MPI, comm, x):
        counts = incoming(comm.rank)
        sent = [x, items(uneven(size, rows, comm.rank), x)]
        return filled(comm.Alltoallv, sent, new_rows(sum(counts), x), items(counts, x)), counts

    def views(comm, x):
        out = np.zeros_like(x.T, order="C")
        comm.alltoallw(list(x.T), list(out))
        return out

    def views_with_mpi4py(MPI, comm, x):
        out = np.zeros_like(x.T, order="C")
        comm.Alltoallw(column_types(MPI, x), row_types(MPI, out))
        return out

    yield Case(
        f"alltoall {rows}",
        "alltoall",
        lambda rank: sample(rank, (size * rows, 3), "int32"),
        lambda comm, x: comm.alltoall(x),
        lambda MPI, comm, x: filled(comm.Alltoall, x, np.empty_like(x)),
        lambda inputs, rank: np.concatenate([np.split(x, size)[rank] for x in inputs]),
    )
    for known in False, True:
        yield Case(
            f"alltoallv {rows} with recv_counts {known}",
            "alltoall",
            lambda rank: sample(rank, (sum(uneven(size, rows, rank)), 3), "int32"),
            lambda comm, x, known=known: comm.alltoallv(
                x, uneven(size, rows, comm.rank), recv_counts=incoming(comm.rank) if known else None
            ),
            rows_with_mpi4py,
            lambda inputs, rank: concatenated(
                [cut(x, uneven(size, rows, source))[rank] for source, x in enumerate(inputs)]
            ),
        )
    yield Case(
        f"alltoallw {rows}",
        "alltoall",
        lambda rank: sample(rank, (rows, size), "int32"),
        views,
        views_with_mpi4py,
        lambda inputs, rank: np.stack([x[:, rank] for x in inputs]),
    )


def objects(size):
    root = size // 2
    answers = {
        "bcast": lambda inputs, rank: inputs[root],
        "scatter": lambda inputs, rank: inputs[root][rank],
        "gather": lambda inputs, rank: inputs if rank == root else None,
        "allgather": lambda inputs, rank: inputs,
        "alltoall": lambda inputs, rank: [parts[rank] for parts in inputs],
    }

    def parts_of(rank):
        return [{"to": dest, "data": sample(rank, (rank + dest,), "f8")} for dest in range(size)]

    for kind, expected in answers.items():
        more = () if kind.startswith("all") else (root,)

        def invoke(comm, x, kind=kind, more=more):
            return getattr(comm, kind)(x, *more)

        yield Case(
            f"{kind} of objects",
            kind,
            parts_of,
            invoke,
            lambda MPI, comm, x, invoke=invoke: invoke(comm, x),
            expected,
        )


def cases(size):
    yield from reductions(size)
    yield from objects(size)
    for rows in ROWS:
        yield from messages(size, rows)
        yield from spreading(size, rows)
        yield from gathering(size, rows, "gather")
        yield from gathering(size, rows, "allgather")
        yield from exchanging(size, rows)
