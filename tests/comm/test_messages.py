"""Messages of every size and in great numbers, and sendrecv."""

import ctypes
import gc
import time

import numpy as np
import pytest
from support.ranks import (
    FRAGMENTED,
    LARGE,
    TINY,
    assert_same,
    eventually,
    noise,
    on_ranks,
    passed_on,
)

import ucomm

MIB = 2**20
GUARD = 0xA5


def allocated_bytes():
    """What malloc has handed out, which unlike resident memory falls again when it is freed."""

    class Totals(ctypes.Structure):
        _fields_ = (("counts", ctypes.c_size_t * 10),)

    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Totals
    counts = mallinfo().counts
    return counts[4] + counts[7]  # in mappings of its own, and on the heap


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_messages_use_the_transport_that_the_job_was_given(job, transport):
    def count(comm):
        before = comm.counters()
        passed_on(comm, noise(LARGE))
        after = comm.counters()
        traffic = [key for key in after if key.startswith(("messages.", "bytes."))]
        return {key: after[key] - before.get(key, 0) for key in traffic}

    for counts in job(2, transport).run(count):
        used = {key: number for key, number in counts.items() if number}
        assert used == {f"messages.{transport}": 1, f"bytes.{transport}": LARGE}


@on_ranks(2)
def test_every_size_around_the_protocol_boundaries_arrives_whole(comm):
    sizes = [*range(300), *range(1000, 1030), *range(4090, 4100), *range(7900, 8300)]
    sizes += [*range(16100, 16500, 3), *range(2**18 - 340, 2**18 - 240)]
    sizes += [2**power + step for power in range(15, 23) for step in (-1, 0, 1)]
    data = noise(2 * max(sizes) + 2)
    for nbytes in sizes:
        for step in (1, 2):
            x = data[1 : 1 + step * nbytes : step]
            room = np.full(step * nbytes + 16, GUARD, np.uint8)
            out = room[8 : 8 + step * nbytes : step]
            assert passed_on(comm, x, out=out) is out
            assert_same(out, x)
            out[:] = GUARD
            assert (room == GUARD).all()
        assert_same(passed_on(comm, data[:nbytes]), data[:nbytes])


@on_ranks(2)
def test_a_posted_receive_needs_no_size(comm):
    objects = [{"data": noise(nbytes).tobytes()} for nbytes in (10, 40 * 1024, 10 * MIB)]
    receives = [comm.irecv(1 - comm.rank) for _ in objects]
    comm.barrier()
    for obj in objects:
        comm.send(obj, 1 - comm.rank)
    assert ucomm.wait_all(receives) == objects


def check_huge_message(comm, wrap, unwrap):
    marks = np.array([0, 2**30, 2**31 - 1, 2**31, 2**31 + 4])
    if comm.rank == 0:
        x = np.zeros(2**31 + 5, np.uint8)
        x[marks] = range(1, 6)
        comm.send(wrap(x), 1)
    else:
        status = ucomm.Status()
        x = unwrap(comm.recv(0, status=status))
        assert status.nbytes >= x.size == 2**31 + 5
        assert x[marks].tolist() == [1, 2, 3, 4, 5]
        assert np.count_nonzero(x) == 5


@pytest.mark.slow
@on_ranks(2)
def test_an_array_can_have_more_than_2_to_the_31_elements(comm):
    check_huge_message(comm, np.asarray, np.asarray)


@pytest.mark.lengthy
@on_ranks(2, ["shm"])
def test_an_object_can_have_more_than_2_gib(comm):
    check_huge_message(comm, lambda x: {"x": x}, lambda obj: obj["x"])


@on_ranks(2)
def test_a_sent_array_may_be_reused_at_once(comm):
    for nbytes in (TINY, 200, 5000, FRAGMENTED, LARGE):
        x = np.empty(nbytes, np.uint8)
        data = noise(nbytes)
        for turn in range(100 if nbytes < LARGE else 3):
            if comm.rank == 0:
                comm.send(np.add(data, turn, out=x), 1)
            else:
                time.sleep(0.02 * (turn == 0))
                assert_same(comm.recv(0), data + turn)


@on_ranks(2)
def test_tens_of_thousands_of_receives_can_be_posted(comm):
    count = 30_000
    if comm.rank == 1:
        receives = [comm.irecv(0 if tag % 2 else ucomm.ANY, tag) for tag in range(count)]
    comm.barrier()
    if comm.rank == 0:
        ucomm.wait_all([comm.isend(tag, 1, tag) for tag in reversed(range(count))])
    else:
        assert ucomm.wait_all(receives) == list(range(count))


@on_ranks(2)
def test_tens_of_thousands_of_messages_can_be_unexpected(comm):
    count = 30_000
    if comm.rank == 0:
        ucomm.wait_all([comm.isend(index, 1, str(index)) for index in range(count)])
    else:
        for index in reversed(range(count // 2, count)):
            assert comm.recv(0, str(index)) == index
        assert [comm.recv() for _ in range(count // 2)] == list(range(count // 2))


@on_ranks(2)
def test_a_flood_against_a_sleeping_receiver_takes_bounded_memory(comm, folder):
    count, data = 4000, noise(50_000)
    comm.barrier()
    before = allocated_bytes()
    if comm.rank == 0:
        sends = [comm.isend(data[index:], 1, index) for index in range(count)]
        assert allocated_bytes() - before < 32 * MIB
        (folder / "sent").touch()
        ucomm.wait_all(sends)
    else:
        eventually((folder / "sent").exists)
        comm.probe(0, count - 1)
        assert allocated_bytes() - before < 32 * MIB
        for index in range(count):
            assert_same(comm.recv(0), data[index:])


@on_ranks(2)
def test_a_rank_that_only_sends_gets_its_credit_back(comm, folder):
    """Each message is taken before the next is sent, so no send has a reason to wait."""
    for index in range(150 if comm.rank == 0 else 0):
        for _ in range(16):
            comm.send(np.zeros(4000, np.uint8), 1, timeout=10)
        (folder / f"sent{index}").touch()
        eventually((folder / f"taken{index}").exists, 1e-4)
    for index in range(150 if comm.rank == 1 else 0):
        eventually((folder / f"sent{index}").exists, 1e-4)
        for _ in range(16):
            comm.recv(0)
        (folder / f"taken{index}").touch()


@pytest.mark.lengthy
@on_ranks(2)
def test_memory_stays_flat_over_many_messages(comm):
    other, small, large = 1 - comm.rank, noise(2000), noise(300_000)
    out, status = np.empty(4000, np.uint8), ucomm.Status()

    def exchange(turns):
        for turn in range(turns):
            comm.isend(small, other, "k" * 600)
            comm.recv(status=status)
            passed_on(comm, [small[::2], turn])
            comm.sendrecv(small, dest=other, source=other, out=out[::2])
            comm.irecv(other, "never").cancel()
            comm.iallreduce([small, small])
            if turn % 20 == 0:
                passed_on(comm, large)
        comm.barrier()
        gc.collect()
        return allocated_bytes(), len(gc.get_objects())

    before, after = exchange(300), exchange(2000)
    assert after[0] - before[0] < MIB // 2
    assert after[1] - before[1] < 500


@on_ranks(3)
def test_sendrecv_shifts_a_ring_without_deadlock(comm):
    ring = {"dest": (comm.rank + 1) % 3, "source": (comm.rank - 1) % 3}
    status = ucomm.Status()
    for nbytes in (0, TINY, FRAGMENTED, LARGE):
        x, expected = noise(nbytes, comm.rank), noise(nbytes, ring["source"])
        assert_same(comm.sendrecv(x, **ring, tag="ring", status=status), expected)
        assert (status.source, status.tag, status.nbytes) == (ring["source"], "ring", nbytes)
        assert_same(comm.isendrecv(x, **ring).wait(), expected)
        assert_same(comm.sendrecv(x, dest=comm.rank, source=comm.rank), x)


@on_ranks(2)
def test_sendrecv_may_receive_into_what_it_sends(comm):
    other = 1 - comm.rank
    views = [lambda x: x, lambda x: x[::-2], lambda x: x.view(">i4"), lambda x: x.view("i2,i2")]
    for nbytes in (TINY, FRAGMENTED, LARGE):
        for view in views:
            x = view(noise(nbytes, comm.rank))
            assert comm.sendrecv(x, dest=other, source=other, out=x) is x
            assert_same(x, view(noise(nbytes, other)))
        tree = {"x": noise(nbytes, comm.rank)}
        assert comm.sendrecv(tree, dest=other, source=other, out=tree) is tree
        assert_same(tree["x"], noise(nbytes, other))


@on_ranks(2)
def test_sendrecv_of_an_object_that_contains_out_sends_the_old_values(comm):
    x = noise(LARGE, comm.rank)
    if comm.rank == 0:
        comm.sendrecv([x], dest=1, source=1, out=x)
        assert_same(x, noise(LARGE, 1))
    else:
        comm.send(x, 0)
        assert_same(comm.recv(0)[0], noise(LARGE, 0))


@on_ranks(2, ["shm"])
def test_sendrecv_refuses_a_partial_overlap_but_takes_interleaved_views(comm):
    other, x = 1 - comm.rank, np.arange(10) + 100 * comm.rank
    with pytest.raises(ValueError, match="overlap"):
        comm.sendrecv(x[:6], dest=other, source=other, out=x[4:])
    comm.sendrecv(x[::2], dest=other, source=other, out=x[1::2])
    assert_same(x[1::2], np.arange(0, 10, 2) + 100 * other)


@on_ranks(3)
def test_sendrecv_takes_none_for_nobody(comm):
    status, out = ucomm.Status(), np.array([-1])
    line = {"dest": [1, 2, None][comm.rank], "source": [None, 0, 1][comm.rank]}
    comm.sendrecv("stale", dest=comm.rank, source=comm.rank, status=status)
    result = comm.sendrecv(np.array([comm.rank]), **line, out=out, status=status)
    assert result is (None if comm.rank == 0 else out)
    assert out[0] == comm.rank - 1
    assert (status.source, status.nbytes) == (line["source"], 8 * (comm.rank > 0))
    assert comm.isendrecv(comm.rank, **line).wait() == line["source"]
    assert comm.sendrecv(1, dest=None, source=None) is None
    assert comm.isendrecv(1, dest=None, source=None).wait() is None


@on_ranks(2)
def test_sendrecv_raises_rather_than_hangs_when_both_ranks_pass_too_small_an_out(comm):
    other = 1 - comm.rank
    with pytest.raises(ucomm.MismatchError, match="still there") as caught:
        comm.sendrecv(noise(LARGE, comm.rank), dest=other, source=other, out=noise(10))
    comm.barrier()
    assert_same(comm.recv(other), noise(LARGE, other))
    assert caught.value.request.wait() is None
