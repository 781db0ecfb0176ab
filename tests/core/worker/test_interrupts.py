"""An interrupt at any bytecode loses no result, and leaves nothing half made."""

import gc
import math
import sys
import weakref
from fractions import Fraction

import numpy as np
import pytest
from stress.interrupts import Interrupter
from stress.steps import same
from support.interrupting import Loud, interrupt_of, interruptions, loaded
from support.ranks import eventually, front, on_ranks

import ucomm


def payload(rank):
    """Large arrays stay in the message's memory, and must survive the first attempt's end."""
    return [np.full(50_000, rank + 1), np.arange(50_000), rank]


@on_ranks(2)
def test_a_message_survives_an_interrupt_while_it_is_unpickled(comm):
    other = 1 - comm.rank
    _, twin = front(comm)
    for error in interruptions():
        for make in payload, str:
            sends = [comm.isend(Loud(make(comm.rank)), other) for _ in range(6)]
            expected = make(other)
            for receive in comm.recv, twin.recv:
                assert same(interrupt_of(error, receive).request.wait(), expected)
            for start in comm.irecv, twin.irecv:
                request = start()
                interrupt_of(error, request.wait)
                assert same(request.wait(), expected)
            requests = [twin.irecv(), twin.irecv()]
            eventually(requests[0].Get_status)
            interrupt_of(error, requests[0].waitall, requests)
            assert same(requests[0].waitall(requests), [expected] * 2)
            ucomm.wait_all(sends)
            comm.barrier()


@on_ranks(2)
def test_sendrecv_survives_an_interrupt_while_it_is_unpickled(comm):
    other = 1 - comm.rank
    for error in interruptions():
        caught = interrupt_of(
            error, lambda: comm.sendrecv(Loud(payload(comm.rank)), dest=other, source=other)
        )
        assert same(caught.request.wait(), payload(other))


@on_ranks(2)
def test_a_collective_survives_an_interrupt_while_it_is_unpickled(world):
    x, both = Loud(payload(world.rank)), [payload(0), payload(1)]
    for error in interruptions():
        comm = world.dup()
        _, twin = front(comm)
        for call, expected in (
            (lambda comm: comm.bcast(x, 1), both[1]),
            (lambda comm: comm.allgather(x), both),
            (lambda comm: comm.alltoall([x, x]), both),
            (lambda comm: comm.scatter([x, x]), both[0]),
            (lambda comm: comm.allreduce(x, list.__add__), both[0] + both[1]),
        ):
            for api in comm, twin:
                assert same(interrupt_of(error, call, api).request.wait(), expected)
        assert comm.allreduce(1) == 2


@on_ranks(2, ["shm"])
def test_an_op_that_was_interrupted_starts_again_from_unchanged_operands(comm):
    def add_in_place(first, second):
        first += second
        second[:] = 0
        return loaded(first)

    for error in interruptions():
        for api in comm, front(comm)[1]:
            caught = interrupt_of(error, api.allreduce, np.ones(50_000), add_in_place)
            assert same(caught.request.wait(), np.full(50_000, 2.0))


@on_ranks(1, ["shm"])
def test_an_unpickling_error_is_final_and_can_be_pickled(comm):
    class Broken:
        def __reduce__(self):
            return int, ("no number",)

    comm.send(Broken(), 0)
    with pytest.raises(ValueError) as caught:
        comm.recv()
    assert not hasattr(caught.value, "request")


def first_calls(comm):
    """Each with its result on two ranks."""
    ones, other = np.ones(3), 1 - comm.rank
    tree = {"a": ones, "b": 1}
    yield comm.allreduce, (ones,), 2 * ones
    yield comm.allreduce, (tree,), {"a": 2 * ones, "b": 2}
    yield comm.bcast, (tree,), tree
    yield comm.allgather, (Loud(other),), [1, 0]
    yield comm.dup, (), None


@on_ranks(2)
def test_a_first_collective_survives_an_interrupt_at_any_bytecode(world):
    for index in range(len(list(first_calls(world)))):
        bytecodes, has_fired = 0, True
        while has_fired:
            comm = world.dup()
            function, arguments, expected = list(first_calls(comm))[index]
            interrupter = Interrupter(bytecodes + world.rank)
            result = interrupter.call(function, *arguments)
            if expected is None:
                assert result.allreduce(1) == 2
            else:
                assert same(result, expected) and same(function(*arguments), expected)
            has_fired = world.allreduce(interrupter.has_fired, "lor")
            bytecodes += 7 + bytecodes // 8
        assert bytecodes > 20


@on_ranks(2, ["shm"])
def test_a_call_that_was_given_up_keeps_nothing_once_it_is_waited_for(world):
    gc.disable()
    try:
        for name in "allreduce", "shrink":
            comm, x = world.dup(), np.ones(10)
            alive = [weakref.ref(x), weakref.ref(front(comm)[1]._state.team)]
            arguments = [x] * (name == "allreduce")
            if comm.rank == 0:
                try:
                    getattr(comm, name)(*arguments, timeout=0)
                except ucomm.TimeoutError as error:
                    world.send(None, 1)
                    error.request.wait()
            else:
                world.recv(0)
                getattr(comm, name)(*arguments)
            comm.free()
            del x, arguments
            eventually(lambda alive=alive: not any(each() is not None for each in alive))
    finally:
        gc.enable()


class TwoInterrupts(Interrupter):
    """The second comes at the next call of one of ucomm's Python functions."""

    def _profile(self, frame, event, _argument):
        if event == "call" and self.has_fired and frame.f_globals["__name__"].startswith("ucomm."):
            raise KeyboardInterrupt

    def call(self, function, *arguments):
        try:
            try:
                sys.setprofile(self._profile)
                return super().call(function, *arguments)
            finally:
                sys.setprofile(None)
        except KeyboardInterrupt as error:
            request = getattr(error, "request", None)
        return function(*arguments) if request is None else request.wait()


def outcome_of(call, *arguments):
    try:
        return call(*arguments)
    except ucomm.ClosedError as error:
        assert "revoked" in str(error)
        return None


@pytest.mark.lengthy
@on_ranks(3)
def test_a_second_interrupt_leaves_the_right_result_or_revokes_on_all_ranks(world):
    ones, revocations = np.ones(100_000), 0
    tree = {"a": ones, "b": 1, Fraction(1, 3): np.ones(3, int)}
    for name, x, expected in (
        ("allreduce", ones, 3 * ones),
        ("allreduce", tree, {key: 3 * leaf for key, leaf in tree.items()}),
        ("bcast", tree, tree),
        ("allgather", Loud(7), [7] * 3),
    ):
        bytecodes, has_fired = 0, True
        while has_fired:
            comm = world.dup()
            interrupts = TwoInterrupts(bytecodes if world.rank == 1 else math.inf)
            result = outcome_of(interrupts.call, getattr(comm, name), x)
            assert result is None or same(result, expected)
            totals = world.allgather((result is None, outcome_of(comm.allreduce, 1)))
            is_revoked = any(has_raised for has_raised, _ in totals)
            assert [total for _, total in totals] == [None if is_revoked else 3] * 3
            if is_revoked:
                revocations += 1
                assert same(getattr(comm.shrink(), name)(x), expected)
            has_fired = world.allreduce(interrupts.has_fired, "lor")
            bytecodes += 11 + bytecodes // 4
    assert revocations
