"""One thread's random program: its communicators, its pending requests, and one step of it.

Every rank draws the same numbers from ``random``, so each knows what all the others pass. All
ranks start their calls in one order and wait only for earlier ones, so nothing can deadlock.
"""

import functools
import math
import random
from typing import Any, NamedTuple

import numpy as np

import ucomm
from stress.interrupts import Interrupter

DTYPES = ("u1", "i2", "i4", "i8", "f2", "f4", "f8", "c8")
MOST_PENDING = 6

# In bytes: where ucomm or UCX changes its protocol or algorithm, and how often to aim there.
THRESHOLDS = {
    8: 30, 56: 20, 512: 10, 984: 10, 2048: 8, 8192: 6, 16384: 4, 32768: 2, 65536: 1.5,
    1 << 17: 1, 1 << 18: 0.5, 1 << 19: 0.25, 1 << 20: 0.1, 1 << 22: 0.02,
}  # fmt: skip
_SIZES, _SIZE_WEIGHTS = zip(*THRESHOLDS.items(), strict=True)


class WrongResult(AssertionError):
    pass


@functools.cache
def pool(dtype):
    """Numbers so small that every order of summing them gives the same bits."""
    count = (6 << 20) // np.dtype(dtype).itemsize
    return np.random.default_rng(count).integers(0, 16, count, np.uint8).astype(dtype)


def same(actual, expected):
    if type(actual) is not type(expected):
        return False
    if isinstance(expected, np.ndarray):
        alike = (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        return alike and actual.tobytes() == expected.tobytes()
    if isinstance(expected, dict):
        return actual.keys() == expected.keys() and all(
            same(actual[k], expected[k]) for k in actual
        )
    if isinstance(expected, list | tuple):
        return len(actual) == len(expected) and all(map(same, actual, expected))
    return actual == expected


class Pending(NamedTuple):
    request: Any
    step: "Step"
    name: str
    expected: Any
    inputs: list


class Step:
    """The tools of the functions in ``calls``. ``random`` is shared, and ``own`` is this rank's."""

    def __init__(self, lane, comm, seed):
        self.lane, self.comm, self.rank, self.size = lane, comm, comm.rank, comm.size
        self.number = lane.steps
        self.group = lane.current = comm.group
        self.random, self.own = random.Random(seed), lane.own
        self.dtype = self.random.choice(DTYPES)
        self._origin = self.random.getrandbits(30)
        self._inputs = []

    # What all ranks agree on

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def root(self):
        return self.random.randrange(self.size)

    def tag(self):
        """One that no other step uses. Those below 100 are left for ranks' numbers."""
        return 100 + self.number if self.chance() else f"step {self.number}"

    def count(self, parts=1):
        """So many elements that one part, or all together, lie near a threshold."""
        [nbytes] = self.random.choices(_SIZES, _SIZE_WEIGHTS)
        if nbytes > 1 << 18 or self.chance():
            nbytes //= max(parts, 1)
        count = nbytes // np.dtype(self.dtype).itemsize
        if self.chance():
            return max(0, count + self.random.randint(-2, 2))
        return int(count * self.random.uniform(0, 1.25))

    def counts(self, parts):
        most = self.count(parts)
        return [self.random.choice((0, most, self.random.randint(0, most))) for _ in range(parts)]

    def data(self, shape, *key):
        """The array that goes with some integers, such as its sender and its receiver."""
        count = shape if isinstance(shape, int) else math.prod(shape)
        numbers = pool(self.dtype)
        start = hash((self._origin, *key)) % (len(numbers) - count)
        return numbers[start : start + count].reshape(shape)

    # What each rank decides alone

    def _laid_out(self, like):
        layout = self.own.random() if like.nbytes < 1 << 20 else 1
        if layout < 0.1:
            return np.empty((2 * len(like), *like.shape[1:]), like.dtype)[::2]
        if layout < 0.15:
            return np.empty_like(like)[::-1]
        return np.empty(like.shape, like.dtype, order="F" if layout < 0.25 else "C")

    def copy(self, array):
        """A copy in some memory layout."""
        copied = self._laid_out(array)
        copied[...] = array
        return copied

    def input(self, array):
        """A copy that is overwritten as soon as the next call says that it may be."""
        self._inputs.append(self.copy(array))
        return self._inputs[-1]

    def blank(self, like):
        array = self._laid_out(like)
        array.fill(99)
        return array

    def out(self, like):
        """Room for a result, or None."""
        return self.blank(like) if like is not None and self.own.random() < 0.5 else None

    # Calls. ``expect`` is the result, or a function that says whether a result is right.

    def call(self, name, *arguments, **options):
        """Blocking or not."""
        (self.start if self.own.random() < 0.4 else self.run)(name, *arguments, **options)

    def start(self, name, *arguments, expect=None, **options):
        inputs, self._inputs = self._inputs, []
        request = self._invoke(f"i{name}", arguments, options)
        self.lane.pending.append(Pending(request, self, f"i{name}", expect, inputs))

    def run(self, name, *arguments, expect=None, **options):
        inputs, self._inputs = self._inputs, []
        self.check(name, self._invoke(name, arguments, options), expect, inputs)

    def result(self, name, *arguments):
        """Wait for a call in either way, and leave the checking to the caller."""
        if self.own.random() < 0.5:
            return self._invoke(name, arguments, {})
        return self.lane.invoke(self._invoke(f"i{name}", arguments, {}).wait)

    def _invoke(self, name, arguments, options):
        self.lane.calls += 1
        return self.lane.invoke(getattr(self.comm, name), *arguments, **options)

    def check(self, name, result, expected, inputs=()):
        for array in inputs:
            array.fill(77)
        if not (expected(result) if callable(expected) else same(result, expected)):
            raise WrongResult(
                f"{name} in step {self.number}, as rank {self.rank} of {self.size}, gave\n"
                f"{result!r}\ninstead of\n{expected!r}"
            )


class Lane:
    """The state of one thread's program. ``comms[0]`` has all ranks; the others come and go."""

    def __init__(self, comm, seed, rank, host):
        self.own = random.Random(f"{seed} {rank}")
        self.host = host
        self.steps = self.calls = self.interrupts = self.interrupt_share = 0
        self._timing = random.Random(f"{seed} {rank} interrupts")
        self.pending = []
        self.restart(comm)

    def restart(self, comm):
        for each in self.pending:
            each.request.cancel()
        self.pending = []
        self.comms = [comm, None, None, None]
        self.current = None  # the group that an error's ranks would refer to, if that is known

    def invoke(self, function, *arguments, **options):
        """Make a call, perhaps with an interrupt. A first call runs thousands of bytecodes."""
        if not self.interrupt_share or self._timing.random() >= self.interrupt_share:
            return function(*arguments, **options)
        interrupter = Interrupter(int(2 ** self._timing.uniform(0, 12)) - 1)
        try:
            return interrupter.call(
                function, *arguments, returns_request=function.__name__[0] == "i", **options
            )
        finally:
            self.interrupts += interrupter.has_fired

    def finish_some(self):
        while len(self.pending) > self.own.randint(0, MOST_PENDING):
            self._finish_one()

    def finish_all(self):
        self.current = None
        results = self.invoke(ucomm.wait_all, [each.request for each in self.pending])
        for each, result in zip(self.pending, results, strict=True):
            each.step.check(each.name, result, each.expected, each.inputs)
        self.pending = []

    def _finish_one(self):
        index, way = self.own.randrange(len(self.pending)), self.own.random()
        self.current = None
        if way < 0.3:
            index, _ = self.invoke(ucomm.wait_any, [each.request for each in self.pending])
        request, step, name, expected, inputs = self.pending.pop(index)
        self.current = step.group
        if way > 0.7 and not request.test():
            try:
                request.wait(timeout=self.own.choice((0, 1e-4)))
            except ucomm.TimeoutError as error:
                assert error.request is request
        step.check(name, self.invoke(request.wait), expected, inputs)
