"""A task that comes from a free list shows nothing of its earlier use."""

import gc
import weakref

import numpy as np
import pytest
from support.ranks import on_ranks

import ucomm


@on_ranks(2)
def test_requests_that_are_kept_keep_their_results(comm):
    kept = [comm.iallreduce(np.full(2, turn)) for turn in range(40)]
    for turn in range(40):
        assert comm.allgather(turn) == [turn, turn]
        del kept[turn // 2 + 1 : turn // 2 + 1 + turn % 2]
    results = [request.wait().tolist() for request in kept]
    assert results == [[2 * turn, 2 * turn] for turn in range(0, 40, 2)]


@on_ranks(2)
def test_an_error_is_not_handed_to_the_next_call(comm):
    for _ in range(3):
        request = comm.ibcast(np.arange(3), out=np.empty(3 + comm.rank, int))
        if comm.rank == 1:
            with pytest.raises(ucomm.MismatchError):
                request.wait()
        del request
        gc.collect()  # the error's traceback and the request refer to each other
        assert comm.ibcast(np.arange(3)).wait().tolist() == [0, 1, 2]


@on_ranks(2)
def test_an_array_that_dies_with_its_task_may_start_another(comm):
    results = []
    comm.barrier()  # a team's first collective lets go of its arrays sooner
    for turn in range(3):
        x = np.full(2, turn)
        weakref.finalize(x, lambda: results.append(comm.allreduce(np.ones(1))[0]))
        request = comm.iallreduce(x)
        del x
        assert request.wait().tolist() == [2 * turn, 2 * turn]
        assert len(results) == turn
        del request
        assert results == [2] * (turn + 1)


@on_ranks(2)
def test_short_and_long_tables_of_blocks_take_turns(comm):
    other = 1 - comm.rank
    graphs = {edges: comm.graph([other] * edges, [other] * edges) for edges in (1, 2, 3, 16, 17)}
    for edges in (17, 1, 3, 2, 16, 1, 17):
        counts = [edge % 3 + 1 for edge in range(edges)]
        x = np.arange(sum(counts))
        graph = graphs[edges]
        result, arrived = graph.neighbor_alltoallv(x + comm.rank, counts, recv_counts=counts)
        assert (result.tolist(), arrived) == ((x + other).tolist(), counts)


@on_ranks(2)
def test_shapes_that_differ_only_after_the_fifth_axis_do_not_match(comm):
    comm = comm.dup()
    with pytest.raises(ucomm.MismatchError, match="shapes differ"):
        comm.allreduce(np.ones((1, 1, 1, 1, 1, 2 + comm.rank, 3 - comm.rank)))
