"""A rank whose script has ended is silent, as in ``MPI_Finalize``, and has not failed."""

import pytest

PRELUDE = """
    from ucomm import MPI
    world, room = MPI.COMM_WORLD, np.zeros(1)

    def fails(call):
        try:
            call()
        except MPI.Exception as error:
            return error.Get_error_class() == MPI.ERR_PROC_FAILED

    if rank == 0:
        early = world.Irecv(room, 1, 1)
    world.Barrier()
    if rank == 1:
        sys.exit()
"""


@pytest.mark.lengthy
def test_receives_from_it_stay_pending_until_a_wait_that_cannot_end(ranks):
    code = """
    if rank == 2:
        world.recv(source=0)
        time.sleep(0.1)
        world.send("late", 0, 3)
        sys.exit()
    assert fails(lambda: world.Recv(room, 1))
    requests = [early, world.irecv(source=1), world.Recv_init(room, 1)]
    requests[2].Start()
    assert not any(request.Test() or request.Get_status() for request in requests)
    assert not (world.Iprobe(1) or world.improbe(1) or MPI.Request.Testall(requests))
    assert MPI.Request.Testany(requests)[1] is False and MPI.Request.Testsome(requests) == []
    world.send(None, 2)
    assert MPI.Request.waitany([*requests, world.irecv(source=2)]) == (3, "late")
    status = MPI.Status()
    for request in requests:
        request.Cancel()
        assert request.Test(status) and status.Is_cancelled()

    assert fails(lambda: world.recv())  # so both have finished
    anyone = world.irecv()
    assert not (world.Iprobe() or anyone.Test())
    world.send("own", 0)
    assert anyone.wait() == "own"
    assert fails(lambda: MPI.Request.Waitany([world.irecv(source=1), world.irecv()]))
    print("done")
    """
    assert ranks(3, PRELUDE + code).succeed() == "done\n"


def test_sends_to_it_succeed_or_stay_pending_until_a_wait_that_cannot_end(ranks):
    code = """
    assert fails(lambda: world.Recv(room, 1))
    large, status = np.ones(10**6), MPI.Status()
    MPI.Attach_buffer(bytearray(2 * large.nbytes))
    world.Bsend(large, 1)
    requests = [world.Isend(large, 1), world.Issend(room, 1), world.Isend(room, 1)]
    assert MPI.Request.Testsome(requests) == [2]
    assert not any(request.Test() for request in requests[:2])
    requests[0].Cancel()
    assert requests[0].Test(status) and status.Is_cancelled()
    assert fails(requests[1].Wait)
    both = [world.Isendrecv(room, 1, 0, np.zeros(1), 1) for _ in range(2)]
    assert not any(request.Test() for request in both)
    both[0].Cancel()
    assert both[0].Test(status) and status.Is_cancelled() and fails(both[1].Wait)
    print("done")
    """
    assert ranks(2, PRELUDE + code).succeed() == "done\n"
