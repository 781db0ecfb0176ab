"""Duplicating, splitting and freeing communicators."""

import gc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.movement import Nonblocking, everywhere, on, on_a_few, refused, same, values
from support.movement_strategies import seeded

import ucomm


def members(comm, world):
    """The ranks in ``world`` of a communicator's members, by its group and by its traffic."""
    if comm is None:
        return None
    ranks = comm.allgather(world.rank)
    assert ranks[comm.rank] == world.rank
    assert (comm.group.rank, comm.group.size) == (comm.rank, comm.size)
    assert comm.group.translate(range(comm.size), world.group) == ranks
    behind = (comm.rank - 1) % comm.size
    assert (
        comm.sendrecv(world.rank, dest=(comm.rank + 1) % comm.size, source=behind) == ranks[behind]
    )
    return ranks


def shared_mappings():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line for line in lines if line.split()[1].endswith("s")}


@pytest.mark.lengthy
@everywhere
def test_a_duplicate_has_the_same_ranks_and_its_own_traffic(job, where):
    def check(world):
        for twin in (world.dup(), world.idup().wait()):
            assert twin.group.compare(world.group) == "identical"
            assert members(twin, world) == list(range(world.size))
            ahead = (world.rank + 1) % world.size
            sends = [world.isend("world", ahead), twin.isend("twin", ahead)]
            assert [twin.recv(), world.recv()] == ["twin", "world"]
            order = [("world", world), ("twin", twin)][:: 1 if world.rank % 2 else -1]
            requests = [comm.iallgather(name) for name, comm in order]
            assert ucomm.wait_all(requests) == [[name] * world.size for name, _ in order]
            ucomm.wait_all(sends)

    job(*where).run(check)


@on((7, "shm", None), (7, "shm", "aabcaba"))
def test_split_orders_by_key_then_rank_and_none_stays_out(job, where):
    def check(world):
        color = ["a", 1, "a", None, np.int8(1), "a", -1][world.rank]
        key = [5, 0, -2, 0, 0, 5, 0][world.rank]
        assert members(Nonblocking(world).split(np.bool_(world.rank > 4)), world) in (
            [0, 1, 2, 3, 4],
            [5, 6],
        )
        return members(world.split(color, key), world)

    a, one = [2, 0, 5], [1, 4]
    assert job(*where).run(check) == [a, one, a, None, one, a, [6]]


@on((4, "shm", None), (4, "tcp", "abab"))
@seeded
@given(
    st.lists(
        st.lists(st.tuples(st.integers(0, 1), st.integers(-1, 1)), min_size=4, max_size=4),
        min_size=1,
        max_size=3,
    )
)
def test_drawn_splits_of_splits(job, where, rounds):
    def check(world):
        comm, ranks = world, list(range(world.size))
        for claims in rounds:
            color, key = claims[world.rank]
            comm = comm.split(color, key)
            ranks = sorted((r for r in ranks if claims[r][0] == color), key=lambda r: claims[r][1])
            assert members(comm, world) == ranks

    job(*where).run(check)


@everywhere
def test_split_by_host_follows_the_placement(job, where):
    def check(world):
        host = world.split_by_host()
        assert host.rank == host.local_rank == world.local_rank
        return members(host, world), "allgather.shm" in host.counters()

    size, transport, hosts = where
    hosts = hosts or "a" * size
    groups = [[other for other in range(size) if hosts[other] == host] for host in hosts]
    shared = [transport == "shm" and len(group) > 1 for group in groups]
    assert job(*where).run(check) == list(zip(groups, shared, strict=True))


@on((4, "shm", None), (4, "tcp", "abab"))
def test_create_takes_one_group_or_disjoint_ones(job, where):
    def check(world):
        group = world.group
        odd, even = group.include([3, 1]), group.exclude([1, 3])
        chosen = [odd.union(group.include([0])), odd if world.rank % 2 else even]
        chosen += [odd.intersection(even), group.difference(odd)]
        return [members(world.create(group), world) for group in chosen]

    assert job(*where).run(check) == [
        [[3, 1, 0], [0, 2], None, [0, 2]],
        [[3, 1, 0], [3, 1], None, None],
        [None, [0, 2], None, [0, 2]],
        [[3, 1, 0], [3, 1], None, None],
    ]


def test_misuse_is_refused_and_leaves_the_communicator_working(job):
    def check(world):
        for color in (1.0, 1.5, [1], np.arange(2)):
            with refused(TypeError, "color must be an integer"):
                world.split(color)
        with refused(TypeError, "key must be an integer"):
            world.split(0, "first")
        with refused(TypeError, r"must be a ucomm\.Group"):
            world.create([0, 1])
        with refused(ValueError, "not in the communicator"):
            world.split(world.rank).create(world.group)
        with refused(ucomm.MismatchError, "its member"):
            world.create(world.group.include([0, 1, 2] if world.rank else [2, 1, 0]))
        return members(world, world)

    assert job(3).run(check) == [[0, 1, 2]] * 3


@on_a_few
def test_freeing_is_local_and_spares_pending_work_and_children(job, where):
    def check(world):
        comm = world.dup()
        child, request = comm.dup(), comm.iallgather(values((90_000,), comm.rank))
        if comm.rank != 1:
            comm.free()
            comm.free()
            for call in (comm.barrier, comm.dup, lambda: comm.send(1, 0), lambda: comm.group):
                with refused(ucomm.ClosedError, "freed"):
                    call()
        same(request.wait(), [values((90_000,), rank) for rank in range(world.size)])
        assert members(child, world) == list(range(world.size))

    job(*where).run(check)


def test_a_root_may_drop_the_communicator_before_the_others_have_read(job):
    def check(world):
        comm, x = world.dup(), values((9000,), 1)
        comm.barrier()
        if world.rank == 0:
            comm.bcast(x)
            del comm
            world.send("dropped", 1)
        else:
            world.recv(0)
            same(comm.bcast(), x)

    job(2).run(check)


@pytest.mark.slow
@on((2, "shm", None), (2, "tcp", None))
def test_thousands_of_communicators_in_a_loop_leave_nothing_behind(job, where):
    def check(world):
        makers = [world.dup, lambda: world.split(0), lambda: world.cart([2])]
        gc.collect()
        gc.disable()  # dropping alone must free them
        try:
            for turn in range(2100):
                comm = makers[turn % 3]()
                assert comm.bcast(turn) == turn
                assert ("bcast.shm" in comm.counters()) == (where[1] == "shm")
                if turn == 200:
                    early = shared_mappings()
        finally:
            gc.enable()
        return len(shared_mappings()) - len(early)

    assert max(job(*where).run(check)) <= 2


@pytest.mark.parametrize("keepers", [{0, 1}, {1}], ids=["all", "one"])
def test_any_number_of_communicators_use_shared_memory(job, keepers):
    def check(world):
        gc.collect()
        kept, shared = [], []
        for turn in range(1000 if len(keepers) == 2 else 100):
            comm = world.dup()
            assert comm.allgather(turn + comm.rank) == [turn, turn + 1]
            shared.append("allgather.shm" in comm.counters())
            if world.rank in keepers:
                kept.append(comm)
        for comm in kept if len(keepers) == 2 else ():
            assert comm.alltoall([comm.rank] * 2) == [0, 1]
        kept.clear()
        world.barrier()
        comm = world.dup()
        comm.barrier()
        assert "barrier.shm" in comm.counters()
        return shared

    assert all(map(all, job(2).run(check)))


def test_an_unused_communicator_costs_no_shared_segment(job):
    def check(world):
        world.barrier()
        gc.collect()
        before = shared_mappings()
        unused = [world.dup() for _ in range(50)] + [world.split(0), world.cart([0])]
        idle = shared_mappings()
        unused[0].barrier()
        used = shared_mappings()
        unused[0].free()
        return len(idle - before), len(used - before), len(shared_mappings() - before)

    assert job(3).run(check) == [(0, 1, 0)] * 3
