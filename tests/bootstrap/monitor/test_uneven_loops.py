"""A rank that runs out of work before the others, and one that is merely slow."""

import pytest


@pytest.mark.lengthy
def test_a_rank_that_does_one_allreduce_fewer_is_named_and_a_slow_one_is_not(ranks):
    code = """
        time.sleep(1.2 * (rank == 1))  # long enough for the others to report their wait
        try:
            for step in range(3 - (rank == 1)):
                assert comm.allreduce(np.arange(5.0) + step)[4] == 3 * (4 + step)
        except ucomm.RankFailedError as error:
            print(step, error.ranks, "rank 1 has finished" in str(error))
        if rank != 1:
            comm.sendrecv(None, dest=2 - rank, source=2 - rank)
    """
    assert ranks(3, code).succeed() == "2 (1,) True\n" * 2
