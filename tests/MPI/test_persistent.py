"""Persistent collectives match by the order in which they were made."""

import numpy as np
import pytest
from support.ranks import front, logged, on_ranks


@on_ranks(3)
def test_they_may_be_started_in_any_order_and_around_other_collectives(native):
    MPI, comm = front(native)
    ring = comm.Create_cart([3], periods=[True])
    x = np.zeros((4, 1), int)
    totals, sides = np.zeros((2, 1), int), np.zeros(2, int)
    requests = [ring.Allreduce_init(x[k], totals[k]) for k in range(2)]
    requests += [ring.Bcast_init(x[2], 1), ring.Neighbor_allgather_init(x[3], sides)]
    for turn in range(4):
        x[:, 0] = np.array([1, 100, 7, 1]) * (comm.rank + turn)
        order = np.random.default_rng([turn, comm.rank]).permutation(4)
        MPI.Prequest.Startall([requests[k] for k in order[: comm.rank]])
        assert ring.allreduce(1) == 3
        MPI.Prequest.Startall([requests[k] for k in order[comm.rank :]])
        MPI.Request.Waitall(requests)
        assert [*totals[:, 0], x[2, 0]] == [3 + 3 * turn, 300 + 300 * turn, 7 + 7 * turn]
        assert (sides - turn).tolist() == [(comm.rank - 1) % 3, (comm.rank + 1) % 3]


@on_ranks(2, ["shm"])
def test_many_of_them_leave_shared_memory_to_communicators(native):
    MPI, comm = front(native)
    x = np.arange(80)[:, None].copy()
    with logged() as warnings:
        requests = [comm.Allreduce_init(MPI.IN_PLACE, row) for row in x]
        MPI.Prequest.Startall(requests[:: 1 if comm.rank else -1])
        MPI.Request.Waitall(requests)
        native.dup().barrier()
    assert x[:, 0].tolist() == list(range(0, 160, 2)) and not warnings


@on_ranks(2, ["shm"])
def test_making_them_in_different_orders_is_an_error(native):
    MPI, comm = front(native)
    with pytest.raises(MPI.Exception, match="rank 0 called Barrier_init, but rank 1 called Bcast"):
        comm.Bcast_init(np.zeros(1)) if comm.rank else comm.Barrier_init()


@on_ranks(2)
def test_revoking_their_communicator_ends_them(native):
    MPI, comm = front(native)
    copy = comm.Dup()
    request = copy.Barrier_init()
    comm.Barrier()
    if comm.rank:
        copy.Revoke()
    with pytest.raises(MPI.Exception) as caught:
        request.Start()
        request.Wait()
    assert caught.value.Get_error_class() == MPI.ERR_REVOKED


@on_ranks(2, ["shm"])
def test_ranks_may_free_them_at_different_times(native):
    MPI, comm = front(native)
    x, lingering = np.zeros(1, int), []
    for turn in range(40):
        request = comm.Bcast_init(x, 1) if turn % 2 else comm.Allreduce_init(MPI.IN_PLACE, x)
        for _ in range(turn % 3):
            x[0] = turn + comm.rank
            request.Start()
            request.Wait()
            assert x[0] == (turn + 1 if turn % 2 else 2 * turn + 1)
        lingering.append(request)
        while len(lingering) > comm.rank * (turn % 7):
            lingering.pop(0).Free()
