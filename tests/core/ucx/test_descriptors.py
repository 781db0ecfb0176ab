"""A rank that has used up its file descriptors by the time of its first contact."""

import textwrap

import pytest

HOARDING = """
    import resource, ucomm
    comm = ucomm.world()
    store = connect()
    hoard = []
    if rank == 0:
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, {hard}))
        try:
            while True:
                hoard.append(os.dup(0))
        except OSError:
            pass
    store.barrier("full", size)
"""


def hoarding(hard, code):
    return textwrap.dedent(HOARDING.format(hard=hard)) + textwrap.dedent(code)


def test_a_soft_limit_is_raised_for_either_end_of_a_contact(launch, transport):
    code = """
        if rank == 0:
            comm.send(comm.recv(), 2)
        elif rank == 1:
            comm.send("passed on", 0)
        else:
            print(comm.recv())
    """
    assert launch(3, hoarding(512, code), env=transport).succeed() == "passed on\n"


def test_a_neighbor_is_heard_at_the_hard_limit(launch):
    code = """
        if rank == 0:
            print(comm.recv())
        else:
            comm.send("heard", 0)
    """
    assert launch(2, hoarding(128, code)).succeed() == "heard\n"


def test_a_call_names_a_hard_limit_and_can_be_repeated(launch, transport):
    code = """
        if rank == 0:
            try:
                comm.send("early", 1)
            except ucomm.ConfigError as error:
                assert "128 file descriptors; raise `ulimit -n`" in str(error), error
            for descriptor in hoard:
                os.close(descriptor)
            comm.send("late", 1)
        else:
            print(comm.recv())
    """
    assert launch(2, hoarding(128, code), env=transport).succeed() == "late\n"


@pytest.mark.lengthy
def test_a_rank_that_has_turned_a_connection_away_takes_the_next(launch):
    code = """
        if rank == 1:
            try:
                comm.send("refused", 0)
                comm.recv(0)
            except ucomm.RankFailedError:
                pass
        store.barrier("refused", size)
        for descriptor in hoard:
            os.close(descriptor)
        store.barrier("freed", size)
        if rank == 2:
            comm.send("taken", 0)
        elif rank == 0:
            print(comm.recv(tag=0))
        store.barrier("done", size)
    """
    job = launch(3, hoarding(128, code), env={"UCX_TLS": "tcp,self"}).finish()
    assert (job.returncode, job.out) == (0, "taken\n"), job.err
    assert job.err.count("128 file descriptors") == 1 and "accept()" not in job.err
