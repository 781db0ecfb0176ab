"""Ranks that finish with collectives pending that can never complete."""

import pytest


@pytest.mark.lengthy
def test_a_rank_that_waits_for_a_finished_one_is_told(ranks):
    code = """
        comm.barrier()
        if rank == 0:
            comm.ibarrier()
        else:
            try:
                comm.recv(0)
            except ucomm.RankFailedError as error:
                print(error)
    """
    job = ranks(2, code).finish()
    assert job.returncode == 0 and "rank 0 has finished and left" in job.out
    assert "rank 0 has finished, and gives up a collective" in job.err


@pytest.mark.lengthy
def test_ranks_that_finish_in_crossed_collectives_end(ranks):
    code = """
        used, new = [comm.dup(), comm.dup()], [comm.dup(), comm.dup()]
        for each in used:
            each.barrier()
        new[rank].ibarrier()
        used[rank].ibarrier()
    """
    job = ranks(2, code).finish()
    assert job.returncode == 0, job.err
    assert "ranks wait for each other" in job.err and "gives up a collective" in job.err


@pytest.mark.lengthy
def test_a_finished_rank_serves_a_slow_one(ranks):
    code = """
        comm.barrier()
        x = np.arange(1e6)
        if rank == 0:
            comm.iallreduce(x)
            sys.exit()
        if rank == 1:
            time.sleep(2)
        assert np.array_equal(comm.allreduce(x), 3 * x)
    """
    ranks(3, code).succeed()


def test_a_finished_rank_whose_message_is_unread_does_not_hold_up_a_shrink(ranks):
    code = """
        if rank == 0:
            comm.isend(np.ones(1_000_000), 1)
        else:
            print(comm.shrink().allgather(rank))
        if rank == 1:
            assert comm.recv(0).sum() == 1_000_000
    """
    assert ranks(3, code).succeed() == "[1, 2]\n" * 2


@pytest.mark.lengthy
def test_a_finished_rank_whose_message_is_unread_is_no_hope_for_a_stranger(ranks):
    """Rank 2 has never talked to rank 0, so it has not been told that rank 0 is leaving."""
    code = """
        if rank == 0:
            comm.isend(np.ones(1_000_000), 1)
            sys.exit()
        try:
            comm.recv(2) if rank == 1 else comm.recv()
        except ucomm.DeadlockError as error:
            print("1 -> 2 -> 1" in str(error))
        if rank == 1:
            assert comm.recv(0).sum() == 1_000_000
    """
    assert ranks(3, code).succeed() == "True\n" * 2
