"""The table's cases for groups, new communicators, grids, graphs and their collectives."""

import numpy as np

from support.reference import sample
from support.reference_cases import (
    ROWS,
    Case,
    column_types,
    concatenated,
    cut,
    filled,
    items,
    new_rows,
    row_types,
    uneven,
)

DIMS = {1: (1, 1), 2: (2, 1), 3: (3, 1), 4: (2, 2), 7: (7, 1)}


def or_none(rank, missing):
    return None if rank == missing else rank


def step(size, periods, rank, axis, distance):
    """The rank at some distance along an axis; None past an edge."""
    coords = list(np.unravel_index(rank, DIMS[size]))
    coords[axis] += distance
    if not (periods[axis] or 0 <= coords[axis] < DIMS[size][axis]):
        return None
    return int(np.ravel_multi_index(coords, DIMS[size], mode="wrap"))


def derived(name, with_ucomm, with_mpi4py, members_with):
    """A new communicator shows what it is by its rank, its size and who is in it."""

    def show(new, rank):
        return (new.rank, new.size, new.allgather(rank)) if new else None

    def expected(inputs, rank):
        members = members_with(rank)
        return (members.index(rank), len(members), members) if rank in members else None

    return Case(
        name,
        "communicators",
        lambda rank: rank,
        lambda comm, rank: show(with_ucomm(comm), rank),
        lambda MPI, comm, rank: show(with_mpi4py(MPI, comm), rank),
        expected,
    )


def communicators(size):
    everyone = list(range(size))
    chosen = everyone[::-2]
    width = DIMS[size][1]
    yield derived(
        "dup", lambda comm: comm.dup(), lambda MPI, comm: comm.Dup(), lambda rank: everyone
    )
    yield derived(
        "split with equal keys among the rest",
        lambda comm: comm.split(comm.rank % 2, -(comm.rank // 4)),
        lambda MPI, comm: comm.Split(comm.rank % 2, -(comm.rank // 4)),
        lambda rank: sorted(everyone[rank % 2 :: 2], key=lambda member: -(member // 4)),
    )
    yield derived(
        "split without rank 0",
        lambda comm: comm.split(7 if comm.rank else None),
        lambda MPI, comm: comm.Split(7 if comm.rank else MPI.UNDEFINED),
        lambda rank: everyone[1:],
    )
    yield derived(
        "create",
        lambda comm: comm.create(comm.group.include(chosen)),
        lambda MPI, comm: comm.Create(comm.group.Incl(chosen)),
        lambda rank: chosen,
    )
    yield derived(
        "sub",
        lambda comm: comm.cart((0, 0)).sub([True, False]),
        lambda MPI, comm: comm.Create_cart(MPI.Compute_dims(size, 2)).Sub([True, False]),
        lambda rank: everyone[rank % width :: width],
    )


def groups(size):
    everyone = list(range(size))
    first, second = everyone[::-2], everyone[1:]

    def with_ucomm(comm, _):
        a, b = comm.group.include(first), comm.group.exclude([0])
        made = [a.union(b), a.intersection(b), a.difference(b)]
        return [
            (comm.group.translate(everyone, group), group.rank, group.compare(comm.group))
            for group in made
        ]

    def with_mpi4py(MPI, comm, _):
        a, b = comm.group.Incl(first), comm.group.Excl([0])
        made = [MPI.Group.Union(a, b), MPI.Group.Intersection(a, b), MPI.Group.Difference(a, b)]
        words = {MPI.IDENT: "identical", MPI.SIMILAR: "similar", MPI.UNEQUAL: "unequal"}
        return [
            (
                [or_none(r, MPI.UNDEFINED) for r in comm.group.Translate_ranks(everyone, group)],
                or_none(group.rank, MPI.UNDEFINED),
                words[group.Compare(comm.group)],
            )
            for group in made
        ]

    def expected(inputs, rank):
        results = []
        for members in (
            first + [r for r in second if r not in first],
            [r for r in first if r in second],
            [r for r in first if r not in second],
        ):
            places = [members.index(r) if r in members else None for r in everyone]
            likeness = "similar" if len(members) == size else "unequal"
            results.append((places, places[rank], "identical" if members == everyone else likeness))
        return results

    yield Case("groups", "communicators", lambda rank: None, with_ucomm, with_mpi4py, expected)


def grids(size, periods):
    moves = [(0, 1), (0, -2), (1, 1)]

    def geometry(comm, _):
        cart = comm.cart((0, 0), periods)
        return cart.dims, cart.coords, [tuple(cart.shift(*move)) for move in moves]

    def geometry_with_mpi4py(MPI, comm, _):
        cart = comm.Create_cart(MPI.Compute_dims(size, 2), periods)
        shifts = [tuple(or_none(r, MPI.PROC_NULL) for r in cart.Shift(*move)) for move in moves]
        return tuple(cart.dims), tuple(cart.coords), shifts

    def expected_geometry(inputs, rank):
        shifts = [tuple(step(size, periods, rank, a, d) for d in (-by, by)) for a, by in moves]
        return DIMS[size], divmod(rank, DIMS[size][1]), shifts

    corners = all(periods)
    across = slice(None) if corners else slice(1, -1)

    def face(grid, axis, index):
        return np.moveaxis(grid, axis, 0)[index, across]

    def halo_with_mpi4py(MPI, comm, grid):
        cart = comm.Create_cart(DIMS[size], periods)
        for axis in 0, 1:
            for distance, inner, ghost in (1, -2, 0), (-1, 1, -1):
                source, dest = cart.Shift(axis, distance)
                arrived = face(grid, axis, ghost).copy()
                cart.Sendrecv(face(grid, axis, inner).copy(), dest, recvbuf=arrived, source=source)
                face(grid, axis, ghost)[:] = arrived
        return grid

    def expected_halo(inputs, rank):
        everyones = [grid.copy() for grid in inputs]
        for axis in 0, 1:
            for owner, grid in enumerate(everyones):
                for distance, inner, ghost in (-1, -2, 0), (1, 1, -1):
                    if (source := step(size, periods, owner, axis, distance)) is not None:
                        face(grid, axis, ghost)[:] = face(everyones[source], axis, inner)
        return everyones[rank]

    yield Case(
        f"cart {periods}",
        "communicators",
        lambda rank: None,
        geometry,
        geometry_with_mpi4py,
        expected_geometry,
    )
    yield Case(
        f"halo_exchange {periods}",
        "neighbor_alltoall",
        lambda rank: sample(rank, (6, 5), "float64"),
        lambda comm, x: comm.cart(DIMS[size], periods).halo_exchange(x, corners=corners),
        halo_with_mpi4py,
        expected_halo,
    )


def neighbor_collectives(name, rows, with_ucomm, with_mpi4py, edges_into):
    """``edges_into(rank)`` lists four ``(source, which of its parts)``; a source may be None."""

    def case(call, make_input, ours, theirs, expected):
        return Case(
            f"{call} {rows} on {name}",
            "neighbor_alltoall",
            make_input,
            lambda comm, x: ours(with_ucomm(comm), x),
            lambda MPI, comm, x: theirs(MPI, with_mpi4py(comm), x),
            expected,
        )

    def arrivals(inputs, rank, pick, missing_rows):
        nothing = new_rows(missing_rows, pick(inputs[0], 0, 0))
        return [
            nothing if source is None else pick(inputs[source], source, part)
            for source, part in edges_into(rank)
        ]

    def incoming(rank, count):
        return [0 if source is None else count(source, part) for source, part in edges_into(rank)]

    def gathered_rows(source, part=None):
        return uneven(4, rows, source)[0]

    def gather_rows_with_mpi4py(MPI, comm, x):
        counts = incoming(comm.rank, gathered_rows)
        out = new_rows(sum(counts), x)
        return filled(comm.Neighbor_allgatherv, x, out, items(counts, x)), counts

    def exchange_rows_with_mpi4py(MPI, comm, x):
        counts = incoming(comm.rank, lambda source, part: uneven(4, rows, source)[part])
        sent, out = [x, items(uneven(4, rows, comm.rank), x)], new_rows(sum(counts), x)
        return filled(comm.Neighbor_alltoallv, sent, out, items(counts, x)), counts

    def views(comm, x):
        out = np.zeros_like(x.T, order="C")
        comm.neighbor_alltoallw(list(x.T), list(out))
        return out

    def views_with_mpi4py(MPI, comm, x):
        out = np.zeros_like(x.T, order="C")
        comm.Neighbor_alltoallw(column_types(MPI, x), row_types(MPI, out))
        return out

    yield case(
        "neighbor_allgather",
        lambda rank: sample(rank, (rows, 3), "int32"),
        lambda comm, x: comm.neighbor_allgather(x, out=new_rows(4 * rows, x)),
        lambda MPI, comm, x: filled(comm.Neighbor_allgather, x, new_rows(4 * rows, x)),
        lambda inputs, rank: np.concatenate(arrivals(inputs, rank, lambda x, *_: x, rows)),
    )
    yield case(
        "neighbor_allgatherv",
        lambda rank: sample(rank, (gathered_rows(rank), 3), "int32"),
        lambda comm, x: comm.neighbor_allgatherv(x),
        gather_rows_with_mpi4py,
        lambda inputs, rank: concatenated(arrivals(inputs, rank, lambda x, *_: x, 0)),
    )
    yield case(
        "neighbor_alltoall",
        lambda rank: sample(rank, (4 * rows, 3), "int32"),
        lambda comm, x: comm.neighbor_alltoall(x),
        lambda MPI, comm, x: filled(comm.Neighbor_alltoall, x, np.zeros_like(x)),
        lambda inputs, rank: np.concatenate(
            arrivals(inputs, rank, lambda x, _, part: np.split(x, 4)[part], rows)
        ),
    )
    yield case(
        "neighbor_alltoallv",
        lambda rank: sample(rank, (sum(uneven(4, rows, rank)), 3), "int32"),
        lambda comm, x: comm.neighbor_alltoallv(x, uneven(4, rows, comm.rank)),
        exchange_rows_with_mpi4py,
        lambda inputs, rank: concatenated(
            arrivals(inputs, rank, lambda x, source, part: cut(x, uneven(4, rows, source))[part], 0)
        ),
    )
    yield case(
        "neighbor_alltoallw",
        lambda rank: sample(rank, (rows, 4), "int32"),
        views,
        views_with_mpi4py,
        lambda inputs, rank: np.stack(arrivals(inputs, rank, lambda x, _, part: x[:, part], rows)),
    )


def on_a_grid(size, rows, periods):
    def edges_into(rank):  # what a neighbour sends up arrives from below
        return [
            (step(size, periods, rank, axis, distance), 2 * axis + (distance < 0))
            for axis in (0, 1)
            for distance in (-1, 1)
        ]

    return neighbor_collectives(
        f"a grid with periods {periods}",
        rows,
        lambda comm: comm.cart(DIMS[size], periods),
        lambda comm: comm.Create_cart(DIMS[size], periods),
        edges_into,
    )


def on_a_graph(size, rows):
    distances = (1, 0, 3, 1)  # one edge loops back, and one is repeated

    def ends(rank):
        return [[(rank + sign * by) % size for by in distances] for sign in (-1, 1)]

    return neighbor_collectives(
        "a graph",
        rows,
        lambda comm: comm.graph(*ends(comm.rank)),
        lambda comm: comm.Create_dist_graph_adjacent(*ends(comm.rank)),
        lambda rank: list(zip(ends(rank)[0], range(4), strict=True)),
    )


def cases(size):
    yield from communicators(size)
    yield from groups(size)
    for periods in (True, False), (True, True):
        yield from grids(size, periods)
    for rows, periods in zip(ROWS, [(True, True), (False, False)], strict=True):
        yield from on_a_grid(size, rows, periods)
        yield from on_a_graph(size, rows)
