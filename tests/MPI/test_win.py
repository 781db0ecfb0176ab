"""MPI.Win: misuse, large and dropped accesses, and windows that outlive their handles."""

import numpy as np
import pytest
from support.mpi_objects import refused
from support.ranks import on_ranks


@on_ranks(3)
def test_misuse_is_refused_and_writes_nothing(comm):
    from ucomm import MPI

    world, x = MPI.COMM_WORLD, np.ones(4)
    refused(MPI, MPI.ERR_DISP, "disp_units", MPI.Win.Allocate, 8, world.rank, MPI.INFO_NULL, world)
    win = MPI.Win.Allocate(32, 8, comm=world)
    refused(MPI, MPI.ERR_RMA_SYNC, "no epoch", win.Put, x, 0)
    refused(MPI, MPI.ERR_RMA_SYNC, "does not hold", win.Unlock, 0)
    refused(MPI, MPI.ERR_RMA_SYNC, "no post", win.Wait)
    refused(MPI, MPI.ERR_LOCKTYPE, "LOCK_SHARED", win.Lock, 0, 1)
    refused(MPI, MPI.ERR_RMA_FLAVOR, "Create_dynamic", win.Attach, x)
    win.Fence()
    backwards = MPI.DOUBLE.Create_vector(2, 1, -1).Commit()
    for target in 1, -1, 2**61, 2**70, -(2**70), (0, 2**61), (0, 2**70), (0, 2, backwards):
        refused(MPI, MPI.ERR_RMA_RANGE, "outside", win.Put, x, 0, target)
    for rank in 3, MPI.ANY_SOURCE:
        refused(MPI, MPI.ERR_RANK, "no rank", win.Put, x, rank)
    refused(MPI, MPI.ERR_COUNT, "negative", win.Put, x, 0, (0, -1))
    refused(MPI, MPI.ERR_TRUNCATE, "32 bytes", win.Put, x, 0, (0, 3))
    refused(MPI, MPI.ERR_TRUNCATE, "32 bytes", win.Get, x[:3], 0, (0, 4))
    refused(MPI, MPI.ERR_TYPE, "Commit", win.Put, x, 0, (0, 1, MPI.DOUBLE.Create_contiguous(4)))
    refused(MPI, MPI.ERR_TYPE, "MPI_LONG", win.Accumulate, x, 0, (0, 4, MPI.LONG))
    refused(MPI, MPI.ERR_OP, "BOR", win.Accumulate, x, 0, None, MPI.BOR)
    refused(MPI, MPI.ERR_OP, "predefined", win.Accumulate, x, 0, None, MPI.Op.Create(max))
    win.Fence()
    assert not np.frombuffer(win).any()
    win.Free()


@on_ranks(2)
def test_a_window_needs_a_communicator_that_can_be_used(comm):
    from ucomm import MPI

    duplicate, request = MPI.COMM_WORLD.Idup()
    refused(MPI, MPI.ERR_COMM, "its request", MPI.Win.Allocate, 8, 1, MPI.INFO_NULL, duplicate)
    request.Wait()
    MPI.Win.Allocate(8, comm=duplicate).Free()
    MPI.Intracomm(duplicate).Free()
    refused(MPI, MPI.ERR_COMM, "freed", MPI.Win.Create_dynamic, MPI.INFO_NULL, duplicate)


@on_ranks(3)
def test_an_access_outside_attached_memory_raises_when_it_is_completed(comm):
    from ucomm import MPI

    memory = np.zeros(4)
    win = MPI.Win.Create_dynamic(comm=MPI.COMM_WORLD)
    win.Attach(memory)
    refused(MPI, MPI.ERR_RMA_ATTACH, "overlaps", win.Attach, memory[1:])
    address = comm.bcast(MPI.Get_address(memory))
    for access in win.Put, win.Get:
        win.Lock(0)
        access(np.ones(4), 0, address + 8)
        refused(MPI, MPI.ERR_RMA_RANGE, "attached", win.Unlock, 0)
    win.Free()
    assert not memory.any()


@on_ranks(3)
def test_large_and_many_accesses_complete_with_their_epoch(comm):
    from ucomm import MPI

    count, right = 300_000, (comm.rank + 1) % 3
    odd = MPI.INT.Create_vector(count // 2, 1, 2).Commit()
    created = MPI.Win.Create(np.zeros(count, "i"), 4, comm=MPI.COMM_WORLD)
    for win in created, MPI.Win.Allocate(4 * count, 4, comm=MPI.COMM_WORLD):
        numbers, got = np.arange(count, dtype="i"), np.zeros(3000, "i")
        win.Lock(right)
        win.Put(numbers, right)
        win.Flush(right)
        win.Accumulate([numbers, 1, odd], right, (1, 1, odd))
        win.Flush(right)
        for index in range(len(got)):
            win.Get(got[index : index + 1], right, index)
        win.Unlock(right)
        comm.barrier()
        numbers[1::2] += numbers[::2]
        assert (got == numbers[:3000]).all() and (np.frombuffer(win, "i") == numbers).all()
        win.Free()


@on_ranks(3)
def test_an_origin_may_interleave_with_its_target(comm):
    from ucomm import MPI

    even = MPI.INT.Create_vector(3, 1, 2).Commit()
    odd = MPI.INT.Create_indexed_block(1, [1, 3, 5]).Commit()
    win = MPI.Win.Allocate(24, 4, comm=MPI.COMM_WORLD)
    own = np.frombuffer(win, "i")
    win.Lock(comm.rank)
    for access, expected in (win.Put, [0, 0, 2, 2, 4, 4]), (win.Get, [1, 1, 3, 3, 5, 5]):
        own[:] = range(6)
        access([own, 1, even], comm.rank, (0, 1, odd))
        win.Flush(comm.rank)
        assert own.tolist() == expected
    win.Unlock(comm.rank)
    win.Free()


@on_ranks(3)
def test_shared_memory_outlives_its_window(comm):
    from ucomm import MPI

    win = MPI.Win.Allocate_shared(8 * 3 * (comm.rank == 0), 8, comm=MPI.COMM_WORLD)
    table = np.ndarray(3, float, win.Shared_query(0)[0])
    win.Free()
    table[comm.rank] = comm.rank + 1
    comm.barrier()
    assert table.tolist() == [1, 2, 3]


@pytest.mark.lengthy
def test_a_shared_window_needs_one_host(job):
    def body(comm):
        from ucomm import MPI

        arguments = 8, 1, MPI.INFO_NULL, MPI.COMM_WORLD
        refused(MPI, MPI.ERR_RMA_SHARED, "Split_type", MPI.Win.Allocate_shared, *arguments)

    job(3, "tcp", "aab").run(body)
