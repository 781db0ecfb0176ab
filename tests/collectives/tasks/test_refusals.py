"""A collective that only some ranks refuse never pairs up with another one."""

import inspect

import numpy as np
import pytest
from support.ranks import front, on_ranks

import ucomm

REFUSALS = TypeError, ValueError, BufferError, ucomm.Error


def calls(comm):
    """Functions of a step's number and of whether to spoil the call. They return that number."""
    mpi, twin = front(comm)

    def x(step):
        return np.full(2, step, float)

    def in_place(method):
        def call(step, bad):
            out = x(0)
            request = method(x(step), out, max if bad else mpi.MAX)
            assert request is None or request.Wait()
            return out[0]

        return call

    def mpi_bcast(step, bad):
        data = x(step)
        twin.Bcast(data, "zero" if bad else 0)
        return data[0]

    return [
        lambda step, bad: comm.allreduce(x(step), "band" if bad else "max")[0],
        lambda step, bad: comm.allreduce(x(step), "max", timeout=-1 if bad else None)[0],
        lambda step, bad: comm.iallreduce([x(step), 1], "band" if bad else "max").wait()[0][0],
        lambda step, bad: comm.allgather((step, comm if bad else None))[0][0],
        lambda step, bad: comm.ibcast(step, 9 if bad else 0).wait(),
        lambda step, bad: comm.neighbor_alltoall([step] * (2 + bad))[0],
        lambda step, bad: comm.split(0.5 if bad else 0).bcast(step),
        in_place(twin.Allreduce),
        in_place(twin.Iallreduce),
        mpi_bcast,
        lambda step, bad: twin.alltoall([step] * (2 + bad))[0],
        lambda step, bad: twin.Split(-7 if bad else 0).bcast(step),
    ]


@on_ranks(2)
def test_the_next_call_after_a_lone_refusal_is_a_mismatch(world):
    for index in range(len(calls(world))):
        comm = world.cart([2], True)
        call = calls(comm)[index]
        earlier = index % 3  # so that some calls are the first, and some are repeats
        assert [call(step, False) for step in range(earlier)] == list(range(earlier))
        if world.rank == 1:
            with pytest.raises(REFUSALS):
                call(10, True)
            with pytest.raises(ucomm.MismatchError, match="refused the arguments of only one"):
                call(11, False)
        else:
            with pytest.raises(ucomm.MismatchError):
                assert call(10, False) == 10  # as the root, it need not wait
                comm.barrier()
        world.barrier()


@on_ranks(2)
def test_a_call_that_all_ranks_refuse_changes_nothing(world):
    for call in calls(world.cart([2], True)):
        for step in range(3):
            with pytest.raises(REFUSALS):
                call(step, True)
            assert call(step, False) == step


@on_ranks(2, ["shm"])
def test_a_refusal_has_its_place_among_pending_calls(world):
    comm = world.dup()
    if comm.rank == 1:
        world.recv(0)  # so only rank 0 refuses while its earlier calls are pending
    first = [comm.iallreduce(step) for step in range(3)]
    if comm.rank == 1:
        ucomm.wait_all(first)
    with pytest.raises(ValueError):
        comm.iallreduce(1, "no such op")
    last = comm.iallreduce(5)
    if comm.rank == 0:
        world.send(None, 1)
    assert ucomm.wait_all([*first, last]) == [0, 2, 4, 10]


@pytest.mark.lengthy
@on_ranks(5, ["shm"])
def test_an_op_that_fails_amid_a_tree_does_not_shift_the_rounds(world):
    _, comm = front(world.dup())
    if comm.rank == 0:
        with pytest.raises(ZeroDivisionError):
            comm.allreduce(1, lambda first, second: 1 / 0)
    with pytest.raises(ucomm.MismatchError, match="refused the arguments of only one"):
        comm.allreduce(1)


def test_a_collective_method_looks_like_any_other():
    assert ucomm.Comm.allreduce.__doc__.startswith("Combine every rank's")
    assert list(inspect.signature(ucomm.Comm.bcast).parameters)[:3] == ["self", "x", "root"]
