"""What needs a rank that has ended normally stays pending, until a wait that cannot end."""

import textwrap

import pytest

PRELUDE = """
    import asyncio

    def fails(call, *args, text="rank 1 has finished"):
        try:
            call(*args)
        except ucomm.RankFailedError as error:
            return text in str(error)

    room = np.zeros(1)
    if rank == 0:
        early = [comm.irecv(1), comm.irecv(1, out=room), comm.irecv(1, status=ucomm.Status())]
    comm.barrier()
    if rank == 1:
        sys.exit()
    assert fails(comm.recv, 1)
"""


def after_rank_1(code):
    return textwrap.dedent(PRELUDE) + textwrap.dedent(code)


@pytest.mark.lengthy
def test_another_rank_answers_and_the_rest_are_cancelled(ranks):
    code = """
        if rank == 2:
            comm.recv(0)
            time.sleep(0.7)  # longer than a wait takes to look for absent ranks
            comm.send("late", 0)
            sys.exit()
        requests = [*early, comm.irecv(1), comm.irecv(1, out=room)]
        assert not any(request.test() for request in requests)
        assert all("pending" in repr(request) for request in requests)
        answer = comm.irecv(2)
        try:
            ucomm.wait_any([*requests, answer], timeout=0.01)
        except ucomm.TimeoutError:
            comm.send(None, 2)
        assert ucomm.wait_any([*requests, answer]) == (5, "late")
        for request in requests:
            assert request.cancel() and request.cancel() and request.test()
            assert request.wait() is None
        print("done")
    """
    assert ranks(3, after_rank_1(code)).succeed() == "done\n"


def test_a_wait_that_cannot_end_raises(ranks):
    code = """
        async def awaiting(request):
            return await request

        assert fails(early[0].wait) and fails(early[1].wait, 0) and fails(early[0].wait)
        assert early[0].test() and not early[0].cancel()
        assert fails(asyncio.run, awaiting(early[2]))
        assert fails(ucomm.wait_all, [comm.irecv(1)])
        assert fails(ucomm.wait_any, [comm.irecv(1), comm.irecv(1, out=room)], 0)
        assert fails(ucomm.wait_any, [comm.irecv(1), comm.irecv()])
        assert fails(ucomm.wait_any, [comm.irecv()], 0, text="every other rank has finished")
        print("done")
    """
    assert ranks(2, after_rank_1(code)).succeed() == "done\n"


def test_sends_and_sendrecvs_that_need_it_stay_pending_too(ranks):
    code = """
        if rank == 2:
            for _ in range(3):
                comm.send("answer", 0)
            comm.send(None, 0, "answered")
            comm.recv(0)
            sys.exit()
        large = np.ones(10**6)

        def start():
            return [
                comm.isend(large, 1),
                comm.isendrecv(room, dest=1, source=1),
                comm.isendrecv(large, dest=1, source=1, out=large),
                comm.isendrecv(large, dest=1, source=2),
            ]

        comm.recv(2, "answered")
        for request in start():
            assert not request.test() and "pending" in repr(request)
            assert fails(request.wait) and request.test() and not request.cancel()
        requests, small = start(), comm.isend(room, 1)
        assert small.test() and ucomm.wait_any([*requests, small]) == (4, None)
        assert all(request.cancel() and request.test() for request in requests)
        assert ucomm.wait_all(requests) == [None, None, None, "answer"]
        assert fails(ucomm.wait_any, start())
        comm.send(None, 2)
        print("done")
    """
    assert ranks(3, after_rank_1(code)).succeed() == "done\n"


def test_a_receive_from_anyone_outlasts_all_the_others(ranks):
    code = """
        anyone, spare = comm.irecv(), comm.irecv()
        assert not (anyone.test() or spare.test())
        comm.send("own", 0)
        assert ucomm.wait_any([early[0], spare, anyone]) == (2, "own")
        assert spare.cancel()
        print("done")
    """
    assert ranks(2, after_rank_1(code)).succeed() == "done\n"


@pytest.mark.lengthy
def test_it_does_not_hide_a_deadlock(ranks):
    code = """
        try:
            ucomm.wait_any([comm.irecv(1), comm.irecv(2 - rank)])
        except ucomm.DeadlockError:
            print("found")
    """
    assert ranks(3, after_rank_1(code)).succeed() == "found\n" * 2


def test_it_does_not_hide_a_death(by_hand):
    code = """
        if rank == 2:
            comm.recv(0)
            os._exit(1)
        requests = [early[0], comm.irecv(2)]
        comm.send(None, 2)
        assert fails(ucomm.wait_any, requests, text="rank 2 has failed")
        assert requests[1].test() and not requests[1].cancel() and early[0].cancel()
        print("done")
    """
    assert by_hand(3, after_rank_1(code))[0].succeed() == "done\n"
