"""Every call that takes arrays, in each of its forms, for arrays in any place.

The same calls on NumPy arrays, which the tests under ``comm`` check, give the expected results.
"""

import numpy as np

from support.devices import assert_holds, leaves, library_for, library_of, put, values

COLUMNS = 4  # of float32, so a row has 16 bytes


class Caller:
    """Makes one rank's arguments, in which a part has about ``rows`` rows, and calls."""

    def __init__(self, comm, place, rows, blocking=True, out_place=None):
        self.comm, self.rank, self.size, self.last = comm, comm.rank, comm.size, comm.size - 1
        self.place, self.out_place, self.rows = place, out_place or place, rows
        self.blocking = blocking
        self.next, self.previous = (self.rank + 1) % self.size, (self.rank - 1) % self.size
        self.uneven = [rows * rank + rank % 2 for rank in range(self.size)]
        self.made = []

    def x(self, rows=None, dtype=np.float32, columns=COLUMNS):
        shape = self.rows if rows is None else rows, columns
        host = values(shape, [self.rank, len(self.made)], dtype)
        self.made.append(put(host, self.place))
        return self.made[-1]

    def out(self, *shape, dtype=np.float32):
        self.made.append(
            put(np.full((*(shape or [self.rows]), COLUMNS), -1, dtype), self.out_place)
        )
        return self.made[-1]

    def tree(self, make):
        return {"w": make(), "more": [make(3, dtype=np.int32), make(0), (make(5),)], "step": 7}

    def __call__(self, name, *arguments, **options):
        if self.blocking:
            return getattr(self.comm, name)(*arguments, **options)
        return getattr(self.comm, f"i{name}")(*arguments, **options).wait()

    def in_place(self, name, x, **options):
        return self(name, x, out=x, **options)

    def ring(self, x, **options):
        sending = self.comm.isend(x, self.next, "key")
        result = self("recv", self.previous, "key", **options)
        sending.wait()
        return result

    def swap(self, x, out):
        return self("sendrecv", x, dest=self.next, source=self.previous, out=out)

    def each(self, make, count=None):
        return [make() for _ in range(count or self.size)]

    def alltoallv(self, **options):
        return self("alltoallv", self.x(sum(self.uneven)), self.uneven, **options)

    @property
    def incoming(self):
        return [self.uneven[self.rank]] * self.size

    @property
    def share(self):
        return self.x(self.uneven[self.rank])


def _chain(c):
    if c.rank:
        return c("recv", 0)
    for rank in range(1, c.size):
        c("send", c.x(), rank)


def _swap_in_place(c):
    x = c.x()
    return c.swap(x, x)


MESSAGES = {
    "send": _chain,
    "recv": lambda c: c.ring(c.x()),
    "recv out": lambda c: c.ring(c.x(), out=c.out()),
    "recv longer out": lambda c: c.ring(c.x(), out=c.out(c.rows + 2)),
    "recv tree": lambda c: c.ring(c.tree(c.x)),
    "recv tree out": lambda c: c.ring(c.tree(c.x), out=c.tree(c.out)),
    "sendrecv": lambda c: c.swap(c.x(), None),
    "sendrecv in place": _swap_in_place,
    "sendrecv with itself": lambda c: c("sendrecv", c.x(), dest=c.rank, source=c.rank),
    "sendrecv with itself out": lambda c: c(
        "sendrecv", c.x(), dest=c.rank, source=c.rank, out=c.out()
    ),
}
REDUCTIONS = {
    "allreduce": lambda c: c("allreduce", c.x()),
    "allreduce out": lambda c: c("allreduce", c.x(), "max", out=c.out()),
    "allreduce in place": lambda c: c.in_place("allreduce", c.x(), op="mean"),
    "allreduce tree": lambda c: c("allreduce", c.tree(c.x)),
    "allreduce tree in place": lambda c: c.in_place("allreduce", c.tree(c.x)),
    "reduce": lambda c: c("reduce", c.x(), root=c.last),
    "reduce in place": lambda c: c.in_place("reduce", c.x()),
    "scan": lambda c: c("scan", c.x(), "mean"),
    "scan in place": lambda c: c.in_place("scan", c.x()),
    "exscan": lambda c: c("exscan", c.x()),
    "exscan in place": lambda c: c.in_place("exscan", c.x()),
    "reduce_scatter": lambda c: c("reduce_scatter", c.x(c.rows + 1)),
    "reduce_scatter out": lambda c: c(
        "reduce_scatter", c.x(sum(c.uneven)), counts=c.uneven, out=c.out(c.uneven[c.rank])
    ),
}
MOVEMENTS = {
    "bcast": lambda c: c("bcast", c.x(), c.last),
    "bcast in place": lambda c: c.in_place("bcast", c.x()),
    "bcast tree": lambda c: c("bcast", c.tree(c.x)),
    "bcast tree in place": lambda c: c.in_place("bcast", c.tree(c.x), root=c.last),
    "allgather": lambda c: c("allgather", c.share),
    "allgather stacked out": lambda c: c("allgather", c.x(), out=c.out(c.size, c.rows)),
    "allgather uneven out": lambda c: c("allgather", c.share, out=c.out(sum(c.uneven))),
    "allgather list out": lambda c: c("allgather", c.x(), out=c.each(c.out)),
    "allgather v": lambda c: c("allgatherv", c.share),
    "allgather v counts": lambda c: c("allgatherv", c.share, recv_counts=c.uneven),
    "allgather v out": lambda c: c("allgatherv", c.share, out=c.out(sum(c.uneven) + 1)),
    "gather": lambda c: c("gather", c.x(), c.last),
    "gather out": lambda c: c("gather", c.x(), out=c.out(c.size * c.rows)),
    "gather v": lambda c: c("gatherv", c.share, c.last),
    "scatter": lambda c: c("scatter", c.x(c.size * c.rows), c.last),
    "scatter list out": lambda c: c("scatter", c.each(c.x), out=c.out()),
    "scatter v": lambda c: c("scatterv", c.x(sum(c.uneven)), c.uneven),
    "alltoall": lambda c: c("alltoall", c.x(c.size * c.rows)),
    "alltoall in place": lambda c: c.in_place("alltoall", c.x(c.size * c.rows)),
    "alltoall list": lambda c: c("alltoall", c.each(c.x)),
    "alltoall list in place": lambda c: c.in_place("alltoall", c.each(c.x)),
    "alltoall v": lambda c: c.alltoallv(),
    "alltoall v out": lambda c: c.alltoallv(recv_counts=c.incoming, out=c.out(sum(c.incoming))),
    "alltoall w out": lambda c: c("alltoallw", c.each(c.x), c.each(c.out)),
}
# On a grid of two axes, where a rank has four neighbours.
NEIGHBORS = {
    "neighbor_allgather": lambda c: c("neighbor_allgather", c.x()),
    "neighbor_allgather out": lambda c: c("neighbor_allgather", c.x(), out=c.out(4, c.rows)),
    "neighbor_allgather v": lambda c: c("neighbor_allgatherv", c.share),
    "neighbor_alltoall": lambda c: c("neighbor_alltoall", c.x(4 * c.rows)),
    "neighbor_alltoall v": lambda c: c(
        "neighbor_alltoallv", c.x(2 * c.rows), [c.rows] * 2 + [0, 0]
    ),
    "neighbor_alltoall w out": lambda c: c("neighbor_alltoallw", c.each(c.x, 4), c.each(c.out, 4)),
    "halo in place": lambda c: c("halo_exchange", c.x(4, columns=c.rows * COLUMNS + 3)),
    "halo corners in place": lambda c: c("halo_exchange", c.x(c.rows + 6), (2, 1), corners=True),
}
CALLS = MESSAGES | REDUCTIONS | MOVEMENTS | NEIGHBORS


def writes(name):
    return name.endswith(("out", "in place"))


def check_calls(comm, names, place, rows, blocking=True, out_place=None, libraries=None):
    """Results, and all arguments afterwards, are as on the host. ``libraries`` may hold results."""
    libraries = libraries or {library_for(place), library_for(out_place or place)}
    grids = [comm.cart((comm.size, 1), periods) for periods in [(True, False), (False, True)]]
    for name in names:
        for team in grids if name in NEIGHBORS else [comm]:
            model = Caller(team, "host", rows)
            caller = Caller(team, place, rows, blocking, out_place)
            try:
                expected, result = CALLS[name](model), CALLS[name](caller)
                assert_holds(result, expected)
                assert_holds(caller.made, model.made)
                for ours, theirs in zip(leaves(result), leaves(expected), strict=True):
                    for given, models in zip(caller.made, model.made, strict=True):
                        assert (ours is given) == (theirs is models)
                    if isinstance(theirs, np.ndarray) and not any(ours is x for x in caller.made):
                        assert library_of(ours) in libraries, type(ours)
            except Exception as error:
                error.add_note(f"in {name!r} with {rows} rows in the place {place!r}")
                raise
