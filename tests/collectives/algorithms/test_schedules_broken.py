"""The checker rejects each way in which a schedule can be wrong."""

import pytest
from support.schedule_checker import ScheduleError, check

from ucomm.collectives.algorithms.catalogue import build
from ucomm.collectives.algorithms.schedule import (
    INPUT,
    OUTPUT,
    Copy,
    Receive,
    ReceiveBlocks,
    Reduce,
    Schedule,
    Send,
    SendBlocks,
    SliceRange,
)

IN, OUT, TEMP = (SliceRange(buffer, 0, 2) for buffer in (INPUT, OUTPUT, OUTPUT + 1))
SWAP = [Send(1, IN), Receive(1, TEMP)]
REDUCE = Reduce(OUT, (IN, TEMP), True)


def allreduce_with(*rounds):
    """Check these rounds as rank 0 of two, beside a rank 1 that is right."""
    right = [[Send(0, IN), Receive(0, TEMP)], [Reduce(OUT, (TEMP, IN), True)]]
    return check("allreduce", [Schedule(2, 0, [(0, 2)], rounds=list(r)) for r in (rounds, right)])


def allgather_with(*rounds, blocks=3):
    """The same for an allgather."""
    right = [[SendBlocks(0, (0,)), ReceiveBlocks(0, (1,))]]
    schedules = [Schedule(1, blocks, rounds=list(rounds)), Schedule(1, 3, rounds=right)]
    return check("allgather", schedules)


def built(collective, algorithm, size):
    return [build(collective, algorithm, rank, range(size)) for rank in range(size)]


def test_the_unbroken_schedules_pass():
    assert allreduce_with(SWAP, [REDUCE]) == (1, 1, 1, True, {(0, 1), (1, 0)})
    assert allgather_with([SendBlocks(1, (0,)), ReceiveBlocks(1, (2,))]).traffic == 1


@pytest.mark.parametrize(
    ("rounds", "message"),
    [
        ([[Receive(1, TEMP)], [REDUCE]], "unmatched"),
        ([SWAP, [Send(1, IN)], [REDUCE]], "unmatched"),
        ([[Send(0, IN), Receive(0, TEMP)]], "bad peer"),
        ([[Send(2, IN)]], "bad peer"),
        ([[Send(1, SliceRange(INPUT, 0, 1)), Receive(1, TEMP)], [REDUCE]], "different extent"),
        ([[Send(1, SliceRange(INPUT, 0, 3))]], "outside a buffer"),
        ([[Receive(1, SliceRange(OUTPUT + 2, 0, 2))]], "outside a buffer"),
        ([[*SWAP, REDUCE]], "transfer is using"),
        ([[*SWAP, Receive(1, TEMP)]], "transfer is using"),
        ([[Send(1, IN), Receive(1, OUT)]], "transfer is using"),
        ([[Receive(1, OUT), Send(1, IN)]], "transfer is using"),
        ([[Send(1, OUT), Receive(1, TEMP)], [REDUCE]], "undefined"),
        ([SWAP, [Copy(OUT, TEMP), Reduce(OUT, (IN, OUT), True)]], "overwritten"),
        ([SWAP, [Reduce(IN, (IN, TEMP), True)]], "writes INPUT"),
        ([SWAP, [Reduce(OUT, (IN, SliceRange(OUTPUT + 1, 0, 1)), True)]], "different slices"),
        ([SWAP], "wrong data"),
        ([SWAP, [Reduce(OUT, (IN,), True)]], "wrong data"),
        ([SWAP, [Reduce(OUT, (IN, TEMP, IN), True)]], "twice"),
        ([SWAP, [Reduce(OUT, (IN, TEMP), False)]], "no final step"),
        ([SWAP, [REDUCE, Reduce(OUT, (OUT,), True)]], "final result again"),
        ([SWAP, [Reduce(OUT, (TEMP, IN), True)]], "bits may differ"),
        ([[SendBlocks(1, (0,))]], "mixes slices and blocks"),
    ],
)
def test_broken_reduction_schedules_fail(rounds, message):
    with pytest.raises(ScheduleError, match=message):
        allreduce_with(*rounds)


@pytest.mark.parametrize(
    ("rounds", "message"),
    [
        ([[SendBlocks(1, (0,)), ReceiveBlocks(1, (1,))]], "wrong data"),
        ([[ReceiveBlocks(1, (2,))], [SendBlocks(1, (2,))]], "wrong data"),
        ([[SendBlocks(1, (0,)), ReceiveBlocks(1, (0,))]], "already filled"),
        ([[ReceiveBlocks(1, (2,)), SendBlocks(1, (2,))]], "has not arrived"),
        ([[SendBlocks(1, (1,)), ReceiveBlocks(1, (2,))]], "has not arrived"),
        ([[SendBlocks(1, (0, 0)), ReceiveBlocks(1, (2,))]], "different extent"),
        ([[SendBlocks(1, (0,)), ReceiveBlocks(1, (3,))]], "one that it lacks"),
    ],
)
def test_broken_data_movement_schedules_fail(rounds, message):
    with pytest.raises(ScheduleError, match=message):
        allgather_with(*rounds)


@pytest.mark.parametrize(("blocks", "message"), [(2, "too few blocks"), (4, "never sends on")])
def test_a_wrong_number_of_blocks_fails(blocks, message):
    with pytest.raises(ScheduleError, match=message):
        allgather_with([SendBlocks(1, (0,)), ReceiveBlocks(1, (2,))], blocks=blocks)


def test_sending_before_receiving_deadlocks():
    schedules = built("allgather", "ring", 3)
    for schedule in schedules:
        schedule.rounds = [[step] for steps in schedule.rounds for step in steps]
    with pytest.raises(ScheduleError, match=r"deadlock .* \[0, 1, 2\]"):
        check("allgather", schedules)


def test_a_barrier_that_stops_a_round_early_fails():
    schedules = built("barrier", "dissemination", 5)
    for schedule in schedules:
        schedule.rounds.pop()
    with pytest.raises(ScheduleError, match="before all have entered"):
        check("barrier", schedules)


def test_a_barrier_cannot_rely_on_a_send_waiting():
    sender = Schedule(rounds=[[Send(1, SliceRange(INPUT, 0, 0))]])
    receiver = Schedule(rounds=[[Receive(0, SliceRange(OUTPUT, 0, 0))]])
    with pytest.raises(ScheduleError, match="before all have entered"):
        check("barrier", [sender, receiver])


def test_ranks_must_cut_the_data_alike():
    schedules = built("allreduce", "ring", 3)
    schedules[1].slices += 1
    with pytest.raises(ScheduleError, match="number of slices"):
        check("allreduce", schedules)


def test_only_the_root_of_a_reduce_has_output():
    with pytest.raises(ScheduleError, match="outside a buffer"):
        check("reduce", built("allreduce", "recursive_doubling", 2))


def test_a_tree_of_reductions_is_not_ordered():
    assert not check("reduce", built("reduce", "binomial", 3)).ordered


def test_operands_out_of_rank_order_are_not_ordered():
    schedules = built("reduce", "gather_fold", 3)
    assert check("reduce", schedules).ordered
    [fold] = schedules[0].rounds.pop()
    schedules[0].round(fold._replace(sources=fold.sources[::-1]))
    assert not check("reduce", schedules).ordered


def test_rounds_count_the_whole_chain():
    chain = [Schedule(blocks=1) for _ in range(5)]
    for rank in range(4):
        chain[rank].round(SendBlocks(rank + 1, (0,)))
        chain[rank + 1].round(ReceiveBlocks(rank, (0,)))
    assert check("bcast", chain).rounds == 4
