"""Creating communicators with a topology, and querying them."""

import numpy as np
from support.movement import everywhere, on, refused
from support.ranks import on_ranks

import ucomm

on_four = on((4, "shm", None), (4, "tcp", "abab"))


@everywhere
def test_a_grid_keeps_the_ranks_in_c_order_and_fills_in_zeros(job, where):
    def check(world):
        cart = world.cart([0, 1, 0], [True, False, False])
        assert isinstance(cart, ucomm.Cart)
        assert cart.allgather(world.rank) == list(range(world.size))
        return cart.dims, cart.periods, cart.coords

    dims = (2, 1, 2) if where[0] == 4 else (where[0], 1, 1)
    assert job(*where).run(check) == [(dims, (True, False, False), at) for at in np.ndindex(dims)]


@on_four
def test_neighbours_and_shifts_end_at_an_edge_or_wrap(job, where):
    def check(world):
        cart = world.cart([2, 2], [True, False])
        assert cart.sources == cart.destinations == (*cart.shift(0), *cart.shift(1))
        shift = world.cart([4]).shift(0, -2)
        return cart.sources, world.sendrecv(world.rank, dest=shift.dest, source=shift.source)

    assert job(*where).run(check) == [
        ((2, 2, None, 1), 2),
        ((3, 3, 0, None), 3),
        ((0, 0, None, 3), None),
        ((1, 1, 2, None), None),
    ]


@on_four
def test_sub_grids_keep_the_chosen_axes(job, where):
    def check(world):
        cart = world.cart([2, 1, 2], [True, False, False])
        subs = [cart.sub(keep) for keep in ([1, 0, 0], [False, True, True], iter([0, 0, 0]))]
        assert [(sub.dims, sub.periods) for sub in subs] == [
            ((2,), (True,)),
            ((1, 2), (False, False)),
            ((), ()),
        ]
        return [sub.neighbor_allgather(world.rank) for sub in subs]

    assert job(*where).run(check) == [
        [[2, 2], [None, None, None, 1], []],
        [[3, 3], [None, None, 0, None], []],
        [[0, 0], [None, None, None, 3], []],
        [[1, 1], [None, None, 2, None], []],
    ]


@on_four
def test_dup_keeps_a_topology_and_split_drops_it(job, where):
    def check(world):
        behind, ahead = (world.rank - 1) % 4, (world.rank + 1) % 4
        cart, graph = world.cart(4, True), world.graph(np.array([behind]), iter([ahead]))
        assert isinstance(graph.dup(), ucomm.Graph)
        assert (graph.sources, graph.destinations) == ((behind,), (ahead,))
        assert graph.dup().neighbor_allgather(world.rank) == [behind]
        assert cart.idup().wait().neighbor_allgather(world.rank) == [behind, ahead]
        assert type(cart.split(0)) is type(graph.create(world.group)) is ucomm.Comm

    job(*where).run(check)


@on_four
def test_grids_that_do_not_fit_or_differ_are_refused_on_every_rank(job, where):
    def check(world):
        odd = world.rank == 2
        cart = world.cart([2, 2])
        for kind, pattern, call in [
            (ValueError, "grid of 6 ranks, but there are 4", lambda: world.cart([2, 3])),
            (ValueError, "grid of 2 ranks, but there are 4", lambda: world.cart([2])),
            (ValueError, "no multiple of 3", lambda: world.cart([3, 0])),
            (ValueError, "negative", lambda: world.cart([-2, -2])),
            (ValueError, "one entry for each axis", lambda: world.cart([2, 2], [True])),
            (ValueError, "axis 2 is out of range", lambda: cart.shift(2)),
            (ValueError, "one entry for each axis", lambda: cart.sub([True])),
            (ucomm.MismatchError, "rank 2 passed", lambda: world.cart([4, 1] if odd else [2, 2])),
            (ucomm.MismatchError, "rank 2 passed", lambda: world.cart([4], odd)),
            (ucomm.MismatchError, "rank 2 passed", lambda: cart.sub(iter([odd, True]))),
        ]:
            with refused(kind, pattern):
                call()
        return world.allgather(world.rank)

    assert job(*where).run(check) == [[0, 1, 2, 3]] * 4


@on_four
def test_graphs_whose_edges_disagree_are_refused_on_every_rank(job, where):
    def check(world):
        for sent, listed in [(1, 0), (0, 1), (2, 1)]:
            pattern = f"rank 1 lists {sent} edges to rank 3, but rank 3 lists {listed} from rank 1"
            with refused(ucomm.MismatchError, pattern):
                world.graph([1] * listed * (world.rank == 3), [3] * sent * (world.rank == 1))
        for kind, pattern, edges in [
            (ValueError, "is 4, but the ranks are 0 to 3", [4]),
            (ValueError, "is -1", [-1]),
            (TypeError, "must be an integer", [0.0]),
            (TypeError, "sequence of ranks", 1),
        ]:
            with refused(kind, pattern):
                world.graph(edges, [])
        return world.graph([], []).neighbor_alltoall([])

    assert job(*where).run(check) == [[]] * 4


@on_ranks(4)
def test_communicators_of_every_kind_can_be_made_without_blocking(comm):
    ring = [(comm.rank - 1) % 4], [(comm.rank + 1) % 4]
    grid = comm.cart((2, 2))
    requests = [
        comm.isplit_by_host(),
        comm.icreate(comm.group.include([3, 1])),
        comm.icart((4,), True),
        comm.igraph(*ring),
        grid.isub([False, True]),
    ]
    row, graph, cart, pair, host = [request.wait() for request in reversed(requests)]
    assert host.allgather(comm.rank) == [0, 1, 2, 3]
    assert (pair and pair.allgather(comm.rank)) == ([3, 1] if comm.rank % 2 else None)
    assert cart.neighbor_allgather(comm.rank) == ring[0] + ring[1]
    assert graph.neighbor_allgather(comm.rank) == ring[0]
    assert row.allgather(comm.rank) == [comm.rank & 2, comm.rank | 1]


@on_ranks(2, transports=["tcp"])
def test_making_a_graph_does_not_send_its_edges(comm):
    def bytes_sent():
        return comm._team.worker.traffic()["bytes.tcp"]

    edges = [1 - comm.rank] * 2000
    comm.allgather(0)
    before = bytes_sent()
    comm.graph(edges, edges)
    assert 0 < bytes_sent() - before < 1000
