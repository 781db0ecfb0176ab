"""The neighbour collectives, on grids and graphs."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.movement import (
    SIZES,
    Fenced,
    algorithms,
    everywhere,
    forms,
    laid_out,
    noise,
    objects,
    on,
    on_a_few,
    refused,
    same,
    values,
    variants,
)
from support.movement_strategies import drawn_forms, seeded

FAMILY = "neighbor_alltoall"

# Rank r sends 10 r + k to its k-th neighbour: down, then up, along each axis. By the MPI standard,
# what it sends down fills that neighbour's slot for the one above, even if that is also below.
WORKED_OUT = {
    ((1,), (True,)): [[1, 0]],
    ((1,), (False,)): [[None, None]],
    ((1, 1), (True, True)): [[1, 0, 3, 2]],
    ((2,), (True,)): [[11, 10], [1, 0]],
    ((2,), (False,)): [[None, 10], [1, None]],
    ((1, 2), (True, True)): [[1, 0, 13, 12], [11, 10, 3, 2]],
    ((3,), (True,)): [[21, 10], [1, 20], [11, 0]],
    ((3, 1), (False, True)): [[None, 10, 3, 2], [1, 20, 13, 12], [11, None, 23, 22]],
    ((2, 2), (True, True)): [[21, 20, 13, 12], [31, 30, 3, 2], [1, 0, 33, 32], [11, 10, 23, 22]],
    ((2, 2), (True, False)): [
        [21, 20, None, 12],
        [31, 30, 3, None],
        [1, 0, None, 32],
        [11, 10, 23, None],
    ],
}


def check_every_variant(comm, due, dtype=np.int64, row=(2,), source="plain", target="column"):
    """``due`` has, for each source, the label ``10 r + k`` of rank r's k-th part, or None."""
    labels = [10 * comm.rank + k for k in range(len(comm.destinations))]
    senders = [None if label is None else label // 10 for label in due]
    assert list(comm.sources) == senders

    def even(label):
        return values((2, *row), label, dtype)

    def uneven(label):
        return values(
            (0 if label is None else (label + label // 10 + 1) % 3, *row), label or 0, dtype
        )

    def join(parts):
        return np.concatenate([values((0, *row), 0, dtype), *parts])

    def fenced(keys, missing):
        """An ``out`` with two rows for each key, and what it should hold afterwards."""
        out = Fenced(values((2 * len(keys), *row), 0, dtype), target)
        old = [missing(out.view[2 * at :][:2]) for at in range(len(keys))]
        return out, join([old[at] if key is None else even(key) for at, key in enumerate(keys)])

    same(comm.neighbor_allgather(comm.rank), senders)
    same(comm.neighbor_alltoall(labels), due)

    out, expected = fenced(senders, np.copy)
    comm.neighbor_allgather(laid_out(even(comm.rank), source), out=out.view)
    out.holds(expected)
    stack = np.zeros((len(due), 2, *row), dtype)
    comm.neighbor_allgather(even(comm.rank), out=stack)
    same(join(stack), fenced(senders, np.zeros_like)[1])

    x = laid_out(join(map(even, labels)), source)
    out, expected = fenced(due, np.copy)
    comm.neighbor_alltoall(x, out=out.view)
    out.holds(expected)
    same(comm.neighbor_alltoall(x), fenced(due, np.zeros_like)[1])

    for keys, call, arguments in [
        (senders, comm.neighbor_allgatherv, [uneven(comm.rank)]),
        (
            due,
            comm.neighbor_alltoallv,
            [join(map(uneven, labels)), [len(uneven(k)) for k in labels]],
        ),
    ]:
        rows, counts = join(map(uneven, keys)), [len(uneven(key)) for key in keys]
        arguments[0] = laid_out(arguments[0], source)
        same(call(*arguments), (rows, counts))
        out = Fenced(rows, target)
        same(call(*arguments, recv_counts=counts, out=out.view), (rows, counts))
        out.holds(rows)

    outs = [Fenced(uneven(label), target) for label in due]
    comm.neighbor_alltoallw([laid_out(uneven(k), source) for k in labels], [o.view for o in outs])
    for out, label in zip(outs, due, strict=True):
        out.holds(uneven(label))


@pytest.mark.parametrize(("dims", "periods"), WORKED_OUT, ids=str)
def test_short_axes_deliver_as_the_mpi_standard_says(job, dims, periods):
    def check(world, due):
        for comm in variants(world.cart(dims, periods), FAMILY):
            check_every_variant(comm, due[comm.rank])

    due = WORKED_OUT[dims, periods]
    job(len(due)).run(check, due)
    if len(due) == 2:
        job(2, "tcp").run(check, due)


def graph_of(world, edges):
    """The graph of ``(source, dest)`` pairs, where None is nobody, and the labels that are due."""
    labels, sent = [], dict.fromkeys(range(world.size), 0)
    for source, _ in edges:
        labels.append(None if source is None else 10 * source + sent[source])
        if source is not None:
            sent[source] += 1
    graph = world.graph(
        [source for source, dest in edges if dest == world.rank],
        [dest for source, dest in edges if source == world.rank],
    )
    return graph, [at for at, (_, dest) in zip(labels, edges, strict=True) if dest == world.rank]


@everywhere
def test_edges_may_be_missing_repeated_or_loop_back(job, where):
    def check(world):
        last = world.size - 1
        other = min(1, last)
        edges = [(0, other), (0, 0), (None, other), (0, None), (0, other), (other, 0), (0, 0)]
        edges += [(last - 1, last)] * (last > 4)  # a rank that only sends, and one that never does
        graph, due = graph_of(world, edges)
        for comm in variants(graph, FAMILY):
            check_every_variant(comm, due)

    job(*where).run(check)


@on((4, "shm", None), (4, "tcp", "abab"))
@seeded
@given(
    edges=st.lists(st.tuples(st.integers(0, 3), st.none() | st.integers(0, 3)), max_size=10),
    form=drawn_forms(4),
)
def test_drawn_graphs(job, where, edges, form):
    def check(world):
        dtype, row, sources, targets = form
        graph, due = graph_of(world, edges)
        for comm in algorithms(graph, FAMILY):
            check_every_variant(comm, due, dtype, row, sources[comm.rank], targets[comm.rank])

    job(*where).run(check)


def ring(world):
    """A periodic line, and the labels that are due."""
    below, above = (world.rank - 1) % world.size, (world.rank + 1) % world.size
    return world.cart([0], True), [10 * below + 1, 10 * above]


@on_a_few
def test_layouts_and_dtypes_never_change_values(job, where):
    def check(world):
        cart, due = ring(world)
        for form in forms(world.rank):
            check_every_variant(cart, due, *form)

    job(*where).run(check)


@everywhere
def test_neighbours_parts_may_have_any_sizes(job, where):
    def check(world):
        cart, due = ring(world)
        for comm in algorithms(cart, FAMILY):
            for turn in range(0, len(SIZES), (comm.size + 1) // 2):

                def part(label, turn=turn):
                    return noise(SIZES[(turn + 7 * label) % len(SIZES)], label)

                sent = [part(10 * comm.rank), part(10 * comm.rank + 1)]
                same(comm.neighbor_alltoall(sent), [part(label) for label in due])

    job(*where).run(check)


def test_equal_parts_need_not_be_as_long_as_the_neighbours(job):
    def check(world):
        line = world.cart([3])
        x = np.arange(2 * [1, 2, 2][line.rank]) + 10 * line.rank
        out = np.full([2, 3, 4][line.rank], -1)
        line.neighbor_allgather(x[: len(x) // 2], out=out)
        return line.neighbor_alltoall(x).tolist(), out.tolist()

    assert job(3).run(check) == [
        ([0, 10, 11], [10, 11]),
        ([1, 20, 21], [0, 20, 21]),
        ([12, 13, 0, 0], [10, 11, -1, -1]),
    ]


@on((2, "shm", None), (2, "tcp", None))
@pytest.mark.parametrize("degree", [16, 300, 2000, 2001])
def test_very_many_edges_keep_their_order(job, where, degree):
    def check(world):
        other = 1 - world.rank
        graph = world.graph([other] * degree, [other] * degree)
        for row in (1, 40):
            same(
                graph.neighbor_alltoall(values((degree, row), world.rank)),
                values((degree, row), other),
            )
        return [key for key in graph.counters() if key.startswith(FAMILY)]

    algorithm = "shm" if where[1] == "shm" and degree <= 2000 else "direct"
    assert job(*where).run(check) == [[f"{FAMILY}.{algorithm}"]] * 2


def test_a_repeated_call_uses_its_own_arrays(job):
    def check(world):
        line = world.cart([3])
        xs = [np.array([0, 1]) + 10 * line.rank + 100 * turn for turn in range(3)]
        outs = [line.neighbor_alltoall(x, out=np.full(2, -1)) for x in xs]
        return np.array(outs).tolist()

    assert job(3).run(check) == [
        [[-1, 10], [-1, 110], [-1, 210]],
        [[1, 20], [101, 120], [201, 220]],
        [[11, -1], [111, -1], [211, -1]],
    ]


def test_a_rank_without_edges_is_not_waited_for(job):
    def check(world):
        peers = [[1], [0], []][world.rank]
        graph = world.graph(peers, peers)
        graph.barrier()
        if world.rank == 2:
            world.recv(0, timeout=30)
        result = graph.neighbor_allgather(world.rank)
        if world.rank == 0:
            world.send("done", 2)
        return result

    assert job(3).run(check) == [[1], [0], []]


@on_a_few
def test_arrays_of_objects_are_cut_like_any_other(job, where):
    def check(world):
        line, rank = world.cart([0]), world.rank
        x = np.concatenate([objects(2, 10 * rank), objects(2, 10 * rank + 1)])
        parts = [
            objects(0, 0) if source is None else objects(2, 10 * source + 1 - side)
            for side, source in enumerate(line.sources)
        ]
        same(line.neighbor_alltoallv(x, [2, 2]), (np.concatenate(parts), [len(p) for p in parts]))
        padded = [part if len(part) else np.full((2, 1), None) for part in parts]
        same(line.neighbor_alltoall(x), np.concatenate(padded))
        parts = [objects(source or 0, source) for source in line.sources]
        same(line.neighbor_allgatherv(objects(rank, rank))[0], np.concatenate(parts))

    job(*where).run(check)


def test_misuse_and_wrong_counts_leave_the_communicator_working(job):
    def check(world):
        cart, due = ring(world)
        x = values((4,), 0)
        for pattern, call in [
            ("must have 2 items, but has 3", lambda: cart.neighbor_alltoall([1, 2, 3])),
            ("3 rows cannot be cut into 2", lambda: cart.neighbor_alltoall(x[:3])),
            ("2 rows arrived, but its share", lambda: cart.neighbor_alltoall(x, out=x[:2] + 1)),
            ("must have 2 entries", lambda: cart.neighbor_alltoallv(x, [4])),
            ("add up to 3, but x has 4", lambda: cart.neighbor_alltoallv(x, [1, 2])),
            (r"recv_counts\[1\] is 3", lambda: cart.neighbor_allgatherv(x, recv_counts=[4, 3])),
            ("overlap", lambda: cart.neighbor_allgather(x[:2], out=x)),
            ("overlap", lambda: cart.neighbor_allgatherv(x[:2], out=x)),
            ("overlap", lambda: cart.neighbor_alltoallw([None, None], [x[:3], x[2:]])),
        ]:
            with refused(ValueError, pattern):
                call()
        check_every_variant(cart, due)

    job(3).run(check)
