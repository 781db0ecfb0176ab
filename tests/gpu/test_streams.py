"""No call needs a manual synchronisation, before it or after it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import simulator
from support.device_calls import CALLS, check_calls
from support.devices import (
    LARGE,
    SMALL,
    DLPack,
    Hold,
    Interface,
    assert_holds,
    driver,
    on_device_ranks,
    put,
    queue_copy,
    side_stream,
    total,
    use_device,
    values,
)
from support.ranks import eventually

import ucomm

pytestmark = pytest.mark.gpu

BRIEFLY = 0.02  # seconds; a call that does not wait is done by then
SIZES = [SMALL, LARGE]


def starts(comm):
    """Calls that read ``x`` and may write ``out``. Each gives its requests, the result's first."""
    other, rank = 1 - comm.rank, comm.rank
    return {
        "message": lambda x, out: [comm.irecv(other, out=out), comm.isend(x, other)],
        "object": lambda x, out: [
            comm.irecv(other, out=None if out is None else [out]),
            comm.isend([x], other),
        ],
        "sendrecv": lambda x, out: [comm.isendrecv(x, dest=other, source=other, out=out)],
        "to itself": lambda x, out: [comm.irecv(rank, out=out), comm.isend(x, rank)],
        "from itself": lambda x, out: [comm.isend(x, rank), comm.irecv(rank, out=out)][::-1],
        "allreduce": lambda x, out: [comm.iallreduce(x, out=out)],
        "fused": lambda x, out: [comm.iallreduce([x], out=None if out is None else [out])],
        "bcast": lambda x, out: [comm.ibcast(x, out=out)],
        "alltoall": lambda x, out: [comm.ialltoall(x, out=out)],
    }


@on_device_ranks(library=["cupy", "torch"], count=SIZES)
def test_a_call_reads_after_the_work_on_the_current_stream(comm, library, count):
    host, aside = values(count, comm.rank), comm.dup()
    for name, start in starts(comm).items():
        expected = ucomm.wait_all(start(host, None))[0]
        with side_stream(library) as stream:
            final, x = put(host, library), put(np.zeros_like(host), library)
            ucomm.wait_all(start(x, None))  # what a first call loads may wait for the device
            with Hold(stream) as hold:
                queue_copy(x, final, stream)
                requests = start(x, None)
                assert not all(request.test() for request in requests), name
                assert not hold.is_over, f"{name} has blocked the host"
                aside.barrier()  # a bcast's receiver waits only for the root's stream
        with side_stream(library):
            assert_holds(ucomm.wait_all(requests)[0], expected)


@on_device_ranks(source=["host", "cupy"], count=SIZES)
def test_a_call_writes_after_the_work_on_the_current_stream(comm, source, count):
    host, old = values(count, comm.rank), values(count, 9)
    for start in starts(comm).values():
        expected = ucomm.wait_all(start(host, None))[0]
        x = put(host, source)
        with side_stream("torch") as stream:
            out, saved = put(old, "torch"), put(np.zeros_like(old), "torch")
            with Hold(stream, BRIEFLY) as hold:
                queue_copy(saved, out, stream)
                requests = start(x, out)
                eventually(lambda: hold.is_over)  # meanwhile the progress thread is in charge
            result = ucomm.wait_all(requests)[0]
            assert_holds(saved, old)
        assert_holds(result, expected)


@on_device_ranks(count=SIZES)
def test_a_receive_into_a_busy_array_does_not_block_the_host(comm, count):
    host = values(count)
    for x in (host, put(host, "cupy")):
        for name, start in starts(comm).items():
            with side_stream("torch") as stream:
                out = put(np.zeros_like(host), "torch")
                expected = ucomm.wait_all(start(host, None))[0]
                ucomm.wait_all(start(x, out))
                with Hold(stream) as hold:
                    requests = start(x, out)
                    assert not requests[0].test(), name
                    assert not hold.is_over, f"{name} has blocked the host"
                assert_holds(ucomm.wait_all(requests)[0], expected)


@on_device_ranks(count=SIZES)
def test_calls_in_place_copy_x_behind_its_stream(comm, count):
    host, other = values(count, comm.rank), 1 - comm.rank
    for start in [
        lambda x: comm.isendrecv(x, dest=other, source=other, out=x),
        lambda x: comm.ialltoall(x, out=x),
    ]:
        expected = start(host.copy()).wait()
        with side_stream("cupy") as stream:
            final, x = put(host, "cupy"), put(np.zeros_like(host), "cupy")
            start(x).wait()
            with Hold(stream) as hold:
                queue_copy(x, final, stream)
                request = start(x)
                assert not request.test() and not hold.is_over
        assert_holds(request.wait(), expected)


@on_device_ranks(2, ["direct"])
def test_zeroing_the_blocks_of_many_missing_neighbours_does_not_block_the_host(comm):
    grid, host = comm.cart((2, 1, 1, 1, 1)), values((10, 4), comm.rank)
    expected = grid.neighbor_alltoall(host)
    with side_stream("cupy") as stream:
        x = put(host, "cupy")
        grid.neighbor_alltoall(x)
        with Hold(stream) as hold:
            request = grid.ineighbor_alltoall(x)
            assert not hold.is_over
    assert_holds(request.wait(), expected)


@on_device_ranks(protocol=["interface", "dlpack"], count=SIZES)
def test_the_stream_of_a_protocol_is_honoured(comm, protocol, count):
    with side_stream("cupy") as stream:
        final, x = put(values(count, comm.rank), "cupy"), put(np.zeros(count, "f4"), "cupy")
        with Hold(stream, BRIEFLY):
            queue_copy(x, final, stream)
            result = comm.allreduce({"interface": Interface, "dlpack": DLPack}[protocol](x))
    assert_holds(result, total(comm, count))


@pytest.mark.numba
@on_device_ranks(count=SIZES)
def test_the_stream_of_a_numba_array_is_honoured(comm, count):
    from numba import cuda

    stream = cuda.external_stream(int(driver("cuStreamCreate", 1)))
    final, x = put(values(count, comm.rank), "numba"), put(np.zeros(count, "f4"), "numba")
    cuda.synchronize()
    with Hold(int(stream), BRIEFLY):
        queue_copy(x, final, int(stream))
        assert_holds(comm.allreduce(x.bind(stream)), total(comm, count))


@on_device_ranks(library=["cupy", "torch"], count=SIZES)
def test_a_result_waits_for_the_last_user_of_its_memory(comm, library, count):
    """A library hands out a dropped array's memory while work on it is still queued."""
    old, x = values(count, 9), put(values(count, comm.rank), library)
    for start in starts(comm).values():
        expected = ucomm.wait_all(start(values(count, comm.rank), None))[0]
        assert_holds(x, values(count, comm.rank))
        with side_stream(library) as stream:
            saved, dropped = put(np.zeros_like(old), library), put(old, library)
            with Hold(stream, BRIEFLY):
                queue_copy(saved, dropped, stream)
                del dropped
                result = ucomm.wait_all(start(x, None))[0]
            assert_holds([saved, result], [old, expected])


@on_device_ranks(2, ["direct"])
def test_the_result_of_a_function_op_is_ready_for_any_stream(comm):
    for _ in range(2):  # a communicator's first collective may end on the progress thread
        with side_stream("cupy"):
            request = comm.iallreduce(put(values(SMALL, comm.rank), "cupy"), lambda a, b: a + b)
            eventually(lambda: "finished" in repr(request))  # noqa: B023
            result = request.wait()
            assert_holds(result, total(comm, SMALL))


@on_device_ranks()
def test_host_messages_pass_one_that_waits_for_its_stream(comm):
    other = 1 - comm.rank
    with side_stream("cupy") as stream:
        x = put(values(LARGE, comm.rank), "cupy")
        comm.allreduce(x)
        with Hold(stream) as hold:
            sending = comm.isend(x, other, "slow")
            assert comm.sendrecv(comm.rank, dest=other, source=other) == other
            assert comm.probe(other, "slow").nbytes == 4 * LARGE
            assert not hold.is_over
    assert_holds(comm.recv(other, "slow"), values(LARGE, other))
    sending.wait()


@on_device_ranks(count=SIZES)
def test_a_request_goes_on_after_a_timeout(comm, count):
    with side_stream("cupy") as stream:
        x = put(values(count, comm.rank), "cupy")
        comm.allreduce(x)
        with Hold(stream), pytest.raises(ucomm.TimeoutError) as caught:
            comm.allreduce(x, timeout=BRIEFLY)
    assert_holds(caught.value.request.wait(), total(comm, count))


@on_device_ranks()
def test_a_receive_that_waits_for_its_stream_can_be_cancelled(comm):
    with side_stream("cupy") as stream:
        out = put(values(SMALL), "cupy")
        with Hold(stream) as hold:
            assert comm.irecv(out=out).cancel() and comm.irecv(out={"x": out}).cancel()
            assert not hold.is_over
        assert_holds(out, values(SMALL))


@on_device_ranks(2, ["direct"])
def test_messages_to_the_own_rank_keep_their_order_behind_a_stream(comm):
    with side_stream("cupy") as stream:
        x = put(values(SMALL), "cupy")
        with Hold(stream, BRIEFLY):
            comm.isend(x, comm.rank), comm.isend("second", comm.rank)
            assert_holds([comm.recv(), comm.recv()], [values(SMALL), "second"])


@on_device_ranks()
def test_threads_with_streams_of_their_own_share_a_rank(comm):
    def work(team, library, place):
        use_device(0)
        with side_stream(library):
            names = ["recv", "recv tree out", "allreduce", "allreduce tree", "alltoall in place"]
            for rows in (3, 20_000):
                check_calls(team, names, place, rows, blocking=False)

    with ThreadPoolExecutor(3) as pool:
        teams = [comm.dup() for _ in range(3)]
        list(pool.map(work, teams, ["cupy", "torch", "cupy"], ["cupy", "torch", "strided"]))


@pytest.mark.lengthy
@pytest.mark.simulator
@on_device_ranks()
def test_no_call_waits_for_the_whole_device(comm):
    with side_stream("cupy") as unrelated:
        pass
    for rows in (3, 20_000):  # loading a kernel does
        check_calls(comm, CALLS, "cupy", rows)
    with Hold(unrelated, 50) as hold, side_stream("cupy"):
        before = simulator.statistics()
        for rows in (3, 20_000):
            check_calls(comm, CALLS, "cupy", rows)
        assert (simulator.statistics() - before).device_synchronizations == 0
        assert not hold.is_over
