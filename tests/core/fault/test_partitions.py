"""Hosts that vanish, networks that split or crawl, and stores that die."""

import os
import signal
import time

import pytest
from support.networks import Network, await_pause, resume
from support.overlap import overlapping

LOST_STORE = "the connection to the job's store is lost"


def all_succeed(ranks):
    endings = [(rank.finish().returncode, rank.err) for rank in ranks]
    assert endings == [(0, "")] * len(ranks), "\n".join(rank.err for rank in ranks)


def succeed_despite(mishap, code, **options):
    """Run a rank on each of three hosts, and call ``mishap(network)`` while they pause."""
    with Network(3) as network:
        ranks = network.start_job([0, 1, 2], code, **options)
        await_pause(ranks)
        mishap(network)
        resume(ranks)
        all_succeed(ranks)
    return ranks


@pytest.mark.slow
@overlapping
def test_an_idle_host_vanishes_and_the_survivors_shrink():
    code = f"""
        assert comm.allgather(rank) == [0, 1, 2, 3, 4]
        pause()
        if rank < 3:
            with raises(ucomm.RankFailedError, "rank 3 has failed"):
                comm.recv(3)
            with raises(ucomm.RankFailedError, "has failed"):
                comm.barrier()
            assert comm.shrink().allgather(rank) == [0, 1, 2]
        else:
            with raises(ucomm.TransportError, "{LOST_STORE}"):
                comm.recv(0)
            with raises(ucomm.TransportError, "{LOST_STORE}"):
                comm.shrink()
            assert comm.sendrecv(rank, dest=7 - rank, source=7 - rank) == 7 - rank
    """
    with Network(3) as network:
        ranks = network.start_job([0, 0, 1, 2, 2], code)
        await_pause(ranks)
        assert network.stores_on(0)
        network.unplug(2)
        resume(ranks)
        all_succeed(ranks)
        network.await_end_of_store(0)


@pytest.mark.lengthy
@pytest.mark.parametrize(
    "call", ["comm.sendrecv(x, dest=1 - rank, source=1 - rank)", "comm.allreduce(x, 'max', out=x)"]
)
@overlapping
def test_a_host_vanishes_amid_a_transfer(call):
    code = f"""
        x = np.ones(4 * 10**6)
        comm.barrier()
        pause()
        expected = [(ucomm.RankFailedError, "rank 1 has"), (ucomm.TransportError, "{LOST_STORE}")]
        with raises(*expected[rank]):
            print("ready", flush=True)
            {call}
    """
    with Network(2) as network:
        network.throttle(0, 500)
        network.throttle(1, 500)
        ranks = network.start_job([0, 1], code)
        await_pause(ranks)
        resume(ranks)
        await_pause(ranks)
        time.sleep(0.3)
        network.unplug(1)
        all_succeed(ranks)


@overlapping
def test_first_contact_with_a_vanished_host_holds_nothing_up():
    code = """
        pause()
        if rank == 0:
            sending = comm.isend(np.ones(10**6), 2)
            assert not sending.test()
            assert comm.sendrecv(0, dest=1, source=1) == 1
            with raises(ucomm.RankFailedError, "rank 2 "):
                sending.wait()
        if rank == 1:
            assert comm.sendrecv(1, dest=0, source=0) == 0
        if rank == 2:
            with raises(ucomm.TransportError, "store"):
                comm.send(np.ones(10**6), 0)
    """
    succeed_despite(lambda network: network.unplug(2), code, limit=5)


@pytest.mark.parametrize("before", ["pass", "comm.alltoall([0, 1, 2]); comm.barrier()"])
@overlapping
def test_of_two_ranks_that_cannot_reach_each_other_the_higher_is_expelled(before):
    code = f"""
        {before}
        pause()
        if rank:
            with raises(ucomm.RankFailedError, f"rank {{3 - rank}} has failed"):
                comm.sendrecv(rank, dest=3 - rank, source=3 - rank)
        if rank == 2:
            with raises(ucomm.TransportError, "taken this rank for dead"):
                comm.shrink()
        else:
            assert comm.shrink().allgather(rank) == [0, 1]
    """
    succeed_despite(lambda network: network.separate(1, 2), code)


@overlapping
def test_a_rank_that_finishes_behind_a_split_is_not_waited_for_without_end():
    code = """
        comm.alltoall([0, 1, 2])
        comm.barrier()
        pause()
        if rank == 1:
            with raises(ucomm.RankFailedError, "rank 2 "):
                comm.recv(2)
        if rank == 2:
            comm.send("lost", 1)
    """
    succeed_despite(lambda network: network.separate(1, 2), code)


@pytest.mark.parametrize("sender", ["nobody", "rank 2"])
@overlapping
def test_shrinking_ends_a_split_that_came_while_the_ranks_were_busy(sender):
    """The ends of an idle connection fail by themselves, but not one that has data to resend."""
    code = f"""
        comm.alltoall([0, 1, 2])
        comm.barrier()
        pause()
        if {sender == "rank 2"} and rank == 2:
            comm.send("lost", 1)
        time.sleep(7)
        try:
            for _ in range(3):
                comm = comm.shrink()
                with contextlib.suppress(ucomm.RankFailedError):
                    heard = comm.alltoall([rank] * comm.size)
                    comm.barrier()
                    print(heard)
                    break
        except ucomm.TransportError as error:
            print(error)
    """
    ranks = succeed_despite(lambda network: network.separate(1, 2), code)
    assert ranks[1].out == "[0, 1]\n" and "taken this rank for dead" in ranks[2].out


@overlapping
def test_an_outage_below_the_limit_does_no_harm():
    code = """
        comm.sendrecv(0, dest=1 - rank, source=1 - rank) if rank < 2 else None
        pause()
        assert np.array_equal(comm.allreduce(np.arange(1e6) * rank), np.arange(1e6) * 3)
        assert comm.shrink().size == 3
    """
    with Network(3) as network:
        ranks = network.start_job([0, 1, 2], code, limit=12)
        await_pause(ranks)
        network.unplug(1)
        resume(ranks)
        time.sleep(2.5)
        network.plug_in(1)
        all_succeed(ranks)


@pytest.mark.lengthy
@pytest.mark.parametrize(("count", "nbytes"), [(1, 2_000_000), (8, 250_000)])
@overlapping
def test_data_on_a_slow_link_is_neither_a_deadlock_nor_a_failure(count, nbytes):
    code = f"""
        x = np.arange({nbytes} // 8)
        comm.barrier()
        if rank == 1:
            for _ in range({count}):
                comm.send(x, 2)
            assert comm.recv(2) == "thanks"
        if rank == 2:
            assert all(np.array_equal(comm.recv(1), x) for _ in range({count}))
            comm.send("thanks", 1)
        comm.barrier()
    """
    with Network(3) as network:
        network.throttle(2, 300)  # so the data takes over twice the limit
        all_succeed(network.start_job([0, 1, 2], code))


@pytest.mark.lengthy
@pytest.mark.parametrize("hosts", [[0, 0], [0, 1]], ids=["shm", "tcp"])
@overlapping
def test_without_their_store_ranks_work_on_but_wait_only_for_the_limit(hosts):
    code = f"""
        comm.barrier()
        pause()
        assert comm.allreduce(np.arange(1e6))[-1] == 2 * 999999
        with raises(ucomm.TransportError, "{LOST_STORE}"):
            comm.shrink()
        with raises(ucomm.TransportError, "UCOMM_FAILURE_TIMEOUT"):
            comm.recv(1 - rank)
        pause()
    """
    with Network(2) as network:
        ranks = network.start_job(hosts, code)
        await_pause(ranks)
        (store,) = network.stores_on(0)
        os.kill(store, signal.SIGKILL)
        resume(ranks)
        await_pause(ranks)
        resume(ranks)
        all_succeed(ranks)


@overlapping
def test_a_rank_that_is_cut_off_while_it_joins_gives_up():
    code = """
        import logging
        os.environ["UCOMM_SLOW_WAIT"] = "1"
        logging.getLogger("ucomm").addFilter(lambda record: print("ready", flush=True))
        with raises(ucomm.TransportError, "store"):
            ucomm.world()
    """
    with Network(2) as network:
        ranks = network.start_job([0, 1, 1], code, join="", ranks=[0, 1])
        await_pause(ranks)
        network.unplug(1)
        all_succeed(ranks[1:])


@pytest.mark.lengthy
@pytest.mark.parametrize("hosts", [[0, 0, 0], [0, 1, 2]], ids=["shm", "tcp"])
@overlapping
def test_a_rank_that_holds_the_gil_or_is_stopped_past_the_limit_is_not_dead(hosts):
    code = """
        import ctypes
        comm.alltoall([0, 1, 2])
        comm.barrier()
        pause()
        x = np.arange(25_000)
        if rank == 0:  # more than the transport holds
            sends = [comm.isend(x, peer) for _ in range(60) for peer in (1, 2)]
            ucomm.wait_all(sends)
        else:
            ctypes.PyDLL(None).sleep(7 if rank == 1 else 0)
            assert all(np.array_equal(comm.recv(0), x) for _ in range(60))
        assert comm.allreduce(rank) == 3
    """
    with Network(3) as network:
        ranks = network.start_job(hosts, code)
        await_pause(ranks)
        ranks[2].send_signal(signal.SIGSTOP)
        resume(ranks)
        time.sleep(7)
        ranks[2].send_signal(signal.SIGCONT)
        all_succeed(ranks)
